//! Finds out whether one port reaches another, by an empty write that needs no key.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::endpoint::ProbeEndpoint;
use super::queues::Port;
use crate::rdma::{
    Backend, CompletionQueue, Depths, Event, Fault, Lookups, QueuePair, Request, SetupError,
    Signal, Verbs,
};

/// One end of a test of one pair of ports. It answers the other end for as long as it lives.
pub struct Probe {
    // Plain verbs, because a probe is not driven by the core that owns a doorbell register.
    pair: <Verbs as Backend>::Pair,
    completions: <Verbs as Backend>::Completions,
    port: Port,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Unstarted,
    Waiting,
    Decided(Result<(), Fault>),
}

impl Probe {
    pub(super) fn new(port: Port) -> Result<(Self, ProbeEndpoint), SetupError> {
        let (verbs, depths) = (
            Verbs::new(&port.nic.device)?,
            Depths {
                send: 16,
                receive: 1,
            },
        );
        let completions = verbs.completion_queue(depths.completions())?;
        let pair = verbs.queue_pair(&port.facts, &completions, depths)?;
        let (endpoint, state) = (ProbeEndpoint(port.place(pair.handle())), State::Unstarted);
        Ok((
            Self {
                pair,
                completions,
                port,
                state,
            },
            endpoint,
        ))
    }

    /// Aims the probe. An error means that the remote port cannot be reached.
    pub fn connect(&mut self, remote: &ProbeEndpoint, lookups: Lookups) -> Result<(), SetupError> {
        // Set-up waits for each probe that fails, and a port that is wrongly left out is tried again.
        let whole = self.port.patience;
        let patience = (whole / 8).max(Duration::from_millis(500)).min(whole / 2);
        (self.port).connect(self.pair.handle(), lookups, &remote.0, patience)
    }

    /// Sends the write, once both ends have connected. Later calls do nothing.
    pub fn start(&mut self) {
        if let State::Unstarted = self.state {
            // SAFETY: the queue is empty, and the request names no memory.
            unsafe { self.pair.post(Request::EMPTY_WRITE) };
            self.state = match self.pair.ring(Signal::Now) {
                Ok(()) => State::Waiting,
                failed => State::Decided(failed),
            };
        }
    }

    /// The verdict, if there is one yet.
    pub fn poll(&mut self) -> Option<Result<(), Fault>> {
        if matches!(self.state, State::Waiting)
            && let Some(completion) = self.completions.poll()
        {
            self.state = State::Decided(match completion.event {
                Event::Failed(_, fault) => Err(fault),
                _ => Ok(()),
            });
        }
        match self.state {
            State::Decided(verdict) => Some(verdict),
            State::Unstarted | State::Waiting => None,
        }
    }

    /// Sleeps until there is a verdict. Having none by `deadline` counts as unreachable.
    pub fn wait(&mut self, deadline: Instant) -> Result<(), Fault> {
        loop {
            self.completions.acknowledge();
            self.completions.arm();
            if let Some(verdict) = self.poll() {
                return verdict;
            }
            let left = deadline
                .checked_duration_since(Instant::now())
                .ok_or(Fault::Unreachable)?;
            let mut watched = [PollFd::from_borrowed_fd(
                self.completions.descriptor(),
                PollFlags::IN,
            )];
            // An interruption only sends us round again.
            let _ = poll(&mut watched, Timespec::try_from(left).ok().as_ref());
        }
    }
}
