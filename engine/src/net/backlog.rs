//! Counts a connection's control messages each way, and keeps those sent until they are confirmed,
//! so that a new socket can carry on where a broken one stopped.

use std::collections::VecDeque;

use super::channel::{Kind, Letter};
use super::error::Failure;

const MOST_BYTES: usize = 64 << 20;
/// Arrivals are confirmed with each heartbeat, and sooner once there are this many.
const CONFIRM_AFTER: u64 = 32;

#[derive(Default)]
pub(super) struct Backlog {
    kept: VecDeque<(Kind, Letter)>,
    kept_bytes: usize,
    /// How many messages came before the first that is kept.
    confirmed: u64,
    arrived: u64,
    told: u64,
}

impl Backlog {
    pub fn keep(&mut self, kind: Kind, letter: &Letter) -> Result<(), Failure> {
        self.kept_bytes += letter.0.len();
        self.kept.push_back((kind, letter.clone()));
        match self.kept_bytes <= MOST_BYTES {
            true => Ok(()),
            false => Err(Failure::passing("it has stopped reading")),
        }
    }

    pub fn kept(&self) -> impl Iterator<Item = &(Kind, Letter)> {
        self.kept.iter()
    }

    /// Lets go of the messages that the other end's receipt covers.
    pub fn confirm(&mut self, receipt: &Letter) -> Result<(), Failure> {
        let count: u64 = receipt.expect()?;
        let news = (count.checked_sub(self.confirmed))
            .filter(|&news| news <= self.kept.len() as u64)
            .ok_or_else(|| Failure::lasting("it confirmed messages that were not sent"))?;
        for (_, letter) in self.kept.drain(..news as usize) {
            self.kept_bytes -= letter.0.len();
        }
        self.confirmed = count;
        self.kept.shrink_to(2 * self.kept.len());
        Ok(())
    }

    /// Counts an arrival. Returns whether a receipt is due.
    pub fn count_arrival(&mut self) -> bool {
        self.arrived += 1;
        self.arrived - self.told >= CONFIRM_AFTER
    }

    /// What a heartbeat or a `Resume` holds.
    pub fn receipt(&mut self) -> Letter {
        self.told = self.arrived;
        Letter::new(&self.arrived)
    }
}
