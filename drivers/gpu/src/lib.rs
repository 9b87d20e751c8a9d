//! GPU support for Corelane. libcuda and NVML are loaded at run time, and either may be missing.

#[doc(hidden)]
pub mod identity;
