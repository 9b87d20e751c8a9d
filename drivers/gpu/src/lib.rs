//! GPU identity for Corelane.
