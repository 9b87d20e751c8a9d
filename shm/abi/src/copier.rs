//! A copy between two regions of any kinds: mapped, another process's, staged, or a GPU's.

#![forbid(unsafe_code)]

use std::mem;
use std::task::{Poll, ready};

use super::fault::Fault;
use super::memory::{Direction, Memory, Ticket};
use super::piece::{Cursor, Piece, pack};

/// The least slice of staged memory, which keeps the owner and the caller busy together.
const STAGED_SLICE: u64 = 4 << 20;
/// The most that a copy holds between two regions of which it can address neither.
const BOUNCE: u64 = 1 << 20;
/// The most pieces in one slice.
const RUNS: usize = 1024;

/// Moves one copy slice by slice. Once that has ended, [`Copier::reset`] readies it for the next,
/// which then allocates nothing.
#[derive(Debug, Default)]
pub struct Copier {
    /// After the slice in hand.
    cursor: Cursor,
    ticket: Ticket,
    /// The slice in hand, as its source and then its sink take it; empty once that side is done.
    /// A side that can be addressed has nothing to do.
    halves: [Vec<Piece>; 2],
    bytes: u64,
    bounce: Vec<u8>,
}

/// How far one step got.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// The bytes of the slice that it finished, or 0 if it only got further with one.
    pub bytes: u64,
    /// Whether that was the last.
    pub is_done: bool,
}

impl Copier {
    /// Goes on with copying each piece between `remote` and `local`, at most `slice` bytes at a time
    /// where the caller's own CPU does it. Pass the same arguments until it is done or fails. It is
    /// pending only for an owner.
    pub fn step(
        &mut self,
        direction: Direction,
        [local, remote]: [&Memory; 2],
        pieces: &[Piece],
        slice: u64,
    ) -> Poll<Result<Step, Fault>> {
        let [source, sink] = match direction {
            Direction::Read => [remote, local],
            Direction::Write => [local, remote],
        };
        if self.halves.iter().all(Vec::is_empty) {
            self.cut(direction, [source, sink], pieces, slice);
        }
        let buffer = source.bytes().or(sink.bytes());
        let buffer = buffer.unwrap_or_else(|| self.bounce.as_mut_slice().into());
        let sides = [(source, Direction::Read), (sink, Direction::Write)];
        for ((memory, direction), runs) in sides.into_iter().zip(&mut self.halves) {
            if runs.is_empty() {
                continue;
            }
            let progress = memory.copy(&mut self.ticket, direction, buffer, runs);
            if progress.is_pending() && self.ticket.take_progress() {
                let (bytes, is_done) = (0, false);
                return Poll::Ready(Ok(Step { bytes, is_done }));
            }
            ready!(progress)?;
            runs.clear();
        }
        Poll::Ready(Ok(Step {
            bytes: self.bytes,
            is_done: self.cursor.at_end(pieces),
        }))
    }

    fn cut(&mut self, direction: Direction, ends: [&Memory; 2], pieces: &[Piece], slice: u64) {
        let [source_is_mapped, sink_is_mapped] = ends.map(|end| end.bytes().is_some());
        let is_bounced = !source_is_mapped && !sink_is_mapped;
        let most = match (ends.iter().any(|end| end.is_staged()), is_bounced) {
            (true, true) => BOUNCE,
            (true, false) => slice.max(STAGED_SLICE),
            (false, true) => slice.min(BOUNCE),
            (false, false) => slice,
        };
        let swap = |run: &mut Piece| mem::swap(&mut run.local, &mut run.remote);
        // As the sink takes them: each run's `remote` offset is in the sink.
        let [from, into] = &mut self.halves;
        self.bytes = 0;
        while into.len() < RUNS
            && let Some(mut run) = self.cursor.take(pieces, most - self.bytes)
        {
            if direction == Direction::Read {
                swap(&mut run);
            }
            self.bytes += run.len;
            into.push(run);
        }
        if !source_is_mapped {
            mem::swap(from, into);
            if is_bounced {
                pack(from, |_, half| into.push(half));
                let len = self.bounce.len().max(self.bytes as usize);
                self.bounce.resize(len, 0);
            }
            from.iter_mut().for_each(swap);
        }
    }

    /// Whether the sink's owner holds a request that may still write it.
    pub fn may_write_sink(&self) -> bool {
        self.halves[0].is_empty() && self.ticket.is_with_owner()
    }

    /// The ticket for an atomic, which this otherwise has no part in.
    pub fn ticket(&mut self) -> &mut Ticket {
        &mut self.ticket
    }

    /// Gives up the copy, and keeps the buffers.
    pub fn reset(&mut self) {
        (self.cursor, self.ticket) = Default::default();
        self.halves.iter_mut().for_each(Vec::clear);
    }
}
