//! The streams, pinned buffers and kernels that all ranges of one context share.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::atomics::AtomicServer;
use crate::batch::Stream;
use crate::ipc::Openings;
use crate::module::{Kernel, ptx};
use crate::staging::Staging;
use crate::{Context, Error};

/// What copies need. Making or freeing it waits for every running kernel, so it is made with a
/// context's first range and left for the context's end to free.
#[derive(Debug)]
pub(crate) struct Copier {
    staging: Mutex<Staging>,
    atomics: Mutex<AtomicServer>,
    /// For copies between GPUs, so that a long one does not hold up staging.
    pub between_gpus: Stream,
    copy_kernel: Option<Kernel>,
    open_queues: AtomicUsize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Copier {
    fn of(context: &Context) -> Result<Arc<Self>, Error> {
        static ALL: Mutex<BTreeMap<u64, Arc<Copier>>> = Mutex::new(BTreeMap::new());
        // Without an id a new context cannot be told from an old one, so nothing is kept.
        let Some(id) = context.id() else {
            return Self::new(&context.unheld());
        };
        let mut all = lock(&ALL);
        if let Some(copier) = all.get(&id) {
            return Ok(copier.clone());
        }
        let copier = Self::new(&context.unheld())?;
        all.insert(id, copier.clone());
        Ok(copier)
    }

    fn new(context: &Arc<Context>) -> Result<Arc<Self>, Error> {
        let names = [c"corelane_atomic", c"corelane_copy"];
        let (atomic_kernel, copy_kernel) = match Kernel::load(context, ptx!("library"), names) {
            Ok([atomic, copy]) => (Ok(atomic), Some(copy)),
            Err(error) => (Err(Error::NoKernels(error.to_string())), None),
        };
        Ok(Arc::new(Self {
            staging: Mutex::new(Staging::new(context)?),
            atomics: Mutex::new(AtomicServer::new(context, atomic_kernel)?),
            between_gpus: Stream::new(context)?,
            copy_kernel,
            open_queues: AtomicUsize::new(0),
        }))
    }

    pub fn staging(&self) -> MutexGuard<'_, Staging> {
        lock(&self.staging)
    }

    pub fn atomics(&self) -> MutexGuard<'_, AtomicServer> {
        lock(&self.atomics)
    }

    /// `None` while a queue is open: its kernel may wait for a copy, and leave no room for ours.
    pub fn copy_kernel(&self) -> Option<&Kernel> {
        let is_safe = self.open_queues.load(SeqCst) == 0;
        self.copy_kernel.as_ref().filter(|_| is_safe)
    }
}

/// A context's ranges' hold on it. The application may destroy the context once the last is gone.
#[derive(Debug)]
pub(crate) struct Hold {
    pub openings: Openings,
    pub copier: Arc<Copier>,
    // Declared last, so that the others are dropped while it is alive.
    pub context: Arc<Context>,
}

impl Hold {
    pub fn on(context: Arc<Context>) -> Result<Arc<Self>, Error> {
        static ALL: Mutex<Vec<Weak<Hold>>> = Mutex::new(Vec::new());
        let mut all = lock(&ALL);
        all.retain(|hold| hold.strong_count() > 0);
        let mut live = all.iter().filter_map(Weak::upgrade);
        if let Some(hold) = live.find(|hold| hold.context.handle == context.handle) {
            return Ok(hold);
        }
        let hold = Arc::new(Self {
            openings: Openings::default(),
            copier: Copier::of(&context)?,
            context,
        });
        all.push(Arc::downgrade(&hold));
        Ok(hold)
    }
}

/// Keeps a context's copies on the copy engines, for the sake of a queue's kernel.
#[derive(Debug)]
pub(crate) struct OpenQueue(pub Arc<Hold>);

impl OpenQueue {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let hold = Hold::on(context.clone())?;
        hold.copier.open_queues.fetch_add(1, SeqCst);
        let this = Self(hold);
        this.0.copier.between_gpus.drain(&context.enter()?)?;
        Ok(this)
    }
}

impl Drop for OpenQueue {
    fn drop(&mut self) {
        self.0.copier.open_queues.fetch_sub(1, SeqCst);
    }
}
