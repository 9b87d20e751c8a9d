//! A queue's host memory, which its client, the client's GPU and the engine all map: a page for the
//! mailbox, and then the rings.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use corelane::ViewMut;
use corelane::abi::segment::Segment;
use rustix::param::page_size;

use super::layout::{Command, Failure, Mailbox};

/// How many requests a queue may hold; a power of two. A warp posts up to 64 at once, and a NIC's
/// 16-bit index must tell all outstanding requests apart.
pub const DEPTHS: RangeInclusive<u32> = 64..=16_384;

/// One mapping of a queue's host memory.
#[derive(Debug)]
pub struct QueueMemory {
    segment: Segment,
    depth: u32,
}

impl QueueMemory {
    /// Makes the memory for a queue of either kind.
    pub fn new(depth: u32) -> io::Result<(Self, OwnedFd)> {
        let fd = Segment::sparse("corelane-kernel-queue", Self::len_for(depth)?)?;
        Ok((Self::map(fd.as_fd(), depth)?, fd))
    }

    /// Maps what another process made.
    pub fn map(fd: BorrowedFd<'_>, depth: u32) -> io::Result<Self> {
        let segment = Segment::map(fd, Self::len_for(depth)?)?;
        Ok(Self { segment, depth })
    }

    /// A GDA queue needs the most: a block and two completions of 64 bytes for each request, and
    /// pages for its records and its alignment.
    fn len_for(depth: u32) -> io::Result<usize> {
        if !depth.is_power_of_two() || !DEPTHS.contains(&depth) {
            let (least, most) = DEPTHS.into_inner();
            let why = format!("a depth must be a power of two from {least} to {most}, not {depth}");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
        }
        Ok((depth as usize * 4 * 64).next_multiple_of(page_size()) + 6 * page_size())
    }

    /// How many requests the queue holds.
    #[inline]
    pub fn depth(&self) -> u32 {
        self.depth
    }

    /// All of it, in whole pages.
    #[inline]
    pub fn bytes(&self) -> ViewMut<'_> {
        self.segment.bytes()
    }

    /// Where the rings may start.
    pub fn rings_offset() -> usize {
        page_size()
    }

    /// Tells the kernel that the queue has failed, unless it has been told so already.
    pub fn fail(&self, why: Failure) {
        let status = &self.mailbox().host_status;
        let _ = status.compare_exchange(0, why as u32, Release, Relaxed);
    }

    /// Why the queue has failed, as its kernel was or will be told.
    pub fn failure(&self) -> Option<Failure> {
        let mailbox = self.mailbox();
        Failure::from_code(mailbox.kernel_status.load(Acquire))
            .or_else(|| Failure::from_code(mailbox.host_status.load(Acquire)))
    }

    /// The mlx5 syndrome of the completion that failed a GDA queue.
    pub fn syndrome(&self) -> Option<u8> {
        Some(self.mailbox().syndrome.load(Acquire) as u8).filter(|&syndrome| syndrome != 0)
    }

    /// The latest doorbell that the kernel has left for a core to ring, or 0.
    #[inline]
    pub fn doorbell(&self) -> u64 {
        self.mailbox().doorbell.load(Acquire)
    }

    /// The slots of a command ring.
    #[inline]
    pub(super) fn commands(&self) -> &[Command] {
        let first = self.bytes().as_ptr().wrapping_add(Self::rings_offset());
        // SAFETY: the segment has room for them after its first page, and they are all atomics.
        unsafe { std::slice::from_raw_parts(first.cast(), self.depth as usize) }
    }

    #[inline]
    pub(super) fn mailbox(&self) -> &Mailbox {
        // SAFETY: a mailbox is all atomics.
        unsafe { self.segment.layout() }
    }
}
