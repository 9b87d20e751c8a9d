//! A lane's operations in flight, and how their completions reach whoever waits for them.
//!
//! One thread at a time *leads*: it takes the lane's completions and settles every operation's
//! outcome, its own or not. Other waiting threads sleep until it steps down. An event loop is one
//! more candidate, which the others wake through a bell.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use corelane::{Completion, Error, ErrorKind, Op, OpId, Peer};
use corelane_dynamic::{AnyLane, Turn, on_lane};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use rustix::event::{EventfdFlags, eventfd};

use crate::backlog::{Backlog, Share};
use crate::errors::{closed, in_destructor, raise, warn};
use crate::gil::without_gil;
use crate::memory::Memory;
use crate::outcome::{Kind, Outcome};
use crate::package::running_loop;

/// How long a wait goes without a look at signals.
const SLICE: Duration = Duration::from_millis(50);
/// How long closing waits for other threads' calls, each of which has a limit of its own.
const CLOSING: Duration = Duration::from_secs(30);
/// A post that may copy more than this lets other threads run meanwhile.
const LONG_COPY: u64 = 64 << 10;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A message that a cancelled receive has given up.
pub struct Returned {
    pub peer: Peer,
    pub tag: u64,
    pub arrival: u64,
    pub data: Vec<u8>,
}

/// What a post needs besides its operation.
pub struct Post<'a> {
    pub kind: Kind,
    /// `None` for a receive.
    pub peer: Option<&'a Peer>,
    /// How many bytes the post itself may move.
    pub moves: u64,
    /// How many bytes the lane keeps a copy of, if the operation has to wait.
    pub keeps: usize,
    /// What to hold until the operation completes.
    pub memory: Option<&'a Arc<Memory>>,
}

impl<'a> Post<'a> {
    pub fn new(kind: Kind, peer: Option<&'a Peer>) -> Self {
        Self {
            kind,
            peer,
            moves: 0,
            keeps: 0,
            memory: None,
        }
    }
}

/// An operation that the lane has accepted.
pub struct Posted {
    pub id: OpId,
    pub ticket: u64,
    pub outcome: Arc<Outcome>,
}

struct Flight {
    outcome: Arc<Outcome>,
    _memory: Option<Arc<Memory>>,
    _share: Option<Share>,
}

struct Open {
    lane: AnyLane,
    /// After `lane`, so that the memory outlives the lane's use of it.
    flights: Mutex<FxHashMap<u64, Flight>>,
}

#[derive(Default)]
struct Lead {
    is_taken: bool,
    /// While an event loop watches, the tickets that were settled since it last looked.
    settled: Option<Vec<u64>>,
}

/// A lane and its operations in flight. Its methods are for the package's Python modules.
#[pyclass(module = "corelane._native", frozen, weakref)]
pub struct Flights {
    open: Mutex<Option<Arc<Open>>>,
    tickets: AtomicU64,
    backlog: Backlog,
    /// What to call when the lane closes.
    at_close: Mutex<Vec<Py<PyAny>>>,
    returned: Mutex<Vec<Returned>>,
    lead: Mutex<Lead>,
    stepped_down: Condvar,
    bell: OwnedFd,
}

impl Open {
    fn enter(&self, _gil: Python<'_>) -> PyResult<Turn<'_>> {
        // SAFETY: one thread at a time has the GIL.
        unsafe { self.lane.enter() }.map_err(raise)
    }
}

impl Flights {
    pub fn new(lane: AnyLane) -> PyResult<Self> {
        let flights = Mutex::default();
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self {
            open: Mutex::new(Some(Arc::new(Open { lane, flights }))),
            tickets: 0.into(),
            backlog: Backlog::default(),
            at_close: Mutex::default(),
            returned: Mutex::default(),
            lead: Mutex::default(),
            stepped_down: Condvar::new(),
            bell: bell.map_err(std::io::Error::from)?,
        })
    }

    fn open(&self) -> PyResult<Arc<Open>> {
        let open = lock(&self.open).clone();
        open.ok_or_else(|| closed("lane"))
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.open).is_none()
    }

    /// Uses the lane, if it is open and its thread mode allows.
    pub fn with<R>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&Turn<'_>) -> PyResult<R>,
    ) -> PyResult<R> {
        call(&self.open()?.enter(py)?)
    }

    /// Posts what `describe` makes. On a full lane it waits its turn, and this returns all the same
    /// unless the backlog is full too.
    pub fn post<'a>(
        &self,
        py: Python<'_>,
        it: &Post<'_>,
        timeout: Duration,
        describe: impl Fn() -> Op<'a>,
    ) -> PyResult<Posted> {
        self.put_back(py)?;
        let ticket = self.tickets.fetch_add(1, Relaxed);
        let outcome = Arc::new(Outcome::new(it.kind));
        let attempt = |timeout, share: Option<Share>| {
            let open = self.open()?;
            let (turn, may_wait) = (open.enter(py)?, share.is_some());
            let flight = Flight {
                outcome: Arc::clone(&outcome),
                _memory: it.memory.cloned(),
                _share: share,
            };
            lock(&open.flights).insert(ticket, flight);
            let post = || {
                let op = describe().timeout(timeout).context(ticket);
                on_lane!(turn, |lane| match may_wait {
                    true => lane.post_beyond_depth(op).ok(),
                    false => lane.post(op).ok(),
                })
            };
            let id = match it.moves > LONG_COPY {
                true => without_gil(py, post),
                false => post(),
            };
            if id.is_none() {
                lock(&open.flights).remove(&ticket);
            }
            PyResult::Ok(id)
        };
        let id = match attempt(timeout, None)? {
            Some(id) => id,
            None => self.join_backlog(py, it, timeout, &outcome, attempt)?,
        };
        Ok(Posted {
            id,
            ticket,
            outcome,
        })
    }

    /// Repeats `attempt`, with the time that is left, until the lane has taken the operation.
    #[cold]
    fn join_backlog(
        &self,
        py: Python<'_>,
        it: &Post<'_>,
        timeout: Duration,
        outcome: &Outcome,
        attempt: impl Fn(Duration, Option<Share>) -> PyResult<Option<OpId>>,
    ) -> PyResult<OpId> {
        let began = Instant::now();
        // Operations that nobody waits for may have ended.
        self.poll(py)?;
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            if let Some(id) = attempt(left, self.backlog.enter(it.peer, it.keeps))? {
                return Ok(id);
            }
            let refusal = match running_loop(py)? {
                Some(_) => Some(ErrorKind::WouldBlock),
                None => left.is_zero().then_some(ErrorKind::TimedOut),
            };
            if let Some(kind) = refusal {
                let why = "16,384 posts or 128 MiB wait for this peer, or 65,536 on this lane; wait \
                           for some before you post more";
                return Err(raise(Error::new(kind, why)));
            }
            py.check_signals()?;
            self.wait_a_while(py, outcome, left)?;
        }
    }

    pub fn call_at_close(&self, callback: Py<PyAny>) {
        lock(&self.at_close).push(callback);
    }

    /// Leads for as long as `take` runs, and settles what it took. `None` if another thread leads.
    fn lead<R>(
        &self,
        py: Python<'_>,
        is_loop: bool,
        take: impl FnOnce(&Turn<'_>, &mut Vec<Completion>) -> R,
    ) -> PyResult<Option<R>> {
        // Dropped last: freeing memory can run Python code, which may use this lane.
        let mut landed = Vec::new();
        let open = self.open()?;
        let turn = open.enter(py)?;
        if mem::replace(&mut lock(&self.lead).is_taken, true) {
            return Ok(None);
        }
        let mut completions = Vec::new();
        let result = take(&turn, &mut completions);
        let (mut flights, mut lead) = (lock(&open.flights), lock(&self.lead));
        for completion in completions {
            if let Some(settled) = &mut lead.settled {
                settled.push(completion.context);
            }
            let flight = flights.remove(&completion.context);
            let flight = flight.expect("a flight is entered before its post");
            flight.outcome.settle(completion);
            landed.push(flight);
        }
        lead.is_taken = false;
        if !is_loop {
            self.ring(&lead);
        }
        if open.lane.level() == corelane::ThreadLevel::Multi {
            self.stepped_down.notify_all();
        }
        Ok(Some(result))
    }

    fn ring(&self, lead: &Lead) {
        if lead.settled.is_some() {
            // Fails only if the bell has been rung 2^64 times.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    /// Makes progress, unless another thread does.
    pub fn poll(&self, py: Python<'_>) -> PyResult<()> {
        let poll = |turn: &Turn<'_>, taken: &mut _| on_lane!(turn, |lane| lane.poll_burst(taken));
        self.lead(py, false, poll).map(drop)
    }

    /// Waits without the GIL until something completes, or for a short while that is at most `limit`.
    pub fn wait_a_while(&self, py: Python<'_>, outcome: &Outcome, limit: Duration) -> PyResult<()> {
        let slice = limit.min(SLICE);
        let wait = |turn: &Turn<'_>, taken: &mut Vec<_>| {
            on_lane!(turn, |lane| if lane.poll_burst(taken) == 0 {
                taken.extend(without_gil(py, || lane.wait(slice)));
            })
        };
        if self.lead(py, false, wait)?.is_none() {
            py.detach(|| {
                let is_led = |lead: &mut Lead| lead.is_taken && outcome.get().is_none();
                let lead = lock(&self.lead);
                drop(self.stepped_down.wait_timeout_while(lead, slice, is_led));
            });
        }
        Ok(())
    }

    /// Keeps a message until [`Flights::put_back`].
    pub fn give_up(&self, message: Returned) {
        lock(&self.returned).push(message);
    }
}

impl Drop for Flights {
    fn drop(&mut self) {
        if !self.is_closed() {
            in_destructor(|py| self.close(py));
        }
    }
}

#[pymethods]
impl Flights {
    pub fn close(&self, py: Python<'_>) {
        // Fails if the thread mode forbids it; what has ended and what has not is then unknown.
        let is_up_to_date = !self.is_closed() && self.poll(py).is_ok();
        let Some(open) = lock(&self.open).take() else {
            return;
        };
        if open.lane.is_forked() {
            return;
        }
        self.ring(&lock(&self.lead));
        let callbacks = mem::take(&mut *lock(&self.at_close));
        for failure in callbacks.iter().filter_map(|it| it.call0(py).err()) {
            failure.write_unraisable(py, None);
        }
        let is_missed = |it: &&Flight| {
            is_up_to_date && Arc::strong_count(&it.outcome) == 1 && it.outcome.would_be_missed()
        };
        let missed = lock(&open.flights).values().filter(is_missed).count();
        py.detach(move || {
            // Waiting threads let go within a slice, and copying ones when they have finished.
            let began = Instant::now();
            while Arc::strong_count(&open) > 1 && began.elapsed() < CLOSING {
                thread::sleep(Duration::from_millis(1));
            }
            drop(open);
        });
        if missed > 0 {
            let text = "operations that nobody waited for were abandoned when their lane closed";
            warn(py, format!("{text}: {missed}"));
        }
    }

    /// Asks the operation with this id to stop.
    pub fn stop(&self, py: Python<'_>, id: u64) -> PyResult<()> {
        let cancel = |turn: &Turn<'_>| Ok(on_lane!(turn, |lane| lane.cancel(id.into())));
        self.with(py, cancel).map(drop)
    }

    /// Offers the messages that receives have given up to the other receives, oldest first.
    pub fn put_back(&self, py: Python<'_>) -> PyResult<()> {
        if lock(&self.returned).is_empty() {
            return Ok(());
        }
        self.with(py, |turn| {
            let mut returned = mem::take(&mut *lock(&self.returned));
            returned.sort_by_key(|message| message.arrival);
            for it in returned {
                on_lane!(turn, |lane| lane
                    .unreceive(&it.peer, it.tag, it.arrival, it.data))
                .map_err(raise)?;
            }
            Ok(())
        })
    }

    /// Starts an event loop's watch, and gives the descriptors on which it must call `look`.
    fn watch(&self, py: Python<'_>) -> PyResult<[RawFd; 2]> {
        let lane = self.with(py, |turn| Ok(on_lane!(turn, |it| it.as_fd().as_raw_fd())))?;
        lock(&self.lead).settled = Some(Vec::new());
        Ok([lane, self.bell.as_raw_fd()])
    }

    /// Ends the watch.
    fn unwatch(&self) {
        lock(&self.lead).settled = None;
    }

    /// Makes progress. Gives the tickets that were settled, and whether to call again at once.
    fn look(&self, py: Python<'_>) -> PyResult<(Vec<u64>, bool)> {
        // Fails if the bell has not been rung.
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        let is_busy = self.lead(py, true, |turn, taken| {
            on_lane!(turn, |lane| {
                lane.poll_burst(taken);
                !lane.arm()
            })
        })?;
        let settled = lock(&self.lead).settled.as_mut().map(mem::take);
        Ok((settled.unwrap_or_default(), is_busy == Some(true)))
    }
}
