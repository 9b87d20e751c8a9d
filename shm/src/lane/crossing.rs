//! A copy on a direct link whose local side is GPU memory: by the GPU alone where CUDA IPC opens
//! the peer's memory, and otherwise through the host.

#![forbid(unsafe_code)]

use std::task::Waker;

use super::pending::{Payload, Pending};
use super::worker::Worker;
use crate::abi::device::{DeviceCopy, GpuWay};
use crate::abi::fault::Fault;
use crate::abi::memory::Direction;
use crate::session::Grant;
use crate::{Piece, Region};

impl Payload {
    /// The last copy that a GPU has been given, if nothing else is left to do.
    pub fn gpu_copy(&self) -> Option<&dyn DeviceCopy> {
        let last = self.legs.iter().rfind(|leg| !leg.is_done);
        last.map_or(&self.crossing, |leg| &leg.crossing)
            .as_ref()?
            .on_gpu()
    }
}

impl Pending {
    pub fn gpu_copy(&self) -> Option<&dyn DeviceCopy> {
        self.payload.as_ref()?.gpu_copy()
    }
}

impl Worker {
    /// Has the end of each link's oldest GPU copy wake the lane, which is about to sleep.
    #[cold]
    pub fn await_gpu_copies(&self, waker: &Waker) {
        let links = self.busy.iter().filter_map(|&it| self.links[it].as_ref());
        for queue in links.flat_map(|link| [&link.pulls, &link.transfers]) {
            let oldest = queue.iter().find_map(|&it| self.table.at(it).gpu_copy());
            oldest.inspect(|copy| copy.wake_at_end(waker));
        }
    }
}

/// The progress of one copy. Once it is dropped, nothing touches the local memory.
pub(super) enum Crossing {
    OnGpu {
        // Declared first, so that the GPU has finished before the region is let go.
        copy: Box<dyn DeviceCopy>,
        _local: Region,
    },
    /// The operation's copier does it.
    ByHost,
}

impl Crossing {
    /// Each piece's `local` offset counts from the start of `local`, which must be on a GPU.
    pub fn start(
        grant: &Grant,
        direction: Direction,
        local: &Region,
        pieces: &[Piece],
    ) -> Result<Self, Fault> {
        let device = local.device().expect("a crossing starts on a GPU");
        let Some(opening) = grant.opened_for(&**device) else {
            local.note(GpuWay::Staged);
            return Ok(Self::ByHost);
        };
        local.note(GpuWay::CudaIpc);
        Ok(Self::OnGpu {
            copy: opening.memory.start(direction, device, pieces)?,
            _local: local.clone(),
        })
    }

    /// The copy, if the GPU carries it out alone.
    pub fn on_gpu(&self) -> Option<&dyn DeviceCopy> {
        match self {
            Self::OnGpu { copy, .. } => Some(&**copy),
            Self::ByHost => None,
        }
    }
}
