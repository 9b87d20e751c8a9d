//! News from the service thread to a lane.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};

use crossbeam_queue::SegQueue;

use super::{Membership, Neighbour};
use crate::Error;
use crate::abi::address::Address;
use crate::abi::control::Introduction;
use crate::abi::duplex::{Inlet, Outlet};
use crate::abi::poller::Poller;

pub(crate) enum Mail {
    /// The rings to a core, and how much one-sided work it takes at once.
    Engine {
        outlet: Outlet,
        inlet: Inlet,
        in_flight: usize,
    },
    /// The engine is gone, and so are its NIC queues.
    EngineLost(Error),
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
}

pub(crate) struct Mailbox {
    has_mail: AtomicBool,
    mail: SegQueue<Mail>,
    /// What the lane sleeps on.
    pub poller: Arc<Poller>,
}

impl Mailbox {
    pub fn new(poller: Arc<Poller>) -> Self {
        Self {
            has_mail: false.into(),
            mail: SegQueue::new(),
            poller,
        }
    }

    pub fn post(&self, mail: Mail) {
        self.mail.push(mail);
        self.has_mail.store(true, Release);
        self.poller.wake();
    }

    #[inline(always)]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Relaxed)
    }

    /// The next mail. Call it until there is none.
    pub fn take(&self) -> Option<Mail> {
        self.has_mail.swap(false, AcqRel);
        self.mail.pop()
    }
}
