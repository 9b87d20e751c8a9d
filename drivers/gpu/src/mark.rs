//! Marks in the application's streams. A mark is an event, so it holds up none of their later work.

use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use corelane::Stream;
use corelane::abi::fault::Fault;
use cudarc::driver::sys::{CUresult, CUstream, CUstreamCaptureStatus};

use crate::batch::Event;
use crate::context::Entered;
use crate::cuda::call;
use crate::watcher::Awaited;
use crate::{Context, Error};

/// `CU_STREAM_LEGACY`, which the driver also takes the null stream for.
const LEGACY: usize = 1;
/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: usize = 2;

/// The work that was unfinished in some streams when they were marked.
#[derive(Debug)]
pub(crate) struct Mark {
    events: Vec<Event>,
    /// Touching the legacy stream would spoil the capture of any blocking stream, so it is marked
    /// when that capture has ended.
    owes_legacy: bool,
    context: Arc<Context>,
}

impl Mark {
    /// Marks `stream`, unless it is idle. The default streams are those of `context`.
    pub fn place(context: &Arc<Context>, stream: Stream) -> Result<Option<Self>, Fault> {
        let (streams, context) = match stream {
            Stream::Default => (&[PER_THREAD, LEGACY][..], context.clone()),
            Stream::Cuda(0 | LEGACY) => (&[LEGACY][..], context.clone()),
            Stream::Cuda(PER_THREAD) => (&[PER_THREAD][..], context.clone()),
            Stream::Cuda(ref named) => (
                std::slice::from_ref(named),
                context_of(handle(*named), context).map_err(unusable)?,
            ),
            _ => return Ok(None),
        };
        let entered = context.enter().map_err(unusable)?;
        let mut this = Self {
            events: Vec::new(),
            owes_legacy: false,
            context: context.clone(),
        };
        for &stream in streams {
            match is_captured(&entered, stream).map_err(unusable)? {
                true if stream == LEGACY => this.owes_legacy = true,
                true => return Err(Fault::Unsupported),
                false => this.add(&entered, stream).map_err(unusable)?,
            }
        }
        Ok((this.owes_legacy || !this.events.is_empty()).then_some(this))
    }

    fn add(&mut self, entered: &Entered<'_>, stream: usize) -> Result<(), Error> {
        // SAFETY: the poster names a live stream.
        match unsafe { call!(cuStreamQuery(handle(stream))) } {
            Err(error) if error.is(CUresult::CUDA_ERROR_NOT_READY) => {}
            idle_or_failed => return idle_or_failed,
        }
        let event = Event::new(&self.context)?;
        event.record(entered, handle(stream))?;
        self.events.push(event);
        Ok(())
    }
}

impl Awaited for Mark {
    fn is_done(&mut self) -> Result<bool, Error> {
        let context = self.context.clone();
        let entered = context.enter()?;
        if self.owes_legacy {
            if is_captured(&entered, LEGACY)? {
                return Ok(false);
            }
            self.owes_legacy = false;
            self.add(&entered, LEGACY)?;
        }
        while let Some(event) = self.events.last()
            && event.has_happened(&entered)?
        {
            self.events.pop();
        }
        Ok(self.events.is_empty())
    }
}

fn handle(stream: usize) -> CUstream {
    without_provenance_mut(stream)
}

/// An event must be of its stream's context, which may be another GPU's than the region's.
fn context_of(stream: CUstream, likely: &Arc<Context>) -> Result<Arc<Context>, Error> {
    let (_entered, mut owner) = (likely.enter()?, null_mut());
    // SAFETY: the poster names a live stream; writes one context handle.
    unsafe { call!(cuStreamGetCtx(stream, &mut owner)) }?;
    if owner == likely.handle.0 {
        return Ok(likely.clone());
    }
    // SAFETY: the application keeps the context while an operation waits for its stream.
    unsafe { Context::of_handle(owner) }
}

fn is_captured(_: &Entered<'_>, stream: usize) -> Result<bool, Error> {
    let mut status = 0;
    // SAFETY: the poster names a live stream; writes one int.
    match unsafe { call!(cuStreamIsCapturing(handle(stream), &mut status)) } {
        Err(error) if error.is(CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => Ok(true),
        asked => {
            asked.map(|()| status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32)
        }
    }
}

fn unusable(error: Error) -> Fault {
    tracing::warn!("cannot wait for a CUDA stream: {error}");
    Fault::Inaccessible
}
