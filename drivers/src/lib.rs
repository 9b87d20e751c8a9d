//! Corelane's network transports.
pub mod rc;
pub mod rdma;
pub mod select;

pub mod protocol;
pub mod topology;
pub mod transport;
