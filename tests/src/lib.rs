//! Multi-process test suites for Corelane.

pub mod artifacts;
pub mod skip;
