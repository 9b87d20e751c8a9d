//! Copies between a GPU and any host memory, through a ring of pinned buffers: the GPU works on
//! some while the CPU fills or empties another. No kernel takes part, as one would wait for room
//! on a busy GPU at every buffer.

use std::sync::Arc;

use corelane::abi::memory::Direction;
use corelane::abi::piece::Cursor;
use corelane::{Piece, ViewMut};

use crate::allocation::Pinned;
use crate::batch::{Batch, Event, Stream};
use crate::context::Entered;
use crate::{Context, Error};

const BUFFERS: usize = 4;
const BUFFER_BYTES: usize = 128 << 10;

/// A context's pinned buffers. They are allocated at once, because pinning memory later could
/// wait for a kernel that is itself waiting for the copy.
#[derive(Debug)]
pub(crate) struct Staging {
    stream: Stream,
    turns: Vec<Turn>,
    batch: Batch,
    pinned: Pinned,
    context: Arc<Context>,
}

/// One use of a pinned buffer.
#[derive(Debug)]
struct Turn {
    done: Event,
    /// Lying end to end in the buffer.
    runs: Vec<Piece>,
}

impl Staging {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let turn = |_| {
            Ok(Turn {
                done: Event::new(context)?,
                runs: Vec::new(),
            })
        };
        let turns = (0..BUFFERS).map(turn).collect::<Result<_, Error>>()?;
        let stream = Stream::new(context)?;
        Ok(Self {
            stream,
            turns,
            batch: Batch::default(),
            pinned: Pinned::new(context, BUFFERS * BUFFER_BYTES)?,
            context: context.clone(),
        })
    }

    /// Copies each piece between the GPU, at `device` plus its `remote` offset, and `host`, at its
    /// `local` one. Nothing is running any more when this returns.
    ///
    /// # Safety
    /// Every piece must lie in `host` and in allocated memory of this context.
    pub unsafe fn copy(
        &mut self,
        direction: Direction,
        device: u64,
        host: ViewMut<'_>,
        pieces: &[Piece],
    ) -> Result<(), Error> {
        let context = self.context.clone();
        let entered = context.enter()?;
        let mut cursor = Cursor::default();
        let (mut started, mut finished) = (0, 0);
        while finished < started || !cursor.at_end(pieces) {
            let step = if started - finished < BUFFERS && !cursor.at_end(pieces) {
                let index = started % BUFFERS;
                started += 1;
                self.cut(index, &mut cursor, pieces);
                // SAFETY: the caller's promise.
                unsafe { self.start(&entered, index, direction, device, host) }
            } else {
                let index = finished % BUFFERS;
                finished += 1;
                self.finish(&entered, index, direction, host)
            };
            step.inspect_err(|_| drop(self.stream.drain(&entered)))?;
        }
        Ok(())
    }

    fn cut(&mut self, index: usize, cursor: &mut Cursor, pieces: &[Piece]) {
        let (runs, mut room) = (&mut self.turns[index].runs, BUFFER_BYTES as u64);
        runs.clear();
        while let Some(run) = cursor.take(pieces, room) {
            room -= run.len;
            runs.push(run);
        }
    }

    /// # Safety
    /// As for [`copy`](Self::copy).
    unsafe fn start(
        &mut self,
        entered: &Entered<'_>,
        index: usize,
        direction: Direction,
        device: u64,
        host: ViewMut<'_>,
    ) -> Result<(), Error> {
        let mut batch = std::mem::take(&mut self.batch);
        batch.clear();
        for (run, pinned, host) in self.runs(index, host) {
            let (near, far) = (pinned.as_ptr() as u64, device + run.remote);
            match direction {
                Direction::Read => batch.push(near, far, run.len),
                Direction::Write => {
                    pinned.write(0, host.view());
                    batch.push(far, near, run.len);
                }
            }
        }
        self.batch = batch;
        // SAFETY: `copy` waits for the event, and its caller answers for the GPU's side.
        unsafe {
            self.stream
                .copy(entered, &self.batch, None, &self.turns[index].done)
        }
    }

    fn finish(
        &self,
        entered: &Entered<'_>,
        index: usize,
        direction: Direction,
        host: ViewMut<'_>,
    ) -> Result<(), Error> {
        self.turns[index].done.wait(entered)?;
        if direction == Direction::Read {
            self.runs(index, host)
                .for_each(|(_, pinned, host)| host.write(0, pinned.view()));
        }
        Ok(())
    }

    /// Each run of a buffer, with its bytes in the buffer and in `host`.
    fn runs<'a>(
        &'a self,
        index: usize,
        host: ViewMut<'a>,
    ) -> impl Iterator<Item = (Piece, ViewMut<'a>, ViewMut<'a>)> {
        let pinned = self.pinned.bytes();
        let mut offset = index * BUFFER_BYTES;
        self.turns[index].runs.iter().map(move |&run| {
            let len = run.len as usize;
            let pinned = pinned.get(offset, len).expect("the runs were cut to fit");
            offset += len;
            (
                run,
                pinned,
                host.get(run.local as usize, len)
                    .expect("the pieces were checked"),
            )
        })
    }
}
