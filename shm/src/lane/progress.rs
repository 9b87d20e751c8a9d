//! Background progress: the service thread turns the lanes that their application is not turning.
//!
//! It cannot be told when an application stops calling, so it looks at intervals: every millisecond
//! while work is in flight, and seldom otherwise. A lane that has had no turn since the last look is
//! taken over, and its rings then wake the service thread until the application is back.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::State;
use super::guard::Guarded;
use crate::abi::idle::{Idle, Pacer};
use crate::abi::poller::Poller;
use crate::backing::Backing;
use crate::session::{Event, EventQueue};
use crate::{Error, ErrorKind, Result};

const SOON: Duration = Duration::from_millis(1);
const SELDOM: Duration = Duration::from_millis(256);
/// How long the service thread polls a lane that has just had work.
const SPIN: Idle = Idle::Adaptive(Duration::from_micros(50));
/// Sets a lane's token in the service thread's poller apart from those of sockets.
const LANE_TOKEN: u64 = 1 << 62;

/// What the service thread can tell of a lane without its state.
#[repr(align(128))]
pub(crate) struct Activity {
    turns: AtomicUsize,
    /// Whether work is in flight that needs turns.
    has_work: AtomicBool,
    /// Whether a thread sleeps on the lane, and so attends to it.
    pub(super) is_asleep: AtomicBool,
    /// Whether an event loop is to wake for the lane, and has not been told of anything yet.
    pub(super) is_armed: AtomicBool,
    /// Whether the service thread will not look soon unless it is called.
    is_unattended: AtomicBool,
    has_called: AtomicBool,
    service: Arc<Poller>,
}

impl Activity {
    #[inline(always)]
    pub(super) fn note_turn(&self, has_work: bool) {
        self.turns
            .store(self.turns.load(Relaxed).wrapping_add(1), Relaxed);
        self.has_work.store(has_work, Relaxed);
    }

    /// For an application that may now leave work in flight.
    #[inline(always)]
    pub(super) fn note_work(&self) {
        self.has_work.store(true, Relaxed);
        if self.is_unattended.load(Relaxed) {
            self.call_service();
        }
    }

    #[cold]
    fn call_service(&self) {
        self.is_unattended.store(false, Relaxed);
        self.has_called.store(true, Release);
        self.service.wake();
    }
}

/// A lane, as other threads reach it.
#[derive(Clone)]
pub(crate) struct LaneHandle {
    pub(super) id: u32,
    pub(super) state: Arc<Guarded>,
    pub(super) events: Arc<EventQueue>,
    pub(super) activity: Arc<Activity>,
}

struct Tended {
    lane: LaneHandle,
    turns_seen: usize,
    interval: Duration,
    look_at: Option<Instant>,
    /// Whether the lane's poller is in the service thread's.
    is_taken_over: bool,
}

/// How a visit left a lane.
struct Visit {
    has_worked: bool,
    /// If its rings are armed, how long it can wait for them.
    rest: Option<Option<Duration>>,
}

/// A client's lanes.
pub(crate) struct Progress {
    poller: Arc<Poller>,
    /// New lanes, until the service thread has them.
    newcomers: Mutex<Vec<LaneHandle>>,
    /// The lanes that may have work on this client's regions: its own, and other clients' that have
    /// used one as a buffer.
    users: Mutex<Vec<LaneHandle>>,
    /// The memory of regions whose last handle was dropped inside a lane.
    discarded: Mutex<Vec<Arc<Backing>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Progress {
    pub fn new(poller: Arc<Poller>) -> Self {
        Self {
            poller,
            newcomers: Mutex::default(),
            users: Mutex::default(),
            discarded: Mutex::default(),
        }
    }

    pub(super) fn new_activity(&self) -> Arc<Activity> {
        Arc::new(Activity {
            turns: 0.into(),
            has_work: false.into(),
            is_asleep: false.into(),
            is_armed: false.into(),
            is_unattended: false.into(),
            has_called: false.into(),
            service: Arc::clone(&self.poller),
        })
    }

    pub(super) fn add_lane(&self, lane: &LaneHandle) {
        self.add_user(lane);
        lock(&self.newcomers).push(lane.clone());
        self.poller.wake();
    }

    pub(super) fn add_user(&self, lane: &LaneHandle) {
        let mut users = lock(&self.users);
        users.retain(|user| !user.state.is_closed() && user.id != lane.id);
        users.push(lane.clone());
    }

    /// Whether this thread has the state of a lane that may hold this client's regions.
    pub fn is_caller_in_a_lane(&self) -> bool {
        lock(&self.users)
            .iter()
            .any(|user| user.state.has_caller_inside())
    }

    /// Has the service thread drop a region's memory.
    pub fn discard(&self, backing: Arc<Backing>) {
        lock(&self.discarded).push(backing);
        self.poller.wake();
    }

    /// For the service thread, while it holds no lock.
    pub fn drop_discarded(&self) {
        let discarded = std::mem::take(&mut *lock(&self.discarded));
        drop(discarded);
    }

    /// Lets go of the lanes that have closed.
    pub(super) fn sweep(&self) {
        lock(&self.users).retain(|user| !user.state.is_closed());
        self.poller.wake();
    }

    /// Stops every lane's operations on a region that is no longer live. Afterwards only a core
    /// can still touch it for them.
    pub fn stop_work_on(&self, region: u128, patience: Duration) -> Result<()> {
        let (users, began) = (lock(&self.users).clone(), Instant::now());
        for LaneHandle { state, events, .. } in users {
            let stop = |state: &mut State| state.worker.stop_work_on(region);
            if state.is_held_by_caller() && !state.is_closed() {
                // It is reading a message in place, and hears of this before it does anything else.
                events.post(Event::Deregistered(region, None));
            } else if state.visit(stop).is_none() && !state.is_closed() {
                let is_done = Arc::new(AtomicBool::new(false));
                events.post(Event::Deregistered(region, Some(Arc::clone(&is_done))));
                while !is_done.load(Acquire) && !state.is_closed() {
                    if began.elapsed() > patience {
                        let why = "the region's key is dead, but a thread has been inside a call on \
                                   one of its lanes all this time; deregister it again";
                        return Err(Error::new(ErrorKind::TimedOut, why));
                    }
                    if state.visit(State::read_events).is_none() {
                        std::thread::sleep(Duration::from_micros(20));
                    }
                }
            }
        }
        Ok(())
    }
}

/// The service thread's own record of the lanes.
#[derive(Default)]
pub(crate) struct Rounds(Vec<Tended>);

impl Rounds {
    /// Looks at the lanes that are due or whose tokens are `ready`, and says when to come again.
    pub fn make(&mut self, progress: &Progress, ready: &[u64]) -> Option<Duration> {
        let (poller, now) = (&progress.poller, Instant::now());
        self.0
            .extend(lock(&progress.newcomers).drain(..).map(|lane| Tended {
                lane,
                turns_seen: 0,
                interval: SOON,
                look_at: Some(now),
                is_taken_over: false,
            }));
        self.0.retain_mut(|tended| {
            if tended.lane.state.is_closed() {
                tended.hand_back(poller);
                return false;
            }
            let is_woken = ready.contains(&tended.token());
            let activity = &tended.lane.activity;
            if activity.has_called.swap(false, Acquire)
                || is_woken && activity.is_armed.load(Relaxed)
            {
                // The application gets the first chance.
                tended.hand_back(poller);
                tended.turns_seen = tended.lane.activity.turns.load(Relaxed);
                tended.interval = SOON;
                tended.look_in(Some(SOON));
            } else if is_woken || tended.look_at.is_some_and(|at| at <= now) {
                tended.look(poller, is_woken);
            }
            true
        });
        let next = self.0.iter().filter_map(|tended| tended.look_at).min();
        next.map(|at| at.saturating_duration_since(Instant::now()))
    }
}

impl Tended {
    fn token(&self) -> u64 {
        LANE_TOKEN | u64::from(self.lane.id)
    }

    fn look(&mut self, poller: &Poller, is_woken: bool) {
        let LaneHandle {
            state, activity, ..
        } = &self.lane;
        let is_asleep = activity.is_asleep.load(Relaxed);
        let is_absent = activity.turns.load(Relaxed) == self.turns_seen && !is_asleep;
        // Before the visit, so that a post either is seen by it or calls.
        activity.is_unattended.fetch_or(is_absent, Relaxed);
        let visit = is_absent
            .then(|| state.visit(|it| it.stand_in(state)))
            .flatten();
        self.turns_seen = activity.turns.load(Relaxed);
        let is_urgent = activity.has_work.load(Relaxed) && !is_asleep;
        let later = if is_urgent {
            SOON
        } else {
            (2 * self.interval).min(SELDOM)
        };
        match visit {
            // Rings that wake this thread for nothing are being used by calls that take no turn.
            Some(Visit {
                has_worked,
                rest: Some(rest),
            }) if (has_worked || !is_woken) && self.take_over(poller) => {
                self.look_in(rest.map(|rest| rest.max(SOON)));
                if has_worked {
                    self.interval = SOON;
                }
            }
            Some(Visit {
                has_worked: true,
                rest: None,
            }) => self.look_in(Some(Duration::ZERO)),
            _ => {
                self.hand_back(poller);
                self.interval = later;
                self.look_in(Some(later));
            }
        }
    }

    fn look_in(&mut self, wait: Option<Duration>) {
        self.look_at = wait.and_then(|wait| Instant::now().checked_add(wait));
        let is_far_off = wait.is_none_or(|wait| wait > 8 * SOON);
        self.lane.activity.is_unattended.store(is_far_off, Relaxed);
    }

    /// Says whether the lane's wake-ups now come to the service thread.
    fn take_over(&mut self, poller: &Poller) -> bool {
        self.is_taken_over = self.is_taken_over
            || poller
                .add_edge(&*self.lane.events.poller, self.token())
                .is_ok();
        self.is_taken_over
    }

    fn hand_back(&mut self, poller: &Poller) {
        if std::mem::take(&mut self.is_taken_over) {
            poller.remove(&*self.lane.events.poller);
        }
    }
}

impl State {
    /// Turns the lane for its application, for up to a millisecond, and arms its rings if it falls
    /// idle. An inline core is left alone.
    fn stand_in(&mut self, guarded: &Guarded) -> Visit {
        let mut visit = Visit {
            has_worked: false,
            rest: None,
        };
        if self.watch.has_watcher {
            return visit;
        }
        let (mut pacer, began) = (Pacer::new(SPIN, false), Instant::now());
        let was_woken = self.take_wake_ups();
        let mut is_armed = false;
        while !guarded.is_wanted() && began.elapsed() < SOON {
            if self.turn_rings(None) {
                (visit.has_worked, is_armed) = (true, false);
                pacer.reset();
            } else if is_armed {
                visit.rest = Some(self.next_alarm());
                break;
            } else if !visit.has_worked || pacer.should_sleep() {
                if self.inline_core.is_some() {
                    break;
                }
                is_armed = self.rings.prepare_to_sleep();
            }
        }
        if was_woken || visit.has_worked || !self.worker.completions.is_empty() {
            self.alert_event_loop();
        }
        visit
    }
}
