//! Multi-process test suites for Corelane.
