//! Turning an inline engine's core between the application's polls.
//!
//! A send only queues for the core, and an MPI program may compute for an hour after one. So a send
//! turns the core, unless it is part of a burst, whose messages should share a system call. A thread
//! sends what a burst leaves behind, and answers other hosts while the application is away.

#![forbid(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use corelane::abi::inline::InlineCore;

/// Sends to one peer are a burst until this long after the turn that the first one took.
const BURST: Duration = Duration::from_micros(20);
/// The least and the most time between the thread's turns.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(32)];
const NOBODY: u64 = u64::MAX;

pub struct StandIn {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    epoch: Instant,
    /// Whom the burst is for, and when it ends, in nanoseconds since `epoch`.
    burst: (AtomicU64, AtomicU64),
}

struct Shared {
    core: Arc<dyn InlineCore>,
    /// Whether a send has been left for a later turn since the thread last looked.
    has_burst: AtomicBool,
    is_stopping: AtomicBool,
    is_dozing: AtomicBool,
}

impl StandIn {
    pub fn start(core: Arc<dyn InlineCore>) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            core,
            has_burst: false.into(),
            is_stopping: false.into(),
            is_dozing: false.into(),
        });
        let (theirs, thread) = (Arc::clone(&shared), thread::Builder::new());
        Ok(Self {
            thread: Some(
                thread
                    .name("corelane-turn".into())
                    .spawn(move || theirs.run())?,
            ),
            shared,
            epoch: Instant::now(),
            burst: (NOBODY.into(), 0.into()),
        })
    }

    /// Follows a send to `addr` that was given to the core.
    pub fn note_send(&self, addr: u64) {
        let (shared, (recipient, end)) = (&*self.shared, &self.burst);
        if recipient.load(Relaxed) != addr
            || self.epoch.elapsed().as_nanos() as u64 > end.load(Relaxed)
        {
            self.turn();
            recipient.store(addr, Relaxed);
            end.store((self.epoch.elapsed() + BURST).as_nanos() as u64, Relaxed);
        } else if !shared.has_burst.load(Relaxed) {
            shared.has_burst.store(true, SeqCst);
            if shared.is_dozing.load(SeqCst) {
                self.wake();
            }
        }
    }

    /// A poll takes a turn, and so ends a burst.
    #[inline(always)]
    pub fn note_poll(&self) {
        self.burst.0.store(NOBODY, Relaxed);
    }

    pub fn turn(&self) {
        self.shared.core.turn();
    }

    fn wake(&self) {
        self.thread.iter().for_each(|it| it.thread().unpark());
    }
}

impl Shared {
    fn run(&self) {
        let mut pause = PAUSES[0];
        while !self.is_stopping.load(SeqCst) {
            let has_burst = self.has_burst.swap(false, SeqCst);
            let has_worked = self.core.turn();
            pause = if has_burst || has_worked {
                PAUSES[0]
            } else {
                PAUSES[1].min(2 * pause)
            };
            self.is_dozing.store(pause > PAUSES[0], SeqCst);
            thread::park_timeout(if self.has_burst.load(SeqCst) {
                PAUSES[0]
            } else {
                pause
            });
        }
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, SeqCst);
        self.wake();
        self.thread.take().map(JoinHandle::join);
    }
}
