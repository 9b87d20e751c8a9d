//! Why a command failed, and the exit status that follows.

#![forbid(unsafe_code)]

use std::fmt::Display;
use std::io::Write;

use super::logging;

pub(super) type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub(super) struct Failure {
    message: String,
    is_usage: bool,
}

impl Failure {
    pub fn new(message: impl Display) -> Self {
        Self::of_kind(message, false)
    }

    /// A mistake in the command line or the settings.
    pub fn usage(message: impl Display) -> Self {
        Self::of_kind(message, true)
    }

    pub fn of_kind(message: impl Display, is_usage: bool) -> Self {
        Self {
            message: message.to_string(),
            is_usage,
        }
    }

    /// Tells the user, whatever the log level, and gives the exit status.
    pub fn report(self) -> u8 {
        let _ = std::io::stderr().write_all(logging::last_words(&self.message).as_bytes());
        if self.is_usage { 2 } else { 1 }
    }
}

impl From<corelane::Error> for Failure {
    fn from(error: corelane::Error) -> Self {
        Self::of_kind(&error, error.kind() == corelane::ErrorKind::InvalidInput)
    }
}

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Self {
        Self::of_kind(&error, error.is_bad_config())
    }
}

impl From<crate::placement::Error> for Failure {
    fn from(error: crate::placement::Error) -> Self {
        Self::of_kind(&error, error.is_bad_config())
    }
}
