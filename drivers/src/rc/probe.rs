//! Finds out whether one port reaches another, by an empty write that needs no key.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::endpoint::ProbeEndpoint;
use super::queues::{Port, Queues};
use crate::rdma::{
    Backend, CompletionQueue, Depths, Event, Fault, Lookups, QueuePair, Request, SetupError,
    Signal, Verbs,
};

/// One end of a test of one pair of ports. It answers the other end for as long as it lives.
pub struct Probe {
    // Plain verbs, because a probe is not driven by the core that owns a doorbell register.
    queues: Queues<Verbs>,
    state: State,
    /// NICs that have a least time-out of their own take longer.
    patience: Duration,
}

#[derive(Clone, Copy)]
enum State {
    Unstarted,
    Waiting,
    Decided(Result<(), Fault>),
}

impl Probe {
    pub(super) fn new(
        port: &Port,
        patience: Duration,
    ) -> Result<(Self, ProbeEndpoint), SetupError> {
        let queues = Queues::new(
            &Verbs::new(&port.nic.device)?,
            port,
            Depths {
                send: 16,
                receive: 1,
            },
        )?;
        let endpoint = ProbeEndpoint(queues.place());
        Ok((
            Self {
                queues,
                state: State::Unstarted,
                patience,
            },
            endpoint,
        ))
    }

    /// Aims the probe. An error means that the remote port cannot be reached.
    pub fn connect(&mut self, remote: &ProbeEndpoint, lookups: Lookups) -> Result<(), SetupError> {
        self.queues.connect(lookups, &remote.0, self.patience)
    }

    /// Sends the write, once both ends have connected. Later calls do nothing.
    pub fn start(&mut self) {
        if let State::Unstarted = self.state {
            // SAFETY: the queue is empty, and the request names no memory.
            unsafe { self.queues.pair.post(Request::EMPTY_WRITE) };
            self.state = match self.queues.pair.ring(Signal::Now) {
                Ok(()) => State::Waiting,
                failed => State::Decided(failed),
            };
        }
    }

    /// The verdict, if there is one yet.
    pub fn poll(&mut self) -> Option<Result<(), Fault>> {
        if matches!(self.state, State::Waiting)
            && let Some(completion) = self.queues.completions.poll()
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
            self.queues.arm();
            if let Some(verdict) = self.poll() {
                return verdict;
            }
            let left = deadline
                .checked_duration_since(Instant::now())
                .ok_or(Fault::Unreachable)?;
            let mut watched = [PollFd::from_borrowed_fd(
                self.queues.completions.descriptor(),
                PollFlags::IN,
            )];
            // An interruption only sends us round again.
            let _ = poll(&mut watched, Timespec::try_from(left).ok().as_ref());
        }
    }
}
