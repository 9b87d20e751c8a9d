//! The completion queues that one core's wires and rails share, and when each is polled.

#![forbid(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};

use super::SharedQueue;
use super::worker::WorkerQueue;

/// Set in the epoll data of a queue, whose other bits are its address.
const IS_QUEUE: u64 = 1 << 63;
/// A rail that is waited for polls its own queue. One is polled in so many turns even so, to
/// replace the receives that marks have used.
const RAIL_PERIOD: u32 = 64;

struct Entry {
    queue: Arc<dyn SharedQueue>,
    is_armed: bool,
}

fn key(queue: &Arc<dyn SharedQueue>) -> u64 {
    IS_QUEUE | Arc::as_ptr(queue).addr() as u64
}

#[derive(Default)]
pub(super) struct SharedQueues {
    of_wires: Vec<Entry>,
    of_rails: Vec<Entry>,
}

impl SharedQueues {
    fn all(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.of_wires.iter_mut().chain(&mut self.of_rails)
    }

    pub fn is_empty(&self) -> bool {
        self.of_wires.is_empty() && self.of_rails.is_empty()
    }

    pub fn add(
        &mut self,
        epoll: &OwnedFd,
        queue: Arc<dyn SharedQueue>,
        has_wires: bool,
    ) -> rustix::io::Result<()> {
        if self.all().any(|known| Arc::ptr_eq(&known.queue, &queue)) {
            return Ok(());
        }
        let (data, flags) = (key(&queue), EventFlags::IN | EventFlags::ET);
        epoll::add(epoll, queue.descriptor(), EventData::new_u64(data), flags)?;
        let list = match has_wires {
            true => &mut self.of_wires,
            false => &mut self.of_rails,
        };
        let is_armed = false;
        list.push(Entry { queue, is_armed });
        Ok(())
    }

    /// Returns whether the epoll event with this `data` was a queue's.
    pub fn take_wake_up(&mut self, data: u64) -> bool {
        let woken = self.all().filter(|entry| key(&entry.queue) == data);
        woken.for_each(|entry| entry.is_armed = false);
        data & IS_QUEUE != 0
    }

    /// Adds the tags of the wires that have news in this `turn`.
    #[inline]
    pub fn poll(&self, turn: u32, tags: &mut Vec<u64>) {
        (self.of_wires.iter()).for_each(|entry| entry.queue.poll(tags));
        if turn.is_multiple_of(RAIL_PERIOD) && !self.of_rails.is_empty() {
            let next = (turn / RAIL_PERIOD) as usize % self.of_rails.len();
            self.of_rails[next].queue.poll(tags);
        }
    }

    /// Asks for the wake-ups that have been used, and adds the tags of the wires with earlier news.
    pub fn arm(&mut self, tags: &mut Vec<u64>) {
        for entry in self.all() {
            if !std::mem::replace(&mut entry.is_armed, true) {
                entry.queue.arm();
            }
            entry.queue.poll(tags);
        }
    }

    /// Has the queues that no link uses any more destroyed.
    pub fn prune(&mut self, epoll: &OwnedFd, worker: &WorkerQueue) {
        for list in [&mut self.of_wires, &mut self.of_rails] {
            for entry in list.extract_if(.., |entry| Arc::strong_count(&entry.queue) == 1) {
                // Fails only for one that is not in the set.
                let _ = epoll::delete(epoll, entry.queue.descriptor());
                worker.push(move |_| drop(entry));
            }
        }
    }
}
