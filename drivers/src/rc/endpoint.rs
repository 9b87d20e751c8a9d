//! What two engines tell each other in order to connect their queue pairs.

#![forbid(unsafe_code)]

use serde::{Deserialize, Serialize};

use crate::rdma::{PairEndpoint, PortAddress};

/// One end of a path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathEndpoint {
    pub(super) small: Place,
    pub(super) bulk: Place,
    /// How many unread sends each wire accepts.
    pub(super) credits: u32,
    pub(super) rails: Vec<RailEndpoint>,
}

/// One end of a reachability probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbeEndpoint(pub(super) Place);

/// A queue pair and the port that it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Place {
    pub port: PortAddress,
    pub pair: PairEndpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct RailEndpoint {
    pub port: PortAddress,
    pub atomics: bool,
}
