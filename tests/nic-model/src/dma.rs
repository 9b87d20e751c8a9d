//! The model's only access to the program's memory.
//!
//! A [`Span`] is made from an address that the program gave to the kernel driver. The program
//! promises to keep it mapped until it destroys the object that holds it.

use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};
use std::{ptr, slice};

use memmap2::MmapRaw;
use rustix::io::Errno;
use zerocopy::{FromBytes, IntoBytes};

/// A range of the program's memory.
#[derive(Clone, Copy)]
pub struct Span {
    start: usize,
    len: usize,
}

impl Span {
    /// Takes a range that is only used during the system call that names it.
    pub fn of_argument(start: u64, len: usize) -> Result<Self, Errno> {
        let start = start as usize;
        if (start == 0 && len != 0) || start.checked_add(len).is_none() {
            return Err(Errno::FAULT);
        }
        Ok(Self { start, len })
    }

    /// Takes a range as the kernel does when it pins one: every page must allow the access.
    pub fn pin(start: u64, len: usize, writable: bool) -> Result<Self, Errno> {
        let span = Self::of_argument(start, len)?;
        let first_page = span.start & !(rustix::param::page_size() - 1);
        let advice = match writable {
            true => libc::MADV_POPULATE_WRITE,
            false => libc::MADV_POPULATE_READ,
        };
        // SAFETY: this advice faults pages in and changes no contents.
        let populate = |len| unsafe { libc::madvise(first_page as *mut _, len, advice) == 0 };
        // Kernels before 5.14 refuse the advice even for no bytes, and cannot tell us.
        if !populate(span.start + len - first_page) && populate(0) {
            return Err(Errno::FAULT);
        }
        Ok(span)
    }

    pub fn len(self) -> usize {
        self.len
    }

    /// The bytes that count against the locked-memory limit.
    pub fn locked_bytes(self) -> u64 {
        let page = rustix::param::page_size();
        (self.start % page + self.len).next_multiple_of(page) as u64
    }

    /// Panics unless the part lies inside this span.
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        let start = self.start + offset;
        Self { start, len }
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        let end = bytes.len();
        bytes.resize(end + self.len, 0);
        self.copy_to(&mut bytes[end..]);
    }

    pub fn read<T: FromBytes + IntoBytes>(self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        let part = self.part(offset, size_of::<T>());
        part.copy_to(value.as_mut_bytes());
        value
    }

    fn copy_to(self, bytes: &mut [u8]) {
        // SAFETY: the span is mapped, and both callers pass a buffer of its length.
        unsafe { ptr::copy(self.start as *const u8, bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Stores the last byte last, because that is the one a program polls.
    pub fn write(self, offset: usize, bytes: &[u8]) {
        let target = self.part(offset, bytes.len()).start as *mut u8;
        let Some((&last, rest)) = bytes.split_last() else {
            return;
        };
        // SAFETY: the part is mapped, and only spans that allow writing are written.
        unsafe {
            ptr::copy(rest.as_ptr(), target, rest.len());
            AtomicU8::from_ptr(target.add(rest.len())).store(last, Ordering::Release);
        }
    }

    /// One 32-bit word of a doorbell record.
    pub fn word(&self, index: usize) -> &AtomicU32 {
        let start = self.part(index * 4, 4).start;
        assert!(start.is_multiple_of(4));
        // SAFETY: the word is mapped and aligned.
        unsafe { AtomicU32::from_ptr(start as *mut u32) }
    }

    /// The target of an atomic operation, if the span starts at an aligned address.
    pub fn atomic(&self) -> Option<&AtomicU64> {
        let start = self.part(0, 8).start;
        // SAFETY: the word is mapped and aligned.
        start
            .is_multiple_of(8)
            .then(|| unsafe { AtomicU64::from_ptr(start as *mut u64) })
    }
}

/// The words of a page that the program also maps.
pub fn words(page: &MmapRaw) -> &[AtomicU64] {
    // SAFETY: a mapping is page-aligned and lives as long as the borrow; any bits are valid.
    unsafe { slice::from_raw_parts(page.as_ptr().cast(), page.len() / 8) }
}
