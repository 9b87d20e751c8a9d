//! Asks the driver whether an address is a GPU's, and which allocation it lies in.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::{CUcontext, CUmemorytype, CUresult};

use crate::Error;
use crate::cuda::call;

/// What the driver knows about a device address.
pub(crate) struct Pointer {
    pub owner: CUcontext,
    pub ordinal: c_int,
    pub is_managed: bool,
    pub allocation: Range<u64>,
}

impl Pointer {
    /// `None` for host memory, pinned or not. This needs no current context.
    pub fn query(address: u64) -> Result<Option<Self>, Error> {
        let mut owner: CUcontext = null_mut();
        let (mut kind, mut managed, mut ordinal): (c_uint, c_uint, c_int) = (0, 0, 0);
        let (mut base, mut size) = (0_u64, 0_usize);
        let asked: [(_, *mut c_void); 6] = [
            (CU_POINTER_ATTRIBUTE_CONTEXT, (&raw mut owner).cast()),
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut kind).cast()),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut managed).cast()),
            (
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                (&raw mut ordinal).cast(),
            ),
            (
                CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                (&raw mut base).cast(),
            ),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut size).cast()),
        ];
        let (names, places) = (asked.map(|(name, _)| name), asked.map(|(_, place)| place));
        // SAFETY: each place has its attribute's type.
        match unsafe {
            call!(cuPointerGetAttributes(
                names.len() as c_uint,
                names.as_ptr(),
                places.as_ptr(),
                address
            ))
        } {
            // Without a working, initialised driver there is no GPU memory.
            Err(Error::NoDriver) => return Ok(None),
            Err(error) if NO_GPU_MEMORY.iter().any(|&code| error.is(code)) => return Ok(None),
            outcome => outcome?,
        }
        let is_device = kind == CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint;
        Ok((is_device || managed != 0).then_some(Self {
            owner,
            ordinal,
            is_managed: managed != 0,
            allocation: base..base + size as u64,
        }))
    }

    /// The bytes from `address` to the end of the allocation.
    pub fn room_from(&self, address: u64) -> u64 {
        self.allocation.end.saturating_sub(address)
    }
}

const NO_GPU_MEMORY: [CUresult; 6] = [
    CUresult::CUDA_ERROR_NOT_INITIALIZED,
    CUresult::CUDA_ERROR_DEINITIALIZED,
    CUresult::CUDA_ERROR_NO_DEVICE,
    CUresult::CUDA_ERROR_STUB_LIBRARY,
    CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
    CUresult::CUDA_ERROR_INVALID_CONTEXT,
];
