//! Recognises a device pointer, and gives access to the range that starts there.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use corelane::abi::device::{DeviceFacts, DeviceMemory, DmaBuf, PeerMemory};
use corelane::abi::fault::Fault;
use corelane::abi::memory::{Atomic, Direction};
use corelane::{Piece, ViewMut};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED,
};
use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::{CUcontext, CUmemRangeHandleType, CUmemorytype, CUresult};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::batch::Stream;
use crate::cuda::call;
use crate::identity::Device;
use crate::peer::{self, Openings, Peer};
use crate::staging::Staging;
use crate::{Context, Error};

/// What all ranges of one context share.
#[derive(Debug)]
pub(crate) struct Copier {
    staging: Mutex<Staging>,
    /// For copies between GPUs, so that a long one does not hold up staging.
    pub between_gpus: Stream,
    pub openings: Openings,
    pub context: Arc<Context>,
}

impl Copier {
    fn of(context: Arc<Context>) -> Result<Arc<Self>, Error> {
        static ALL: Mutex<Vec<Weak<Copier>>> = Mutex::new(Vec::new());
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|copier| copier.strong_count() > 0);
        let mut live = all.iter().filter_map(Weak::upgrade);
        if let Some(copier) = live.find(|copier| copier.context.handle == context.handle) {
            return Ok(copier);
        }
        let copier = Arc::new(Self {
            staging: Mutex::new(Staging::new(&context)?),
            between_gpus: Stream::new(&context)?,
            openings: Openings::new(&context),
            context,
        });
        all.push(Arc::downgrade(&copier));
        Ok(copier)
    }

    fn staging(&self) -> MutexGuard<'_, Staging> {
        self.staging.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What the driver knows about a device address.
struct Pointer {
    owner: CUcontext,
    ordinal: c_int,
    is_managed: bool,
    allocation: std::ops::Range<u64>,
}

impl Pointer {
    /// `None` for host memory, pinned or not. This needs no current context.
    fn query(address: u64) -> Result<Option<Self>, Error> {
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
}

const NO_GPU_MEMORY: [CUresult; 6] = [
    CUresult::CUDA_ERROR_NOT_INITIALIZED,
    CUresult::CUDA_ERROR_DEINITIALIZED,
    CUresult::CUDA_ERROR_NO_DEVICE,
    CUresult::CUDA_ERROR_STUB_LIBRARY,
    CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
    CUresult::CUDA_ERROR_INVALID_CONTEXT,
];

/// A range inside one allocation of GPU memory.
#[derive(Debug)]
pub(crate) struct Range {
    pub facts: DeviceFacts,
    pub len: usize,
    pub copier: Arc<Copier>,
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
        let room = pointer.allocation.end.saturating_sub(address);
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
        let facts = DeviceFacts {
            gpu: context.uuid().to_string(),
            pci_address: context.pci_address().map(String::from),
            address,
            gpu_direct,
            handle: peer::export(&entered, pointer.allocation.start, address),
        };
        drop(entered);
        Ok(Some(Self {
            facts,
            len,
            copier: Copier::of(context)?,
        }))
    }

    /// The bytes from `address` to the end of its allocation, if that is GPU memory.
    pub fn room_at(address: u64) -> Result<Option<u64>, Error> {
        Ok(Pointer::query(address)?.map(|pointer| pointer.allocation.end.saturating_sub(address)))
    }

    fn copy_with(
        &self,
        staging: &mut Staging,
        direction: Direction,
        buffer: ViewMut<'_>,
        pieces: &[Piece],
    ) -> Result<(), Fault> {
        if !pieces
            .iter()
            .all(|piece| piece.fits(buffer.len() as u64, self.len as u64))
        {
            return Err(Fault::OutOfBounds);
        }
        // SAFETY: the pieces fit, and the memory is allocated by the promise made to `at`.
        unsafe { staging.copy(direction, self.facts.address, buffer, pieces) }.map_err(inaccessible)
    }
}

/// A fault cannot carry CUDA's reason, so that is logged.
pub(crate) fn inaccessible(error: Error) -> Fault {
    tracing::warn!("cannot copy GPU memory: {error}");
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
        let context = &self.copier.context;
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

    fn copy(
        &self,
        direction: Direction,
        buffer: ViewMut<'_>,
        pieces: &[Piece],
    ) -> Result<(), Fault> {
        self.copy_with(&mut self.copier.staging(), direction, buffer, pieces)
    }

    fn atomic(&self, offset: u64, atomic: Atomic) -> Result<u64, Fault> {
        let piece = [Piece {
            local: 0,
            remote: offset,
            len: 8,
        }];
        if piece[0].fits(8, self.len as u64) && !(self.facts.address + offset).is_multiple_of(8) {
            return Err(Fault::Misaligned);
        }
        // The lock is what makes the read and the write one step.
        let (mut staging, mut word) = (self.copier.staging(), [0; 8]);
        self.copy_with(
            &mut staging,
            Direction::Read,
            word.as_mut_slice().into(),
            &piece,
        )?;
        let old = u64::from_ne_bytes(word);
        let new = match atomic {
            Atomic::FetchAdd(addend) => old.wrapping_add(addend),
            Atomic::CompareSwap { expected, new } if expected == old => new,
            Atomic::CompareSwap { .. } => old,
        };
        if new != old {
            self.copy_with(
                &mut staging,
                Direction::Write,
                new.to_ne_bytes().as_mut_slice().into(),
                &piece,
            )?;
        }
        Ok(old)
    }

    fn open(&self, handle: &[u8], len: usize) -> Result<Arc<dyn PeerMemory>, String> {
        let peer = Peer::open(&self.copier, handle, len);
        Ok(Arc::new(peer.map_err(|error| error.to_string())?))
    }
}
