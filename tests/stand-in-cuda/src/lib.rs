//! A stand-in for libcuda, for tests.
