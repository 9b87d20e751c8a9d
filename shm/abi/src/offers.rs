//! Words in shared memory that say which offers of large messages still stand, so that a
//! withdrawal is seen at once, and settles its race with the receiver whoever is paused.
//!
//! An offer is known by its *ticket*, which is never 0 and never used twice. The ticket's low bits
//! choose its word, and the word holds the ticket for as long as the offer stands.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

/// The words for the offers that travel in one ring.
#[derive(Debug)]
#[repr(C)]
pub struct OfferWords([AtomicU64; Self::COUNT]);

impl OfferWords {
    /// How many offers can have a ticket at once.
    pub const COUNT: usize = 4096;

    fn word(&self, ticket: u64) -> &AtomicU64 {
        &self.0[ticket as usize % Self::COUNT]
    }

    /// Makes an offer stand. Its word must be free.
    pub fn open(&self, ticket: u64) {
        self.word(ticket).store(ticket, Release);
    }

    /// Ends an offer, and says whether it stood. Of a sender that withdraws it and a receiver that
    /// has read it, only the first succeeds.
    pub fn settle(&self, ticket: u64) -> bool {
        self.replace(ticket, 0)
    }

    /// Ends an offer whose sender is leaving. It cannot be settled, and is not taken for withdrawn.
    pub fn abandon(&self, ticket: u64) {
        self.replace(ticket, !ticket);
    }

    fn replace(&self, ticket: u64, new: u64) -> bool {
        let word = self.word(ticket);
        word.compare_exchange(ticket, new, AcqRel, Acquire).is_ok()
    }

    /// For the receiver of an offer that it has not settled.
    pub fn is_withdrawn(&self, ticket: u64) -> bool {
        ticket != 0 && ![ticket, !ticket].contains(&self.word(ticket).load(Acquire))
    }
}
