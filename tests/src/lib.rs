//! Multi-process test suites for Corelane.

pub mod actor;
pub mod alone;
pub mod artifacts;
pub mod daemon;
pub mod gpus;
pub mod link;
pub mod model;
pub mod namespaces;
mod rerun;
pub mod seccomp;
pub mod skip;
pub mod soft_roce;

/// Runs the examples of the client library's guide.
#[cfg(doctest)]
#[doc = include_str!("../../docs/client.md")]
struct ClientGuide;
