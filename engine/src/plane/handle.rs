//! What the cores and the control thread share.

#![forbid(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use corelane::abi::poller::Poller;
use corelane_drivers::protocol::Count;
use corelane_drivers::transport::RouteId;
use crossbeam_queue::SegQueue;

use super::inbox::{Inbox, Slot};
use super::latency::Latencies;
use super::{Budget, ClientId, Command, Directory, Drain, Report};

/// Names a lane within an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Default)]
pub(crate) struct LaneKey {
    pub client: ClientId,
    pub lane: u32,
}

pub(crate) struct Shared {
    pub cores: Vec<Arc<Handle>>,
    pub directory: Directory,
    pub budget: Arc<Budget>,
    /// The most bytes of one transfer that a turn copies.
    pub slice: u64,
    /// The most operations that one lane may have with its core.
    pub in_flight: usize,
    /// Hands a report to the control thread, without blocking.
    pub report: Box<dyn Fn(Report) + Send + Sync>,
}

/// What one lane, or all of a core's, have given the core. Written by the core alone.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(crate) struct Traffic {
    pub packets: Count,
    /// Reads, writes, atomics and flushes.
    pub transfers: Count,
    /// Of the packets, reads and writes.
    pub bytes: Count,
    /// The bytes that wait for room in a lane's ring.
    pub backlog: std::sync::atomic::AtomicUsize,
}

/// Written by the core alone, on cache lines of their own.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    pub traffic: Traffic,
    /// Bytes copied between two clients of this engine.
    pub bytes_copied: Count,
    pub sleeps: Count,
    pub latencies: Latencies,
}

/// The way to one core from other threads.
pub(crate) struct Handle {
    commands: SegQueue<Command>,
    has_commands: AtomicBool,
    /// Routes that packets may already be on their way to. They have a queue of their own, which
    /// the core can read in the middle of a turn.
    pub(super) new_routes: SegQueue<RouteId>,
    pub(super) slot: Slot,
    pub(super) poller: Arc<Poller>,
    quiet_at: AtomicU32,
    pub counters: Counters,
}

impl Handle {
    /// A handle, and the reading end that goes to its core.
    pub fn new() -> io::Result<(Arc<Self>, Inbox)> {
        let poller = Arc::new(Poller::new()?);
        let (slot, inbox) = Inbox::new(Arc::clone(&poller));
        let handle = Self {
            commands: SegQueue::new(),
            has_commands: false.into(),
            new_routes: SegQueue::new(),
            slot,
            poller,
            quiet_at: 0.into(),
            counters: Counters::default(),
        };
        Ok((Arc::new(handle), inbox))
    }

    pub fn command(&self, command: Command) {
        self.commands.push(command);
        self.has_commands.store(true, Release);
        self.poller.wake();
    }

    /// Has the core keep a new route's packets until it is connected or closed.
    pub fn expect(&self, route: RouteId) {
        self.new_routes.push(route);
    }

    #[inline]
    pub(super) fn has_commands(&self) -> bool {
        self.has_commands.load(Acquire)
    }

    /// The next command. Call it until there is none.
    pub(super) fn next_command(&self) -> Option<Command> {
        self.has_commands.swap(false, AcqRel);
        self.commands.pop()
    }

    pub(super) fn report_quiet(&self, drain: Drain) {
        self.quiet_at.store(drain as u32, Release);
    }

    /// Whether the core has been without work since it was given [`Command::Drain`] with `drain`.
    pub fn is_quiet(&self, drain: Drain) -> bool {
        self.quiet_at.load(Acquire) == drain as u32
    }
}
