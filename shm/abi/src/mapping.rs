//! A shared mapping of a file, placed so that huge pages can back it.

use std::ffi::c_void;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use super::view::ViewMut;

pub(super) const HUGE_PAGE: usize = 2 << 20;
/// Not yet in rustix, and not in every C library.
const MADV_COLLAPSE: libc::c_int = 25;

#[derive(Debug)]
pub(super) struct Mapping {
    start: *mut c_void,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and its bytes are reached only through views.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps the first `len` bytes of a file, which must have them and be unable to shrink.
    pub fn new(fd: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let mut mapping = Self::anywhere(fd, len, ProtFlags::READ | ProtFlags::WRITE)?;
        if len >= HUGE_PAGE {
            // Both only help, so either may fail.
            let _ = mapping.align();
            // SAFETY: the range is ours, and keeps its contents.
            let _ = unsafe { mm::madvise(mapping.start, len, Advice::LinuxHugepage) };
        }
        Ok(mapping)
    }

    /// The same for a file of which few pages are ever touched, and which a core dump leaves out.
    pub fn sparse(fd: BorrowedFd<'_>, len: usize, access: ProtFlags) -> io::Result<Self> {
        let mapping = Self::anywhere(fd, len, access)?;
        for advice in [Advice::LinuxNoHugepage, Advice::LinuxDontDump] {
            // SAFETY: the range is ours, and keeps its contents.
            let _ = unsafe { mm::madvise(mapping.start, len, advice) };
        }
        Ok(mapping)
    }

    fn anywhere(fd: BorrowedFd<'_>, len: usize, access: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel chooses a free address.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, fd, 0) }?;
        Ok(Self { start, len })
    }

    /// Moves to the boundary of a huge page. The kernel chooses one only where it would also choose
    /// huge pages unasked.
    fn align(&mut self) -> io::Result<()> {
        if self.start.addr().is_multiple_of(HUGE_PAGE) {
            return Ok(());
        }
        let len = self.len.next_multiple_of(rustix::param::page_size());
        // SAFETY: the kernel chooses a free range, and all that is replaced or unmapped lies in it.
        // No view of the old address exists, as `self` is borrowed alone.
        unsafe {
            let (none, private) = (ProtFlags::empty(), MapFlags::PRIVATE);
            let room = mm::mmap_anonymous(ptr::null_mut(), len + HUGE_PAGE, none, private)?;
            let before = room.addr().next_multiple_of(HUGE_PAGE) - room.addr();
            let start = room.byte_add(before);
            let _ = mm::munmap(room, before);
            let _ = mm::munmap(start.byte_add(len), HUGE_PAGE - before);
            self.start = mm::mremap_fixed(self.start, len, len, MremapFlags::MAYMOVE, start)?;
        }
        Ok(())
    }

    /// Backs the mapping with transparent huge pages, which Linux 6.1 and later give on request even
    /// where shared memory gets none unasked. Says whether it got them throughout.
    pub fn collapse(&self) -> bool {
        let len = self.len / HUGE_PAGE * HUGE_PAGE;
        // The kernel passes over a range with no page in it.
        let has_seeds = (0..len).step_by(HUGE_PAGE).all(|at| self.populate(at, 1));
        // SAFETY: the range is ours, and keeps its contents.
        len > 0 && has_seeds && unsafe { libc::madvise(self.start, len, MADV_COLLAPSE) } == 0
    }

    /// Backs and maps `len` bytes at `offset`, and says whether the kernel could.
    pub fn populate(&self, offset: usize, len: usize) -> bool {
        let range = self
            .bytes()
            .get(offset, len)
            .expect("a part of the mapping");
        // SAFETY: the range is ours, and keeps its contents.
        unsafe { mm::madvise(range.as_ptr().cast(), len, Advice::LinuxPopulateWrite) }.is_ok()
    }

    #[inline]
    pub fn bytes(&self) -> ViewMut<'_> {
        // SAFETY: the mapping lives as long as `self`, and its file cannot shrink. The one that is
        // not writable, a peer's table, is private to a module that only loads from it.
        unsafe { ViewMut::from_raw(self.start.cast(), self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and no view of it outlives `self`.
        let _ = unsafe { mm::munmap(self.start, self.len) };
    }
}
