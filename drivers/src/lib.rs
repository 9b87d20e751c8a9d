//! Corelane's network transports.
pub mod rdma;

pub mod protocol;
pub mod topology;
