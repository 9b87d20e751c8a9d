//! Why an engine could not start, or could not be asked.

#![forbid(unsafe_code)]

use std::fmt;

use crate::{net, placement};

/// A failure, with its cause and remedy.
#[derive(thiserror::Error)]
#[error("{text}")]
pub struct Error {
    text: String,
    is_bad_config: bool,
}

impl Error {
    pub(crate) fn failure(text: impl ToString) -> Self {
        Self {
            text: text.to_string(),
            is_bad_config: false,
        }
    }

    pub(crate) fn bad_config(text: impl ToString) -> Self {
        Self {
            text: text.to_string(),
            is_bad_config: true,
        }
    }

    pub(crate) fn starting(cause: std::io::Error) -> Self {
        Self::failure(format!("cannot start the engine: {cause}"))
    }

    /// Whether the settings are at fault rather than the host.
    pub fn is_bad_config(&self) -> bool {
        self.is_bad_config
    }
}

/// Readable, since this is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl From<placement::Error> for Error {
    fn from(error: placement::Error) -> Self {
        Self {
            is_bad_config: error.is_bad_config(),
            text: error.to_string(),
        }
    }
}

#[doc(hidden)]
impl From<net::Error> for Error {
    fn from(error: net::Error) -> Self {
        Self {
            is_bad_config: error.is_bad_config(),
            text: error.to_string(),
        }
    }
}
