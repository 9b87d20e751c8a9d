//! One peer's messages that arrived before any receive wanted them.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use crate::View;
use crate::abi::clock::Stamp;
use crate::abi::record::{MESSAGE_GROWTH, Offer};
use crate::abi::ring::UNIT;

/// How far a correct sender can go past the limit with what it already had room for.
const OVERRUN: usize = 7 << 20;
const SMALL: usize = 46;
/// An emptied store keeps room for so many messages.
const KEPT: usize = 1024;

pub(super) enum Body {
    Small(u8, [u8; SMALL]),
    Bytes(Vec<u8>),
    /// The application's own memory, which it gave back; the sender is not held to account for it.
    Returned(Vec<u8>),
    Offer(Offer),
}

/// A message that has just been read from a ring or a store.
#[derive(Clone, Copy)]
pub(super) enum Arrival<'a> {
    Whole(View<'a>),
    Offer(Offer),
}

/// What is known of a message besides its bytes.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub tag: u64,
    /// Its place among the messages of its link.
    pub number: u64,
    /// Whether it has failed a receive that was too small. It passes over any others.
    pub has_truncated: bool,
    /// When it was put into the store.
    pub stored: Stamp,
    /// Whether it is set aside for one receive.
    pub is_claimed: bool,
}

pub(super) struct Stored {
    pub header: Header,
    pub body: Body,
}

impl Arrival<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::Whole(data) => data.len(),
            Self::Offer(offer) => offer.len.get() as usize,
        }
    }

    pub fn to_body(self) -> Body {
        match self {
            Self::Whole(data) if data.len() <= SMALL => {
                let mut bytes = [0; SMALL];
                data.read(0, &mut bytes[..data.len()]);
                Body::Small(data.len() as u8, bytes)
            }
            Self::Whole(data) => Body::Bytes(data.to_vec()),
            Self::Offer(offer) => Body::Offer(offer),
        }
    }
}

impl Stored {
    pub fn arrival(&self) -> Arrival<'_> {
        match &self.body {
            Body::Small(len, bytes) => Arrival::Whole(View::from(&bytes[..usize::from(*len)])),
            Body::Bytes(bytes) | Body::Returned(bytes) => Arrival::Whole(bytes.into()),
            Body::Offer(offer) => Arrival::Offer(*offer),
        }
    }

    fn cost(&self) -> usize {
        match &self.body {
            Body::Bytes(bytes) => size_of::<Self>() + bytes.len(),
            _ => size_of::<Self>(),
        }
    }
}

#[derive(Default)]
pub(super) struct Store {
    /// In the order of their numbers.
    messages: VecDeque<Stored>,
    bytes: usize,
    /// Above this many bytes the sender is held back, until half are gone.
    limit: usize,
    is_full: bool,
}

impl Store {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    pub fn insert(&mut self, mut message: Stored) {
        message.header.stored = Stamp::now();
        self.bytes += message.cost();
        self.is_full |= self.bytes > self.limit;
        let is_earlier = |other: &Stored| other.header.number < message.header.number;
        match self.messages.back().is_none_or(is_earlier) {
            true => self.messages.push_back(message),
            false => self
                .messages
                .insert(self.messages.partition_point(is_earlier), message),
        }
    }

    pub fn position(&self, test: impl Fn(&Stored) -> bool) -> Option<usize> {
        self.messages.iter().position(test)
    }

    /// The position of the message with this number.
    pub fn find(&self, number: u64) -> Option<usize> {
        self.messages
            .binary_search_by_key(&number, |it| it.header.number)
            .ok()
    }

    pub fn note_claim(&mut self, position: usize) {
        self.messages[position].header.is_claimed = true;
    }

    pub fn iter(&self) -> impl Iterator<Item = &Stored> {
        self.messages.iter()
    }

    pub fn get(&self, position: usize) -> &Stored {
        &self.messages[position]
    }

    pub fn note_truncation(&mut self, position: usize) {
        self.messages[position].header.has_truncated = true;
    }

    pub fn remove(&mut self, position: usize) -> Stored {
        let message = self
            .messages
            .remove(position)
            .expect("the position was just found");
        self.bytes -= message.cost();
        self.is_full &= self.bytes > self.limit / 2;
        if self.messages.is_empty() {
            self.messages.shrink_to(KEPT);
        }
        message
    }

    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Frees the room for messages that will never come.
    pub fn shrink(&mut self) {
        self.messages.shrink_to_fit();
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// Whether the sender has gone on long after it was held back, as no correct one can. The
    /// shortest messages take ten times as much room here as on their way.
    pub fn is_overrun(&self, can_grow: bool) -> bool {
        self.bytes.saturating_sub(self.limit)
            > OVERRUN + usize::from(can_grow) * 10 * MESSAGE_GROWTH as usize * UNIT
    }
}
