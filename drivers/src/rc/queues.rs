//! A queue pair with a completion queue of its own: the ground of each wire, rail and probe.

use std::sync::Arc;
use std::time::Duration;

use super::endpoint::Place;
use super::nics::OpenNic;
use crate::protocol::LinkError;
use crate::rdma::{
    AddressOptions, Backend, CompletionQueue, Depths, Fault, Lookups, PortAddress, PortFacts,
    QueuePair, Request, SetupError, Ticket, choose_path,
};

/// A local port, ready for use.
#[derive(Clone)]
pub(super) struct Port {
    pub nic: Arc<OpenNic>,
    pub facts: PortFacts,
    pub address: PortAddress,
    pub options: AddressOptions,
    /// How long the NIC may hold a request and report nothing.
    pub stall_limit: Duration,
}

impl Port {
    /// Refuses the port, for `lack`, unless it `has` what is needed.
    pub fn require(&self, has: bool, lack: &'static str) -> Result<(), SetupError> {
        has.then_some(()).ok_or_else(|| SetupError::TooLimited {
            port: self.facts.name(),
            lack,
        })
    }
}

/// A failure on the data path, with the port that it happened on.
#[derive(Debug, thiserror::Error)]
#[error("{port}: {fault}")]
struct PortFault {
    port: String,
    fault: Fault,
}

pub(super) struct Queues<B: Backend> {
    pub pair: B::Pair,
    pub completions: B::Completions,
    pub port: Box<Port>,
    /// The first failure. Those after it only report the flush.
    pub fault: Option<Fault>,
    /// The newest request, until a completion names it.
    unanswered: Option<Ticket>,
    /// How long the checks have found requests waiting, since one last completed.
    silence: Duration,
}

impl<B: Backend> Queues<B> {
    pub fn new(backend: &B, port: &Port, depths: Depths) -> Result<Self, SetupError> {
        let completions = backend.completion_queue(depths.completions())?;
        let pair = backend.queue_pair(&port.facts, &completions, depths)?;
        Ok(Self {
            pair,
            completions,
            port: Box::new(port.clone()),
            fault: None,
            unanswered: None,
            silence: Duration::ZERO,
        })
    }

    pub fn place(&self) -> Place {
        Place {
            port: self.port.address,
            pair: self.pair.handle().endpoint(),
        }
    }

    pub fn connect(
        &self,
        lookups: Lookups,
        remote: &Place,
        patience: Duration,
    ) -> Result<(), SetupError> {
        let path = choose_path(&self.port.address, &remote.port, &self.port.options)?;
        self.pair
            .handle()
            .connect_with(lookups, &remote.pair, &path, patience)
    }

    pub fn arm(&mut self) {
        self.completions.acknowledge();
        self.completions.arm();
    }

    /// # Safety
    /// As for [`QueuePair::post`].
    #[inline(always)]
    pub unsafe fn post(&mut self, request: Request<'_>) -> Ticket {
        // SAFETY: the caller's promise.
        *self.unanswered.insert(unsafe { self.pair.post(request) })
    }

    #[inline]
    pub fn retire(&mut self, ticket: Ticket) {
        self.pair.retire(ticket);
        self.unanswered.take_if(|newest| *newest == ticket);
        self.silence = Duration::ZERO;
    }

    /// Whether the next [`check`](Self::check) starts to time requests that wait.
    pub fn silence_begins(&self) -> bool {
        self.unanswered.is_some() && self.silence.is_zero()
    }

    /// Fails a pair whose requests wait for too long. That is the NIC's job, but Soft-RoCE can lose
    /// its retry timer with its link, and a NIC that has hung reports nothing at all.
    pub fn check(&mut self, period: Duration) -> Result<bool, LinkError> {
        if self.unanswered.is_none() {
            return Ok(false);
        }
        if self.silence >= self.port.stall_limit {
            return Err(self.describe(self.fault.unwrap_or(Fault::Stalled)));
        }
        self.silence += period;
        Ok(true)
    }

    #[inline]
    pub fn note(&mut self, outcome: Result<(), Fault>) {
        if let Err(fault) = outcome {
            self.fault.get_or_insert(fault);
        }
    }

    #[inline]
    pub fn health(&self) -> Result<(), LinkError> {
        self.fault.map_or(Ok(()), |fault| Err(self.describe(fault)))
    }

    #[cold]
    fn describe(&self, fault: Fault) -> LinkError {
        LinkError::from(PortFault {
            port: self.port.facts.name(),
            fault,
        })
    }
}
