//! One peer's messages that arrived before any receive wanted them.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use crate::View;
use crate::abi::record::Offer;

/// Above this many bytes the sender is held back, until half are gone.
const FULL: usize = 1 << 20;
const SMALL: usize = 46;

pub(super) enum Body {
    Small(u8, [u8; SMALL]),
    Bytes(Vec<u8>),
    Offer(Offer),
}

/// A message that has just been read from a ring or a store.
#[derive(Clone, Copy)]
pub(super) enum Arrival<'a> {
    Whole(View<'a>),
    Offer(Offer),
}

impl Arrival<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::Whole(data) => data.len(),
            Self::Offer(offer) => offer.len.get() as usize,
        }
    }
}

impl Body {
    pub fn arrival(&self) -> Arrival<'_> {
        match self {
            Self::Small(len, bytes) => Arrival::Whole(View::from(&bytes[..usize::from(*len)])),
            Self::Bytes(bytes) => Arrival::Whole(bytes.into()),
            Self::Offer(offer) => Arrival::Offer(*offer),
        }
    }

    fn cost(&self) -> usize {
        size_of::<(u64, Self)>()
            + if let Self::Bytes(bytes) = self {
                bytes.len()
            } else {
                0
            }
    }
}

#[derive(Default)]
pub(super) struct Store {
    messages: VecDeque<(u64, Body)>,
    bytes: usize,
    is_full: bool,
}

impl Store {
    pub fn push(&mut self, tag: u64, arrival: Arrival<'_>) {
        let body = match arrival {
            Arrival::Whole(data) if data.len() <= SMALL => {
                let mut bytes = [0; SMALL];
                data.read(0, &mut bytes[..data.len()]);
                Body::Small(data.len() as u8, bytes)
            }
            Arrival::Whole(data) => Body::Bytes(data.to_vec()),
            Arrival::Offer(offer) => Body::Offer(offer),
        };
        self.bytes += body.cost();
        self.is_full |= self.bytes > FULL;
        self.messages.push_back((tag, body));
    }

    pub fn position(&self, test: impl Fn(u64, &Body) -> bool) -> Option<usize> {
        self.messages
            .iter()
            .position(|(tag, body)| test(*tag, body))
    }

    pub fn get(&self, position: usize) -> (u64, Arrival<'_>) {
        let (tag, body) = &self.messages[position];
        (*tag, body.arrival())
    }

    pub fn remove(&mut self, position: usize) -> (u64, Body) {
        let (tag, body) = self
            .messages
            .remove(position)
            .expect("the position was just found");
        self.bytes -= body.cost();
        self.is_full &= self.bytes > FULL / 2;
        (tag, body)
    }

    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// Whether the sender has gone on long after it was held back, as no correct one can.
    pub fn is_overrun(&self) -> bool {
        self.bytes > 8 * FULL
    }
}
