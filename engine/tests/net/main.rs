//! The network control plane on loopback, with no clients behind it.

mod connecting;
mod core;
mod crowd;
mod losing;
mod node;
mod refusing;
mod relay;
mod resuming;
