//! Counts a send queue's room, and decides which bursts ask for a completion.

#![forbid(unsafe_code)]

use super::queue::{Signal, Ticket};

/// The counters of a send queue, in whatever unit its back end fills it by.
#[derive(Debug)]
pub(super) struct Window {
    /// Where the next request goes.
    pub head: u16,
    /// Where the newest request went.
    pub newest: u16,
    /// The head at the last doorbell.
    pub rung: u16,
    /// The head at the last doorbell that asked for a completion.
    signalled: u16,
    /// The head may advance this far.
    limit: u16,
    size: u16,
}

impl Window {
    pub fn new(size: u16) -> Self {
        Self {
            head: 0,
            newest: 0,
            rung: 0,
            signalled: 0,
            limit: size,
            size,
        }
    }

    #[inline(always)]
    pub fn free(&self) -> u16 {
        self.limit.wrapping_sub(self.head)
    }

    #[inline(always)]
    pub fn advance(&mut self, units: u16) -> Ticket {
        debug_assert!(units <= self.free(), "posted to a full send queue");
        self.newest = self.head;
        self.head = self.head.wrapping_add(units);
        Ticket(self.newest)
    }

    /// Ends a burst, and says whether its last request must ask for a completion. Less than a
    /// quarter of the queue ever waits for none, so room always comes back.
    #[inline(always)]
    pub fn close_burst(&mut self, signal: Signal) -> bool {
        self.rung = self.head;
        let wanted =
            signal == Signal::Now || self.head.wrapping_sub(self.signalled) >= self.size / 4;
        if wanted {
            self.signalled = self.head;
        }
        wanted
    }

    /// Frees all before the request, and its first unit. Any other units come back with the next
    /// completion, which saves recording each request's length.
    #[inline(always)]
    pub fn retire(&mut self, ticket: Ticket) {
        self.limit = ticket.0.wrapping_add(1).wrapping_add(self.size);
    }
}
