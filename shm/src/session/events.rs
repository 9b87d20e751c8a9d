//! News from the service thread to a lane.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};

use crossbeam_queue::SegQueue;

use super::{Membership, Neighbour};
use crate::abi::address::Address;
use crate::abi::control::Introduction;
use crate::abi::duplex::{Inlet, Outlet};
use crate::abi::poller::Poller;
use crate::{Error, Peer};

pub(crate) enum Event {
    /// The rings to a core, and how much one-sided work it takes at once.
    Engine {
        outlet: Outlet,
        inlet: Inlet,
        in_flight: usize,
    },
    /// The engine is gone, and so are its NIC queues.
    EngineLost(Error),
    /// The engine wants the lane's account.
    WhatWaits,
    /// A direct link.
    Joined(Introduction, Outlet, Inlet, Membership),
    /// The answer to a dial that found nobody.
    Absent {
        address: Address,
        reason: String,
        retry: bool,
    },
    /// The other end of a direct link is gone.
    Parted(Arc<Neighbour>),
    /// The claim on this peer's message with this number has been dropped.
    Unclaimed(Peer, u64),
    /// The work on this region must stop. The flag is set once it has.
    Deregistered(u128, Option<Arc<AtomicBool>>),
}

pub(crate) struct EventQueue {
    has_events: AtomicBool,
    queue: SegQueue<Event>,
    /// What the lane sleeps on.
    pub poller: Arc<Poller>,
}

impl EventQueue {
    pub fn new(poller: Arc<Poller>) -> Self {
        Self {
            has_events: false.into(),
            queue: SegQueue::new(),
            poller,
        }
    }

    pub fn post(&self, event: Event) {
        self.queue.push(event);
        self.has_events.store(true, Release);
        self.poller.wake();
    }

    #[inline(always)]
    pub fn has_events(&self) -> bool {
        self.has_events.load(Relaxed)
    }

    /// The next event. Call it until there is none.
    pub fn take(&self) -> Option<Event> {
        self.has_events.swap(false, AcqRel);
        self.queue.pop()
    }
}

/// For GPU work that the lane waits for.
impl std::task::Wake for EventQueue {
    fn wake(self: Arc<Self>) {
        self.poller.wake();
    }
}
