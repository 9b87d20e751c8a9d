//! A queue pair with a completion queue of its own: the ground of each wire, rail and probe.

use std::sync::Arc;
use std::time::Duration;

use super::endpoint::Place;
use super::nics::OpenNic;
use crate::protocol::LinkError;
use crate::rdma::{
    AddressOptions, Backend, CompletionQueue, Depths, Fault, PortAddress, PortFacts, QueuePair,
    SetupError, choose_path,
};

/// A local port, ready for use.
#[derive(Clone)]
pub(super) struct Port {
    pub nic: Arc<OpenNic>,
    pub facts: PortFacts,
    pub address: PortAddress,
    pub options: AddressOptions,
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
        })
    }

    pub fn place(&self) -> Place {
        Place {
            port: self.port.address,
            pair: self.pair.handle().endpoint(),
        }
    }

    pub fn connect(&self, remote: &Place, patience: Duration) -> Result<(), SetupError> {
        let path = choose_path(&self.port.address, &remote.port, &self.port.options)?;
        self.pair.handle().connect(&remote.pair, &path, patience)
    }

    pub fn arm(&mut self) {
        self.completions.acknowledge();
        self.completions.arm();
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
