//! The network control plane by itself, on loopback, with no polling cores behind it.

mod connecting;
mod losing;
mod node;
mod refusing;
mod relay;
