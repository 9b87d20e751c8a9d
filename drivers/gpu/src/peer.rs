//! A peer's GPU memory, opened through CUDA IPC, and the copies between it and ours.

use std::any::Any;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Poll, Waker};

use corelane::Piece;
use corelane::abi::device::{DeviceCopy, DeviceMemory, PeerMemory};
use corelane::abi::fault::Fault;
use corelane::abi::memory::Direction;

use crate::batch::{Batch, Event};
use crate::copier::Hold;
use crate::ipc::Opened;
use crate::memory::{Range, inaccessible};
use crate::watcher::{Awaited, Watched};
use crate::{Context, Error};

/// A range of a peer's GPU memory, in the address space of one of our contexts.
#[derive(Debug)]
pub(crate) struct Peer {
    opened: Opened,
    len: usize,
    hold: Weak<Hold>,
}

impl Peer {
    pub fn open(hold: &Arc<Hold>, handle: &[u8], len: usize) -> Result<Self, Error> {
        Ok(Self {
            opened: hold.openings.open(&hold.context, handle, len)?,
            len,
            hold: Arc::downgrade(hold),
        })
    }

    fn own<'a>(&self, local: &'a dyn DeviceMemory) -> Option<&'a Range> {
        let range = (local as &dyn Any).downcast_ref::<Range>()?;
        (Arc::as_ptr(&range.hold) == self.hold.as_ptr()).then_some(range)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // A copy keeps the hold on its context.
        let Some(hold) = self.hold.upgrade() else {
            return;
        };
        if let Ok(entered) = hold.context.enter() {
            let _ = hold.copier.between_gpus.drain(&entered);
        }
        hold.openings.close(self.opened.id);
    }
}

impl PeerMemory for Peer {
    fn serves(&self, local: &dyn DeviceMemory) -> bool {
        self.own(local).is_some()
    }

    fn start(
        &self,
        direction: Direction,
        local: &Arc<dyn DeviceMemory>,
        pieces: &[Piece],
    ) -> Result<Box<dyn DeviceCopy>, Fault> {
        let own = self.own(&**local).ok_or(Fault::Unsupported)?;
        let mut batch = Batch::default();
        for piece in pieces {
            if !piece.fits(own.len as u64, self.len as u64) {
                return Err(Fault::OutOfBounds);
            }
            let (here, there) = (
                own.facts.address + piece.local,
                self.opened.address + piece.remote,
            );
            match direction {
                Direction::Read => batch.push(here, there, piece.len),
                Direction::Write => batch.push(there, here, piece.len),
            }
        }
        let Hold {
            context, copier, ..
        } = &*own.hold;
        let kernel = copier.copy_kernel().filter(|_| self.opened.is_addressable);
        let done = Event::new(context).map_err(inaccessible)?;
        let entered = context.enter().map_err(inaccessible)?;
        // SAFETY: the pieces fit, the result holds our range until the event has happened, and
        // dropping `self` waits for the stream.
        unsafe { copier.between_gpus.copy(&entered, &batch, kernel, &done) }
            .map_err(inaccessible)?;
        drop(entered);
        Ok(Box::new(Copying {
            watched: OnceLock::new(),
            end: Arc::new(End {
                event: done,
                context: context.clone(),
            }),
            _local: local.clone(),
        }))
    }
}

/// The point in the stream that follows a copy.
#[derive(Debug)]
struct End {
    event: Event,
    context: Arc<Context>,
}

impl End {
    fn has_come(&self) -> Result<bool, Error> {
        self.event.has_happened(&self.context.enter()?)
    }
}

impl Awaited for Arc<End> {
    fn is_done(&mut self) -> Result<bool, Error> {
        self.has_come()
    }
}

#[derive(Debug)]
struct Copying {
    // Declared first, so that the watcher has let go of the event before the region goes.
    watched: OnceLock<Result<Watched, Fault>>,
    end: Arc<End>,
    _local: Arc<dyn DeviceMemory>,
}

impl DeviceCopy for Copying {
    fn poll(&self) -> Poll<Result<(), Fault>> {
        match self.end.has_come() {
            Ok(false) => Poll::Pending,
            outcome => Poll::Ready(outcome.map(drop).map_err(inaccessible)),
        }
    }

    fn wake_at_end(&self, waker: &Waker) {
        let watch = || Watched::new(self.end.clone(), waker);
        if self.watched.get_or_init(watch).is_err() {
            waker.wake_by_ref();
        }
    }
}

impl Drop for Copying {
    fn drop(&mut self) {
        if let Ok(entered) = self.end.context.enter() {
            let _ = self.end.event.wait(&entered);
        }
    }
}
