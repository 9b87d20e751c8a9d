//! Streams, events, and batches of copies. Copies are never kernels of ours, because a kernel that
//! waits for them may leave no room for a second one.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{
    CUevent, CUevent_flags, CUmemcpyAttributes, CUmemcpyFlags, CUmemcpySrcAccessOrder, CUresult,
    CUstream, CUstream_flags,
};

use crate::context::Entered;
use crate::cuda::{Handle, call, driver};
use crate::{Context, Error};

/// Copies between unified addresses, in no order. Neighbours are joined.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    targets: Vec<u64>,
    sources: Vec<u64>,
    lens: Vec<usize>,
}

impl Batch {
    pub fn push(&mut self, target: u64, source: u64, len: u64) {
        match (
            self.targets.last(),
            self.sources.last(),
            self.lens.last_mut(),
        ) {
            _ if len == 0 => {}
            (Some(to), Some(from), Some(last))
                if to + *last as u64 == target && from + *last as u64 == source =>
            {
                *last += len as usize;
            }
            _ => {
                self.targets.push(target);
                self.sources.push(source);
                self.lens.push(len as usize);
            }
        }
    }

    pub fn clear(&mut self) {
        self.targets.clear();
        self.sources.clear();
        self.lens.clear();
    }
}

/// A stream that does not wait for the application's default one.
#[derive(Debug)]
pub(crate) struct Stream {
    pub handle: Handle<CUstream>,
    context: Arc<Context>,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let (_entered, mut handle) = (context.enter()?, null_mut());
        // SAFETY: writes one stream handle.
        unsafe {
            call!(cuStreamCreate(
                &mut handle,
                CUstream_flags::CU_STREAM_NON_BLOCKING as u32
            ))
        }?;
        Ok(Self {
            handle: Handle(handle),
            context: context.clone(),
        })
    }

    /// Queues `batch` with one call, or before CUDA 12.8 with one for each run, and then `done`.
    /// After a failure nothing is left running.
    ///
    /// # Safety
    /// Every range must be the GPU's or pinned, and stay allocated until `done` has happened.
    pub unsafe fn copy(
        &self,
        entered: &Entered<'_>,
        batch: &mut Batch,
        done: &Event,
    ) -> Result<(), Error> {
        let (stream, count) = (self.handle.0, batch.lens.len());
        let Batch {
            targets,
            sources,
            lens,
        } = batch;
        let queued = if count > 1 && driver()?.cuMemcpyBatchAsync.is_some() {
            // SAFETY: zero is a value of each field: no location hints.
            let mut attributes: CUmemcpyAttributes = unsafe { std::mem::zeroed() };
            attributes.srcAccessOrder = CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
            attributes.flags = CUmemcpyFlags::CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE as u32;
            let (mut first, mut failed) = (0, 0);
            // SAFETY: the three lists have `count` items, and the caller answers for the ranges.
            unsafe {
                call!(cuMemcpyBatchAsync(
                    targets.as_mut_ptr(),
                    sources.as_mut_ptr(),
                    lens.as_mut_ptr(),
                    count,
                    &mut attributes,
                    &mut first,
                    1,
                    &mut failed,
                    stream
                ))
            }
        } else {
            // SAFETY: the caller answers for the ranges.
            (0..count).try_for_each(|at| unsafe {
                call!(cuMemcpyAsync(targets[at], sources[at], lens[at], stream))
            })
        };
        queued
            .and_then(|()| done.record(entered, stream))
            .inspect_err(|_| drop(self.drain(entered)))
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
