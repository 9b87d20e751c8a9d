//! The ring through which other cores hand a core the packets for its routes.

use std::sync::Arc;

use corelane::View;
use corelane::abi::poller::Poller;
use corelane::abi::ring::{Class, Consumer, Cursors, Label, Producer, Ring, Unit};
use corelane::abi::wake::{Barrier, WakeFlag};
use corelane_drivers::transport::RouteId;

use super::switch::Switch;

const UNITS: usize = 8192;

struct Memory {
    units: Box<[Unit]>,
    cursors: Cursors,
    flag: WakeFlag,
}

/// The writing end, which all cores share.
pub(super) struct Slot {
    ring: Producer,
    memory: Arc<Memory>,
    poller: Arc<Poller>,
}

/// The reading end.
pub(crate) struct Inbox {
    ring: Consumer,
    memory: Arc<Memory>,
}

impl Slot {
    #[inline]
    pub fn push(&self, label: Label, payload: View<'_>) -> bool {
        self.ring.push::<true>(Class::Control, label, payload)
    }

    /// Follows a turn's pushes. One fence a turn is cheap enough here.
    pub fn wake(&self) {
        if self.memory.flag.must_wake(Barrier::Fence) {
            self.poller.wake();
        }
    }
}

impl Inbox {
    pub(super) fn new(poller: Arc<Poller>) -> (Slot, Self) {
        let memory = Arc::new(Memory {
            units: (0..UNITS).map(|_| Unit::default()).collect(),
            cursors: Cursors::default(),
            flag: WakeFlag::default(),
        });
        // SAFETY: each end keeps `memory` alive for as long as its ring.
        let ring = unsafe { Ring::new(&memory.units, &memory.cursors) };
        let slot = Slot {
            ring: Producer::new(ring),
            memory: Arc::clone(&memory),
            poller,
        };
        (
            slot,
            Self {
                ring: Consumer::new(ring),
                memory,
            },
        )
    }

    /// Delivers up to a ringful, and says whether there was anything.
    #[inline]
    pub(super) fn empty_into(&mut self, switch: &mut Switch) -> bool {
        if !self.ring.is_ready() {
            return false;
        }
        for _ in 0..UNITS {
            let Ok(Some(record)) = self.ring.peek() else {
                break;
            };
            let Label { kind, route, word } = record.label;
            switch.arrive(RouteId(route), kind, word, record.payload);
            self.ring.advance();
        }
        self.ring.release();
        true
    }

    pub(super) fn arm(&self) {
        self.memory.flag.arm();
    }

    pub(super) fn is_empty_after_arming(&self) -> bool {
        Barrier::Fence.before_sleep();
        !self.ring.is_ready()
    }

    pub(super) fn disarm(&self) {
        self.memory.flag.disarm();
    }
}
