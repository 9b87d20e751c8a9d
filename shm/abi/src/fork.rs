//! Keeps a forked child away from its parent's attachment: the child loses its copies of our
//! sockets, so that it cannot keep a dead parent's name alive, and its handles know they are dead.

use std::os::fd::RawFd;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// One bit for each descriptor below Linux's default `fs.nr_open`. A bitmap, because the handler
/// runs where no lock may be taken.
static SOCKETS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that a handle was made in.
#[derive(Clone, Copy, Debug)]
pub struct Birthplace(u32);

impl Birthplace {
    /// This process.
    pub fn here() -> Self {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            // SAFETY: the handler makes only async-signal-safe calls.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        });
        Self(FORKS.load(Relaxed))
    }

    /// Whether the caller is a forked child of that process.
    #[inline]
    pub fn is_forked(self) -> bool {
        FORKS.load(Relaxed) != self.0
    }
}

/// Says whether a forked child is to lose `fd`.
pub(crate) fn close_in_child(fd: RawFd, close: bool) {
    let Some(word) = SOCKETS.get(fd as usize / 64) else {
        return;
    };
    let bit = 1 << (fd % 64);
    if close {
        word.fetch_or(bit, Relaxed);
    } else {
        word.fetch_and(!bit, Relaxed);
    }
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    // The numbers stay taken, by an inert descriptor, since their owners will still close them.
    // SAFETY: the call has no pointer arguments.
    let inert = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
    for (index, word) in SOCKETS.iter().enumerate() {
        let mut bits = word.load(Relaxed);
        while bits != 0 {
            let fd = index as RawFd * 64 + bits.trailing_zeros() as RawFd;
            bits &= bits - 1;
            // SAFETY: `fd` is one of our sockets, and remains a valid descriptor for its owner.
            unsafe { libc::dup3(inert, fd, libc::O_CLOEXEC) };
        }
    }
    // SAFETY: `inert` was opened above and nothing else refers to it.
    unsafe { libc::close(inert) };
}
