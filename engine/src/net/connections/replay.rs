//! Counts a connection's control messages each way, and keeps those sent until they are confirmed,
//! so that a new socket can carry on where a broken one stopped.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use crate::net::channel::{Channel, Kind, Message};
use crate::net::error::Failure;

/// Arrivals are confirmed with each heartbeat, and sooner once there are this many.
const CONFIRM_AFTER: u64 = 32;

#[derive(Default)]
pub(super) struct ReplayLog {
    kept: VecDeque<(Kind, Message)>,
    kept_bytes: Arc<AtomicUsize>,
    /// How many messages came before the first that is kept.
    confirmed: u64,
    arrived: u64,
    /// How many of the next arrivals have come before, on an earlier socket.
    repeats: u64,
    /// What the last receipt said.
    told: u64,
}

impl ReplayLog {
    pub fn keep(&mut self, kind: Kind, mut message: Message) -> Result<(), Failure> {
        message.charge(&self.kept_bytes)?;
        self.kept.push_back((kind, message));
        Ok(())
    }

    /// Lets go of the first `count` messages ever sent.
    pub fn confirm(&mut self, count: u64) -> Result<(), Failure> {
        let news = (count.checked_sub(self.confirmed))
            .filter(|&news| news <= self.kept.len() as u64)
            .ok_or_else(|| Failure::lasting("it confirmed messages that were not sent"))?;
        self.kept.drain(..news as usize);
        self.kept.shrink_to(2 * self.kept.len());
        self.confirmed = count;
        Ok(())
    }

    /// Sends all that is unconfirmed again, on a new socket.
    pub fn replay(&self, channel: &mut Channel) -> Result<(), Failure> {
        channel.queue(Kind::Resume, &Message::new(&self.confirmed))?;
        (self.kept.iter()).try_for_each(|(kind, message)| channel.queue(*kind, message))
    }

    /// The other end replays all but its first `count` messages.
    pub fn expect_replay(&mut self, count: u64) -> Result<(), Failure> {
        let gap = || Failure::lasting("it resumed beyond the messages that have arrived");
        self.repeats = self.arrived.checked_sub(count).ok_or_else(gap)?;
        Ok(())
    }

    /// Counts an arrival, and says whether it is new.
    pub fn is_new_arrival(&mut self) -> bool {
        let is_new = self.repeats == 0;
        self.repeats = self.repeats.saturating_sub(1);
        self.arrived += u64::from(is_new);
        is_new
    }

    pub fn is_receipt_due(&self) -> bool {
        self.arrived - self.told >= CONFIRM_AFTER
    }

    /// What a heartbeat holds.
    pub fn receipt(&mut self) -> Message {
        self.told = self.arrived;
        Message::new(&self.arrived)
    }
}
