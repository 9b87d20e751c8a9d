//! Multi-process test suites for Corelane.

pub mod artifacts;
pub mod gpus;
pub mod model;
pub mod skip;
