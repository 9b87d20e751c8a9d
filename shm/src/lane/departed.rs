//! The bound on the messages that lost peers have left in a lane.
//!
//! Each was sent within its own link's bounds, and may have been vouched for, so none can be dropped.
//! Instead, while there are too many, the engine has new peers wait until the lane dials them.

#![forbid(unsafe_code)]

use std::time::Duration;

use super::link::Life;
use super::matching::STALL;
use super::worker::Worker;
use crate::abi::clock::Moment;
use crate::abi::record::MOST_UNREAD;
use crate::{Error, ErrorKind};

/// What a lost peer counts for besides its messages: its link, names and queues.
const LINK_BYTES: usize = 4 << 10;

pub(super) struct Departed {
    bytes: usize,
    /// From [`MOST_UNREAD`] until half of that is gone.
    is_full: bool,
    /// As a link's.
    stalls_at: Moment,
}

impl Default for Departed {
    fn default() -> Self {
        Self {
            bytes: 0,
            is_full: false,
            stalls_at: Moment::NEVER,
        }
    }
}

impl Worker {
    /// Follows a link's loss, and each change to its store after that.
    #[inline]
    pub fn count_if_departed(&mut self, index: usize) {
        if matches!(self.link(index).life, Life::Lost) {
            self.count_departed(index);
        }
    }

    #[cold]
    fn count_departed(&mut self, index: usize) {
        let link = self.link(index);
        let bytes = link.store.bytes() + usize::from(!link.store.is_empty()) * LINK_BYTES;
        let before = std::mem::replace(&mut link.left_behind, bytes);
        let departed = &mut self.departed;
        departed.bytes = departed.bytes + bytes - before;
        if bytes < before {
            departed.stalls_at = Moment::NEVER;
        }
        let is_full = departed.bytes > MOST_UNREAD >> u8::from(departed.is_full);
        if std::mem::replace(&mut departed.is_full, is_full) != is_full {
            self.full_stores = self.full_stores + usize::from(is_full) - usize::from(!is_full);
            self.context.report_fullness(self.number, is_full);
            self.set_alarm(Moment::after(Duration::ZERO));
        }
    }

    /// As [`Worker::stall`], for a receive that a peer which is kept waiting could satisfy.
    pub fn stall_for_departed(&mut self) -> Option<Error> {
        let departed = &mut self.departed;
        if !departed.is_full {
            return None;
        }
        departed.stalls_at = departed.stalls_at.min(Moment::after(STALL));
        if departed.stalls_at > Moment::now() {
            self.alarm = self.alarm.min(departed.stalls_at);
            return None;
        }
        let mut stocked = self.stocked.iter().flat_map(|&index| &self.links[index]);
        let link = stocked.find(|link| link.left_behind > 0)?;
        let (address, tag) = (link.peer.address(), link.store.get(0).header.tag);
        let why = format!(
            "new peers are held back by {} MiB of messages from peers that have gone, which no \
             receive has matched, such as one from {address} with tag {tag:#x}; receive those first",
            departed.bytes >> 20
        );
        Some(Error::new(ErrorKind::StoreFull, why))
    }
}
