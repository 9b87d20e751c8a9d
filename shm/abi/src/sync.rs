//! The atomics of the rings and the flag. The loom tests compile those files beside a module of
//! this name that has loom's.

pub use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence, fence};
