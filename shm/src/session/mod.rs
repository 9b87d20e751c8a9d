//! A client's attachment: all that its lanes and regions share, and none of the data path.
//!
//! A service thread reads the control sockets of the engine and of direct peers. It hands out and
//! recalls regions, stages foreign memory, notices deaths, attaches again and turns idle lanes, so
//! that none of this waits for the application to call.

#![forbid(unsafe_code)]

mod attachment;
mod contact;
mod events;
mod gpus;
mod kernel_line;
mod neighbour;
mod parking;
mod regions;
mod service;
mod word;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{env, fmt, mem, process};

pub(crate) use events::{Event, EventQueue};
pub use kernel_line::KernelLine;
pub(crate) use neighbour::{Grant, Membership, Name, Neighbour};

use crate::abi::address::{Address, LaneName};
use crate::abi::control::{Attach, Cookie, Request};
use crate::abi::folder;
use crate::abi::fork::Birthplace;
use crate::abi::inline::InlineCore;
use crate::abi::poller::Poller;
use crate::abi::process::{Descriptor, Locator};
use crate::abi::record::MAX_DEPTH;
use crate::abi::table::{Table, Tag};
use crate::abi::waits::Account;
use crate::lane::Progress;
use crate::{Error, ErrorKind, Options, Result, ThreadLevel};
use attachment::Attachment;
use contact::Contact;
use regions::Regions;

/// The least time that the engine gets to answer, however short the client's deadlines are.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long detaching waits for others to let go of foreign memory. After that the service thread
/// waits alone.
const FAREWELL: Duration = Duration::from_secs(2);

/// Messages taken from one socket before the others, and the application, get their turn.
const HEARD_AT_ONCE: usize = 16;

/// Where the engine is.
pub(crate) enum Origin {
    Daemon(Option<PathBuf>),
    Embedded(OwnedFd, Option<Arc<dyn InlineCore>>),
}

pub(crate) fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| {
        Error::new(
            ErrorKind::System,
            format!("cannot get random bytes: {cause}"),
        )
    })?;
    Ok(u128::from_ne_bytes(bytes))
}

/// The process id only helps a reader: one process may hold thousands of clients, and containers
/// repeat ids. So the random part must be wide enough to tell all of them apart.
fn made_up_name() -> Result<String> {
    let unique = random()? as u64;
    Ok(format!("client-{}-{unique:016x}", process::id()))
}

/// Keeps a client attached. Each lane holds it.
pub(crate) struct Session {
    pub context: Arc<Context>,
    pub options: Options,
    pub core: Option<Arc<dyn InlineCore>>,
    service: Option<JoinHandle<()>>,
}

/// What the application's threads and the service thread share.
pub(crate) struct Context {
    state: Mutex<State>,
    /// Signalled whenever the service thread has changed the state.
    changed: Condvar,
    poller: Arc<Poller>,
    identity: Attach,
    /// What `identity.cookie` points at.
    _cookie: Box<u128>,
    table: Table,
    pub patience: Duration,
    /// As in the options.
    pub store: usize,
    pub absence: Duration,
    pub birthplace: Birthplace,
    pub progress: Progress,
    pub gpus: gpus::Gpus,
}

#[derive(Default)]
struct State {
    engine: Option<Attachment>,
    /// Whether the engine is one that can have a successor.
    has_daemon: bool,
    /// Why there is no engine, when there is none.
    absence: Option<Error>,
    /// The address that the engine last published.
    host: Option<String>,
    /// Its `limits.in_flight`.
    in_flight: usize,
    lanes: BTreeMap<u32, LaneEntry>,
    lanes_opened: u32,
    regions: Regions,
    contacts: BTreeMap<u64, Contact>,
    kernel_lines: BTreeMap<u64, kernel_line::LineEntry>,
    tokens_used: u64,
    is_stopping: bool,
    service_thread: Option<thread::ThreadId>,
}

struct LaneEntry {
    id: u64,
    events: Arc<EventQueue>,
    verdict: Option<Result<()>>,
    is_full: bool,
    parked: Option<parking::Parked>,
}

impl State {
    fn tell_engine(&self, request: &Request) {
        if let Some(engine) = &self.engine {
            engine.channel.send(request, Vec::new());
        }
    }

    fn new_token(&mut self) -> u64 {
        self.tokens_used += 1;
        self.tokens_used
    }
}

impl Session {
    pub fn start(options: &Options, level: ThreadLevel, origin: Origin) -> Result<Arc<Self>> {
        let context = Arc::new(Context::new(options, level)?);
        let (socket, core, daemon) = match origin {
            Origin::Embedded(socket, core) => (socket.into(), core, None),
            Origin::Daemon(path) => {
                let socket = folder::connect(path.as_deref());
                (
                    socket.map_err(|why| Error::new(ErrorKind::NoEngine, why))?,
                    None,
                    Some(path),
                )
            }
        };
        context.lock().has_daemon = daemon.is_some();
        context.greet(&mut context.lock(), socket)?;
        let served = Arc::clone(&context);
        let service = thread::Builder::new()
            .name("corelane-serve".into())
            .spawn(move || served.serve(daemon))
            .map_err(|cause| Error::system("start the service thread", cause))?;
        let session = Self {
            context,
            options: options.clone(),
            core,
            service: Some(service),
        };
        session.context.await_answer(|state| match &state.engine {
            Some(engine) if engine.is_accepted => Some(Ok(())),
            _ => state.absence.clone().map(Err),
        })?;
        Ok(Arc::new(session))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let (context, service) = (&self.context, self.service.take());
        if context.birthplace.is_forked() {
            // The thread does not exist here, and may have held the lock at the fork.
            return mem::forget(service);
        }
        context.retire_all();
        let is_free = context.wait(FAREWELL, |state| {
            (!state.regions.has_foreign()).then_some(())
        });
        let service = service.filter(|_| is_free.is_some());
        context.lock().is_stopping = true;
        context.poller.wake();
        // Dropping a region's owner on the service thread may be what dropped the last lane.
        if let Some(service) = service.filter(|it| it.thread().id() != thread::current().id()) {
            let _ = service.join();
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Session")
            .field(&self.context.name())
            .finish()
    }
}

impl Context {
    fn new(options: &Options, level: ThreadLevel) -> Result<Self> {
        let namespace = options
            .namespace
            .clone()
            .or_else(|| env::var("CORELANE_NAMESPACE").ok());
        let name = LaneName {
            namespace: namespace.unwrap_or_default(),
            name: options.name.clone().map_or_else(made_up_name, Ok)?,
            lane: 0,
        };
        name.check()
            .map_err(|why| Error::new(ErrorKind::InvalidInput, why))?;
        if !(1..=MAX_DEPTH).contains(&options.depth) {
            let why = format!(
                "a lane's depth must be from 1 to {MAX_DEPTH}, not {}",
                options.depth
            );
            return Err(Error::new(ErrorKind::InvalidInput, why));
        }

        let cookie = Box::new(random()?);
        let cookie_address = (&raw const *cookie).expose_provenance() as u64;
        let failed = |cause| Error::system("attach", cause);
        let poller = Arc::new(Poller::new().map_err(failed)?);
        let table = Table::create(&name).map_err(failed)?;
        let locator = Locator {
            pid: process::id() as i32,
            table: Descriptor::of(table.as_fd()).map_err(failed)?,
            cookie_address,
            cookie_tag: Tag::owned(*cookie, &name),
        };
        Ok(Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            progress: Progress::new(Arc::clone(&poller)),
            gpus: gpus::Gpus::default(),
            poller,
            identity: Attach {
                namespace: name.namespace,
                name: name.name,
                level,
                allows_direct: options.allows_direct,
                gpu: options.gpu.clone(),
                visible_devices: env::var("CUDA_VISIBLE_DEVICES").ok(),
                cookie: Cookie {
                    address: cookie_address,
                    value: *cookie,
                },
                locator: Some(locator),
            },
            _cookie: cookie,
            table,
            patience: options.timeout.max(PATIENCE),
            store: options.store,
            absence: options.absence,
            birthplace: Birthplace::here(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The state, unless this is a forked child.
    fn enter(&self) -> Result<MutexGuard<'_, State>> {
        if self.birthplace.is_forked() {
            return Err(ErrorKind::Forked.into());
        }
        Ok(self.lock())
    }

    fn wait<T>(&self, timeout: Duration, mut find: impl FnMut(&State) -> Option<T>) -> Option<T> {
        let mut found = None;
        drop(
            self.changed
                .wait_timeout_while(self.lock(), timeout, |state| {
                    found = find(state);
                    found.is_none()
                }),
        );
        found
    }

    fn await_answer<T>(&self, find: impl FnMut(&State) -> Option<Result<T>>) -> Result<T> {
        self.wait(self.patience, find).unwrap_or_else(|| {
            let why = format!(
                "the engine did not answer within {:?}; is it paused?",
                self.patience
            );
            Err(Error::new(ErrorKind::TimedOut, why))
        })
    }

    /// Stops the operations of this process that have the region `id`, which is no longer live, as
    /// their local memory.
    pub fn stop_work_on(&self, id: u128) -> Result<()> {
        drop(self.enter()?);
        self.progress.stop_work_on(id, self.patience)
    }

    pub fn name(&self) -> &str {
        &self.identity.name
    }

    pub fn namespace(&self) -> &str {
        &self.identity.namespace
    }

    pub fn is_attached(&self) -> bool {
        self.enter()
            .is_ok_and(|state| state.engine.as_ref().is_some_and(|it| it.is_accepted))
    }

    pub fn address(&self, lane: u32) -> Address {
        Address {
            lane: LaneName {
                namespace: self.namespace().into(),
                name: self.name().into(),
                lane,
            },
            host: self.enter().ok().and_then(|state| state.host.clone()),
        }
    }

    /// Numbers a new lane. Its rings come by event, now or when there is an engine again.
    pub fn open_lane(&self, events: Arc<EventQueue>) -> Result<u32> {
        let id = random()? as u64;
        let mut state = self.enter()?;
        let lane = state.lanes_opened;
        state.lanes_opened += 1;
        if let Some(absence) = &state.absence {
            events.post(Event::EngineLost(absence.clone()));
        }
        let verdict = state.engine.is_none().then_some(Ok(()));
        state.lanes.insert(
            lane,
            LaneEntry {
                id,
                events,
                verdict,
                is_full: false,
                parked: None,
            },
        );
        state.tell_engine(&Request::OpenLane { lane, id });
        drop(state);
        let answer = self.await_answer(|state| state.lanes[&lane].verdict.clone());
        answer.map(|()| lane).inspect_err(|_| self.close_lane(lane))
    }

    pub fn close_lane(&self, lane: u32) {
        self.outwait_restart(lane);
        if let Ok(mut state) = self.enter() {
            state.lanes.remove(&lane);
            state.engine.as_mut().map(|it| it.wakers.remove(&lane));
            state.tell_engine(&Request::CloseLane { lane });
        }
    }

    /// Has the engine keep new peers from a lane, or let them in again.
    pub fn report_fullness(&self, lane: u32, is_full: bool) {
        let mut state = self.lock();
        if let Some(entry) = state.lanes.get_mut(&lane) {
            entry.is_full = is_full;
            state.tell_engine(&Request::Full { lane, is_full });
        }
    }

    pub fn report_waits(&self, lane: u32, account: Account) {
        let account = Some(account);
        self.lock().tell_engine(&Request::Waits { lane, account });
    }

    pub fn dial(&self, lane: u32, address: &Address) {
        let state = self.lock();
        // Dials are repeated, so they need not pile up before a paused engine.
        if state
            .engine
            .as_ref()
            .is_some_and(|engine| engine.channel.backlog() == 0)
        {
            state.tell_engine(&Request::Dial {
                lane,
                address: address.clone(),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    /// With 32 random bits, about 18 pairs of these would be alike.
    #[test]
    fn made_up_names_differ() {
        const COUNT: usize = 400_000;
        let names: HashSet<_> = (0..COUNT).map(|_| made_up_name().unwrap()).collect();
        assert_eq!(names.len(), COUNT);
    }
}
