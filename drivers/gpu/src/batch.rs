//! Streams, events, and batches of copies, which a kernel or the copy engines carry out.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{
    CUevent, CUevent_flags, CUmemcpyAttributes, CUmemcpyFlags, CUmemcpySrcAccessOrder, CUresult,
    CUstream, CUstream_flags,
};

use crate::context::Entered;
use crate::cuda::{Handle, call, driver};
use crate::module::Kernel;
use crate::{Context, Error};

/// Drivers have crashed on a batch of 51,828.
const MOST_A_CALL: usize = 512;
/// The length of `Runs::list` in `library.cu`.
const RUNS_A_LAUNCH: usize = 170;
const THREADS_A_BLOCK: u32 = 256;
const BYTES_A_BLOCK: u64 = 16 << 10;
const MOST_ROWS: u64 = 64;
/// With fewer runs or longer ones, a kernel gains too little for the cores that it takes.
const FEWEST_FOR_A_KERNEL: usize = 8;
const LONGEST_FOR_A_KERNEL: u64 = 1 << 20;

/// `Run` in `library.cu`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
struct Run {
    target: u64,
    source: u64,
    len: u64,
}

/// Copies between unified addresses, in no order. Neighbours are joined.
#[derive(Debug, Default)]
pub(crate) struct Batch(Vec<Run>);

impl Batch {
    pub fn push(&mut self, target: u64, source: u64, len: u64) {
        match self.0.last_mut() {
            _ if len == 0 => {}
            Some(last) if (last.target + last.len, last.source + last.len) == (target, source) => {
                last.len += len;
            }
            _ => self.0.push(Run {
                target,
                source,
                len,
            }),
        }
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    fn suits_a_kernel(&self) -> bool {
        let bytes: u64 = self.0.iter().map(|run| run.len).sum();
        self.0.len() >= FEWEST_FOR_A_KERNEL && bytes / self.0.len() as u64 <= LONGEST_FOR_A_KERNEL
    }
}

/// A stream that does not wait for the application's default one, and whose kernels go first.
#[derive(Debug)]
pub(crate) struct Stream {
    pub handle: Handle<CUstream>,
    context: Arc<Context>,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let (_entered, mut handle) = (context.enter()?, null_mut());
        // SAFETY: writes one stream handle. The driver clamps the priority to its highest.
        unsafe {
            call!(cuStreamCreateWithPriority(
                &mut handle,
                CUstream_flags::CU_STREAM_NON_BLOCKING as u32,
                -100
            ))
        }?;
        Ok(Self {
            handle: Handle(handle),
            context: context.clone(),
        })
    }

    /// Queues `batch`, and then `done`. Many short runs go to `kernel`, if one is given. After a
    /// failure nothing is left running.
    ///
    /// # Safety
    /// Every range must be the GPU's or pinned, and stay allocated until `done` has happened. With a
    /// kernel, this context must be able to address them.
    pub unsafe fn copy(
        &self,
        entered: &Entered<'_>,
        batch: &Batch,
        kernel: Option<&Kernel>,
        done: &Event,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        let queued = unsafe {
            match kernel.filter(|_| batch.suits_a_kernel()) {
                Some(kernel) => self.copy_by_kernel(entered, &batch.0, kernel),
                None => {
                    (batch.0.chunks(MOST_A_CALL)).try_for_each(|runs| self.copy_by_engines(runs))
                }
            }
        };
        queued
            .and_then(|()| done.record(entered, self.handle.0))
            .inspect_err(|_| drop(self.drain(entered)))
    }

    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn copy_by_kernel(
        &self,
        entered: &Entered<'_>,
        runs: &[Run],
        kernel: &Kernel,
    ) -> Result<(), Error> {
        runs.chunks(RUNS_A_LAUNCH).try_for_each(|runs| {
            let mut argument = [Run::default(); RUNS_A_LAUNCH];
            argument[..runs.len()].copy_from_slice(runs);
            let longest = runs.iter().fold(0, |longest, run| run.len.max(longest));
            let rows = longest.div_ceil(BYTES_A_BLOCK).min(MOST_ROWS);
            let grid = [runs.len() as u32, rows as u32];
            // SAFETY: the argument is the kernel's, and the caller answers for the ranges.
            unsafe { kernel.launch(entered, self, grid, THREADS_A_BLOCK, &argument) }
        })
    }

    /// One call, or before CUDA 12.8 one for each run.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn copy_by_engines(&self, runs: &[Run]) -> Result<(), Error> {
        let stream = self.handle.0;
        if runs.len() == 1 || driver()?.cuMemcpyBatchAsync.is_none() {
            // SAFETY: the caller answers for the ranges.
            return runs.iter().try_for_each(|run| unsafe {
                call!(cuMemcpyAsync(
                    run.target,
                    run.source,
                    run.len as usize,
                    stream
                ))
            });
        }
        let column = |field: fn(&Run) -> u64| runs.iter().map(field).collect::<Vec<_>>();
        let (mut targets, mut sources) = (column(|run| run.target), column(|run| run.source));
        let mut lens: Vec<_> = runs.iter().map(|run| run.len as usize).collect();
        // SAFETY: zero is a value of each field: no location hints.
        let mut attributes: CUmemcpyAttributes = unsafe { std::mem::zeroed() };
        attributes.srcAccessOrder = CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
        attributes.flags = CUmemcpyFlags::CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE as u32;
        let (mut first, mut failed) = (0, 0);
        // SAFETY: the three lists have an item for each run, and the caller answers for the ranges.
        unsafe {
            call!(cuMemcpyBatchAsync(
                targets.as_mut_ptr(),
                sources.as_mut_ptr(),
                lens.as_mut_ptr(),
                runs.len(),
                &mut attributes,
                &mut first,
                1,
                &mut failed,
                stream
            ))
        }
    }

    /// Waits for everything that has been queued.
    pub fn drain(&self, _: &Entered<'_>) -> Result<(), Error> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.handle.0)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: the handle is ours and is not used again.
        let _ = unsafe { call!(cuStreamDestroy_v2(self.handle.0)) };
    }
}

/// A point in a stream. One that was never queued counts as having happened.
#[derive(Debug)]
pub(crate) struct Event {
    handle: Handle<CUevent>,
    context: Arc<Context>,
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let (_entered, mut handle) = (context.enter()?, null_mut());
        // SAFETY: writes one event handle.
        unsafe {
            call!(cuEventCreate(
                &mut handle,
                CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
            ))
        }?;
        Ok(Self {
            handle: Handle(handle),
            context: context.clone(),
        })
    }

    pub fn record(&self, _: &Entered<'_>, stream: CUstream) -> Result<(), Error> {
        // SAFETY: the event is alive, and the driver checks that the stream is its context's.
        unsafe { call!(cuEventRecord(self.handle.0, stream)) }
    }

    pub fn has_happened(&self, _: &Entered<'_>) -> Result<bool, Error> {
        // SAFETY: the event is alive.
        match unsafe { call!(cuEventQuery(self.handle.0)) } {
            Err(error) if error.is(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    pub fn wait(&self, _: &Entered<'_>) -> Result<(), Error> {
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.handle.0)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: the handle is ours and is not used again.
        let _ = unsafe { call!(cuEventDestroy_v2(self.handle.0)) };
    }
}
