//! The host's side of the queues that a GPU kernel posts to through `corelane.cuh`: GDA queues,
//! whose requests go straight to a NIC, and command rings, which a core drains.

#[cfg(not(feature = "rdma"))]
mod absent;
mod commands;
pub mod dialogue;
#[cfg(feature = "rdma")]
mod gda;
mod layout;
mod memory;
mod state;
mod terms;

#[cfg(not(feature = "rdma"))]
pub use absent::{GdaReceiver, GdaSender};
pub use commands::{Carrier, CommandRing, Step};
#[cfg(feature = "rdma")]
pub use gda::{GdaReceiver, GdaSender};
pub use layout::{AtomicRequest, Atomics, Failure, MAX_PUT, Window};
pub use memory::{DEPTHS, QueueMemory};
pub use state::{GdaRings, Plan};
pub use terms::{GdaEndpoint, Reach, Reachable, Site};
