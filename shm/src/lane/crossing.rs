//! A copy on a direct link whose local side is GPU memory: by the GPU alone where CUDA IPC opens
//! the peer's memory, and otherwise through the host.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::task::{Poll, ready};

use crate::abi::device::{DeviceCopy, DeviceMemory, GpuWay};
use crate::abi::fault::Fault;
use crate::abi::memory::{Direction, Ticket};
use crate::abi::piece::Cursor;
use crate::abi::stage::pack;
use crate::session::Grant;
use crate::{Piece, Region};

/// The most that a copy holds on the host at once.
const SLICE_BYTES: u64 = 1 << 20;

/// The progress of one copy. Once it is dropped, nothing touches the local memory.
pub(super) enum Crossing {
    OnGpu {
        // Declared first, so that the GPU has finished before the region is let go.
        copy: Box<dyn DeviceCopy>,
        _local: Region,
    },
    ByHost(Relay),
}

impl Crossing {
    /// Each piece's `local` offset counts from the start of `local`, which must be on a GPU.
    pub fn start(
        grant: &Grant,
        direction: Direction,
        local: &Region,
        pieces: &[Piece],
    ) -> Result<Self, Fault> {
        let device = device_of(local);
        let Some(peer) = grant.opened_for(&**device) else {
            local.note(GpuWay::Staged);
            return Ok(Self::ByHost(Relay::default()));
        };
        local.note(GpuWay::CudaIpc);
        let copy = peer.start(direction, device, pieces)?;
        Ok(Self::OnGpu {
            copy,
            _local: local.clone(),
        })
    }

    /// Takes the arguments that [`start`](Self::start) had.
    pub fn poll(
        &mut self,
        grant: &Grant,
        direction: Direction,
        local: &Region,
        pieces: &[Piece],
    ) -> Poll<Result<(), Fault>> {
        match self {
            Self::OnGpu { copy, .. } => copy.poll(),
            Self::ByHost(relay) => relay.poll(grant, direction, &**device_of(local), pieces),
        }
    }
}

fn device_of(local: &Region) -> &Arc<dyn DeviceMemory> {
    local.device().expect("a crossing starts on a GPU")
}

/// Moves a copy slice by slice.
#[derive(Default)]
pub(super) struct Relay {
    cursor: Cursor,
    ticket: Ticket,
    /// The slice, for a peer whose memory is not mapped here.
    bytes: Vec<u8>,
    /// The slice's runs between the host and the GPU, whose offsets are the `remote` ones.
    near: Vec<Piece>,
    /// Its runs between `bytes` and the peer's region, while those are unfinished.
    far: Vec<Piece>,
}

impl Relay {
    fn poll(
        &mut self,
        grant: &Grant,
        direction: Direction,
        local: &dyn DeviceMemory,
        pieces: &[Piece],
    ) -> Poll<Result<(), Fault>> {
        let at_gpu = match direction {
            Direction::Read => Direction::Write,
            Direction::Write => Direction::Read,
        };
        while !self.far.is_empty() || !self.cursor.at_end(pieces) {
            if let Some(mapped) = grant.memory.bytes() {
                self.cut(pieces);
                local.copy(at_gpu, mapped, flip(&mut self.near))?;
                continue;
            }
            if self.far.is_empty() {
                let len = self.cut(pieces);
                self.bytes.resize(len, 0);
                pack(&mut self.near, |_, run| self.far.push(run));
                flip(&mut self.near);
                if direction == Direction::Write {
                    local.copy(at_gpu, self.bytes.as_mut_slice().into(), &self.near)?;
                }
            }
            let bytes = self.bytes.as_mut_slice().into();
            ready!(
                grant
                    .memory
                    .copy(&mut self.ticket, direction, bytes, &self.far)
            )?;
            self.far.clear();
            if direction == Direction::Read {
                local.copy(at_gpu, bytes, &self.near)?;
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Puts the next slice's runs in `near`, and says how many bytes they have.
    fn cut(&mut self, pieces: &[Piece]) -> usize {
        let mut room = SLICE_BYTES;
        self.near.clear();
        while let Some(run) = self.cursor.take(pieces, room) {
            room -= run.len;
            self.near.push(run);
        }
        (SLICE_BYTES - room) as usize
    }
}

fn flip(runs: &mut [Piece]) -> &[Piece] {
    for run in &mut *runs {
        (run.local, run.remote) = (run.remote, run.local);
    }
    runs
}
