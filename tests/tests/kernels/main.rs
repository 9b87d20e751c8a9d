//! Kernels that communicate: `corelane.cuh` compiled by NVRTC, and run on host threads.

mod bare_gda;
mod nvrtc;
mod on_host;
