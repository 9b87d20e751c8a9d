//! Host memory and device registers, mapped so that a kernel can address them.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::{
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_IOMEMORY, CU_MEMHOSTREGISTER_PORTABLE,
};

use crate::cuda::{Handle, call};
use crate::{Context, Error};

/// What lies behind a host address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Ordinary or shared memory.
    Memory,
    /// Another device's registers, such as a NIC's doorbell page.
    Io,
}

/// A range of host addresses that kernels of one context can use until this is dropped.
#[derive(Debug)]
pub(crate) struct HostMapping {
    start: Handle<*mut c_void>,
    device_address: u64,
    context: Arc<Context>,
}

impl HostMapping {
    /// Maps `len` bytes at `start`, which may not overlap another mapping.
    ///
    /// # Safety
    /// The range must stay mapped in this process until the result is dropped.
    pub unsafe fn new(
        context: &Arc<Context>,
        start: *mut u8,
        len: usize,
        kind: Kind,
    ) -> Result<Self, Error> {
        let _entered = context.enter()?;
        let io = if kind == Kind::Io {
            CU_MEMHOSTREGISTER_IOMEMORY
        } else {
            0
        };
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | io;
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemHostRegister_v2(start.cast(), len, flags)) }?;
        let mut this = Self {
            start: Handle(start.cast()),
            device_address: 0,
            context: context.clone(),
        };
        // SAFETY: writes one address; the flags must be 0.
        unsafe {
            call!(cuMemHostGetDevicePointer_v2(
                &mut this.device_address,
                start.cast(),
                0
            ))
        }?;
        Ok(this)
    }

    /// The first byte's address in a kernel, which may differ from the host's.
    pub fn device_address(&self) -> u64 {
        self.device_address
    }
}

impl Drop for HostMapping {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: this is the address that was registered.
        let _ = unsafe { call!(cuMemHostUnregister(self.start.0)) };
    }
}
