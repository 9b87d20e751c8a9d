//! The CUDA contexts that this crate works in. They are the application's: only
//! [`Context::create`] can bring one into being.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUcontext, CUdevice_attribute, CUresult, CUstreamCaptureMode};

use crate::Error;
use crate::cuda::{Handle, call};
use crate::identity::{Device, Uuid};

/// A context that is kept alive: a GPU's primary one, or the one that owns registered memory.
#[derive(Debug)]
pub struct Context {
    pub(crate) handle: Handle<CUcontext>,
    device: Device,
    is_retained: bool,
}

impl Context {
    /// The active primary context of `gpu`, which is a UUID, its start, or an ordinal; with no
    /// name, that of the first GPU that has one.
    pub fn borrow(gpu: Option<&str>) -> Result<Arc<Self>, Error> {
        let none = || Error::NoContext {
            gpu: gpu.map(|name| format!("GPU \"{name}\"")),
        };
        let devices = match gpu.map_or_else(Device::all, |name| Ok(vec![Device::named(name)?])) {
            // Initialising CUDA here would keep the application's forked children from using it.
            Err(error) if error.is(CUresult::CUDA_ERROR_NOT_INITIALIZED) => return Err(none()),
            devices => devices?,
        };
        for device in devices {
            if is_active(&device)? {
                return Self::retain(device);
            }
        }
        Err(none())
    }

    /// The primary context of `gpu` or of the first GPU, which is created if it is not active.
    pub fn create(gpu: Option<&str>) -> Result<Arc<Self>, Error> {
        // SAFETY: takes no pointers; the flags must be 0.
        unsafe { call!(cuInit(0)) }?;
        Self::retain(Device::named(gpu.unwrap_or("0"))?)
    }

    /// The context for memory that `owner` allocated on `device`. Memory from a pool or from the
    /// virtual memory functions has no owner, and gets the primary context.
    ///
    /// # Safety
    /// An `owner` that is not null must outlive the result.
    pub(crate) unsafe fn of_memory(owner: CUcontext, device: Device) -> Result<Arc<Self>, Error> {
        if is_active(&device)? {
            let primary = Self::retain(device.clone())?;
            if owner.is_null() || owner == primary.handle.0 {
                return Ok(primary);
            }
        }
        if owner.is_null() {
            return Err(Error::Range(format!(
                "the memory belongs to no CUDA context, and the primary one of {} is not active; \
                 call cudaSetDevice or cuDevicePrimaryCtxRetain first",
                device.uuid
            )));
        }
        Ok(Arc::new(Self {
            handle: Handle(owner),
            device,
            is_retained: false,
        }))
    }

    /// The context with this handle.
    ///
    /// # Safety
    /// It must outlive the result.
    pub(crate) unsafe fn of_handle(handle: CUcontext) -> Result<Arc<Self>, Error> {
        let mut device = 0;
        // SAFETY: the context is alive; each of the other calls writes one handle.
        unsafe {
            call!(cuCtxPushCurrent_v2(handle))?;
            let asked = call!(cuCtxGetDevice(&mut device));
            call!(cuCtxPopCurrent_v2(&mut null_mut())).and(asked)?;
        }
        // SAFETY: the caller's promise. A device's handle is its ordinal.
        unsafe { Self::of_memory(handle, Device::at(device)?) }
    }

    fn retain(device: Device) -> Result<Arc<Self>, Error> {
        let mut handle = null_mut();
        // SAFETY: writes one context handle.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, device.handle)) }?;
        Ok(Arc::new(Self {
            handle: Handle(handle),
            device,
            is_retained: true,
        }))
    }

    /// The same context, without keeping it alive.
    pub(crate) fn unheld(&self) -> Arc<Self> {
        Arc::new(Self {
            handle: self.handle,
            device: self.device.clone(),
            is_retained: false,
        })
    }

    /// A number that no other context of this process ever has, from CUDA 12 on. A handle will not
    /// do: a primary context keeps its own through a reset.
    pub(crate) fn id(&self) -> Option<u64> {
        let mut id = 0;
        // SAFETY: the context is alive; writes one number.
        unsafe { call!(cuCtxGetId(self.handle.0, &mut id)) }.ok()?;
        Some(id)
    }

    /// The GPU's UUID.
    pub fn uuid(&self) -> &Uuid {
        &self.device.uuid
    }

    /// The product's name.
    pub fn model(&self) -> Option<&str> {
        self.device.model.as_deref()
    }

    /// The GPU's address as sysfs spells it.
    pub(crate) fn pci_address(&self) -> Option<&str> {
        self.device.pci_address.as_deref()
    }

    /// CUDA's number for the GPU, which is also its handle.
    pub(crate) fn ordinal(&self) -> i32 {
        self.device.handle
    }

    pub(crate) fn attribute(&self, attribute: CUdevice_attribute) -> i32 {
        self.device.attribute(attribute)
    }

    /// Makes the context current on this thread until the guard is dropped. Meanwhile calls are
    /// exempt from the rules of stream capture, so they cannot spoil a graph that the application
    /// is recording on another stream.
    pub(crate) fn enter(&self) -> Result<Entered<'_>, Error> {
        // SAFETY: the context is alive.
        unsafe { call!(cuCtxPushCurrent_v2(self.handle.0)) }?;
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32;
        // SAFETY: swaps one int.
        let swapped = unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        Ok(Entered {
            capture_mode: swapped.is_ok().then_some(mode),
            _on_this_thread: PhantomData,
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.is_retained {
            // SAFETY: balances this value's own retain.
            let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device.handle)) };
        }
    }
}

fn is_active(device: &Device) -> Result<bool, Error> {
    let (mut flags, mut active) = (0, 0);
    // SAFETY: writes two ints.
    unsafe {
        call!(cuDevicePrimaryCtxGetState(
            device.handle,
            &mut flags,
            &mut active
        ))
    }?;
    Ok(active != 0)
}

/// Gives the thread back its earlier context and capture mode when dropped.
pub(crate) struct Entered<'a> {
    capture_mode: Option<u32>,
    _on_this_thread: PhantomData<(&'a Context, *mut ())>,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.capture_mode {
            // SAFETY: swaps one int.
            let _ = unsafe { call!(cuThreadExchangeStreamCaptureMode(mode)) };
        }
        // SAFETY: writes one context handle, and balances the push in `enter`.
        let _ = unsafe { call!(cuCtxPopCurrent_v2(&mut null_mut())) };
    }
}
