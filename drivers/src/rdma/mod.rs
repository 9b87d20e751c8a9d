//! RDMA devices and their queues. The facts and the addressing rules exist in every build; all
//! that touches a device needs the `rdma` feature.

mod address;
mod facts;

pub use address::{
    AddressError, AddressOptions, GlobalRoute, PathSettings, PortAddress, choose_address,
    choose_path,
};
pub use facts::{
    Absence, GidEntry, GidKind, Limits, LinkLayer, MODEL_BOARD_ID, PortFacts, PortState,
};

/// Lists every port of every RDMA device, whatever its state. The list is never empty.
pub fn ports() -> Result<Vec<PortFacts>, Absence> {
    Err(Absence::NotBuilt)
}
