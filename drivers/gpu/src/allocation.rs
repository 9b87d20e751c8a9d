//! Memory that this crate allocates from CUDA.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use corelane::ViewMut;
use cudarc::driver::sys::CU_MEMHOSTALLOC_DEVICEMAP;

use crate::cuda::{Handle, call};
use crate::{Context, Error};

/// GPU memory. Freeing it waits for every running kernel.
#[derive(Debug)]
pub(crate) struct Allocation {
    pub address: u64,
    context: Arc<Context>,
}

impl Allocation {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self, Error> {
        let (_entered, mut address) = (context.enter()?, 0);
        // SAFETY: writes one address.
        unsafe { call!(cuMemAlloc_v2(&mut address, len.max(1))) }?;
        Ok(Self {
            address,
            context: context.clone(),
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: the memory is ours and is not used again.
        let _ = unsafe { call!(cuMemFree_v2(self.address)) };
    }
}

/// Pinned host memory, which a kernel finds at the same address. Freeing it waits likewise.
#[derive(Debug)]
pub(crate) struct Pinned {
    start: Handle<*mut c_void>,
    len: usize,
    context: Arc<Context>,
}

impl Pinned {
    /// Zeroed, and aligned to 256 bytes.
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self, Error> {
        let (_entered, mut start) = (context.enter()?, null_mut());
        // SAFETY: writes one pointer, and then the bytes that it leads to.
        unsafe {
            call!(cuMemHostAlloc(&mut start, len, CU_MEMHOSTALLOC_DEVICEMAP))?;
            start.write_bytes(0, len);
        }
        Ok(Self {
            start: Handle(start),
            len,
            context: context.clone(),
        })
    }

    pub fn bytes(&self) -> ViewMut<'_> {
        // SAFETY: the bytes live as long as `self`, and are reached only through views.
        unsafe { ViewMut::from_raw(self.start.0.cast(), self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: the memory is ours, and its users have waited for the GPU.
        let _ = unsafe { call!(cuMemFreeHost(self.start.0)) };
    }
}
