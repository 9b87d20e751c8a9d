//! A stand-in for libnvidia-ml, for tests.
