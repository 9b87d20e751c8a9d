//! Whether the CPU can read a range of this process's addresses. A CUDA device pointer, for one,
//! lies in a mapping that allows no access.

use std::ffi::c_void;
use std::fs::File;
use std::io::{BufRead, BufReader};

use rustix::mm::{Advice, madvise};

/// Up to this length, faulting a range in costs less than reading the list of mappings.
const SHORT: usize = 16 << 20;

/// The first address among the `len` at `start` that is known to be unreadable.
pub fn first_unreadable(start: usize, len: usize) -> Option<usize> {
    let Some(end) = start.checked_add(len) else {
        return Some(start);
    };
    let first_page = start - start % rustix::param::page_size();
    let pages = std::ptr::without_provenance_mut::<c_void>(first_page);
    // SAFETY: this advice changes no byte, and fails where a read would fault.
    let is_faulted_in = || unsafe { madvise(pages, end - first_page, Advice::LinuxPopulateRead) };
    // It also fails before Linux 5.14, and on a device's pages.
    if len == 0 || len <= SHORT && is_faulted_in().is_ok() {
        return None;
    }
    let mut next = start;
    for line in BufReader::new(File::open("/proc/thread-self/maps").ok()?).split(b'\n') {
        let line = line.ok()?;
        let mut fields = line.split(|byte| b"- ".contains(byte));
        let mut address = || usize::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
        let (from, to) = (address()?, address()?);
        if to <= next {
            continue;
        }
        if from > next || !fields.next()?.starts_with(b"r") {
            break;
        }
        next = to;
        if next >= end {
            return None;
        }
    }
    Some(next)
}
