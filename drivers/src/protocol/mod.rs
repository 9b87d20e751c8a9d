//! What engines say to each other on the data path, over every transport.
//!
//! Each polling core has a [`Network`] of *paths*, each to one core of a remote engine. A path
//! sends frames over two [`Wire`]s, and has the NICs copy registered memory over its [`Rail`]s.
//! Those are its *links*; it outlives them, and resumes on the next ones that it is given.
//! docs/wire-protocol.md describes the frames.

mod counters;
mod frame;
mod inbox;
mod job;
mod lease;
mod network;
mod outbox;
mod path;
mod rails;
mod registration;
mod schedule;
mod session;
mod setup;
mod shared_queues;
mod span;
mod staging;
mod window;
mod wire;
mod worker;

pub use counters::{Count, PathCounters, PathStats, RailStats};
pub use frame::{MAX_PORTS, MAX_RAILS};
pub use network::{Network, Rest};
pub use setup::{NewPath, Pairing, PathEnd, PathId, RailFailure, RailPlan};
pub use span::Span;
pub(crate) use span::Spans;
pub use wire::{
    Ends, LinkError, MAX_MARKS, MAX_PULLS, MAX_REQUEST, Mark, Nic, NicAddress, Progress, Rail,
    RailSource, Registration, SharedQueue, Source, Wire, Wires, Work,
};
pub use worker::Chores;
