//! The GDA probe: what a GPU can do for a queue that its kernels drive. It needs a context, so it
//! runs in the application's process, and no answer is kept.

use std::ptr::NonNull;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING,
};

use crate::identity::{Device, Uuid};
use crate::mapping::{HostMapping, Kind};
use crate::{Context, Error};

/// What the probe found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probed {
    /// The GPU whose context was used.
    pub gpu: Uuid,
    /// Whether its memory can be exported to a NIC by DMA-BUF.
    pub dma_buf: bool,
    /// Whether the doorbell page, if one was given, could be mapped into it.
    pub gpu_rings_doorbell: Option<Result<(), Error>>,
    /// Whether a running kernel sees a NIC's writes to its memory in order, with no flush.
    pub ordered_writes: bool,
}

/// Probes `gpu`, or any GPU, in a primary context that is already active. With none active it
/// fails, unless `retain_inactive_ctx` lets it retain one, which it then releases.
///
/// # Safety
/// `doorbell_page` must be the start of a page that stays mapped during the call.
pub unsafe fn probe(
    gpu: Option<&str>,
    retain_inactive_ctx: bool,
    doorbell_page: Option<NonNull<u8>>,
) -> Result<Probed, Error> {
    let context = match Context::borrow(gpu) {
        Err(Error::NoContext { .. }) if retain_inactive_ctx => Context::create(gpu),
        borrowed => borrowed,
    }?;
    let map = |page: NonNull<u8>| {
        // SAFETY: the caller's promise; the mapping is dropped at once.
        unsafe {
            HostMapping::new(
                &context,
                page.as_ptr(),
                rustix::param::page_size(),
                Kind::Io,
            )
        }
        .map(drop)
    };
    Ok(Probed {
        gpu: context.uuid().clone(),
        dma_buf: context.attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0,
        gpu_rings_doorbell: doorbell_page.map(map),
        ordered_writes: context.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) != 0,
    })
}

/// Whether the memory of `gpu` can be exported by DMA-BUF. It needs CUDA initialised, but no context.
pub fn exports_dma_buf(gpu: &str) -> Result<bool, Error> {
    Ok(Device::named(gpu)?.attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0)
}
