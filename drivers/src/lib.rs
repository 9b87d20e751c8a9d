//! Corelane's network transports.

pub mod kernel;
pub mod protocol;
pub mod rc;
pub mod rdma;
pub mod select;
pub mod tcp;
pub mod topology;
pub mod transport;
