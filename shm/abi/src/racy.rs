//! Copies of bytes that other threads may read and write at the same time.
//!
//! A plain copy would then be a data race, and Rust has no atomic one. So the copying is done in
//! assembly, where the compiler can assume nothing about it: it acts as a relaxed atomic access to
//! each byte. The instructions are those that a plain copy would have.

use std::arch::asm;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("Corelane runs on x86-64 and AArch64");

/// # Safety
/// Eight bytes at `from` must be readable.
#[inline(always)]
unsafe fn load(from: *const u8) -> u64 {
    let word;
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, [{}]", lateout(reg) word, in(reg) from, options(pure, readonly, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("ldr {}, [{}]", lateout(reg) word, in(reg) from, options(pure, readonly, nostack, preserves_flags));
    }
    word
}

/// # Safety
/// Eight bytes at `to` must be writable.
#[inline(always)]
unsafe fn store(to: *mut u8, word: u64) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov [{}], {}", in(reg) to, in(reg) word, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("str {1}, [{0}]", in(reg) to, in(reg) word, options(nostack, preserves_flags));
    }
}

/// Calls `memmove` or `memset`.
///
/// # Safety
/// As for that function.
#[inline(always)]
unsafe fn call(function: *const (), to: *mut u8, source: *const u8, len: usize) {
    // SAFETY: the caller's promise; the call follows the C convention.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("call {}", in(reg) function, in("rdi") to, in("rsi") source, in("rdx") len, clobber_abi("C"));
        #[cfg(target_arch = "aarch64")]
        asm!("blr {}", in(reg) function, in("x0") to, in("x1") source, in("x2") len, clobber_abi("C"));
    }
}

/// As `ptr::copy`, and without a call for the lengths that small messages have.
///
/// # Safety
/// `from` must be readable and `to` writable for `len` bytes.
#[inline(always)]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise; every word lies within the first `len` bytes.
    unsafe {
        match len {
            0 => {}
            8..=16 => {
                let (first, last) = (load(from), load(from.add(len - 8)));
                store(to, first);
                store(to.add(len - 8), last);
            }
            17..=32 => {
                let words = [0, 8, len - 16, len - 8].map(|at| (at, load(from.add(at))));
                for (at, word) in words {
                    store(to.add(at), word);
                }
            }
            _ => call(libc::memmove as *const (), to, from, len),
        }
    }
}

/// As `ptr::write_bytes`.
///
/// # Safety
/// `to` must be writable for `len` bytes.
pub(super) unsafe fn fill(to: *mut u8, value: u8, len: usize) {
    let value = std::ptr::without_provenance(value.into());
    if len > 0 {
        // SAFETY: the caller's promise.
        unsafe { call(libc::memset as *const (), to, value, len) }
    }
}
