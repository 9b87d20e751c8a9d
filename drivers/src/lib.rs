//! Corelane's network transports.
pub mod rdma;
