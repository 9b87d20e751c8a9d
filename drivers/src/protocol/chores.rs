//! The thread that does the network's slow work, so that no polling core has to: registering
//! memory with NICs, and destroying registrations and queues.

#![forbid(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use super::pinning::Registry;

type Chore = Box<dyn FnOnce(&mut Registry) + Send>;

/// One engine's thread for slow work. Dropping it waits for the work that was handed over.
pub struct Chores {
    queue: ChoreQueue,
    thread: Option<JoinHandle<()>>,
}

/// Hands work to the thread, which does it in order.
#[derive(Clone)]
pub(super) struct ChoreQueue(Sender<Option<Chore>>);

impl Chores {
    /// Starts the thread.
    pub fn start() -> io::Result<Arc<Self>> {
        let (sender, receiver) = mpsc::channel::<Option<Chore>>();
        let thread = thread::Builder::new()
            .name("corelane-chores".into())
            .spawn(move || {
                let mut registry = Registry::default();
                while let Ok(Some(chore)) = receiver.recv() {
                    chore(&mut registry);
                }
            })?;
        Ok(Arc::new(Self {
            queue: ChoreQueue(sender),
            thread: Some(thread),
        }))
    }

    pub(super) fn queue(&self) -> &ChoreQueue {
        &self.queue
    }
}

impl ChoreQueue {
    /// Once the thread has ended, `chore` is dropped instead, and what it holds with it.
    pub fn push(&self, chore: impl FnOnce(&mut Registry) + Send + 'static) {
        let _ = self.0.send(Some(Box::new(chore)));
    }
}

impl Drop for Chores {
    fn drop(&mut self) {
        let _ = self.queue.0.send(None);
        // A chore may hold the last reference, and a thread cannot wait for itself.
        let elsewhere = |handle: &JoinHandle<()>| handle.thread().id() != thread::current().id();
        if let Some(thread) = self.thread.take().filter(elsewhere) {
            let _ = thread.join();
        }
    }
}
