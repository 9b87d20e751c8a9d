//! One end of a path between its creation and its connection.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::endpoint::PathEndpoint;
use super::queues::Port;
use super::rail::RailPort;
use super::shared::Sizes;
use super::wire::RcWire;
use crate::protocol::{MAX_PORTS, Pairing, RailPlan, Wires};
use crate::rdma::{Backend, SetupError};
use crate::topology::{Location, sysfs_root};

type Connected = Result<(Wires, Vec<RailPlan>), SetupError>;

/// One end of a path, waiting to learn of the other end.
pub struct Half(Box<dyn FnOnce(&PathEndpoint) -> Connected + Send>);

impl Half {
    pub(super) fn new<B: Backend>(
        core: usize,
        ports: &[Arc<Port>],
    ) -> Result<(Self, PathEndpoint), SetupError> {
        // A core keeps the size that it first got on a NIC, so that it has one set of queues there.
        let shared = |port: &Port, kind: usize, sizes: &[[Sizes; 2]]| {
            let sizes: Vec<_> = sizes.iter().map(|sizes| sizes[kind]).collect();
            port.nic.shared::<B>(core, kind, &sizes)
        };
        let sizes = [Sizes::FULL, Sizes::SMALL];
        let of_wires = shared(&ports[0], 0, &sizes)?;
        let sizes = &sizes[usize::from(of_wires.sizes != Sizes::FULL[0])..];
        let wire = || RcWire::new(&of_wires, &ports[0]);
        let (mut small, mut bulk) = (wire()?, wire()?);
        let rails = (ports.iter())
            .map(|port| RailPort::new(shared(port, 1, sizes)?, port))
            .collect::<Result<Vec<_>, _>>()?;
        let endpoint = PathEndpoint {
            small: small.place(),
            bulk: bulk.place(),
            credits: of_wires.sizes.credits,
            rails: rails.iter().map(RailPort::endpoint).collect(),
        };
        let connect = move |remote: &PathEndpoint| {
            if remote.rails.len() != rails.len() {
                return Err(SetupError::BadEndpoint(
                    "it has a different number of rails",
                ));
            }
            small.connect(&remote.small, remote.credits)?;
            bulk.connect(&remote.bulk, remote.credits)?;
            let mut plans = Vec::with_capacity(rails.len());
            for (rail, &remote) in rails.into_iter().zip(&remote.rails) {
                let port = rail.port.clone();
                let Port { nic, facts, .. } = &*port;
                plans.push(RailPlan {
                    source: rail.aim(remote)?,
                    nic: nic.clone(),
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

    /// Connects the wires to their counterparts. On RoCE this blocks while the kernel resolves
    /// the next hop.
    pub fn connect(self, remote: &PathEndpoint) -> Connected {
        (self.0)(remote)
    }
}
