//! What the client library needs from GPU support, which another crate installs. To every other
//! process a GPU region is foreign memory, with two short cuts: a NIC may reach it, and so may the
//! GPU of a peer on this host.

use std::any::Any;
use std::fmt::Debug;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::fault::Fault;
use super::memory::{Atomic, Direction};
use super::piece::Piece;
use super::view::ViewMut;

/// Gives the GPU memory at an address and length, `None` for the host's, or why it cannot be used.
///
/// # Safety
/// GPU memory must stay allocated for as long as the result lives.
pub type Recognise = unsafe fn(u64, usize) -> Result<Option<Arc<dyn DeviceMemory>>, String>;

static RECOGNISE: OnceLock<Recognise> = OnceLock::new();

/// Adds GPU support to this process. Only the first call counts.
pub fn install(recognise: Recognise) {
    RECOGNISE.get_or_init(|| recognise);
}

/// The GPU memory at `address`, if GPU support has been added and knows it.
///
/// # Safety
/// As for [`Recognise`].
pub unsafe fn recognise(address: u64, len: usize) -> Result<Option<Arc<dyn DeviceMemory>>, String> {
    // SAFETY: the caller's promise.
    RECOGNISE
        .get()
        .map_or(Ok(None), |recognise| unsafe { recognise(address, len) })
}

/// What other processes are told about a range of GPU memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceFacts {
    /// The GPU's UUID.
    pub gpu: String,
    /// The GPU's address as sysfs spells it.
    pub pci_address: Option<String>,
    /// The first byte's address in the owner.
    pub address: u64,
    /// Whether the GPU lets a NIC reach this memory.
    pub gpu_direct: bool,
    /// What [`DeviceMemory::open`] takes in a peer, if the allocation can be shared.
    pub handle: Option<Vec<u8>>,
}

/// A way that a GPU region's bytes have taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuWay {
    /// From GPU to GPU on this host.
    CudaIpc,
    /// Through a NIC that was given a descriptor.
    DmaBuf,
    /// Through a NIC that was given the address, by way of the `nvidia-peermem` kernel module.
    PeerMemory,
    /// Through pinned buffers and the CPU.
    Staged,
}

/// A DMA-BUF descriptor, through which any process can register GPU memory with a NIC.
#[derive(Debug)]
pub struct DmaBuf {
    /// Covers the whole pages of the range.
    pub fd: OwnedFd,
    /// Where the range starts in it.
    pub offset: u64,
}

impl DmaBuf {
    /// The descriptor of the range that starts at `address` in its owner.
    pub fn new(fd: OwnedFd, address: u64) -> Self {
        let offset = address % rustix::param::page_size() as u64;
        Self { fd, offset }
    }
}

/// The GPU work that something waits for: whatever this stream holds at the time of the call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stream {
    /// Both default streams of the memory's context: the legacy one and the calling thread's own.
    #[default]
    Default,
    /// A live `CUstream` or `cudaStream_t`, of any GPU. The handles 0, 1 and 2 name default streams,
    /// as in CUDA, and mean those of the memory's context.
    Cuda(usize),
    /// Nothing: the memory is ready, or a running kernel is waiting for this very operation.
    Unordered,
}

/// A point in a [`Stream`]. Dropping it never waits for the GPU.
pub trait StreamMark: Debug + Send + Sync {
    /// The outcome, if the work before the mark has ended. Any thread may ask.
    fn poll(&self) -> Poll<Result<(), Fault>>;
}

/// Blocks until what `stream` holds now has ended. `Pending` if that takes more than `timeout`.
pub fn await_stream(
    memory: &dyn DeviceMemory,
    stream: Stream,
    timeout: Duration,
) -> Poll<Result<(), Fault>> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let Some(mark) = memory.mark(stream, &waker)? else {
        return Poll::Ready(Ok(()));
    };
    let began = Instant::now();
    loop {
        match (mark.poll(), timeout.checked_sub(began.elapsed())) {
            (Poll::Pending, Some(left)) => thread::park_timeout(left),
            (outcome, _) => return outcome,
        }
    }
}

/// A range of this process's GPU memory. Every piece is checked against the bounds.
pub trait DeviceMemory: Any + Debug + Send + Sync {
    /// The length in bytes.
    fn size(&self) -> usize;

    /// What to tell others.
    fn facts(&self) -> &DeviceFacts;

    /// A new descriptor, if the GPU and its driver can make one.
    fn dma_buf(&self) -> Option<DmaBuf>;

    /// Marks the end of what `stream` holds now, without waiting; `None` if it holds nothing. Call
    /// it on the thread that posts. Another thread wakes `waker` once the mark has been passed.
    ///
    /// Fails with [`Fault::Unsupported`] if the stream is being captured into a graph, and with
    /// [`Fault::Inaccessible`] if CUDA reports an error, such as an earlier kernel's.
    fn mark(&self, stream: Stream, waker: &Waker) -> Result<Option<Box<dyn StreamMark>>, Fault>;

    /// Copies each piece between this memory, at its `remote` offset, and the host's `buffer`, at
    /// its `local` one, and waits for that.
    fn copy(
        &self,
        direction: Direction,
        buffer: ViewMut<'_>,
        pieces: &[Piece],
    ) -> Result<(), Fault>;

    /// Carries out an operation that is atomic against other calls, and against kernels' atomics.
    fn atomic(&self, offset: u64, atomic: Atomic) -> Result<u64, Fault>;

    /// Maps the `len` bytes that a peer's `handle` names, for copies by this memory's GPU. The
    /// peer may free them only after the result has been dropped.
    fn open(&self, handle: &[u8], len: usize) -> Result<Arc<dyn PeerMemory>, String>;
}

/// A peer's GPU memory, mapped for one of this process's GPUs. Dropping it waits for its copies.
pub trait PeerMemory: Debug + Send + Sync {
    /// Whether `local` is in the context that this was opened in.
    fn serves(&self, local: &dyn DeviceMemory) -> bool;

    /// Starts copying each piece between this memory, at its `remote` offset, and `local`. One
    /// context's copies run in the order in which they were started.
    fn start(
        &self,
        direction: Direction,
        local: &Arc<dyn DeviceMemory>,
        pieces: &[Piece],
    ) -> Result<Box<dyn DeviceCopy>, Fault>;
}

/// A copy that a GPU is carrying out. Dropping it waits for its end.
pub trait DeviceCopy: Debug + Send + Sync {
    /// The outcome, if the GPU has finished.
    fn poll(&self) -> Poll<Result<(), Fault>>;

    /// Has another thread wake `waker` when the GPU has finished. Only the first call counts.
    fn wake_at_end(&self, waker: &Waker);
}
