//! Keeps a forked child away from its parent's sockets: the child loses its copies, so that it
//! cannot keep a dead parent's name, port or connections alive, and its handles know they are dead.

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

/// One bit for each descriptor below Linux's default `fs.nr_open`. A bitmap, because the handler
/// runs where no lock may be taken.
static SOCKETS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static FORKS: AtomicU32 = AtomicU32::new(0);
/// How many [`NoFork`]s are alive, plus [`FORKING`] for each fork under way.
static GATE: AtomicU64 = AtomicU64::new(0);
const FORKING: u64 = 1 << 32;
/// The longest that a fork waits for a [`NoFork`], which its own thread may hold if it forks in a
/// signal handler.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// The process that a handle was made in.
#[derive(Clone, Copy, Debug)]
pub struct Birthplace(u32);

impl Birthplace {
    /// This process.
    pub fn here() -> Self {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            // SAFETY: the handlers take no lock, and the child's makes only async-signal-safe calls.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        Self(FORKS.load(Relaxed))
    }

    /// Whether the caller is a forked child of that process.
    #[inline]
    pub fn is_forked(self) -> bool {
        FORKS.load(Relaxed) != self.0
    }
}

/// Holds off forks while a socket exists that is not yet, or no longer, a [`CloseOnFork`]. Nothing
/// may block meanwhile. Guards can be nested.
#[derive(Debug)]
pub struct NoFork(Birthplace);

impl NoFork {
    /// Waits for a fork that is under way.
    pub fn begin() -> Self {
        let birthplace = Birthplace::here();
        let enter = |gate| (gate < FORKING).then_some(gate + 1);
        while GATE.fetch_update(AcqRel, Acquire, enter).is_err() {
            thread::sleep(Duration::from_micros(100));
        }
        Self(birthplace)
    }
}

impl Drop for NoFork {
    fn drop(&mut self) {
        if !self.0.is_forked() {
            GATE.fetch_sub(1, Release);
        }
    }
}

/// A descriptor that a forked child does not inherit.
#[derive(Debug)]
pub struct CloseOnFork<T: AsFd>(Option<T>);

const HELD: &str = "only the end of the wrapper takes its descriptor";

impl<T: AsFd> CloseOnFork<T> {
    /// Wraps what `open` makes, with no fork in between. `open` must not block.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let _guard = NoFork::begin();
        open().map(Self::from)
    }

    /// Gives the descriptor another type.
    pub fn map<U: AsFd>(mut self, convert: impl FnOnce(T) -> U) -> CloseOnFork<U> {
        let _guard = NoFork::begin();
        mark(self.as_fd().as_raw_fd(), false);
        convert(self.0.take().expect(HELD)).into()
    }
}

impl<T: AsFd> From<T> for CloseOnFork<T> {
    fn from(descriptor: T) -> Self {
        Birthplace::here();
        mark(descriptor.as_fd().as_raw_fd(), true);
        Self(Some(descriptor))
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect(HELD)
    }
}

impl<T: AsFd> DerefMut for CloseOnFork<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect(HELD)
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if let Some(descriptor) = self.0.take() {
            let _guard = NoFork::begin();
            mark(descriptor.as_fd().as_raw_fd(), false);
            drop(descriptor);
        }
    }
}

/// Says whether a forked child is to lose `fd`.
fn mark(fd: RawFd, close: bool) {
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

extern "C" fn before_fork() {
    let began = Instant::now();
    let enter = |gate| {
        let is_free = gate % FORKING == 0 || began.elapsed() > LONGEST_WAIT;
        is_free.then_some(gate + FORKING)
    };
    while GATE.fetch_update(AcqRel, Acquire, enter).is_err() {
        thread::sleep(Duration::from_micros(20));
    }
}

extern "C" fn in_parent() {
    GATE.fetch_sub(FORKING, Release);
}

extern "C" fn in_child() {
    GATE.store(0, Relaxed);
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
