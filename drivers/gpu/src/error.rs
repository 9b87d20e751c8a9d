//! Why a GPU could not be used.

#![forbid(unsafe_code)]

use std::ffi::c_int;

use cudarc::driver::sys::CUresult;

/// Why a GPU could not be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host has no CUDA driver.
    #[error("libcuda.so.1 was not found")]
    NoDriver,
    /// The driver is too old to have this function.
    #[error("libcuda lacks {0}")]
    MissingFunction(&'static str),
    /// The driver refused a call.
    #[error("{}", explain(function, *status))]
    Cuda {
        /// The function's name.
        function: &'static str,
        /// Its `CUresult`.
        status: c_int,
    },
    /// A GPU's name picks out no GPU, or several.
    #[error("{0}")]
    Name(String),
    /// The application has no context to borrow.
    #[error(
        "no CUDA context is active{}; use CUDA first, or set gda.retain_inactive_ctx = true",
        .gpu.as_ref().map(|gpu| format!(" on {gpu}")).unwrap_or_default()
    )]
    NoContext {
        /// The GPU, if one was named.
        gpu: Option<String>,
    },
    /// The library's own kernels could not be loaded.
    #[error("atomics need compute capability 7.0 and the driver's PTX compiler: {0}")]
    NoKernels(String),
    /// The GPU ran no kernel of the library's in time.
    #[error(
        "running kernels left no room on the GPU for an atomic; leave one block free, or wait \
         with corelane::wait_signal"
    )]
    NoRoom,
    /// A range is not the GPU memory that it was said to be.
    #[error("{0}")]
    Range(String),
}

impl Error {
    pub(crate) fn is(&self, code: CUresult) -> bool {
        matches!(self, Self::Cuda { status, .. } if *status == code as c_int)
    }
}

fn explain(function: &str, status: c_int) -> String {
    use CUresult::*;
    let known = [
        (CUDA_ERROR_NO_DEVICE, "CUDA sees no GPU"),
        (CUDA_ERROR_OUT_OF_MEMORY, "CUDA is out of memory"),
        (
            CUDA_ERROR_STUB_LIBRARY,
            "libcuda is the toolkit's stub; take its folder out of LD_LIBRARY_PATH",
        ),
        (
            CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
            "libcuda and the NVIDIA kernel module differ in version",
        ),
    ];
    match known.iter().find(|(code, _)| *code as c_int == status) {
        Some((_, meaning)) => (*meaning).into(),
        None => format!("{function} failed with CUDA error {status}"),
    }
}
