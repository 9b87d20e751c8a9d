//! What can be wrong with settings, and where.

use std::fmt;
use std::path::PathBuf;

/// Why settings were refused. Programs exit with status 2 on any of these.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be read.
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Unreadable {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// A line of the file is wrong.
    #[error("{file}:{line}: {message}")]
    #[non_exhaustive]
    Line {
        /// The file's name, or `<config>` for a string.
        file: String,
        /// Counted from 1.
        line: usize,
        /// The cause and the remedy.
        message: String,
    },
    /// An environment variable, or a key given to [`Config::set`](crate::Config::set), is wrong.
    #[error("{name}: {message}")]
    #[non_exhaustive]
    Override {
        /// The variable or key.
        name: String,
        /// The cause and the remedy.
        message: String,
    },
    /// Keys that are each valid do not fit together.
    #[error("{0}")]
    Conflict(String),
}

/// Why a piece of text is not a size, a duration, a list or another kind of value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidValue(pub(crate) String);

/// Builds an [`InvalidValue`] from a format string.
macro_rules! invalid {
    ($($message:tt)*) => { $crate::InvalidValue(format!($($message)*)) };
}
pub(crate) use invalid;

/// Something the user should hear about, which does not stop the engine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning(pub(crate) String);

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
