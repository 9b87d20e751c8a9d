//! One end of a path between its creation and its connection.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::endpoint::PathEndpoint;
use super::queues::Port;
use super::rail::RcRail;
use super::wire::RcWire;
use crate::protocol::{MAX_PORTS, Pairing, RailPlan, Wires};
use crate::rdma::{Backend, Device, SetupError};
use crate::topology::{Location, sysfs_root};

type Connected = Result<(Wires, Vec<RailPlan>), SetupError>;

/// The queues of one end of a path, with their receives posted, waiting to learn of the other end.
pub struct Half(Box<dyn FnOnce(&PathEndpoint) -> Connected + Send>);

impl Half {
    pub(super) fn new<B: Backend>(
        ports: &[Port],
        patience: Duration,
        backend: impl Fn(&Arc<Device>) -> Result<Arc<B>, SetupError>,
    ) -> Result<(Self, PathEndpoint), SetupError> {
        let wire = || RcWire::new(&*backend(&ports[0].nic.device)?, &ports[0]);
        let (mut small, mut bulk) = (wire()?, wire()?);
        let rails = ports
            .iter()
            .map(|port| RcRail::new(&*backend(&port.nic.device)?, port))
            .collect::<Result<Vec<_>, _>>()?;
        let endpoint = PathEndpoint {
            small: small.place(),
            bulk: bulk.place(),
            rails: rails.iter().map(RcRail::endpoint).collect(),
        };
        let connect = move |remote: &PathEndpoint| {
            if remote.rails.len() != rails.len() {
                return Err(SetupError::BadEndpoint(
                    "it has a different number of rails",
                ));
            }
            small.connect(&remote.small, patience)?;
            bulk.connect(&remote.bulk, patience)?;
            let mut plans = Vec::with_capacity(rails.len());
            for (mut rail, remote) in rails.into_iter().zip(&remote.rails) {
                rail.connect(remote, patience)?;
                let Port { nic, facts, .. } = rail.port().clone();
                plans.push(RailPlan {
                    rail: Box::new(rail),
                    nic,
                    name: facts.name(),
                    pairing: Pairing::numbered(plans.len() % MAX_PORTS),
                    location: Location::of_nic(&sysfs_root(), &facts.device),
                });
            }
            Ok((
                Wires {
                    small: Box::new(small),
                    bulk: Box::new(bulk),
                },
                plans,
            ))
        };
        Ok((Self(Box::new(connect)), endpoint))
    }

    /// Connects every queue pair to its counterpart. On RoCE this blocks while the kernel resolves
    /// the next hop.
    pub fn connect(self, remote: &PathEndpoint) -> Connected {
        (self.0)(remote)
    }
}
