//! The host's NICs and what they mean for each transport, found without starting anything.

use corelane_config::Config;
use corelane_drivers::rdma::{self, PortFacts};
use corelane_drivers::select::{Cuda, Verdict, select};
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

/// Looks at the host's NICs as the daemon would.
pub fn survey(config: &Config) -> Survey {
    let ports = rdma::ports();
    Survey {
        transports: select(config, &ports, Cuda::PerClient).verdicts().to_vec(),
        nics: ports.unwrap_or_default(),
    }
}
