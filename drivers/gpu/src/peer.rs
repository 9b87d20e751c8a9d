//! A peer's GPU memory, opened through CUDA IPC, and the copies between it and ours.

use std::any::Any;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Poll;

use corelane::Piece;
use corelane::abi::device::{DeviceCopy, DeviceMemory, PeerMemory};
use corelane::abi::fault::Fault;
use corelane::abi::memory::Direction;
use cudarc::driver::sys::{CUipcMem_flags, CUipcMemHandle};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::batch::{Batch, Event};
use crate::context::Entered;
use crate::copier::Copier;
use crate::cuda::call;
use crate::memory::{Range, inaccessible};
use crate::pointer::Pointer;
use crate::{Context, Error};

/// CUDA shares only whole allocations, so a range is a handle and a place in it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Exported {
    ipc: [u8; 64],
    base: u64,
    offset: u64,
    /// CUDA refuses a process its own handles, so two clients in one process use the address.
    process: u64,
}

/// Differs between processes, also across a fork or between namespaces of process ids.
fn this_process() -> u64 {
    static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    SECRET.hash_one(std::process::id())
}

/// Names `address` in the allocation at `base`. Only memory from `cuMemAlloc` has a handle.
pub(crate) fn export(_: &Entered<'_>, base: u64, address: u64) -> Option<Vec<u8>> {
    let mut ipc = CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: writes one handle.
    unsafe { call!(cuIpcGetMemHandle(&mut ipc, base)) }
        .inspect_err(|error| tracing::debug!("no CUDA IPC for GPU memory: {error}"))
        .ok()?;
    let exported = Exported {
        ipc: zerocopy::transmute!(ipc.reserved),
        base,
        offset: address - base,
        process: this_process(),
    };
    Some(exported.as_bytes().to_vec())
}

/// The allocations that a context has open, once for each opening. They close with the context's
/// last region at the latest, since the application may then destroy the context.
#[derive(Debug)]
pub(crate) struct Openings {
    bases: Mutex<Vec<u64>>,
    context: Arc<Context>,
}

impl Openings {
    pub fn new(context: &Arc<Context>) -> Self {
        Self {
            bases: Mutex::default(),
            context: context.clone(),
        }
    }

    fn bases(&self) -> MutexGuard<'_, Vec<u64>> {
        self.bases.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open(&self, _: &Entered<'_>, ipc: CUipcMemHandle) -> Result<u64, Error> {
        let (mut base, flags) = (0, CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32);
        // SAFETY: writes one address; the driver checks the handle.
        unsafe { call!(cuIpcOpenMemHandle_v2(&mut base, ipc, flags)) }?;
        self.bases().push(base);
        Ok(base)
    }

    fn close(&self, base: u64) {
        let (_entered, mut bases) = (self.context.enter(), self.bases());
        if let Some(position) = bases.iter().position(|&other| other == base) {
            // SAFETY: balances one opening, whose copies have ended.
            let _ = unsafe { call!(cuIpcCloseMemHandle(bases.swap_remove(position))) };
        }
    }
}

impl Drop for Openings {
    fn drop(&mut self) {
        let bases = self.bases().clone();
        bases.into_iter().for_each(|base| self.close(base));
    }
}

/// A range of a peer's GPU memory, in the address space of one of our contexts.
#[derive(Debug)]
pub(crate) struct Peer {
    address: u64,
    len: usize,
    /// The allocation to close.
    opened: Option<u64>,
    copier: Weak<Copier>,
}

impl Peer {
    pub fn open(copier: &Arc<Copier>, handle: &[u8], len: usize) -> Result<Self, Error> {
        let bad = || Error::Range("the peer's CUDA IPC handle does not cover its region".into());
        let exported = Exported::read_from_bytes(handle).map_err(|_| bad())?;
        let entered = copier.context.enter()?;
        let mut opened = None;
        if exported.process != this_process() {
            let ipc = CUipcMemHandle {
                reserved: zerocopy::transmute!(exported.ipc),
            };
            opened = Some(copier.openings.open(&entered, ipc)?);
        }
        let base = opened.unwrap_or(exported.base);
        let this = Self {
            address: base.wrapping_add(exported.offset),
            len,
            opened,
            copier: Arc::downgrade(copier),
        };
        let end = exported.offset.checked_add(len as u64).ok_or_else(bad)?;
        match Pointer::query(base)? {
            Some(pointer) if end <= pointer.room_from(base) => Ok(this),
            _ => Err(bad()),
        }
    }

    fn own<'a>(&self, local: &'a dyn DeviceMemory) -> Option<&'a Range> {
        let range = (local as &dyn Any).downcast_ref::<Range>()?;
        (Arc::as_ptr(&range.copier) == self.copier.as_ptr()).then_some(range)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // A copy keeps its context's copier alive.
        let Some(copier) = self.copier.upgrade() else {
            return;
        };
        if let Ok(entered) = copier.context.enter() {
            let _ = copier.between_gpus.drain(&entered);
        }
        self.opened
            .into_iter()
            .for_each(|base| copier.openings.close(base));
    }
}

impl PeerMemory for Peer {
    fn serves(&self, local: &dyn DeviceMemory) -> bool {
        self.own(local).is_some()
    }

    fn start(
        &self,
        direction: Direction,
        local: &Arc<dyn DeviceMemory>,
        pieces: &[Piece],
    ) -> Result<Box<dyn DeviceCopy>, Fault> {
        let own = self.own(&**local).ok_or(Fault::Unsupported)?;
        let mut batch = Batch::default();
        for piece in pieces {
            if !piece.fits(own.len as u64, self.len as u64) {
                return Err(Fault::OutOfBounds);
            }
            let (here, there) = (own.facts.address + piece.local, self.address + piece.remote);
            match direction {
                Direction::Read => batch.push(here, there, piece.len),
                Direction::Write => batch.push(there, here, piece.len),
            }
        }
        let Copier {
            context,
            between_gpus,
            ..
        } = &*own.copier;
        let done = Event::new(context).map_err(inaccessible)?;
        let entered = context.enter().map_err(inaccessible)?;
        // SAFETY: the pieces fit, the result holds our range until the event has happened, and
        // dropping `self` waits for the stream.
        unsafe { between_gpus.copy(&entered, &mut batch, &done) }.map_err(inaccessible)?;
        drop(entered);
        Ok(Box::new(Copying {
            done,
            context: context.clone(),
            _local: local.clone(),
        }))
    }
}

#[derive(Debug)]
struct Copying {
    done: Event,
    context: Arc<Context>,
    _local: Arc<dyn DeviceMemory>,
}

impl DeviceCopy for Copying {
    fn poll(&self) -> Poll<Result<(), Fault>> {
        let entered = self.context.enter();
        match entered.and_then(|entered| self.done.has_happened(&entered)) {
            Ok(false) => Poll::Pending,
            outcome => Poll::Ready(outcome.map(drop).map_err(inaccessible)),
        }
    }
}

impl Drop for Copying {
    fn drop(&mut self) {
        if let Ok(entered) = self.context.enter() {
            let _ = self.done.wait(&entered);
        }
    }
}
