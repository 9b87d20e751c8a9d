//! Waiting: spinning, sleeping, and the descriptor for an event loop.
//!
//! Of the threads that would sleep on one lane, the first watches its rings and the others
//! sleep until that one wakes. Whoever changes the state meanwhile wakes the watcher.

#![forbid(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::guard::Guard;
use super::{Lane, State};
use crate::ThreadMode;
use crate::abi::clock::Moment;
use crate::abi::idle::{Idle, Pacer};
use crate::abi::inline::InlineCore;
use crate::abi::poller::Poller;

/// The poller's token for what needs no answer here.
const OTHER: u64 = u64::MAX - 1;
/// The shortest sleep that is asked for. A wake-up ends it sooner.
const SHORTEST_SLEEP: Duration = Duration::from_millis(1);

/// Who sleeps on a lane's poller.
pub(super) struct Watch {
    /// Whether a change to the state must wake the poller.
    is_watched: bool,
    pub has_watcher: bool,
    /// Makes the poller readable when the alarm is due, for an event loop.
    timer: OwnedFd,
    timer_is_set: bool,
    /// The alarm that the watcher knows of.
    alarm: Moment,
}

impl Watch {
    pub fn new(poller: &Poller, core: Option<&dyn InlineCore>) -> io::Result<Self> {
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        poller.add(&timer, OTHER)?;
        core.into_iter()
            .try_for_each(|core| poller.add(core.as_fd(), OTHER))?;
        Ok(Self {
            is_watched: false,
            has_watcher: false,
            timer,
            timer_is_set: false,
            alarm: Moment::NEVER,
        })
    }

    fn clear_timer(&mut self) {
        if self.timer_is_set {
            self.set_timer(None);
        }
    }

    fn set_timer(&mut self, after: Option<Duration>) {
        self.timer_is_set = after.is_some();
        let it_value = after
            .and_then(|after| after.max(Duration::from_nanos(1)).try_into().ok())
            .unwrap_or_default();
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value,
        };
        // Fails only for a malformed time.
        let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
    }
}

/// Where the threads sleep that do not watch.
#[derive(Default)]
pub(super) struct Sleepers {
    /// How often a watcher has woken.
    wakeups: Mutex<u64>,
    woken: Condvar,
    is_crowded: AtomicBool,
}

impl State {
    #[inline(always)]
    pub fn rouse_watcher(&mut self) {
        if self.watch.is_watched
            && (self.worker.needs_wakeup || self.worker.alarm < self.watch.alarm)
        {
            self.watch.is_watched = false;
            self.events.poller.wake();
        }
    }

    /// Watches only the ring that was last in use, for about a quarter of a microsecond. An answer
    /// is then seen sooner than by whole turns.
    #[inline(always)]
    pub fn linger(&mut self) {
        if let Some(inlet) = self.rings.get(self.current) {
            for _ in 0..if self.is_steady { 12 } else { 1 } {
                if inlet.is_ready() {
                    return;
                }
                std::hint::spin_loop();
            }
        }
    }

    /// Asks to be woken by anything that arrives, and says how long a sleep may last if none has.
    fn prepare_to_sleep(&mut self) -> Option<Option<Duration>> {
        let rest = self.inline_core.as_ref().and_then(|core| core.rest());
        self.core_is_resting = rest != Some(Duration::ZERO) && self.rings.prepare_to_sleep();
        self.core_is_resting.then_some(rest)
    }

    /// Starts a watch, and says when the lane next needs a turn by itself.
    fn begin_watch(&mut self, rest: Option<Duration>) -> Option<Duration> {
        (self.watch.is_watched, self.worker.needs_wakeup) = (true, false);
        self.watch.alarm = self.worker.alarm;
        [rest, self.next_alarm()]
            .into_iter()
            .flatten()
            .min()
            .map(|it| it.max(SHORTEST_SLEEP))
    }

    /// Before a sleep: has the GPU's copies wake the lane, and says when it next needs a turn that
    /// nothing will wake it for.
    pub fn next_alarm(&self) -> Option<Duration> {
        if self.worker.has_gpu_copies {
            let waker = Waker::from(Arc::clone(&self.events));
            self.worker.await_gpu_copies(&waker);
        }
        self.worker.alarm.remaining()
    }

    /// For the service thread: takes the rings' wake-ups, and says whether an event loop has lost one.
    pub fn take_wake_ups(&mut self) -> bool {
        let mut was_woken = !self.watch.is_watched;
        self.events.poller.wait(Some(Duration::ZERO), |token| {
            if token != OTHER {
                self.rings.answer(token as usize);
                was_woken = true;
            }
        });
        was_woken
    }

    /// Makes the descriptor readable if an event loop waits for it, until that arms it again.
    pub fn alert_event_loop(&mut self) {
        if self.worker.activity.is_armed.swap(false, Relaxed) {
            self.watch.is_watched = false;
            self.watch.set_timer(Some(Duration::ZERO));
        }
    }
}

impl<M: ThreadMode> Lane<M> {
    /// Whether spinning on a ring can pay: not if its writer needs this thread, or this CPU.
    #[inline(always)]
    pub(super) fn lingers(&self) -> bool {
        self.session.options.idle != Idle::Sleep
            && self.session.core.is_none()
            && !self.sleepers.is_crowded.load(Relaxed)
    }

    /// Calls `attempt`, which takes the turns, until it has a result or `timeout` has passed.
    #[inline(always)]
    pub(super) fn wait_for<R>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut(&mut State) -> Option<R>,
    ) -> Option<R> {
        let mut pacer = Pacer::new(
            self.session.options.idle,
            self.sleepers.is_crowded.load(Relaxed),
        );
        let mut began = None;
        let mut left = || timeout.saturating_sub(began.get_or_insert_with(Instant::now).elapsed());
        let (mut attempts, mut is_sleepy, mut has_slept) = (0u32, false, false);
        let result = loop {
            let mut state = self.lock();
            // The last attempt before a sleep comes after the flags are armed.
            let rest = if is_sleepy {
                state.prepare_to_sleep()
            } else {
                None
            };
            let result = attempt(&mut state);
            state.core_is_resting = false;
            if result.is_some() {
                if has_slept {
                    state.worker.leave_work();
                }
                break result;
            }
            let has_worked = std::mem::take(&mut state.has_worked);
            attempts += 1;
            if timeout.is_zero() || (is_sleepy || attempts.is_multiple_of(64)) && left().is_zero() {
                state.worker.leave_work();
                break None;
            }
            match rest.filter(|_| !has_worked) {
                Some(rest) => {
                    has_slept = true;
                    self.sleep(state, rest, left());
                }
                None if !has_worked && self.lingers() => {
                    state.linger();
                    drop(state);
                }
                None => drop(state),
            }
            if has_worked {
                pacer.reset();
            }
            // After a sleep comes one plain attempt, which spares arming for what has woken us.
            is_sleepy = !has_worked && !is_sleepy && pacer.should_sleep();
        };
        if pacer.is_crowded() != self.sleepers.is_crowded.load(Relaxed) {
            self.sleepers.is_crowded.store(pacer.is_crowded(), Relaxed);
        }
        result
    }

    #[cold]
    fn sleep(&self, mut state: Guard<'_, M>, rest: Option<Duration>, left: Duration) {
        let Sleepers { wakeups, woken, .. } = &self.sleepers;
        let wakeups = || wakeups.lock().unwrap_or_else(PoisonError::into_inner);
        if state.watch.has_watcher {
            let seen = *wakeups();
            drop(state);
            return drop(woken.wait_timeout_while(wakeups(), left, |now| *now == seen));
        }
        let timeout = state.begin_watch(rest).map_or(left, |due| due.min(left));
        state.watch.has_watcher = true;
        self.activity.is_asleep.store(true, Relaxed);
        // An inline core can be watched only through its descriptor.
        let futexes = (state.inline_core.is_none()).then(|| state.rings.enter_futexes());
        drop(state);
        let mut state = match futexes.flatten() {
            Some(futexes) => {
                self.events.poller.wait_on(futexes, timeout);
                let mut state = self.lock();
                state.rings.leave_futexes();
                state
            }
            None => self.take_wake_ups(timeout),
        };
        (state.watch.has_watcher, state.watch.is_watched) = (false, false);
        self.activity.is_asleep.store(false, Relaxed);
        if M::SHARED {
            *wakeups() += 1;
            woken.notify_all();
        }
    }

    fn take_wake_ups(&self, timeout: Duration) -> Guard<'_, M> {
        let (mut tokens, mut count) = ([0; 64], 0);
        self.events.poller.wait(Some(timeout), |token| {
            tokens[count] = token;
            count += 1;
        });
        let mut state = self.lock();
        for &token in &tokens[..count] {
            match token {
                OTHER => state.watch.clear_timer(),
                index => state.rings.answer(index as usize),
            }
        }
        state
    }

    /// Makes the lane's descriptor ([`AsFd`]) become readable when there is next something to do,
    /// for use with epoll, tokio or asyncio. Returns `false` if there is something now; poll, and
    /// ask again. Room for a post that was refused counts as something to do.
    ///
    /// The request holds until the descriptor has been readable. Do not mix this with waits by
    /// other threads on the same lane.
    pub fn arm(&self) -> bool {
        if self.birthplace.is_forked() {
            return false;
        }
        let mut state = self.take_wake_ups(Duration::ZERO);
        state.watch.is_watched = false;
        self.activity.is_armed.store(false, Relaxed);
        let rest = state.prepare_to_sleep();
        let is_idle =
            !state.turn(None) && state.worker.completions.is_empty() && !self.announce_room(&state);
        let Some(rest) = rest.filter(|_| is_idle) else {
            return false;
        };
        let due = state.begin_watch(rest);
        state.watch.set_timer(due);
        self.activity.is_armed.store(true, Relaxed);
        true
    }
}

/// The descriptor that [`Lane::arm`] makes readable. It is never to be read.
impl<M: ThreadMode> AsFd for Lane<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.poller.as_fd()
    }
}
