//! Staging: access to foreign memory through shared buffers, served by a thread of its owner.

use std::cell::UnsafeCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::task::{Poll, ready};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::fault::Fault;
use super::memory::{Atomic, Direction, Memory, Ticket, copy_pieces};
use super::piece::Piece;
use super::segment::Segment;
use super::socket::Socket;
use super::view::ViewMut;

const SLOTS: usize = 8;
const SLOT_BYTES: usize = 256 << 10;
const SLOT_PIECES: usize = 128;

const READ: u32 = 1;
const WRITE: u32 = 2;
const FETCH_ADD: u32 = 3;
const COMPARE_SWAP: u32 = 4;

/// The accessor fills a slot and sets `asked`; the owner serves it, sets `fault`, and clears `asked`.
#[repr(C, align(4096))]
struct Slot {
    asked: AtomicU32,
    fault: AtomicU32,
    request: UnsafeCell<[u8; size_of::<Request>()]>,
    data: UnsafeCell<[u8; SLOT_BYTES]>,
}

/// A piece's `local` offset is in the slot's data. An atomic's offset is the first piece's
/// `remote`, and its result is the first word of the data.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    region: [u8; 16],
    action: u32,
    count: u32,
    operands: [u64; 2],
    pieces: [Piece; SLOT_PIECES],
}

impl Request {
    fn new(region: u128, action: u32) -> Self {
        Self {
            region: region.to_ne_bytes(),
            action,
            ..Self::new_zeroed()
        }
    }
}

fn bytes_of<const N: usize>(cell: &UnsafeCell<[u8; N]>) -> ViewMut<'_> {
    // SAFETY: the cell's bytes are writable while it is borrowed, and are never referenced.
    unsafe { ViewMut::from_raw(cell.get().cast(), N) }
}

fn slots(segment: &Segment) -> &[Slot; SLOTS] {
    // SAFETY: a slot is atomic integers and cells of bytes.
    unsafe { segment.layout() }
}

/// The owner's end.
#[derive(Debug)]
pub struct Stage(Segment);

impl Stage {
    /// Makes the buffers, and the descriptor that a [`Port`] is opened from.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let fd = Segment::sparse("corelane-stage", size_of::<[Slot; SLOTS]>())?;
        Ok((
            Self(Segment::map(fd.as_fd(), size_of::<[Slot; SLOTS]>())?),
            fd,
        ))
    }

    /// Serves each waiting request. `region` finds this process's memory that the accessor may touch.
    pub fn serve<'a>(&self, region: impl Fn(u128) -> Option<&'a Memory>) {
        for slot in slots(&self.0)
            .iter()
            .filter(|slot| slot.asked.load(Acquire) != 0)
        {
            let outcome = Self::carry_out(slot, &region);
            slot.fault
                .store(outcome.err().map_or(0, |fault| fault as u32), Relaxed);
            slot.asked.store(0, Release);
        }
    }

    fn carry_out<'a>(
        slot: &Slot,
        region: impl Fn(u128) -> Option<&'a Memory>,
    ) -> Result<(), Fault> {
        let request: Request = bytes_of(&slot.request)
            .view()
            .load()
            .ok_or(Fault::Unsupported)?;
        let memory = region(u128::from_ne_bytes(request.region)).ok_or(Fault::BadKey)?;
        let pieces = request
            .pieces
            .get(..request.count as usize)
            .ok_or(Fault::OutOfBounds)?;
        let data = bytes_of(&slot.data);
        let ticket = &mut Ticket::default();
        let atomic = match (request.action, request.operands) {
            (READ, _) => return at_once(memory.copy(ticket, Direction::Read, data, pieces)),
            (WRITE, _) => return at_once(memory.copy(ticket, Direction::Write, data, pieces)),
            (FETCH_ADD, [addend, _]) => Atomic::FetchAdd(addend),
            (COMPARE_SWAP, [expected, new]) => Atomic::CompareSwap { expected, new },
            _ => return Err(Fault::Unsupported),
        };
        let old = at_once(memory.atomic(ticket, request.pieces[0].remote, atomic))?;
        data.write(0, &old.to_ne_bytes());
        Ok(())
    }
}

/// The outcome of an access to this process's own memory, which is never pending.
pub fn at_once<T>(progress: Poll<Result<T, Fault>>) -> Result<T, Fault> {
    match progress {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => Err(Fault::Unsupported),
    }
}

/// The accessor's end, which any threads may share.
#[derive(Debug)]
pub struct Port {
    segment: Segment,
    owner: Arc<Socket>,
    claimed: [AtomicBool; SLOTS],
    closed: AtomicBool,
}

/// A slot in use.
#[derive(Debug)]
pub(super) struct Claim {
    port: Arc<Port>,
    index: usize,
}

impl Claim {
    fn slot(&self) -> &Slot {
        &slots(&self.port.segment)[self.index]
    }

    fn ask(&self, request: &Request) {
        bytes_of(&self.slot().request).write(0, request.as_bytes());
        self.slot().asked.store(1, Release);
        self.port.owner.nudge();
    }

    pub(super) fn is_answered(&self) -> bool {
        self.slot().asked.load(Acquire) == 0 || self.port.is_closed()
    }

    fn answer(&self) -> Poll<Result<ViewMut<'_>, Fault>> {
        let slot = self.slot();
        match (slot.asked.load(Acquire), slot.fault.load(Relaxed)) {
            (0, 0) => Poll::Ready(Ok(bytes_of(&slot.data))),
            (0, code) => Poll::Ready(Err(Fault::from_code(code as u8))),
            _ if self.port.is_closed() => Poll::Ready(Err(Fault::PeerLost)),
            _ => Poll::Pending,
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.port.claimed[self.index].store(false, Release);
    }
}

impl Port {
    /// Opens the buffers of a [`Stage`], whose server is woken through `owner`.
    pub fn open(fd: BorrowedFd<'_>, owner: Arc<Socket>) -> io::Result<Arc<Self>> {
        let segment = Segment::map(fd, size_of::<[Slot; SLOTS]>())?;
        Ok(Arc::new(Self {
            segment,
            owner,
            claimed: Default::default(),
            closed: false.into(),
        }))
    }

    /// Fails all access from now on, because the owner is gone.
    pub fn close(&self) {
        self.closed.store(true, Release);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Acquire)
    }

    fn claim(self: &Arc<Self>) -> Poll<Result<Claim, Fault>> {
        if self.is_closed() {
            return Poll::Ready(Err(Fault::PeerLost));
        }
        (0..SLOTS)
            .filter(|&index| !self.claimed[index].swap(true, Acquire))
            .map(|index| Claim {
                port: Arc::clone(self),
                index,
            })
            // A slot whose ticket was dropped may still be with the owner.
            .find(Claim::is_answered)
            .map_or(Poll::Pending, |claim| Poll::Ready(Ok(claim)))
    }

    pub(super) fn copy(
        self: &Arc<Self>,
        ticket: &mut Ticket,
        region: u128,
        direction: Direction,
        buffer: ViewMut<'_>,
        pieces: &[Piece],
    ) -> Poll<Result<(), Fault>> {
        let outcome = ready!(self.advance(ticket, region, direction, buffer, pieces));
        *ticket = Ticket::default();
        Poll::Ready(outcome)
    }

    fn advance(
        self: &Arc<Self>,
        ticket: &mut Ticket,
        region: u128,
        direction: Direction,
        buffer: ViewMut<'_>,
        pieces: &[Piece],
    ) -> Poll<Result<(), Fault>> {
        let mut runs = [Piece::default(); SLOT_PIECES];
        // The cursor stays before the batch that is with the owner, so that it can be cut again.
        if let Some(claim) = &ticket.claim {
            let data = ready!(claim.answer())?;
            let runs = ticket
                .cursor
                .take_many(pieces, SLOT_BYTES as u64, &mut runs);
            if direction == Direction::Read {
                pack(runs, |_, _| ());
                copy_pieces(direction, data, buffer, runs)?;
            }
        }
        if ticket.cursor.at_end(pieces) {
            return Poll::Ready(Ok(()));
        }
        let claim = match ticket.claim.take() {
            Some(claim) => claim,
            None => ready!(self.claim())?,
        };
        let runs = { ticket.cursor }.take_many(pieces, SLOT_BYTES as u64, &mut runs);
        let mut request = Request::new(
            region,
            if direction == Direction::Read {
                READ
            } else {
                WRITE
            },
        );
        request.count = runs.len() as u32;
        pack(runs, |index, in_slot| request.pieces[index] = in_slot);
        if direction == Direction::Write {
            copy_pieces(direction, bytes_of(&claim.slot().data), buffer, runs)?;
        }
        claim.ask(&request);
        ticket.claim = Some(claim);
        Poll::Pending
    }

    pub(super) fn atomic(
        self: &Arc<Self>,
        ticket: &mut Ticket,
        region: u128,
        offset: u64,
        atomic: Atomic,
    ) -> Poll<Result<u64, Fault>> {
        if let Some(claim) = &ticket.claim {
            let outcome = ready!(claim.answer()).map(|data| data.view().load().unwrap_or_default());
            ticket.claim = None;
            return Poll::Ready(outcome);
        }
        let claim = ready!(self.claim())?;
        let (action, operands) = match atomic {
            Atomic::FetchAdd(addend) => (FETCH_ADD, [addend, 0]),
            Atomic::CompareSwap { expected, new } => (COMPARE_SWAP, [expected, new]),
        };
        let mut request = Request {
            operands,
            ..Request::new(region, action)
        };
        request.pieces[0].remote = offset;
        claim.ask(&request);
        ticket.claim = Some(claim);
        Poll::Pending
    }
}

/// Splits each run in two at a buffer where the runs lie end to end. The run keeps its `local`
/// side and has the buffer as its `remote` one; `other_half` gets the index and the converse.
pub fn pack(runs: &mut [Piece], mut other_half: impl FnMut(usize, Piece)) {
    let mut offset = 0;
    for (index, run) in runs.iter_mut().enumerate() {
        other_half(
            index,
            Piece {
                local: offset,
                ..*run
            },
        );
        run.remote = offset;
        offset += run.len;
    }
}
