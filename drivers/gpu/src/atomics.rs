//! Peers' atomics on GPU memory. Only a GPU thread can make one that a kernel's own updates survive,
//! so the host posts a request, and launches a kernel to serve it. A GPU that is full of threads
//! waiting for that very atomic has no room for the kernel, so every wait in `corelane.cuh` serves
//! requests too.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use corelane::abi::memory::Atomic;
use corelane_drivers::kernel::{AtomicRequest, Atomics};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING,
};

use crate::allocation::{Allocation, Pinned};
use crate::batch::{Batch, Event, Stream};
use crate::context::Entered;
use crate::cuda::call;
use crate::module::Kernel;
use crate::{Context, Error};

/// How long a request waits for room on the GPU before it is withdrawn.
const PATIENCE: Duration = Duration::from_secs(5);
/// A request is usually served within this, so the wait starts without sleeping.
const SPIN: Duration = Duration::from_micros(200);
const NAP: Duration = Duration::from_micros(50);

const CURRENT_CONTEXT: u32 = 0;
/// The scope of an ordering or a flush that is the GPU's own threads.
const OWNER: u32 = 100;
const HOST_CAN_FLUSH: i32 = 1;

/// A context's one request, and the means to have it served.
#[derive(Debug)]
pub(crate) struct AtomicServer {
    kernel: Result<Kernel, Error>,
    stream: Stream,
    launched: Event,
    request: Pinned,
    turn: Allocation,
    last_number: u64,
    /// Whether a running kernel can miss a NIC's writes until they are flushed, as before Hopper.
    needs_flush: bool,
    context: Arc<Context>,
}

impl AtomicServer {
    pub fn new(context: &Arc<Context>, kernel: Result<Kernel, Error>) -> Result<Self, Error> {
        let this = Self {
            kernel,
            stream: Stream::new(context)?,
            launched: Event::new(context)?,
            request: Pinned::new(context, size_of::<AtomicRequest>())?,
            turn: Allocation::new(context, Atomics::TURN_BYTES)?,
            last_number: 0,
            needs_flush: context.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)
                < OWNER as i32
                && context.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)
                    & HOST_CAN_FLUSH
                    != 0,
            context: context.clone(),
        };
        let (entered, mut zeroing) = (context.enter()?, Batch::default());
        let Atomics { request, turn } = this.addresses();
        zeroing.push(turn, request, Atomics::TURN_BYTES as u64);
        // SAFETY: both ranges are ours, and the copy is waited for.
        unsafe { this.stream.copy(&entered, &zeroing, None, &this.launched) }?;
        this.launched.wait(&entered).map(|()| this)
    }

    /// Where a kernel finds the request.
    pub fn addresses(&self) -> Atomics {
        Atomics {
            request: self.request.bytes().as_ptr() as u64,
            turn: self.turn.address,
        }
    }

    fn request(&self) -> &AtomicRequest {
        // SAFETY: the memory was allocated for one, which is nothing but atomic words.
        unsafe { &*self.request.bytes().as_ptr().cast() }
    }

    /// Returns the word's old value. Nothing touches the word after this has returned.
    ///
    /// # Safety
    /// `word` must be aligned, and allocated memory of this context.
    pub unsafe fn apply(&mut self, word: u64, atomic: Atomic) -> Result<u64, Error> {
        self.last_number += 1;
        let (request, number) = (self.request(), self.last_number);
        let (entered, kernel) = (
            self.context.enter()?,
            self.kernel.as_ref().map_err(Error::clone)?,
        );
        if self.needs_flush {
            // The atomic may signal a running kernel that a NIC has written its data.
            // SAFETY: it takes two numbers.
            unsafe { call!(cuFlushGPUDirectRDMAWrites(CURRENT_CONTEXT, OWNER)) }?;
        }
        let (is_swap, expected, operand) = match atomic {
            Atomic::FetchAdd(addend) => (0, 0, addend),
            Atomic::CompareSwap { expected, new } => (1, expected, new),
        };
        request.word.store(word, Relaxed);
        request.is_swap.store(is_swap, Relaxed);
        request.expected.store(expected, Relaxed);
        request.operand.store(operand, Relaxed);
        request.posted.store(number, Release);

        let began = Instant::now();
        let mut waited = self.serve(&entered, kernel, number, began);
        // Either the GPU thread sees this, or we see that it has taken the request.
        request.posted.store(0, SeqCst);
        while request.taken.load(SeqCst) == number && self.verdict(number).is_none() {
            // That thread is running, so only a fault of the whole context keeps its verdict away.
            waited = self.launched.has_happened(&entered).and(waited);
            if began.elapsed() > 2 * PATIENCE {
                break;
            }
            thread::sleep(NAP);
        }
        match self.verdict(number) {
            Some(true) => Ok(request.old.load(Relaxed)),
            _ => waited.and(Err(Error::NoRoom)),
        }
    }

    /// Whether request `number` was applied, once a GPU thread has finished with it.
    fn verdict(&self, number: u64) -> Option<bool> {
        let ended = self.request().ended.load(Acquire);
        (ended >> 1 == number).then_some(ended & 1 == 1)
    }

    /// Keeps one kernel queued until there is a verdict or patience runs out. A kernel may end
    /// without serving, when it was queued for an earlier request or another thread has the turn.
    fn serve(
        &self,
        entered: &Entered<'_>,
        kernel: &Kernel,
        number: u64,
        began: Instant,
    ) -> Result<(), Error> {
        while self.verdict(number).is_none() && began.elapsed() < PATIENCE {
            if self.launched.has_happened(entered)? && self.verdict(number).is_none() {
                // SAFETY: the argument is the kernel's, and freeing its memory waits for the GPU.
                unsafe { kernel.launch(entered, &self.stream, [1, 1], 1, &self.addresses()) }?;
                self.launched.record(entered, self.stream.handle.0)?;
            } else if began.elapsed() > SPIN {
                thread::sleep(NAP);
            }
        }
        Ok(())
    }
}

impl Drop for AtomicServer {
    fn drop(&mut self) {
        if let Ok(entered) = self.context.enter() {
            let _ = self.stream.drain(&entered);
        }
    }
}
