//! Benchmarks for Corelane.
