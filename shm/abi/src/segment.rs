//! Shared memory: sealed memfds and their mappings. A segment has no name, leaves nothing behind
//! after a crash, and cannot shrink under those who mapped it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::ProtFlags;

use super::headroom::headroom;
use super::mapping::{HUGE_PAGE, Mapping};
use super::view::ViewMut;

/// A mapped segment.
#[derive(Debug)]
pub struct Segment {
    map: Mapping,
}

fn unsealed(name: &str, len: usize, flags: MemfdFlags) -> io::Result<OwnedFd> {
    let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let fd = fs::memfd_create(name, flags)?;
    fs::ftruncate(&fd, len as u64)?;
    Ok(fd)
}

fn sealed(name: &str, len: usize, flags: MemfdFlags) -> io::Result<OwnedFd> {
    let fd = unsealed(name, len, flags)?;
    fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(fd)
}

/// The size of a segment that another process made, if it is sealed and has at least `len` bytes.
fn checked_size(fd: BorrowedFd<'_>, len: usize) -> io::Result<usize> {
    let refuse = |why: String| Err(io::Error::new(io::ErrorKind::InvalidData, why));
    if !fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
        return refuse("the segment is not a memfd sealed against shrinking".into());
    }
    let size = fs::fstat(fd)?.st_size as usize;
    if size < len.max(1) {
        return refuse(format!(
            "the segment has {size} bytes, not the {len} that were announced"
        ));
    }
    Ok(size)
}

/// Backs a whole segment now, so that a shortage is an error here and not a SIGBUS later.
fn back(fd: &OwnedFd, len: usize) -> io::Result<()> {
    Ok(rustix::io::retry_on_intr(|| {
        fs::fallocate(fd, FallocateFlags::empty(), 0, len as u64)
    })?)
}

impl Segment {
    /// Makes a zeroed segment whose pages cost nothing until they are touched.
    pub fn sparse(name: &str, len: usize) -> io::Result<OwnedFd> {
        sealed(name, len, MemfdFlags::empty())
    }

    /// Makes and maps a zeroed segment of at least `len` bytes, backed at once, on huge pages if
    /// it is large and the host has them.
    pub fn backed(name: &str, len: usize) -> io::Result<(Self, OwnedFd)> {
        let huge = || {
            let len = len
                .checked_next_multiple_of(HUGE_PAGE)
                .filter(|_| len >= HUGE_PAGE)?;
            let fd = sealed(name, len, MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB).ok()?;
            let segment = Self::map(fd.as_fd(), len).ok()?;
            back(&fd, len).ok().map(|()| (segment, fd))
        };
        if let Some(made) = huge() {
            return Ok(made);
        }
        let len = len.max(1);
        // Asking costs about as much as backing a small segment does.
        if let Some(left) = (len >= HUGE_PAGE)
            .then(headroom)
            .flatten()
            .filter(|&left| left < len as u64)
        {
            let why = format!(
                "the host and this process's control group have only {} MiB left",
                left >> 20
            );
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, why));
        }
        let fd = Self::sparse(name, len)?;
        let segment = Self::map(fd.as_fd(), len)?;
        segment.map.collapse();
        if !segment.map.populate(0, len) {
            back(&fd, len)?;
        }
        Ok((segment, fd))
    }

    /// Maps a segment that another process made, once it is seen to be sealed and to have at
    /// least `len` bytes.
    pub fn map(fd: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        // No more than was announced, and so counted, however large the file is.
        let size = checked_size(fd, len)?.min(len.max(1).next_multiple_of(HUGE_PAGE));
        Mapping::new(fd, size).map(|map| Self { map })
    }

    /// As [`Segment::map`], for one of which few pages are ever touched.
    pub(super) fn map_sparse(fd: BorrowedFd<'_>, len: usize, writable: bool) -> io::Result<Self> {
        checked_size(fd, len)?;
        let mut access = ProtFlags::READ;
        access.set(ProtFlags::WRITE, writable);
        Mapping::sparse(fd, len, access).map(|map| Self { map })
    }

    /// Makes and maps a sparse segment that can be written through this mapping alone.
    pub(super) fn published(name: &str, len: usize) -> io::Result<(Self, OwnedFd)> {
        let fd = unsealed(name, len, MemfdFlags::empty())?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW)?;
        let segment = Self::map_sparse(fd.as_fd(), len, true)?;
        // Linux has had the first since 5.1.
        fs::fcntl_add_seals(&fd, SealFlags::FUTURE_WRITE | SealFlags::SEAL)
            .or_else(|_| fs::fcntl_add_seals(&fd, SealFlags::SEAL))?;
        Ok((segment, fd))
    }

    /// Whether this host gives a large segment transparent huge pages when it is asked to.
    pub fn collapses() -> bool {
        let trial = |fd: OwnedFd| Self::map(fd.as_fd(), HUGE_PAGE);
        let trial = Self::sparse("corelane-trial", HUGE_PAGE).and_then(trial);
        trial.is_ok_and(|segment| segment.map.collapse())
    }

    /// The mapped bytes, which start on a page boundary.
    #[inline]
    pub fn bytes(&self) -> ViewMut<'_> {
        self.map.bytes()
    }

    /// The `T` at the start of the segment.
    ///
    /// # Safety
    /// Every bit pattern must be a valid `T`, and `T` must consist of atomics and `UnsafeCell`s.
    #[inline]
    pub unsafe fn layout<T>(&self) -> &T {
        assert!(size_of::<T>() <= self.bytes().len());
        // SAFETY: the mapping is large enough and page-aligned; the caller vouches for `T`.
        unsafe { &*self.bytes().as_ptr().cast() }
    }
}

/// A segment from some offset on.
#[derive(Clone, Debug)]
pub(super) struct Part {
    segment: Arc<Segment>,
    offset: usize,
}

impl Part {
    pub fn new(segment: Arc<Segment>, offset: usize) -> Self {
        Self { segment, offset }
    }

    /// # Safety
    /// As for [`Segment::layout`].
    #[inline]
    pub unsafe fn layout<T>(&self) -> &T {
        let bytes = self.segment.bytes().get(self.offset, size_of::<T>());
        let start = bytes.map(|bytes| bytes.as_ptr().cast::<T>());
        let start = start.filter(|start| start.is_aligned());
        // SAFETY: the range is mapped and aligned; the caller vouches for `T`.
        unsafe { &*start.expect("a part is laid out for its type") }
    }
}
