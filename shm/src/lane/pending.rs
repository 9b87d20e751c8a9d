//! Operations in flight, and the table that holds them.

#![forbid(unsafe_code)]

use crossbeam_queue::ArrayQueue;

use super::crossing::Crossing;
use crate::abi::clock::Moment;
use crate::abi::memory::{Atomic, Direction, Ticket};
use crate::abi::record::MAX_DEPTH;
use crate::{Buffer, Error, ErrorKind, OpId, Peer, Piece, Result, View};

/// Names an operation in records: its place in the table, under the low bits of its id.
pub(super) type Token = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Send,
    Recv,
    Copy(Direction),
    Atomic,
    Flush,
    Nop,
    /// Found wrong by a thread that did not have the state; its payload says why.
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// In some queue, with no effect yet.
    Waiting,
    /// A large send, announced.
    Offered,
    /// A large send, going out in fragments to this receive.
    Streaming(Token),
    /// A large send that this receive has read, and must be told is whole.
    Confirming(Token),
    /// A receive that takes fragments.
    Filling,
    /// A receive that has read the message, and waits to hear that it is whole.
    Taken,
    /// Partly done on staged memory.
    Staging,
    /// Done, but for its notification.
    Notifying,
    /// The core holds some or all of it, so only the core can end it.
    WithCore,
}

/// What is too large to keep in every operation. Payloads are used again, so posts do not allocate.
#[derive(Default)]
pub(super) struct Payload {
    /// A copied message, or a notification.
    pub bytes: Vec<u8>,
    pub pieces: Vec<Piece>,
    pub remote: u128,
    pub atomic: Option<(u64, Atomic)>,
    pub has_notice: bool,
    /// Whether the notification has gone to the core, and so drawn on the route's window.
    pub notice_is_sent: bool,
    pub ticket: Ticket,
    pub crossing: Option<Box<Crossing>>,
    pub refusal: Option<Error>,
}

/// Spare payloads. Any thread may take one.
pub(super) struct Payloads(ArrayQueue<Box<Payload>>);

impl Payloads {
    /// More than this is freed, so that one huge operation does not keep its memory for good.
    const MOST_BYTES: usize = 4 << 20;

    pub fn new(depth: usize) -> Self {
        Self(ArrayQueue::new(depth))
    }

    pub fn take(&self) -> Box<Payload> {
        self.0.pop().unwrap_or_default()
    }

    pub fn give(&self, mut payload: Box<Payload>) {
        if payload.bytes.capacity() + payload.pieces.capacity() * size_of::<Piece>()
            <= Self::MOST_BYTES
        {
            payload.bytes.clear();
            payload.pieces.clear();
            (payload.has_notice, payload.notice_is_sent) = (false, false);
            (payload.ticket, payload.crossing) = (Ticket::default(), None);
            drop(self.0.push(payload));
        }
    }
}

/// Who a completion is for.
#[derive(Clone, Copy)]
pub(super) struct Receipt {
    pub id: OpId,
    pub context: u64,
    /// A blocking call waits for it, so `poll` must not see it.
    pub is_private: bool,
}

pub(super) struct Pending {
    pub receipt: Receipt,
    pub kind: Kind,
    pub stage: Stage,
    /// Why the core was asked to stop it.
    pub stopped: Option<ErrorKind>,
    /// Whether a receive has met its message, whose sender and tag are then in `peer` and `tag`.
    pub is_matched: bool,
    pub deadline: Moment,
    pub peer: Option<Peer>,
    pub tag: u64,
    /// Before a receive matches, its mask. Afterwards, the token of a large message's sender.
    pub word: u64,
    /// A received message's length.
    pub len: usize,
    /// The bytes streamed, or the pieces given to the core.
    pub done: usize,
    pub buffer: Option<Buffer>,
    pub payload: Option<Box<Payload>>,
}

impl Pending {
    #[inline]
    pub fn new(receipt: Receipt, kind: Kind, deadline: Moment, peer: Option<&Peer>) -> Self {
        Self {
            receipt,
            kind,
            stage: Stage::Waiting,
            stopped: None,
            is_matched: false,
            deadline,
            peer: peer.cloned(),
            tag: 0,
            word: 0,
            len: 0,
            done: 0,
            buffer: None,
            payload: None,
        }
    }

    /// The length of what a send, or a notification, has to say.
    pub fn message_len(&self) -> usize {
        match (&self.payload, &self.buffer) {
            (Some(payload), _) => payload.bytes.len(),
            (None, buffer) => buffer.as_ref().map_or(0, Buffer::len),
        }
    }

    /// A part of it, as [`Buffer::part`] gives.
    pub fn message<'a>(
        &'a self,
        start: usize,
        len: usize,
        scratch: &'a mut Vec<u8>,
    ) -> Result<View<'a>> {
        match (&self.payload, &self.buffer) {
            (Some(payload), _) => Ok(payload.bytes[start..start + len].into()),
            (None, Some(buffer)) => buffer.part(start, len, scratch),
            (None, None) => Ok((&[]).into()),
        }
    }

    pub fn is_for(&self, peer: &Peer) -> bool {
        self.peer.as_ref() == Some(peer)
    }

    /// Whether it waits in its peer's queue of sends, and so bars later ones.
    pub fn bars_sends(&self) -> bool {
        self.kind == Kind::Send && self.stage == Stage::Waiting
    }
}

#[derive(Default)]
pub(super) struct Table {
    slots: Vec<Option<Pending>>,
    free: Vec<usize>,
}

impl Table {
    #[inline]
    fn token(index: usize, pending: &Pending) -> Token {
        pending.receipt.id.0.wrapping_mul(MAX_DEPTH as u64) | index as u64
    }

    #[inline]
    pub fn insert(&mut self, pending: Pending) -> Token {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.free.reserve(self.slots.len());
            self.slots.len() - 1
        });
        Self::token(index, self.slots[index].insert(pending))
    }

    /// The operation that a token from another process names, if it is still in flight.
    #[inline]
    pub fn find(&mut self, token: Token) -> Option<&mut Pending> {
        let index = token as usize % MAX_DEPTH;
        self.slots
            .get_mut(index)?
            .as_mut()
            .filter(|pending| Self::token(index, pending) == token)
    }

    /// The operation that one of the lane's own queues names.
    #[inline]
    pub fn get(&mut self, token: Token) -> &mut Pending {
        self.slots[token as usize % MAX_DEPTH]
            .as_mut()
            .expect("queues hold only live operations")
    }

    #[inline]
    pub fn remove(&mut self, token: Token) -> Pending {
        let index = token as usize % MAX_DEPTH;
        self.free.push(index);
        self.slots[index]
            .take()
            .expect("an operation completes once")
    }

    pub fn iter(&self) -> impl Iterator<Item = (Token, &Pending)> {
        let slots = self.slots.iter().enumerate();
        slots.filter_map(|(index, slot)| {
            slot.as_ref()
                .map(|pending| (Self::token(index, pending), pending))
        })
    }

    /// The operations that pass `test`, oldest first.
    pub fn tokens(&self, test: impl Fn(&Pending) -> bool) -> Vec<Token> {
        let mut tokens: Vec<_> = self
            .iter()
            .filter(|(_, it)| test(it))
            .map(|(token, _)| token)
            .collect();
        tokens.sort_unstable();
        tokens
    }
}
