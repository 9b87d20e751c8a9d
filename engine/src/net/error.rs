//! Why the network side of an engine cannot start, and why a connection cannot be had or kept.

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Why the network side of an engine cannot start, or a key cannot be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(
        "cannot read network.key_file {path}: {cause}; make a key with \"corelane keygen FILE\" \
         and copy it to every host"
    )]
    UnreadableKey { path: PathBuf, cause: io::Error },
    #[error(
        "network.key_file {path} does not hold a key, which is 32 to 4096 bytes long; make one \
         with \"corelane keygen FILE\""
    )]
    NotAKey { path: PathBuf },
    #[error("{path} exists, and a key is never overwritten; remove it or choose another name")]
    KeyExists { path: PathBuf },
    #[error("cannot write a key to {path}: {cause}")]
    UnwritableKey { path: PathBuf, cause: io::Error },
    #[error(
        "network.listen is {listen}, which other hosts can reach, so network.key_file must be \
         set; make a key with \"corelane keygen FILE\" and copy it to every host"
    )]
    KeyNeeded { listen: String },
    #[error(
        "{name:?} is neither a host name ({cause}) nor an interface with an address; this host \
         has {interfaces}"
    )]
    UnknownHost {
        name: String,
        cause: io::Error,
        interfaces: String,
    },
    #[error("cannot listen on {listen}: the port is in use; choose another, a range, or 0 for any")]
    PortInUse { listen: String },
    #[error("cannot listen on {listen}: {cause}")]
    Listen { listen: String, cause: io::Error },
    #[error("cannot start the network thread: {0}")]
    Thread(#[from] io::Error),
}

impl Error {
    /// Whether the settings are at fault, and not the state of the host.
    pub(crate) fn is_bad_config(&self) -> bool {
        matches!(
            self,
            Self::UnreadableKey { .. }
                | Self::NotAKey { .. }
                | Self::KeyNeeded { .. }
                | Self::UnknownHost { .. }
        )
    }
}

/// Why a connection was not made, or ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Failure {
    /// One line, in which "it" is the other engine.
    pub reason: String,
    /// Whether a later attempt can succeed with nobody changing a setting.
    pub retry: bool,
    /// Whether the connection ends only because the two engines have another.
    #[serde(default)]
    pub is_duplicate: bool,
    /// Whether it ends only because one of them is stopping.
    #[serde(default)]
    pub is_stop: bool,
    /// The socket's own error, if it was one.
    #[serde(skip)]
    pub io: Option<io::ErrorKind>,
}

impl Failure {
    pub fn passing(reason: impl ToString) -> Self {
        Self {
            reason: one_line(&reason.to_string()),
            retry: true,
            is_duplicate: false,
            is_stop: false,
            io: None,
        }
    }

    pub fn lasting(reason: impl ToString) -> Self {
        Self {
            retry: false,
            ..Self::passing(reason)
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        let kind = error.kind();
        let failure = match kind {
            UnexpectedEof | ConnectionReset | BrokenPipe => {
                Self::passing("it closed the connection")
            }
            ConnectionRefused => Self::passing(
                "nothing listens there; check that its engine runs with network.listen set",
            ),
            _ => Self::passing(error),
        };
        Self {
            io: Some(kind),
            ..failure
        }
    }
}

/// Folds text into one line. Another host may have had a hand in it, and must not be able to forge
/// log lines or steer a terminal.
pub(super) fn one_line(text: &str) -> String {
    text.replace(":\n  ", ": ")
        .replace("\n  ", "; ")
        .replace('\n', "; ")
        .chars()
        .map(|c| if c.is_control() { ' ' } else { c })
        .take(2048)
        .collect()
}
