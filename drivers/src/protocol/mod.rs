//! What engines say to each other on the data path, over every transport.

mod span;
mod wire;

pub use span::Span;
pub use wire::{
    LinkError, MAX_MARKS, Nic, Progress, Rail, Registration, Remote, Stretch, Wakes, Wire, Work,
};
