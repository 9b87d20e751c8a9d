//! Engines on different hosts: on the NIC model, on Soft-RoCE, and in network namespaces.

mod bench;
mod cables;
mod encryption;
mod failover;
mod hosts;
mod late_dma;
mod load;
mod locked_memory;
mod rails;
