//! Sleeping until one of many descriptors is ready, or another thread says so.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::AcqRel;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};

use super::futex::{self, Futexes};

const WAKER: u64 = u64::MAX;

// What `Poller::futex` holds.
const AWAKE: u32 = 0;
const ASLEEP: u32 = 1;
const WOKEN: u32 = 2;

/// A level-triggered epoll set. It is itself a descriptor that is readable when a member is ready.
#[derive(Debug)]
pub struct Poller {
    epoll: OwnedFd,
    waker: OwnedFd,
    /// Stands in for `waker` during a sleep on futexes.
    futex: AtomicU32,
}

impl Poller {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        let poller = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            waker: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            futex: AWAKE.into(),
        };
        poller.add(&poller.waker, WAKER)?;
        Ok(poller)
    }

    /// Watches `fd` for input.
    pub fn add(&self, fd: impl AsFd, token: u64) -> io::Result<()> {
        Ok(epoll::add(
            &self.epoll,
            fd,
            EventData::new_u64(token),
            EventFlags::IN,
        )?)
    }

    /// As [`Poller::add`], but `fd` is reported once for each arrival, not for as long as it is ready.
    pub fn add_edge(&self, fd: impl AsFd, token: u64) -> io::Result<()> {
        Ok(epoll::add(
            &self.epoll,
            fd,
            EventData::new_u64(token),
            EventFlags::IN | EventFlags::ET,
        )?)
    }

    /// Starts or stops watching a member for room to write as well.
    pub fn watch_output(&self, fd: impl AsFd, token: u64, watch: bool) {
        let flags = if watch {
            EventFlags::IN | EventFlags::OUT
        } else {
            EventFlags::IN
        };
        // Fails only for a descriptor that has left the set, which nobody waits on.
        let _ = epoll::modify(&self.epoll, fd, EventData::new_u64(token), flags);
    }

    /// Stops watching `fd`, if it was watched.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Ends the current or the next wait, from any thread.
    pub fn wake(&self) {
        if self.futex.swap(WOKEN, AcqRel) == ASLEEP {
            futex::wake(&self.futex);
        }
        // Fails only when the counter is full, and so readable already.
        let _ = rustix::io::write(&self.waker, &1u64.to_ne_bytes());
    }

    /// Waits for at most `timeout` on `futexes` in place of the members, for one thread at a time.
    /// [`Poller::wake`] ends this wait too.
    pub fn wait_on(&self, mut futexes: Futexes, timeout: Duration) {
        if self.futex.swap(ASLEEP, AcqRel) != WOKEN {
            futexes.push(&self.futex, ASLEEP);
            futexes.wait(timeout);
        }
        self.futex.swap(AWAKE, AcqRel);
    }

    /// Waits for at most `timeout`, rounded up to a millisecond, and reports each ready member's
    /// token. A signal ends the wait early.
    pub fn wait(&self, timeout: Option<Duration>, mut ready: impl FnMut(u64)) {
        // Waits of whole milliseconds that fit an `int` need no `epoll_pwait2`, which is recent.
        let timeout = timeout.map(|timeout| {
            let millis = timeout.as_nanos().div_ceil(1_000_000).min(86_400_000) as i64;
            Timespec {
                tv_sec: millis / 1000,
                tv_nsec: millis % 1000 * 1_000_000,
            }
        });
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, timeout.as_ref()) else {
            return;
        };
        for event in events {
            match { event.data }.u64() {
                WAKER => drop(rustix::io::read(&self.waker, &mut [0; 8])),
                token => ready(token),
            }
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
