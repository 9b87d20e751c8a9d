//! Access to regions that the engine cannot address. A slice passes through a buffer, and is
//! copied by a system call or by the region's owner, who may take for ever.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use super::Span;
use crate::transport::{Atomic, Direction, Fault, Piece, Region, Ticket};

/// How many of one region's accesses may be with its owner at once. The others cost a turn nothing.
const OVERLAP: usize = 4;
/// A turn moves on to other work after copying this much of one region.
const TURN_BYTES: usize = 512 << 10;
const SPARE_BUFFERS: usize = 64;

/// A slice's bytes end to end, and where they lie in the region.
#[derive(Default)]
pub(super) struct Buffer {
    /// Never shortened, so that reuse does not have to clear it.
    bytes: Vec<u8>,
    len: usize,
    pieces: Vec<Piece>,
}

impl Buffer {
    /// The slice's bytes, which stay in place when the buffer is moved.
    pub fn span(&mut self) -> Span {
        Span::of_mut(&mut self.bytes[..self.len])
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// A core's buffers that are not in use.
#[derive(Default)]
pub(super) struct Spares(Vec<Buffer>);

impl Spares {
    /// A buffer for these offsets and lengths in a region.
    pub fn take(&mut self, ranges: impl Iterator<Item = (u64, u64)>) -> Buffer {
        let mut buffer = self.0.pop().unwrap_or_default();
        buffer.pieces.clear();
        buffer.len = 0;
        for (remote, len) in ranges {
            buffer.pieces.push(Piece {
                local: buffer.len as u64,
                remote,
                len,
            });
            buffer.len += len as usize;
        }
        if buffer.bytes.len() < buffer.len {
            buffer.bytes.resize(buffer.len, 0);
        }
        buffer
    }

    pub fn put(&mut self, buffer: Buffer) {
        if self.0.len() < SPARE_BUFFERS {
            self.0.push(buffer);
        }
    }
}

pub(super) enum Access {
    Copy(Direction, Buffer),
    Atomic(u64, Atomic),
}

impl Access {
    fn cost(&self) -> usize {
        const OVERHEAD: usize = 4 << 10;
        match self {
            Self::Copy(_, buffer) => buffer.len + OVERHEAD,
            Self::Atomic(..) => OVERHEAD,
        }
    }
}

/// An access that has not finished, and what it is for.
pub(super) struct Staged<P> {
    pub access: Access,
    pub purpose: P,
    region: Arc<Region>,
    ticket: Ticket,
    /// Whether the region's later accesses wait for this one.
    pub is_barrier: bool,
}

impl<P> Staged<P> {
    /// Whether the owner may yet change the region, even if this is dropped.
    pub fn may_still_write(&self) -> bool {
        self.ticket.is_with_owner() && !matches!(self.access, Access::Copy(Direction::Read, _))
    }

    fn poll(&mut self) -> Poll<Result<u64, Fault>> {
        let (memory, ticket) = (&self.region.memory, &mut self.ticket);
        match &mut self.access {
            Access::Copy(direction, Buffer { bytes, len, pieces }) => {
                let buffer = (&mut bytes[..*len]).into();
                memory
                    .copy(ticket, *direction, buffer, pieces)
                    .map_ok(|()| 0)
            }
            Access::Atomic(offset, atomic) => memory.atomic(ticket, *offset, *atomic),
        }
    }
}

/// An access and its outcome, with an atomic's result.
pub(super) type Finished<P> = (Staged<P>, Result<u64, Fault>);

/// A path's unfinished accesses, in a queue for each region.
pub(super) struct Staging<P> {
    /// An empty queue is free for any region.
    queues: Vec<VecDeque<Staged<P>>>,
    cost: usize,
}

impl<P> Staging<P> {
    pub fn new() -> Self {
        Self {
            queues: Vec::new(),
            cost: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.cost == 0
    }

    /// About how much memory the accesses hold.
    pub fn held(&self) -> usize {
        self.cost
    }

    pub fn iter(&self) -> impl Iterator<Item = &Staged<P>> {
        self.queues.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Staged<P>> {
        self.queues.iter_mut().flatten()
    }

    pub fn push(&mut self, region: Arc<Region>, access: Access, purpose: P) {
        let is_its = |queue: &VecDeque<Staged<P>>| {
            queue
                .front()
                .is_some_and(|first| Arc::ptr_eq(&first.region, &region))
        };
        let index = self.queues.iter().position(is_its);
        let index = index.or_else(|| self.queues.iter().position(VecDeque::is_empty));
        let index = index.unwrap_or_else(|| {
            self.queues.push(VecDeque::new());
            self.queues.len() - 1
        });
        self.cost += access.cost();
        let ticket = Ticket::default();
        self.queues[index].push_back(Staged {
            access,
            purpose,
            region,
            ticket,
            is_barrier: false,
        });
    }

    pub fn poll(&mut self, finished: &mut Vec<Finished<P>>) {
        for queue in &mut self.queues {
            let (mut pending, mut copied) = (0, 0);
            while pending < OVERLAP.min(queue.len()) && copied < TURN_BYTES {
                match queue[pending].poll() {
                    Poll::Pending if queue[pending].is_barrier => break,
                    Poll::Pending => pending += 1,
                    Poll::Ready(outcome) => {
                        copied += queue[pending].access.cost();
                        finished.extend(queue.remove(pending).map(|staged| (staged, outcome)));
                    }
                }
            }
            self.cost -= copied;
        }
    }

    /// Takes out the accesses that `is_unwanted` picks.
    pub fn withdraw(&mut self, is_unwanted: impl Fn(&Staged<P>) -> bool) -> Vec<Staged<P>> {
        let mut withdrawn = Vec::new();
        for queue in &mut self.queues {
            for _ in 0..queue.len() {
                match queue.pop_front() {
                    Some(staged) if is_unwanted(&staged) => {
                        self.cost -= staged.access.cost();
                        withdrawn.push(staged);
                    }
                    kept => queue.extend(kept),
                }
            }
        }
        withdrawn
    }

    pub fn trim(&mut self) {
        self.queues.retain(|queue| !queue.is_empty());
    }
}
