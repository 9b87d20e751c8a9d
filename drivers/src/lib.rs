//! Corelane's network transports.
pub mod rdma;

pub mod topology;
