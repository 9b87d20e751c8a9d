//! A message that has been looked at, or set aside, before it is received.

#![forbid(unsafe_code)]

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::Peer;
use crate::abi::fork::Birthplace;
use crate::session::{Event, EventQueue};

/// What is known of a message before it is received.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Envelope {
    /// Who sent it.
    pub peer: Peer,
    /// Its tag.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
}

/// A message that only [`Op::recv_claimed`](crate::Op::recv_claimed) or
/// [`Op::discard_claimed`](crate::Op::discard_claimed) can take. If the claim is dropped unused, or
/// its receive is stopped, the message is for any receive again.
pub struct Claim {
    pub(crate) envelope: Envelope,
    /// The message's place among its sender's.
    pub(crate) arrival: u64,
    /// Whether an operation has taken the claim over.
    pub(crate) is_used: AtomicBool,
    pub(crate) events: Arc<EventQueue>,
    pub(crate) birthplace: Birthplace,
}

impl Deref for Claim {
    type Target = Envelope;

    fn deref(&self) -> &Envelope {
        &self.envelope
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.is_used.load(Relaxed) && !self.birthplace.is_forked() {
            self.events
                .post(Event::Unclaimed(self.peer.clone(), self.arrival));
        }
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.envelope).finish()
    }
}
