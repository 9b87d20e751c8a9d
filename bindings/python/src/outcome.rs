//! How an operation ended. A failure that nobody looks at is logged.

#![forbid(unsafe_code)]

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use corelane::{Buffer, Completion, Error, Peer};

use crate::errors::{in_destructor, warn};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Send,
    Recv,
    Discard,
    Read,
    Write,
    Atomic,
    Flush,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Send => "a send",
            Self::Recv => "a receive",
            Self::Discard => "a discard",
            Self::Read => "a read",
            Self::Write => "a write",
            Self::Atomic => "an atomic",
            Self::Flush => "a flush",
        }
    }
}

/// What is kept of a completion.
pub struct Ended {
    pub result: Result<(), Error>,
    pub peer: Option<Peer>,
    pub tag: u64,
    pub arrival: u64,
    pub len: usize,
    pub value: u64,
    pub data: Option<Vec<u8>>,
}

/// Shared by an operation and, while that is in flight, its lane.
pub struct Outcome {
    pub kind: Kind,
    ended: OnceLock<Ended>,
    is_logged: AtomicBool,
}

impl Outcome {
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            ended: OnceLock::new(),
            is_logged: (kind != Kind::Discard).into(),
        }
    }

    pub fn get(&self) -> Option<&Ended> {
        self.ended.get()
    }

    pub fn settle(&self, completion: Completion) {
        self.ended.get_or_init(|| Ended {
            result: completion.result,
            peer: completion.peer,
            tag: completion.tag,
            arrival: completion.arrival,
            len: completion.len,
            value: completion.value,
            data: completion.buffer.and_then(Buffer::into_vec),
        });
    }

    /// The application has been told of a failure, or has said that it does not care.
    pub fn never_log(&self) {
        self.is_logged.store(false, Relaxed);
    }

    /// Whether closing the lane now would lose work without a word.
    pub fn would_be_missed(&self) -> bool {
        self.kind != Kind::Recv && self.is_logged.load(Relaxed)
    }
}

impl Drop for Outcome {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.get().map(|ended| &ended.result)
            && self.is_logged.load(Relaxed)
        {
            let text = format!(
                "{} that nobody waited for failed: {error}",
                self.kind.name()
            );
            in_destructor(|py| warn(py, text));
        }
    }
}
