//! The host's NICs and what they mean for each transport, found without starting anything.

use corelane_config::Config;
use corelane_drivers::rdma::{self, PortFacts};
use corelane_drivers::select::{Cuda, Verdict, keeps_up, select};
use corelane_drivers::topology::{self, Location, sysfs_root};
use serde::Serialize;

/// What an engine with some settings would have to choose from.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Survey {
    /// A verdict on every transport.
    pub transports: Vec<Verdict>,
    /// Every RDMA port, usable or not.
    pub nics: Vec<PortFacts>,
}

/// The ports that one GPU's or NUMA node's memory would use.
#[derive(Clone, Debug, Serialize)]
pub struct Nearest {
    pub memory: String,
    pub nics: Vec<String>,
    pub reason: String,
}

impl Survey {
    /// The usable ports that keep up with the fastest, and those that do not.
    pub fn by_speed(&self) -> (Vec<&PortFacts>, Vec<&PortFacts>) {
        let is_usable =
            |port: &&PortFacts| self.transports.iter().any(|it| it.ports.contains(port));
        let usable = self.nics.iter().filter(is_usable);
        let fastest = usable.clone().map(PortFacts::total_mbps).max().unwrap_or(0);
        usable.partition(|port| keeps_up(port.total_mbps(), fastest))
    }

    /// The choice for each memory, where the fabric lets every port reach the other host.
    pub fn nearest(&self) -> Vec<Nearest> {
        let (sysfs, (ports, _)) = (sysfs_root(), self.by_speed());
        let locations: Vec<_> = ports
            .iter()
            .map(|it| Location::of_nic(&sysfs, &it.device))
            .collect();
        let choose = |memory: topology::Memory| {
            let distances = locations.iter().map(|it| memory.location.distance(it));
            let least = distances.clone().min()?;
            let nearest = ports
                .iter()
                .zip(distances)
                .filter(|&(_, distance)| distance == least);
            Some(Nearest {
                nics: nearest.map(|(port, _)| port.name()).collect(),
                memory: memory.name,
                reason: least.to_string(),
            })
        };
        topology::memories(&sysfs, &locations)
            .into_iter()
            .filter_map(choose)
            .collect()
    }
}

/// Looks at the host's NICs as the daemon would.
pub fn survey(config: &Config) -> Survey {
    let ports = rdma::ports();
    Survey {
        transports: select(config, &ports, Cuda::PerClient).verdicts().to_vec(),
        nics: ports.unwrap_or_default(),
    }
}
