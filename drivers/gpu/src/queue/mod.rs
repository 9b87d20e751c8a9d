//! Queues through which a kernel writes to a peer's memory by itself.

mod opening;
mod placed;
mod source;
mod tending;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use corelane::{Client, Error, ErrorKind, Key, Peer, Region, Result, ThreadMode};
use corelane_drivers::kernel::{Failure, QueueMemory};

use opening::Parts;

/// How a queue's requests travel, the fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QueueKind {
    /// The kernel writes an mlx5 NIC's work requests, and rings its doorbell.
    Gda,
    /// The kernel writes the work requests, and a polling core rings the doorbell.
    GdaRungByCore,
    /// The kernel writes commands, which a CPU carries out on any transport.
    CommandRing,
}

impl fmt::Display for QueueKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Gda => "GDA queue rung by the kernel",
            Self::GdaRungByCore => "GDA queue rung by a core",
            Self::CommandRing => "command ring",
        })
    }
}

/// What a kernel takes as a `corelane::Queue`. It is valid while its [`Queue`] lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct QueueHandle(u64);

impl From<QueueHandle> for u64 {
    fn from(handle: QueueHandle) -> Self {
        handle.0
    }
}

/// How to open a [`Queue`].
///
/// ```no_run
/// # fn open(client: &corelane::Client, outbox: &corelane::Region, inbox: corelane::Key) -> corelane::Result<()> {
/// let peer = client.peer("expert-3@10.0.0.7:7471")?;
/// let queue = corelane_gpu::QueueOptions::new().local(outbox).remote(inbox).open(client, &peer)?;
/// println!("pass {:?} to the kernel; it is a {}", queue.handle(), queue.kind());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct QueueOptions {
    locals: Vec<Region>,
    remotes: Vec<Key>,
    depth: u32,
    timeout: Duration,
    kind: Option<QueueKind>,
    gpu: Option<String>,
    is_sole_adder: bool,
    is_on_host: bool,
}

impl Default for QueueOptions {
    fn default() -> Self {
        Self {
            locals: Vec::new(),
            remotes: Vec::new(),
            depth: 1024,
            timeout: Duration::from_secs(30),
            kind: None,
            gpu: None,
            is_sole_adder: false,
            is_on_host: false,
        }
    }
}

impl QueueOptions {
    /// The defaults, with no regions.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a region that puts may start from. A kernel numbers them from 0, up to 15.
    pub fn local(mut self, region: &Region) -> Self {
        self.locals.push(region.clone());
        self
    }

    /// Adds one of the peer's regions, for puts and signals. A kernel numbers them from 0, up to 15.
    pub fn remote(mut self, key: Key) -> Self {
        self.remotes.push(key);
        self
    }

    /// How many requests may be under way: a power of two from 64 to 16,384, and 1,024 by default.
    pub fn depth(mut self, depth: u32) -> Self {
        self.depth = depth;
        self
    }

    /// How long a kernel's wait for room, or its flush, may see no completion before the queue
    /// fails; 30 s by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Opens this kind or fails. By default the fastest kind that works is opened.
    pub fn kind(mut self, kind: QueueKind) -> Self {
        self.kind = Some(kind);
        self
    }

    /// The kernel's GPU, as a UUID, the start of one, or a CUDA ordinal. By default it is that of
    /// the first local region on a GPU, else the one named at attach, else the first with a context.
    pub fn gpu(mut self, gpu: impl Into<String>) -> Self {
        self.gpu = Some(gpu.into());
        self
    }

    /// Promises that no other atomics touch the words that this queue adds to. A GDA queue may then
    /// add to regions of any [`AtomicDomain`](corelane::AtomicDomain), and not only its NIC's.
    pub fn sole_adder(mut self, promised: bool) -> Self {
        self.is_sole_adder = promised;
        self
    }

    /// Makes the queue for a kernel that was compiled for the host, and runs on threads of this
    /// process. No GPU is needed.
    pub fn on_host_threads(mut self) -> Self {
        self.is_on_host = true;
        self
    }

    /// Opens a queue to `peer`, which is one of `client`'s first lane, waiting for it to appear.
    /// The GPU's primary context must be active; it is borrowed, and never created.
    pub fn open<M: ThreadMode>(&self, client: &Client<M>, peer: &Peer) -> Result<Queue> {
        opening::open(self, client, peer)
    }
}

/// An open queue, which keeps its local regions. Drop it only when no kernel uses its handle any
/// more; requests that were not flushed may then be lost.
pub struct Queue {
    kind: QueueKind,
    reason: Option<String>,
    memory: Arc<QueueMemory>,
    parts: Parts,
}

impl Queue {
    /// What to pass to a kernel.
    pub fn handle(&self) -> QueueHandle {
        QueueHandle(self.parts.state.address)
    }

    /// How its requests travel.
    pub fn kind(&self) -> QueueKind {
        self.kind
    }

    /// Why the next faster kind could not be opened, if it was tried.
    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    /// Fails if the queue has, with the cause that its kernel is told.
    pub fn check(&self) -> Result<()> {
        let Some(failure) = self.memory.failure() else {
            return Ok(());
        };
        let kind = match failure {
            Failure::PeerLost => ErrorKind::PeerLost,
            Failure::Revoked => ErrorKind::BadKey,
            Failure::TimedOut => ErrorKind::TimedOut,
            Failure::Closed => ErrorKind::Cancelled,
            _ => ErrorKind::Transport,
        };
        let syndrome = self.memory.syndrome();
        let detail = syndrome.map_or(String::new(), |code| {
            format!(" (mlx5 syndrome {code:#04x})")
        });
        Err(Error::new(
            kind,
            format!("the kernel's queue has failed: {failure}{detail}"),
        ))
    }

    /// Ends every wait on the queue, now and later, with `Status::closed`. The handle stays valid.
    pub fn close(&self) {
        self.memory.fail(Failure::Closed);
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue({}, {:?})", self.kind, self.handle())
    }
}

impl Drop for Queue {
    /// Freeing GPU memory waits for running kernels, so one that still waits here is let go first.
    fn drop(&mut self) {
        self.close();
    }
}
