//! The host's side of the queues that a GPU kernel posts to through `corelane.cuh`: GDA queues,
//! whose requests go straight to a NIC, and command rings, which a core drains.

mod commands;
mod layout;
mod memory;
mod state;

pub use commands::{Carrier, CommandRing, Step};
pub use layout::{Failure, MAX_PUT, Window};
pub use memory::{DEPTHS, QueueMemory};
pub use state::{GdaRings, Plan};
