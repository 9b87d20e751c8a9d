//! A rail: the protocol's one-sided work on one queue pair.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::endpoint::RailEndpoint;
use super::queues::{Port, Queues};
use crate::protocol::{
    Ends, Link, LinkError, MAX_MARKS, MAX_PULLS, MAX_REQUEST, Mark, NicAddress, Progress, Rail,
    Work,
};
use crate::rdma::{
    Backend, Buffer, CompletionQueue, Depths, Event, Fault, Local, Lookups, Payload, QueuePair,
    Remote, RemoteAccess, Request, SetupError, Signal,
};
use crate::transport::{Atomic, Direction, Piece};

/// With 4 KiB pages this is 2 MiB in flight: four round trips of 10 µs at 400 Gbit/s.
const DEPTH: u16 = 512;
const RECEIVES: u32 = MAX_MARKS + MAX_PULLS;
const WORD: usize = size_of::<u64>();

pub(super) struct RcRail<B: Backend> {
    // Declared first, so that the NIC has stopped before `results` goes.
    queues: Queues<B>,
    /// A ring of `DEPTH` words for what atomics fetch.
    results: Buffer,
    atomics_posted: u16,
    atomics_fetched: u16,
    has_atomics: bool,
}

impl<B: Backend> RcRail<B> {
    pub fn new(backend: &B, port: &Port) -> Result<Self, SetupError> {
        let limits = port.facts.limits;
        port.require(
            limits.max_message as usize >= MAX_REQUEST,
            "its longest message is under 128 KiB",
        )?;
        port.require(
            limits.max_reads_out > 0 && limits.max_reads_in > 0,
            "it does no RDMA reads",
        )?;
        port.require(
            limits.max_queue_depth >= RECEIVES,
            "its queues are too short",
        )?;
        let results = Buffer::new(
            &port.nic.device,
            usize::from(DEPTH) * WORD,
            RemoteAccess::NONE,
        )?;
        let queues = Queues::new(
            backend,
            port,
            Depths {
                send: DEPTH,
                receive: RECEIVES as u16,
            },
        )?;
        let mut rail = Self {
            queues,
            results,
            atomics_posted: 0,
            atomics_fetched: 0,
            has_atomics: limits.atomics,
        };
        rail.await_marks(RECEIVES);
        Ok(rail)
    }

    pub fn port(&self) -> &Port {
        &self.queues.port
    }

    pub fn endpoint(&self) -> RailEndpoint {
        RailEndpoint {
            place: self.queues.place(),
            atomics: self.has_atomics,
        }
    }

    pub fn connect(&mut self, remote: &RailEndpoint, patience: Duration) -> Result<(), SetupError> {
        if remote.place.pair.reads_in == 0 {
            return Err(SetupError::BadEndpoint("a rail serves no reads"));
        }
        self.has_atomics &= remote.atomics;
        self.queues.connect(Lookups::Two, &remote.place, patience)
    }

    fn await_marks(&mut self, count: u32) {
        for _ in 0..count {
            // SAFETY: each receive fills the empty queue or replaces a used one, and has no buffer.
            unsafe { self.queues.pair.post_receive(Local::default()) };
        }
        let outcome = self.queues.pair.ring_receives();
        self.queues.note(outcome);
    }

    #[inline]
    fn next_result(&mut self) -> Local {
        self.results
            .registration()
            .local(next_word(&mut self.atomics_posted), WORD as u32)
    }
}

/// The offset of the word that `counter` stands at, which then moves on.
#[inline]
fn next_word(counter: &mut u16) -> usize {
    let offset = usize::from(*counter % DEPTH) * WORD;
    *counter = counter.wrapping_add(1);
    offset
}

/// # Safety
/// The run must have from 1 to [`MAX_REQUEST`] bytes.
#[inline(always)]
unsafe fn locate(ends: Ends, run: &Piece) -> (Local, Remote) {
    let len = run.len as u32;
    // SAFETY: the caller's promise. It spares each post the case of a request without data.
    unsafe { std::hint::assert_unchecked(len != 0) };
    let local = Local {
        address: ends.local.address.wrapping_add(run.local),
        len,
        key: ends.local.key,
    };
    (local, remote(ends.remote, run.remote))
}

#[inline(always)]
fn remote(start: NicAddress, offset: u64) -> Remote {
    Remote {
        address: start.address.wrapping_add(offset),
        key: start.key,
    }
}

impl<B: Backend> Link for RcRail<B> {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.queues.completions.descriptor()
    }

    fn arm(&mut self) -> Result<(), LinkError> {
        self.queues.arm();
        self.queues.health()
    }

    fn check(&mut self, period: Duration) -> Result<bool, LinkError> {
        self.queues.check(period)
    }
}

impl<B: Backend> Rail for RcRail<B> {
    fn room(&self) -> usize {
        self.queues.pair.room()
    }

    fn largest_window(&self) -> u64 {
        MAX_PULLS as u64 * MAX_REQUEST as u64
    }

    fn has_atomics(&self) -> bool {
        self.has_atomics
    }

    unsafe fn post(&mut self, work: Work<'_>) {
        // SAFETY: the caller has checked the room and answers for the runs. A result's word is
        // free, since there are as many as the queue holds and each is fetched before a new post.
        // Each direction has its own loop so that it compiles to only its own stores.
        unsafe {
            match work {
                Work::Copy(Direction::Write, ends, runs) => {
                    for run in runs {
                        let (from, to) = locate(ends, run);
                        self.queues.post(Request::Write {
                            payload: Payload::Registered(from),
                            to,
                            immediate: None,
                        });
                    }
                }
                Work::Copy(Direction::Read, ends, runs) => {
                    for run in runs {
                        let (into, from) = locate(ends, run);
                        self.queues.post(Request::Read { into, from });
                    }
                }
                Work::Atomic(word, atomic) => {
                    let (old, at) = (self.next_result(), remote(word, 0));
                    self.queues.post(match atomic {
                        Atomic::FetchAdd(add) => Request::FetchAdd { old, at, add },
                        Atomic::CompareSwap { expected, new } => Request::CompareSwap {
                            old,
                            at,
                            expected,
                            new,
                        },
                    });
                }
                Work::Mark(mark) => {
                    self.queues.post(Request::Write {
                        payload: Payload::EMPTY,
                        to: Remote::default(),
                        immediate: Some((mark == Mark::Pull).into()),
                    });
                }
            }
        }
    }

    fn ring(&mut self) -> Result<(), LinkError> {
        let outcome = self.queues.pair.ring(Signal::Now);
        self.queues.note(outcome);
        self.queues.health()
    }

    fn poll(&mut self) -> Result<Progress, LinkError> {
        let (room, mut marks, mut pulls) = (self.room(), 0, 0);
        while let Some(completion) = self.queues.completions.poll() {
            match completion.event {
                Event::Done(ticket) => self.queues.retire(ticket),
                Event::Written { immediate: 0, .. } => marks += 1,
                Event::Written { .. } => pulls += 1,
                Event::Received { .. } => self.queues.note(Err(Fault::PeerMisbehaved)),
                Event::Failed(_, fault) | Event::ReceiveFailed(fault) => {
                    self.queues.note(Err(fault))
                }
            }
        }
        if marks + pulls != 0 {
            self.await_marks(marks + pulls);
        }
        self.queues.health()?;
        Ok(Progress {
            finished: (self.room() - room) as u32,
            marks,
            pulls,
        })
    }

    fn fetched(&mut self) -> u64 {
        let word = self
            .results
            .bytes(next_word(&mut self.atomics_fetched), WORD);
        // SAFETY: the word is aligned, and the atomic that wrote it has finished.
        unsafe { word.cast::<u64>().read_volatile() }
    }
}
