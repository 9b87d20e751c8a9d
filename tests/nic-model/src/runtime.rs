//! The model's life in a process: loading, the NIC's thread, `fork` and exit.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};
use std::{env, io, panic, process, ptr, thread};

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::host::{Host, say};
use crate::model::Model;
use crate::settings::Settings;
use crate::{sysfs, timing};

/// A store to a doorbell page wakes nobody, so the thread naps between looks: for an eighth of
/// the time it has been idle, within these bounds. A packet ends a nap at once.
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(10);
/// With a timed NIC, a nap is this share of its round trip, or of the idle time if that is longer.
const TIMED_NAPS: u32 = 64;

type Guard = MutexGuard<'static, Option<Model>>;

static HOST: OnceLock<Host> = OnceLock::new();
/// `None` until the process opens a device.
static MODEL: Mutex<Option<Model>> = Mutex::new(None);
/// The program's threads that want the lock; a busy NIC would otherwise never let them have it.
static CALLERS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static HELD_OVER_FORK: Cell<Option<Guard>> = const { Cell::new(None) };
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    match load() {
        Ok(host) => drop(HOST.set(host)),
        Err(error) => {
            say(error);
            process::exit(2);
        }
    }
    // SAFETY: the handlers live as long as the process, since a preloaded library stays loaded.
    unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        libc::atexit(on_exit);
    }
}

fn load() -> Result<Host, String> {
    let settings = Settings::from_env()?;
    let fabric = settings.fabric.clone();
    let failed = |error| format!("cannot set up the fabric {}: {error}", fabric.display());
    let host = Host::new(settings).map_err(failed)?;
    let root = sysfs::build(&host).map_err(failed)?;
    // SAFETY: the loader runs this before the program has started a thread.
    unsafe { env::set_var("SYSFS_PATH", root) };
    if let Some(bytes) = host.settings.memlock {
        // So that a program which explains a refusal finds the same limit, and cannot raise it.
        let mut limit = getrlimit(Resource::Memlock);
        limit.maximum = Some(bytes.min(limit.maximum.unwrap_or(bytes)));
        limit.current = limit.maximum;
        setrlimit(Resource::Memlock, limit).map_err(|error| failed(error.into()))?;
    }
    Ok(host)
}

pub fn host() -> Option<&'static Host> {
    HOST.get()
}

/// Runs `action` between two turns, starting the NIC if this is its first use.
pub fn with_model<T>(action: impl FnOnce(&mut Model) -> T) -> io::Result<T> {
    let mut guard = lock_as_caller();
    let model = match &mut *guard {
        Some(model) => model,
        empty => empty.insert(start().inspect_err(|error| say(format!("cannot start: {error}")))?),
    };
    Ok(action(model))
}

/// Runs `action` between two turns, unless the NIC has not been started.
pub fn if_started(action: impl FnOnce(&mut Model)) {
    if let Some(model) = &mut *lock_as_caller() {
        action(model);
    }
}

fn lock() -> Guard {
    MODEL.lock().expect("a panic in the model aborts")
}

fn lock_as_caller() -> Guard {
    CALLERS.fetch_add(1, SeqCst);
    let guard = lock();
    CALLERS.fetch_sub(1, SeqCst);
    guard
}

fn start() -> io::Result<Model> {
    let host = host().ok_or(io::ErrorKind::NotFound)?;
    let model = Model::new(host)?;
    let body = move || panic::catch_unwind(|| run(host)).unwrap_or_else(|_| process::abort());
    without_signals(|| thread::Builder::new().name("nic-model".into()).spawn(body))?;
    if !host.settings.quiet {
        say("this process's RDMA devices are a software model, not hardware");
    }
    Ok(model)
}

/// Blocks signals around `spawn`, so that the new thread never takes one meant for the program.
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled in before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        spawned
    }
}

/// Asks for exact timers, and for a time slice so short that a wake-up takes the CPU from a thread
/// that spins. Neither needs a privilege, and a kernel that refuses only wakes us later.
fn wake_promptly() {
    let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
    // SAFETY: zeros are a valid `sched_attr`, and the kernel reads no more than its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        attributes.size = size_of::<libc::sched_attr>() as u32;
        attributes.sched_nice = rustix::process::getpriority_process(None).unwrap_or(0);
        attributes.sched_runtime = 100_000;
        libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0);
    }
}

fn run(host: &Host) {
    let timed = host.nics.iter().filter(|nic| nic.timing.is_timed());
    let round_trip = timed.map(|nic| nic.timing.round_trip).min();
    if round_trip.is_some() {
        wake_promptly();
    }
    let mut last_busy = Instant::now();
    let mut sockets = Vec::new();
    loop {
        while CALLERS.load(SeqCst) != 0 {
            thread::sleep(SHORTEST_NAP);
        }
        let mut next_due = None;
        if let Some(model) = &mut *lock() {
            if model.turn() {
                last_busy = Instant::now();
            }
            next_due = model.next_due();
            sockets.clear();
            sockets.extend(model.fabric.sockets().map(|(fd, has_output)| libc::pollfd {
                fd,
                events: libc::POLLIN | if has_output { libc::POLLOUT } else { 0 },
                revents: 0,
            }));
        }
        let nap = match round_trip.map(Duration::from_nanos) {
            Some(round_trip) => last_busy.elapsed().max(round_trip) / TIMED_NAPS,
            None => last_busy.elapsed() / 8,
        };
        let until_due = next_due.map_or(u64::MAX, |due| due.saturating_sub(timing::now()));
        let nap = nap.min(Duration::from_nanos(until_due));
        let nap = nap.clamp(SHORTEST_NAP, LONGEST_NAP);
        let nap = libc::timespec {
            tv_sec: 0,
            tv_nsec: nap.subsec_nanos().into(),
        };
        // SAFETY: the pointers are valid for the call. A socket closed meanwhile ends the nap.
        unsafe { libc::ppoll(sockets.as_mut_ptr(), sockets.len() as _, &nap, ptr::null()) };
    }
}

/// A real NIC has sent what was posted, and acknowledged what it delivered, before a process can
/// exit.
extern "C" fn on_exit() {
    CALLERS.fetch_add(1, SeqCst);
    // `exit` may have been called by a signal handler that interrupted a command.
    let deadline = Instant::now() + Duration::from_secs(5);
    while Instant::now() < deadline {
        if let Ok(mut guard) = MODEL.try_lock() {
            guard.as_mut().map(Model::turn);
            break;
        }
        thread::sleep(SHORTEST_NAP);
    }
    CALLERS.fetch_sub(1, SeqCst);
}

extern "C" fn before_fork() {
    HELD_OVER_FORK.set(Some(lock_as_caller()));
}

extern "C" fn in_parent() {
    HELD_OVER_FORK.take();
}

/// The child has no NIC thread, and must not keep its parent's sockets open.
extern "C" fn in_child() {
    CALLERS.store(0, SeqCst);
    if let Some(mut guard) = HELD_OVER_FORK.take() {
        *guard = None;
    }
}
