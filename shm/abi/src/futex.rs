//! Sleeping on a few flags at once. It wakes a thread about a quarter sooner than a socket in an
//! epoll set does.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::futex::{self, Flags, Wait, WaitFlags, WaitvFlags};
use rustix::time::{ClockId, Timespec, clock_gettime};

use super::wake::WakeFlag;

/// Set once the kernel (before Linux 5.16) or a sandbox has refused `futex_waitv`.
static IS_REFUSED: AtomicBool = AtomicBool::new(false);

impl WakeFlag {
    /// The flag as the kernel sees it.
    pub(super) fn futex(&self) -> &AtomicU32 {
        // SAFETY: a flag is `repr(C)`, and this word is its one field.
        unsafe { &*std::ptr::from_ref(self).cast() }
    }
}

/// Wakes the thread that sleeps on `word`. It never blocks.
pub(super) fn wake(word: &AtomicU32) {
    // Fails only for an address that is not mapped.
    let _ = futex::wake(word, Flags::empty(), 1);
}

/// Words to sleep on, each with the value that it has while there is no news. Only the kernel reads
/// them, so one that is unmapped meanwhile just ends the sleep.
#[derive(Debug)]
pub struct Futexes {
    list: [Wait; Self::MOST],
    len: usize,
}

impl Futexes {
    /// Each word adds to the cost of a sleep, so epoll is the better way for more.
    const MOST: usize = 16;

    /// An empty list, if `count` words can be slept on.
    pub(super) fn with_room_for(count: usize) -> Option<Self> {
        (count <= Self::MOST && !IS_REFUSED.load(Relaxed)).then_some(Self {
            list: [Wait::new(); Self::MOST],
            len: 0,
        })
    }

    pub(super) fn push(&mut self, word: &AtomicU32, quiet: u32) {
        let wait = &mut self.list[self.len];
        wait.uaddr = word.as_ptr().cast::<libc::c_void>().into();
        (wait.val, wait.flags) = (quiet.into(), WaitFlags::SIZE_U32);
        self.len += 1;
    }

    /// Sleeps until a word is woken or is found changed, for at most `timeout`, and possibly less.
    pub(super) fn wait(&self, timeout: Duration) {
        let timeout = Timespec::try_from(timeout.min(Duration::from_secs(86_400)));
        let until = clock_gettime(ClockId::Monotonic) + timeout.expect("a day fits");
        let list = &self.list[..self.len];
        match futex::waitv(list, WaitvFlags::empty(), Some(&until), ClockId::Monotonic) {
            Ok(_) | Err(Errno::AGAIN | Errno::TIMEDOUT | Errno::INTR | Errno::FAULT) => {}
            Err(_) => IS_REFUSED.store(true, Relaxed),
        }
    }
}
