//! A range of this process's GPU memory, as the client library uses it.

use std::ffi::{c_int, c_uint};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;
use std::task::Waker;

use corelane::abi::device::{DeviceFacts, DeviceMemory, DmaBuf, PeerMemory, StreamMark};
use corelane::abi::fault::Fault;
use corelane::abi::memory::{Atomic, Direction};
use corelane::{Piece, Stream, ViewMut};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED,
};
use cudarc::driver::sys::CUmemRangeHandleType;
use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
use rustix::io::{FdFlags, fcntl_setfd};
use zerocopy::IntoBytes;

use crate::copier::Hold;
use crate::cuda::call;
use crate::exporter::Export;
use crate::identity::Device;
use crate::ipc::IpcHandle;
use crate::mark::Mark;
use crate::peer::Peer;
use crate::pointer::Pointer;
use crate::watcher::Watched;
use crate::{Context, Error};

/// A range inside one allocation of GPU memory.
#[derive(Debug)]
pub(crate) struct Range {
    pub facts: DeviceFacts,
    pub len: usize,
    _export: Option<Export>,
    pub hold: Arc<Hold>,
}

/// The hook that [`enable`](crate::enable) installs.
///
/// # Safety
/// As for [`Range::at`].
pub(crate) unsafe fn recognise(
    address: u64,
    len: usize,
) -> Result<Option<Arc<dyn DeviceMemory>>, String> {
    // SAFETY: the caller's promise.
    let range = unsafe { Range::at(address, len) }.map_err(|error| error.to_string())?;
    Ok(range.map(|range| Arc::new(range) as _))
}

impl Range {
    /// The `len` bytes at `address`, if that is GPU memory.
    ///
    /// # Safety
    /// GPU memory, and so its context, must stay allocated for as long as the result lives.
    pub unsafe fn at(address: u64, len: usize) -> Result<Option<Self>, Error> {
        let Some(pointer) = Pointer::query(address)? else {
            return Ok(None);
        };
        let room = pointer.room_from(address);
        // With the virtual memory functions the allocation is the reserved range, mapped or not.
        if len as u64 > room || Pointer::query(address + (len as u64).saturating_sub(1))?.is_none()
        {
            return Err(Error::Range(format!(
                "{len} bytes at {address:#x} run past the end of their GPU allocation; register \
                 each allocation by itself"
            )));
        }
        // SAFETY: the caller's promise.
        let context = unsafe { Context::of_memory(pointer.owner, Device::at(pointer.ordinal)?) }?;
        let entered = context.enter()?;
        let gpu_direct = !pointer.is_managed
            && context.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0;
        // Otherwise `cudaMemcpy` may return before its bytes are where a NIC or a peer would read
        // them. Memory from the virtual memory functions refuses the attribute.
        // SAFETY: reads one int.
        let _ = unsafe {
            call!(cuPointerSetAttribute(
                std::ptr::from_ref::<c_uint>(&1).cast(),
                CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                address
            ))
        };
        let (handle, export) = IpcHandle::of(&context, &pointer, address, len)?.unzip();
        let facts = DeviceFacts {
            gpu: context.uuid().to_string(),
            pci_address: context.pci_address().map(String::from),
            address,
            gpu_direct,
            handle: handle.map(|handle| handle.as_bytes().to_vec()),
        };
        drop(entered);
        Ok(Some(Self {
            facts,
            len,
            _export: export.flatten(),
            hold: Hold::on(context)?,
        }))
    }
}

/// A fault cannot carry CUDA's reason, so that is logged.
pub(crate) fn inaccessible(error: Error) -> Fault {
    tracing::warn!("cannot use GPU memory: {error}");
    Fault::Inaccessible
}

impl DeviceMemory for Range {
    fn size(&self) -> usize {
        self.len
    }

    fn facts(&self) -> &DeviceFacts {
        &self.facts
    }

    fn dma_buf(&self) -> Option<DmaBuf> {
        let context = &self.hold.context;
        if !self.facts.gpu_direct
            || self.len == 0
            || context.attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0
        {
            return None;
        }
        let page = rustix::param::page_size();
        let offset = self.facts.address % page as u64;
        let (start, len) = (
            self.facts.address - offset,
            (offset as usize + self.len).next_multiple_of(page),
        );
        let (_entered, mut fd): (_, c_int) = (context.enter().ok()?, -1);
        let kind = CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: writes one descriptor.
        unsafe {
            call!(cuMemGetHandleForAddressRange(
                (&raw mut fd).cast(),
                start,
                len,
                kind,
                0
            ))
        }
        .inspect_err(|error| tracing::debug!("no DMA-BUF for GPU memory: {error}"))
        .ok()?;
        // SAFETY: the driver has just opened the descriptor for us.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        fcntl_setfd(&fd, FdFlags::CLOEXEC).ok()?;
        Some(DmaBuf::new(fd, self.facts.address))
    }

    fn mark(&self, stream: Stream, waker: &Waker) -> Result<Option<Box<dyn StreamMark>>, Fault> {
        let watch = |mark| Ok(Box::new(Watched::new(mark, waker)?) as _);
        Mark::place(&self.hold.context, stream)?
            .map(watch)
            .transpose()
    }

    fn copy(
        &self,
        direction: Direction,
        buffer: ViewMut<'_>,
        pieces: &[Piece],
    ) -> Result<(), Fault> {
        let fits = |piece: &Piece| piece.fits(buffer.len() as u64, self.len as u64);
        if !pieces.iter().all(fits) {
            return Err(Fault::OutOfBounds);
        }
        let mut staging = self.hold.copier.staging();
        // SAFETY: the pieces fit, and the memory is allocated by the promise made to `at`.
        unsafe { staging.copy(direction, self.facts.address, buffer, pieces) }.map_err(inaccessible)
    }

    fn atomic(&self, offset: u64, atomic: Atomic) -> Result<u64, Fault> {
        if offset
            .checked_add(8)
            .is_none_or(|end| end > self.len as u64)
        {
            return Err(Fault::OutOfBounds);
        }
        let word = self.facts.address + offset;
        if !word.is_multiple_of(8) {
            return Err(Fault::Misaligned);
        }
        // SAFETY: the word is aligned, and allocated by the promise made to `at`.
        unsafe { self.hold.copier.atomics().apply(word, atomic) }.map_err(inaccessible)
    }

    fn open(&self, handle: &[u8], len: usize) -> Result<Arc<dyn PeerMemory>, String> {
        let peer = Peer::open(&self.hold, handle, len);
        Ok(Arc::new(peer.map_err(|error| error.to_string())?))
    }
}
