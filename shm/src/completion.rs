//! What a post returns, and what its operation ends with.

#![forbid(unsafe_code)]

use crate::{Buffer, Error, ErrorKind, Peer};

/// Names an operation within its lane. Ids are never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OpId(pub(crate) u64);

impl From<OpId> for u64 {
    fn from(id: OpId) -> Self {
        id.0
    }
}

impl From<u64> for OpId {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

/// The end of an operation. Every accepted operation has exactly one, and after it nothing writes
/// to the operation's local memory or delivers what it reads there.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// What the post returned.
    pub id: OpId,
    /// What was given to [`Op::context`](crate::Op::context), or 0.
    pub context: u64,
    /// Whether the operation succeeded.
    pub result: Result<(), Error>,
    /// For a receive that met a message, its sender.
    pub peer: Option<Peer>,
    /// For a receive that met a message, its tag.
    pub tag: u64,
    /// For a receive that met a message, its length, even if it did not fit.
    pub len: usize,
    /// For a receive that met a message, its place among its sender's; for [`Lane::unreceive`](crate::Lane::unreceive).
    #[doc(hidden)]
    pub arrival: u64,
    /// For an atomic, the word's previous value.
    pub value: u64,
    /// The buffer that a send or a receive was given.
    pub buffer: Option<Buffer>,
}

impl Completion {
    #[inline]
    pub(crate) fn new(id: OpId, context: u64, result: Result<(), Error>) -> Self {
        Self {
            id,
            context,
            result,
            peer: None,
            tag: 0,
            len: 0,
            arrival: 0,
            value: 0,
            buffer: None,
        }
    }
}

/// A post was not accepted: the lane has too many operations in flight, or too many sends wait for
/// that peer. Take some completions and post again.
#[derive(Debug, thiserror::Error)]
#[error("the operation would block; take some completions, and post it again")]
#[non_exhaustive]
pub struct WouldBlock {
    /// The buffer that the operation was given.
    pub buffer: Option<Buffer>,
}

impl From<WouldBlock> for Error {
    fn from(_: WouldBlock) -> Self {
        ErrorKind::WouldBlock.into()
    }
}
