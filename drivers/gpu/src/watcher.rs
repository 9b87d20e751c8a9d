//! One thread that asks about unfinished GPU work, and wakes whoever waits for it.
//!
//! CUDA's own ways to be told will not do. A host function holds up its stream and is never called
//! after a fault, and a blocking wait serves one event only.

#![forbid(unsafe_code)]

use std::fmt::Debug;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, mpsc};
use std::task::{Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use corelane::abi::device::StreamMark;
use corelane::abi::fault::Fault;

use crate::Error;

/// For this long after new work has come, the thread asks without sleeping.
const SPIN: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_micros(200);

/// Work on a GPU that can be asked about without waiting.
pub(crate) trait Awaited: Debug + Send + 'static {
    fn is_done(&mut self) -> Result<bool, Error>;
}

#[derive(Debug)]
enum Progress {
    Running(Box<dyn Awaited>),
    Ended(Result<(), Fault>),
}

#[derive(Debug)]
struct Shared {
    progress: Mutex<Progress>,
    waker: Waker,
}

impl Shared {
    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn poll(&self) -> Poll<Result<(), Fault>> {
        let mut progress = self.progress();
        let outcome = match &mut *progress {
            Progress::Ended(outcome) => *outcome,
            Progress::Running(work) => match work.is_done() {
                Ok(false) => return Poll::Pending,
                Ok(true) => Ok(()),
                Err(error) => {
                    tracing::warn!("work on the GPU has failed: {error}");
                    Err(Fault::Inaccessible)
                }
            },
        };
        *progress = Progress::Ended(outcome);
        Poll::Ready(outcome)
    }
}

/// Work whose end wakes a waker, as does dropping this before then.
#[derive(Debug)]
pub(crate) struct Watched(Arc<Shared>);

impl Watched {
    pub fn new(work: impl Awaited, waker: &Waker) -> Result<Self, Fault> {
        static THREAD: LazyLock<mpsc::Sender<Arc<Shared>>> = LazyLock::new(|| {
            let (sender, receiver) = mpsc::channel();
            let thread = thread::Builder::new().name("corelane-gpu".into());
            if let Err(cause) = thread.spawn(move || watch(&receiver)) {
                tracing::warn!("cannot start the thread that waits for the GPU: {cause}");
            }
            sender
        });
        let this = Self(Arc::new(Shared {
            progress: Mutex::new(Progress::Running(Box::new(work))),
            waker: waker.clone(),
        }));
        let sent = THREAD.send(this.0.clone());
        sent.map(|()| this).map_err(|_| Fault::Inaccessible)
    }
}

impl StreamMark for Watched {
    fn poll(&self) -> Poll<Result<(), Fault>> {
        self.0.poll()
    }
}

impl Drop for Watched {
    /// The work is dropped here and not by the thread, because its context may be destroyed next.
    fn drop(&mut self) {
        *self.0.progress() = Progress::Ended(Err(Fault::Cancelled));
    }
}

fn watch(arrivals: &mpsc::Receiver<Arc<Shared>>) {
    let mut watched = Vec::new();
    while let Ok(first) = arrivals.recv() {
        watched.push(first);
        let mut last_arrival = Instant::now();
        while !watched.is_empty() {
            let began = Instant::now();
            for ended in watched.extract_if(.., |it| it.poll().is_ready()) {
                ended.waker.wake_by_ref();
            }
            // Asking takes the driver's lock, so a long list is asked about less often.
            let pause = match last_arrival.elapsed() {
                age if age < SPIN => Duration::ZERO,
                age => (age / 8).min(LONGEST_SLEEP).max(4 * began.elapsed()),
            };
            if let Ok(next) = arrivals.recv_timeout(pause) {
                watched.extend([next].into_iter().chain(arrivals.try_iter()));
                last_arrival = Instant::now();
            }
        }
    }
}
