//! Corelane's network transports, and the host's side of the queues that GPU kernels post to.
//!
//! This crate is internal to Corelane, and not a stable interface: any release may change any of
//! it. Applications use `corelane`, and `corelane-gpu` for GPUs.
//!
//! [`transport`] is the contract with a polling core. [`protocol`] fulfils it on the links that
//! [`tcp`] and [`rc`] provide, and [`select`] decides which of those an engine may use.

pub mod kernel;
pub mod protocol;
pub mod rc;
pub mod rdma;
pub mod select;
pub mod tcp;
pub mod topology;
pub mod transport;
