//! The protocol's wires and rails on RC queue pairs, for `rc_mlx5` and `rc_verbs` alike.
//!
//! A path is set up in two steps. Each engine calls [`Nics::prepare`] and sends the other the
//! [`PathEndpoint`]; each then calls [`Half::connect`]. Neither may send before both have. That
//! connects the wires, over which the protocol opens each rail when it is first needed.

mod endpoint;

#[cfg(not(feature = "rdma"))]
mod absent;
#[cfg(feature = "rdma")]
mod half;
#[cfg(feature = "rdma")]
mod nics;

#[cfg(feature = "rdma")]
mod probe;
#[cfg(feature = "rdma")]
mod queues;
#[cfg(feature = "rdma")]
mod rail;
#[cfg(feature = "rdma")]
mod shared;
#[cfg(feature = "rdma")]
mod wire;

#[cfg(not(feature = "rdma"))]
pub use absent::{Half, Nics, Probe};
pub use endpoint::{PathEndpoint, ProbeEndpoint};
#[cfg(feature = "rdma")]
pub use {half::Half, nics::Nics, probe::Probe};
