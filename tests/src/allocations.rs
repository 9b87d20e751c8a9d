//! Counts each thread's allocations, and the bytes in use, in a suite that makes [`Counting`] its
//! global allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

static BYTES: AtomicUsize = AtomicUsize::new(0);

/// The bytes that all threads have allocated and not freed.
pub fn bytes_in_use() -> usize {
    let bytes = BYTES.load(Relaxed);
    assert!(bytes > 0, "Counting is not the global allocator");
    bytes
}

/// How often the calling thread has allocated so far.
pub fn count() -> u64 {
    let count = ALLOCATIONS.get();
    assert!(count > 0, "Counting is not the global allocator");
    count
}

/// The system's allocator, counted.
pub struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}
