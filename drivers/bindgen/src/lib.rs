//! rdma-sys 0.3 asks for bindgen 0.59, which panics on the anonymous unions of the verbs headers
//! under libclang 16 and later. The workspace patches this crate in, so that a current one runs.

pub use current::*;
