//! A region's bytes, and what keeps them alive.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::abi::control::Place;
use crate::abi::device::{self, GpuWay};
use crate::abi::fault::Fault;
use crate::abi::memory::Memory;
use crate::abi::readable::first_unreadable;
use crate::abi::segment::Segment;
use crate::{Error, ErrorKind, Result};

type Owner = Box<dyn Any + Send>;

/// Why a GPU's stream could not be waited for.
pub(crate) fn stream_failure(fault: Fault) -> Error {
    match fault {
        Fault::Unsupported => Error::new(
            ErrorKind::InvalidInput,
            "the stream is being captured into a CUDA graph; call after the capture, or name \
             another stream",
        ),
        _ => Error::from(fault).because("CUDA reported an error, such as a failed kernel"),
    }
}

/// Outlives every peer's and NIC's use of the bytes.
pub(crate) struct Backing {
    pub memory: Memory,
    pub segment: Option<OwnedFd>,
    /// A bit for each [`GpuWay`] taken so far.
    ways: AtomicU8,
    owner: Mutex<Option<Owner>>,
}

impl Backing {
    fn new(memory: Memory, segment: Option<OwnedFd>, owner: Option<Owner>) -> Self {
        Self {
            memory,
            segment,
            ways: 0.into(),
            owner: Mutex::new(owner),
        }
    }

    pub fn shared(len: usize) -> Result<Self> {
        let (segment, fd) = Segment::backed("corelane-region", len).map_err(|cause| {
            Error::system(&format!("allocate {len} bytes of shared memory"), cause)
        })?;
        Ok(Self::new(Memory::shared(segment, len), Some(fd), None))
    }

    pub fn of_vec(mut vec: Vec<u8>) -> Self {
        // SAFETY: the vector's bytes do not move with it, and it is not touched until it is given
        // back by `Region::into_vec`, which consumes the region's last handle.
        unsafe { Self::foreign(vec.as_mut_ptr(), vec.len(), Box::new(vec)) }
    }

    /// # Safety
    /// As for [`Client::register_raw`](crate::Client::register_raw).
    unsafe fn foreign(start: *mut u8, len: usize, owner: Owner) -> Self {
        let start = if len == 0 {
            std::ptr::dangling_mut()
        } else {
            start
        };
        // SAFETY: the caller's promise.
        let memory = unsafe { Memory::here(start, len) };
        Self::new(memory, None, Some(owner))
    }

    /// As [`Backing::foreign`], for an address that may be a GPU's.
    ///
    /// # Safety
    /// As for [`Client::register_raw`](crate::Client::register_raw).
    pub unsafe fn anywhere(start: *mut u8, len: usize, owner: Owner) -> Result<Self> {
        // SAFETY: the caller's promise; the memory is dropped before its owner.
        match unsafe { device::recognise(start.addr() as u64, len) } {
            Ok(None) => match first_unreadable(start.addr(), len) {
                // SAFETY: the caller's promise.
                None => Ok(unsafe { Self::foreign(start, len, owner) }),
                Some(address) => Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!(
                        "cannot register {len} bytes at {start:p}: this process cannot read the \
                         address {address:#x}; if that is GPU memory, call corelane_gpu::enable() first"
                    ),
                )),
            },
            Ok(Some(memory)) => Ok(Self::new(Memory::on_device(memory), None, Some(owner))),
            Err(why) => Err(Error::new(
                ErrorKind::InvalidInput,
                format!("cannot register GPU memory: {why}"),
            )),
        }
    }

    fn owner(&self) -> MutexGuard<'_, Option<Owner>> {
        self.owner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_vec(&self) -> bool {
        self.owner().as_ref().is_some_and(|it| it.is::<Vec<u8>>())
    }

    /// Gives up the vector that holds the bytes, after which nothing may touch them.
    pub fn take_vec(&self) -> Option<Vec<u8>> {
        let owner = self.owner().take_if(|it| it.is::<Vec<u8>>())?;
        owner.downcast().ok().map(|vec| *vec)
    }

    pub fn place(&self) -> Place {
        match (self.memory.device(), self.memory.bytes(), &self.segment) {
            (Some(memory), ..) => Place::Gpu(memory.facts().clone()),
            (None, Some(bytes), None) => Place::Foreign {
                address: bytes.as_ptr().expose_provenance() as u64,
            },
            _ => Place::Shared,
        }
    }

    /// Notes that the bytes take `way`, and says whether they are a GPU's and that is new.
    pub fn takes(&self, way: GpuWay) -> bool {
        self.memory.device().is_some()
            && self.ways.fetch_or(1 << way as u8, Relaxed) & 1 << way as u8 == 0
    }

    pub fn has_taken(&self, way: GpuWay) -> bool {
        self.ways.load(Relaxed) & 1 << way as u8 != 0
    }
}
