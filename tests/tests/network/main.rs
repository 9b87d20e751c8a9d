//! Engines on different hosts: on the NIC model, on Soft-RoCE, and in network namespaces.

mod addresses;
mod bench;
mod cables;
mod encryption;
mod fabrics;
mod failover;
mod forwarder;
mod health;
mod hosts;
mod late_dma;
mod load;
mod locked_memory;
mod outages;
mod rails;
mod restarts;
mod selftest;
mod sockets;
