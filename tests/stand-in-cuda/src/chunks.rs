//! The virtual memory functions: chunks of memory, and reserved ranges to map them in.

use std::ffi::{c_int, c_uint};
use std::fs::File;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::Arc;

use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::memory::{Allocation, Origin, backing};
use crate::state::{Handle, Outcome, Refusal, State, answer, in_context, require};
use crate::{INVALID_VALUE, Status};

const GRANULE: usize = 2 << 20;
const POSIX_DESCRIPTOR: c_uint = 1;
const NOT_FOUND: Status = 500;

pub struct Chunk {
    file: File,
    len: usize,
    is_shareable: bool,
}

pub struct Mapped {
    chunk: Arc<Chunk>,
    /// The device that may use it.
    pub device: Option<c_int>,
}

impl Allocation {
    /// The chunk that is mapped at `offset`, and its own offsets.
    pub fn chunk(&self, offset: usize) -> Option<(std::ops::Range<usize>, &Mapped)> {
        let (&start, mapped) = self.chunks.range(..=offset).next_back()?;
        Some((start..start + mapped.chunk.len, mapped)).filter(|(it, _)| it.contains(&offset))
    }
}

impl State {
    fn reserved(&mut self, address: u64, len: usize) -> Outcome<(&mut Allocation, usize)> {
        let found = self.allocations.range_mut(..=address).next_back();
        found
            .map(|(base, it)| (it, (address - base) as usize))
            .filter(|(it, offset)| it.origin == Origin::Reserved && offset + len <= it.len)
            .ok_or(Refusal::Violation(
                INVALID_VALUE,
                "the range is not reserved",
            ))
    }

    fn refer_to(&mut self, chunk: Arc<Chunk>) -> Handle {
        let handle = self.new_handle();
        self.chunks.insert(handle, chunk);
        handle
    }
}

const NO_CHUNK: Refusal = Refusal::Violation(INVALID_VALUE, "no such chunk");

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressReserve(address: &mut u64, len: usize) -> Status {
    in_context("cuMemAddressReserve", |state, context| {
        require(
            len.is_multiple_of(GRANULE),
            INVALID_VALUE,
            "the length is not whole granules",
        )?;
        *address = state.place(context, Origin::Reserved, len, backing(len));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressFree(address: u64, len: usize) -> Status {
    answer("cuMemAddressFree", |state| {
        let freed = state.allocations.remove(&address);
        let is_empty = freed.is_some_and(|it| it.len == len && it.chunks.is_empty());
        require(
            is_empty,
            INVALID_VALUE,
            "no empty reserved range starts there",
        )
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemCreate(handle: &mut Handle, len: usize, properties: &[c_uint; 2]) -> Status {
    answer("cuMemCreate", |state| {
        let (file, is_shareable) = (backing(len), properties[1] & POSIX_DESCRIPTOR != 0);
        *handle = state.refer_to(Arc::new(Chunk {
            file,
            len,
            is_shareable,
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRelease(handle: Handle) -> Status {
    answer("cuMemRelease", |state| {
        state.chunks.remove(&handle).map(drop).ok_or(NO_CHUNK)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemMap(address: u64, len: usize, from: usize, handle: Handle) -> Status {
    answer("cuMemMap", |state| {
        let chunk = state.chunks.get(&handle).ok_or(NO_CHUNK)?.clone();
        let (range, offset) = state.reserved(address, len)?;
        let fits = (from, len) == (0, chunk.len) && range.chunk(offset).is_none();
        require(
            fits,
            INVALID_VALUE,
            "a chunk is mapped whole, and at a free address",
        )?;
        let at = range.bytes.as_mut_ptr().wrapping_add(offset).cast();
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::SHARED | MapFlags::FIXED,
        );
        // SAFETY: the addresses are this range's.
        unsafe { mmap(at, len, access, flags, &chunk.file, 0) }.expect("a mapping");
        range.chunks.insert(
            offset,
            Mapped {
                chunk,
                device: None,
            },
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemUnmap(address: u64, len: usize) -> Status {
    answer("cuMemUnmap", |state| {
        let (range, offset) = state.reserved(address, len)?;
        let is_whole = range
            .chunks
            .remove(&offset)
            .is_some_and(|it| it.chunk.len == len);
        require(is_whole, INVALID_VALUE, "no such mapping starts there")
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemSetAccess(address: u64, len: usize, access: &[c_int; 3]) -> Status {
    answer("cuMemSetAccess", |state| {
        let (range, offset) = state.reserved(address, len)?;
        for (_, mapped) in range.chunks.range_mut(offset..offset + len) {
            mapped.device = matches!(access, [1, _, 3]).then_some(access[1]);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAddressRange_v2(base: &mut u64, len: &mut usize, address: u64) -> Status {
    in_context("cuMemGetAddressRange_v2", |state, _| {
        let (allocation, offset) = state.allocation(address).ok_or(Refusal::Error(NOT_FOUND))?;
        let part = allocation
            .chunk(offset)
            .map_or(0..allocation.len, |(part, _)| part);
        (*base, *len) = (address - (offset - part.start) as u64, part.len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRetainAllocationHandle(handle: &mut Handle, address: u64) -> Status {
    answer("cuMemRetainAllocationHandle", |state| {
        let found = state
            .allocation(address)
            .and_then(|(it, offset)| it.chunk(offset));
        let chunk = found.ok_or(Refusal::Error(INVALID_VALUE))?.1.chunk.clone();
        *handle = state.refer_to(chunk);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemExportToShareableHandle(
    fd: &mut c_int,
    handle: Handle,
    kind: c_uint,
) -> Status {
    answer("cuMemExportToShareableHandle", |state| {
        let chunk = state.chunks.get(&handle).ok_or(NO_CHUNK)?;
        if !chunk.is_shareable || kind != POSIX_DESCRIPTOR {
            return Err(Refusal::Error(INVALID_VALUE));
        }
        *fd = chunk.file.try_clone().expect("a descriptor").into_raw_fd();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemImportFromShareableHandle(handle: &mut Handle, fd: usize) -> Status {
    answer("cuMemImportFromShareableHandle", |state| {
        // SAFETY: the caller gives an open descriptor.
        let fd = unsafe { BorrowedFd::borrow_raw(fd as c_int) };
        let file = File::from(fd.try_clone_to_owned().expect("a descriptor"));
        let len = file.metadata().expect("a memfd").len() as usize;
        *handle = state.refer_to(Arc::new(Chunk {
            file,
            len,
            is_shareable: false,
        }));
        Ok(())
    })
}
