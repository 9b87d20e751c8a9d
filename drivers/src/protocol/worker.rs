//! The slow-path worker: the threads that do the network's slow work, so that no polling core has to.
//!
//! One thread takes every task in order, and destroys queues itself. Pinning memory and finding a
//! neighbour can take seconds, so it hands those on, and a failover never waits behind them.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::{self, JoinHandle};

use super::registration::Registry;
use super::window::Budget;

/// What the windows of served transfers may grow by, over all of an engine's paths.
const WINDOW_BUDGET: u64 = 256 << 20;
/// While an engine has more open rails than this, those that fall idle are closed.
const KEPT_RAILS: usize = 2048;
/// Enough to register one region with every NIC at once.
const POOL_THREADS: usize = 16;

type Task = Box<dyn FnOnce(&mut Worker) + Send>;

/// What the worker's tasks may use.
#[derive(Default)]
pub(super) struct Worker {
    pub registry: Registry,
    pub pinning: Pool,
    pub connecting: Pool,
}

#[derive(Default)]
struct Backlog {
    tasks: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
}

/// Runs tasks side by side, on threads that last only while there are some. Dropping it waits.
#[derive(Default)]
pub(super) struct Pool {
    backlog: Arc<Mutex<Backlog>>,
    threads: Vec<JoinHandle<()>>,
}

impl Pool {
    pub fn push(&mut self, task: impl FnOnce() + Send + 'static) {
        let mut backlog = self.backlog.lock().unwrap_or_else(PoisonError::into_inner);
        backlog.tasks.push_back(Box::new(task));
        if backlog.threads == POOL_THREADS {
            return;
        }
        backlog.threads += 1;
        drop(backlog);
        self.threads.retain(|thread| !thread.is_finished());
        let (thread, backlog) = (
            thread::Builder::new().name("corelane-slow".into()),
            self.backlog.clone(),
        );
        match thread.spawn(move || Self::serve(&backlog)) {
            Ok(thread) => self.threads.push(thread),
            Err(_) => Self::serve(&self.backlog),
        }
    }

    fn serve(backlog: &Mutex<Backlog>) {
        let next = || {
            let mut backlog = backlog.lock().unwrap_or_else(PoisonError::into_inner);
            let task = backlog.tasks.pop_front();
            backlog.threads -= usize::from(task.is_none());
            task
        };
        std::iter::from_fn(next).for_each(|task| task());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        (self.threads.drain(..)).for_each(|thread| drop(thread.join()));
    }
}

/// One engine's threads for slow work. Dropping it waits for the work that was handed over.
pub struct Chores {
    queue: WorkerQueue,
    /// These two are kept here because an engine's cores share nothing else.
    pub(super) budget: Budget,
    _open_rails: Arc<()>,
    thread: Option<JoinHandle<()>>,
}

/// Hands work to the first thread, which does it in order.
#[derive(Clone)]
pub(super) struct WorkerQueue {
    sender: Sender<Option<Task>>,
    /// Each of the engine's open rails holds a reference, and so does the engine.
    pub open_rails: Weak<()>,
    pub kept_rails: usize,
}

impl Chores {
    /// Starts the first thread.
    pub fn start() -> io::Result<Arc<Self>> {
        Self::keeping(KEPT_RAILS)
    }

    /// The same, for an engine that keeps only so many idle rails open.
    pub fn keeping(kept_rails: usize) -> io::Result<Arc<Self>> {
        let (sender, receiver) = mpsc::channel::<Option<Task>>();
        let thread = thread::Builder::new()
            .name("corelane-worker".into())
            .spawn(move || {
                let mut worker = Worker::default();
                while let Ok(Some(task)) = receiver.recv() {
                    task(&mut worker);
                }
                drop(receiver);
            })?;
        let open_rails = Arc::new(());
        Ok(Arc::new(Self {
            queue: WorkerQueue {
                sender,
                open_rails: Arc::downgrade(&open_rails),
                kept_rails,
            },
            budget: Budget::new(WINDOW_BUDGET),
            _open_rails: open_rails,
            thread: Some(thread),
        }))
    }

    pub(super) fn queue(&self) -> &WorkerQueue {
        &self.queue
    }
}

impl WorkerQueue {
    /// Once the thread has ended, `task` is dropped instead, and what it holds with it.
    pub fn push(&self, task: impl FnOnce(&mut Worker) + Send + 'static) {
        let _ = self.sender.send(Some(Box::new(task)));
    }
}

impl Drop for Chores {
    fn drop(&mut self) {
        let _ = self.queue.sender.send(None);
        // A task may hold the last reference, and a thread cannot wait for itself.
        let elsewhere = |handle: &JoinHandle<()>| handle.thread().id() != thread::current().id();
        if let Some(thread) = self.thread.take().filter(elsewhere) {
            let _ = thread.join();
        }
    }
}
