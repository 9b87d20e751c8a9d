//! The slow-path worker: the thread that does the network's slow work,
//! so that no polling core has to: registering memory with NICs,
//! and destroying registrations and queues.

#![forbid(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use super::registration::Registry;
use super::window::Budget;

/// What the windows of served transfers may grow by, over all of an engine's paths.
const WINDOW_BUDGET: u64 = 256 << 20;

type Task = Box<dyn FnOnce(&mut Registry) + Send>;

/// One engine's thread for slow work. Dropping it waits for the work that was handed over.
pub struct Chores {
    queue: WorkerQueue,
    /// Kept here because an engine's cores share nothing else.
    pub(super) budget: Budget,
    thread: Option<JoinHandle<()>>,
}

/// Hands work to the thread, which does it in order.
#[derive(Clone)]
pub(super) struct WorkerQueue(Sender<Option<Task>>);

impl Chores {
    /// Starts the thread.
    pub fn start() -> io::Result<Arc<Self>> {
        let (sender, receiver) = mpsc::channel::<Option<Task>>();
        let thread = thread::Builder::new()
            .name("corelane-worker".into())
            .spawn(move || {
                let mut registry = Registry::default();
                while let Ok(Some(task)) = receiver.recv() {
                    task(&mut registry);
                }
            })?;
        Ok(Arc::new(Self {
            queue: WorkerQueue(sender),
            budget: Budget::new(WINDOW_BUDGET),
            thread: Some(thread),
        }))
    }

    pub(super) fn queue(&self) -> &WorkerQueue {
        &self.queue
    }
}

impl WorkerQueue {
    /// Once the thread has ended, `task` is dropped instead, and what it holds with it.
    pub fn push(&self, task: impl FnOnce(&mut Registry) + Send + 'static) {
        let _ = self.0.send(Some(Box::new(task)));
    }
}

impl Drop for Chores {
    fn drop(&mut self) {
        let _ = self.queue.0.send(None);
        // A task may hold the last reference, and a thread cannot wait for itself.
        let elsewhere = |handle: &JoinHandle<()>| handle.thread().id() != thread::current().id();
        if let Some(thread) = self.thread.take().filter(elsewhere) {
            let _ = thread.join();
        }
    }
}
