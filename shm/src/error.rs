//! Errors: a kind for programs to match on, and a sentence for people.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::{fmt, io};

use crate::abi::fault::Fault;

/// What went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
// A whole word, so that an `Error` is two and passes in registers.
#[repr(usize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no room just now, or the peer has not been found yet. Nothing was done; try again.
    WouldBlock,
    /// The deadline passed.
    TimedOut,
    /// The operation was cancelled, here or by the other end of a large message.
    Cancelled,
    /// No engine could be found.
    NoEngine,
    /// The engine said no: the name is taken, the versions differ, or a limit was reached.
    Refused,
    /// This client's engine stopped or died. A daemon's client attaches again by itself.
    EngineLost,
    /// The address cannot be reached until some setting changes.
    Unreachable,
    /// The peer, or the way to it, is gone.
    PeerLost,
    /// No live region has that key.
    BadKey,
    /// The access leaves a region.
    OutOfBounds,
    /// The region's rights forbid the access.
    Denied,
    /// An atomic's word is not aligned to 8 bytes.
    Misaligned,
    /// The message does not fit. It stays for a receive with room, and passes over others.
    Truncated,
    /// Messages that nobody receives hold back a peer that this receive waits for.
    StoreFull,
    /// The NIC or the network failed.
    Transport,
    /// This path cannot do that.
    Unsupported,
    /// Registered memory could not be read or written.
    Inaccessible,
    /// An argument makes no sense, or passes a limit.
    InvalidInput,
    /// The handle belongs to the parent of this forked process.
    Forked,
    /// The operating system refused memory, a descriptor or a thread.
    System,
}

impl ErrorKind {
    fn summary(self) -> &'static str {
        match self {
            Self::WouldBlock => "there is no room just now; poll, and try again",
            Self::TimedOut => "the deadline passed",
            Self::Cancelled => "the operation was cancelled",
            Self::NoEngine => "no engine is running",
            Self::Refused => "the engine refused",
            Self::EngineLost => "the engine is gone",
            Self::Unreachable => "the peer cannot be reached",
            Self::PeerLost => "the peer is gone",
            Self::BadKey => {
                "the key is stale or another client's; get a new one from the region's owner"
            }
            Self::OutOfBounds => "the access does not lie inside the region",
            Self::Denied => "the region's rights forbid the access; its owner sets them",
            Self::Misaligned => "an atomic's word must be aligned to 8 bytes",
            Self::Truncated => "the message does not fit",
            Self::StoreFull => "the store of unmatched messages is full",
            Self::Transport => "the network failed",
            Self::Unsupported => "this path cannot do that",
            Self::Inaccessible => {
                "registered memory could not be accessed; it must stay mapped and writable"
            }
            Self::InvalidInput => "an argument is invalid",
            Self::Forked => "this handle belongs to the parent process; attach again after a fork",
            Self::System => "the operating system refused",
        }
    }
}

/// A failure, with its cause and, where there is one, its remedy.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    detail: Option<Arc<Detail>>,
}

#[derive(PartialEq, Eq)]
struct Detail {
    text: String,
    outcome_is_unknown: bool,
}

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    #[doc(hidden)]
    #[cold]
    pub fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self::from(kind).with(text.into(), false)
    }

    #[cold]
    fn with(&self, text: String, outcome_is_unknown: bool) -> Self {
        Self {
            kind: self.kind,
            detail: Some(Arc::new(Detail {
                text,
                outcome_is_unknown,
            })),
        }
    }

    pub(crate) fn system(doing: &str, cause: io::Error) -> Self {
        let remedy = match cause.raw_os_error() {
            Some(libc::EMFILE) => "; raise the limit with \"ulimit -n\"",
            _ => "",
        };
        Self::new(
            ErrorKind::System,
            format!("cannot {doing}: {cause}{remedy}"),
        )
    }

    /// Adds to the sentence.
    pub(crate) fn because(self, detail: impl fmt::Display) -> Self {
        self.with(
            format!("{}: {detail}", self.sentence()),
            self.outcome_is_unknown(),
        )
    }

    pub(crate) fn started(self, outcome_is_unknown: bool) -> Self {
        if outcome_is_unknown == self.outcome_is_unknown() {
            return self;
        }
        self.with(self.sentence().into(), outcome_is_unknown)
    }

    /// What went wrong.
    #[inline]
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the failed work may have had some or all of its effect. If not, it had none.
    pub fn outcome_is_unknown(&self) -> bool {
        self.detail.as_ref().is_some_and(|it| it.outcome_is_unknown)
    }

    fn sentence(&self) -> &str {
        self.detail
            .as_ref()
            .map_or(self.kind.summary(), |it| &it.text)
    }
}

impl From<ErrorKind> for Error {
    #[inline]
    fn from(kind: ErrorKind) -> Self {
        Self { kind, detail: None }
    }
}

#[doc(hidden)]
impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::from(match fault {
            Fault::BadKey => ErrorKind::BadKey,
            Fault::OutOfBounds => ErrorKind::OutOfBounds,
            Fault::Denied => ErrorKind::Denied,
            Fault::Misaligned => ErrorKind::Misaligned,
            Fault::Cancelled => ErrorKind::Cancelled,
            Fault::PeerLost => ErrorKind::PeerLost,
            Fault::Transport => ErrorKind::Transport,
            Fault::Unsupported => ErrorKind::Unsupported,
            Fault::Inaccessible => ErrorKind::Inaccessible,
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.sentence())?;
        if self.outcome_is_unknown() {
            f.write_str(" (the work may have had some or all of its effect)")?;
        }
        Ok(())
    }
}

/// Readable, since this is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}
