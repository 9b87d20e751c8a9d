//! GPU memory for a queue's state and for Corelane's own programs, which have no CUDA runtime to
//! allocate it.

use std::sync::Arc;

use corelane::abi::device::DeviceMemory;
use corelane::abi::memory::Direction;
use corelane::{Client, ErrorKind, Piece, Region, RegionOptions, ThreadMode, ViewMut};

use crate::allocation::Allocation;
use crate::cuda::call;
use crate::memory::Range;
use crate::{Context, Error};

/// One allocation of GPU memory.
#[derive(Debug)]
pub struct Buffer {
    range: Range,
    _allocation: Allocation,
}

impl Buffer {
    /// Allocates `len` zeroed bytes.
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self, Error> {
        let (entered, allocation) = (context.enter()?, Allocation::new(context, len)?);
        let address = allocation.address;
        // SAFETY: the allocation is dropped after the range.
        let range = unsafe { Range::at(address, len) }?
            .ok_or_else(|| Error::Range("CUDA does not know its own allocation".into()))?;
        let stream = &range.hold.copier.between_gpus;
        // SAFETY: the bytes are ours, and the stream is drained before anyone has their address.
        unsafe { call!(cuMemsetD8Async(address, 0, len, stream.handle.0)) }?;
        stream.drain(&entered)?;
        Ok(Self {
            range,
            _allocation: allocation,
        })
    }

    /// Allocates `len` zeroed bytes, and registers them with `client`. They are freed with the region.
    pub fn region<M: ThreadMode>(
        context: &Arc<Context>,
        client: &Client<M>,
        len: usize,
        options: &RegionOptions,
    ) -> corelane::Result<Region> {
        crate::enable();
        let buffer = Self::new(context, len).map_err(|error| {
            corelane::Error::new(
                ErrorKind::System,
                format!("cannot allocate GPU memory: {error}"),
            )
        })?;
        let start = std::ptr::without_provenance_mut(buffer.address() as usize);
        // SAFETY: the buffer is the owner, and is used no more.
        unsafe { client.register_raw(start, len, buffer, options) }
    }

    /// The device pointer.
    pub fn address(&self) -> u64 {
        self.range.facts.address
    }

    /// Copies out the bytes at `offset`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        self.copy(Direction::Read, offset, into.into())
    }

    /// Copies `from` to `offset`.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<(), Error> {
        // SAFETY: a write to the GPU only reads the host's bytes.
        let from = unsafe { ViewMut::from_raw(from.as_ptr().cast_mut(), from.len()) };
        self.copy(Direction::Write, offset, from)
    }

    fn copy(&self, direction: Direction, offset: usize, host: ViewMut<'_>) -> Result<(), Error> {
        let len = host.len();
        let piece = Piece {
            local: 0,
            remote: offset as u64,
            len: len as u64,
        };
        self.range.copy(direction, host, &[piece]).map_err(|fault| {
            Error::Range(format!(
                "cannot copy {len} bytes at offset {offset} of a GPU buffer: {fault:?}"
            ))
        })
    }
}
