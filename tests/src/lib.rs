//! Multi-process test suites for Corelane.

pub mod artifacts;
pub mod gpus;
pub mod skip;
