//! RDMA devices and their queues. The facts and the addressing rules exist in every build; all
//! that touches a device needs the `rdma` feature.

mod address;
mod error;
mod facts;

#[cfg(feature = "rdma")]
mod device;
#[cfg(feature = "rdma")]
mod events;
#[cfg(feature = "rdma")]
mod library;
#[cfg(feature = "rdma")]
mod mlx5;
#[cfg(feature = "rdma")]
mod objects;
#[cfg(feature = "rdma")]
mod queue;
#[cfg(feature = "rdma")]
mod registration;
#[cfg(feature = "rdma")]
mod verbs;
#[cfg(feature = "rdma")]
mod window;

pub use address::{
    AddressError, AddressOptions, GlobalRoute, Lookups, PathSettings, PortAddress, choose_address,
    choose_path,
};
pub use error::{Fault, SetupError};
pub use facts::{
    Absence, GidEntry, GidKind, Limits, LinkLayer, PairEndpoint, PcieLink, PortFacts, PortState,
};
#[cfg(feature = "rdma")]
#[doc(hidden)]
pub use {
    device::Device,
    events::Watcher,
    mlx5::{Mlx5, gda::GdaPair},
    objects::PairHandle,
    queue::{
        Backend, Completion, CompletionQueue, Depths, Event, Local, MAX_INLINE, Payload, QueuePair,
        Remote, Request, SharedReceives, Signal, Sink, Ticket,
    },
    registration::{Buffer, Registration, RemoteAccess},
    verbs::Verbs,
};

/// Lists every port of every RDMA device, whatever its state. The list is never empty.
pub fn ports() -> Result<Vec<PortFacts>, Absence> {
    #[cfg(feature = "rdma")]
    return device::ports();
    #[cfg(not(feature = "rdma"))]
    Err(Absence::NotBuilt)
}
