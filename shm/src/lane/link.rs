//! What a lane knows about one peer, and the work that waits for it.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::direct::Direct;
use super::pending::Token;
use super::store::{Arrival, Store};
use crate::Peer;
use crate::abi::address::Address;
use crate::abi::clock::Moment;

pub(super) struct Link {
    pub peer: Peer,
    pub life: Life,
    /// The addresses that lead here.
    pub addresses: Vec<Address>,
    /// The other lane's id, once it has been found.
    pub id: u64,

    /// Whether the link is in the worker's list of those with work.
    pub is_busy: bool,

    /// Control packets that wait for room: kind, word and payload.
    pub replies: VecDeque<(u8, u64, Token)>,
    /// Sends and notifications that wait for room, in order.
    pub sends: VecDeque<Token>,
    /// Large sends that have been offered and have not ended, in order.
    pub offered: VecDeque<Token>,
    /// Those of them that the peer has asked for.
    pub streams: VecDeque<Token>,
    /// Reads, writes, atomics and flushes that have not been started, in order.
    pub transfers: VecDeque<Token>,
    /// Receives that will read their message out of the peer's region.
    pub pulls: VecDeque<Token>,
    /// The receives that have met a large message, by its sender's token.
    pub fetching: FxHashMap<Token, Token>,
    /// How many messages have come that were not read in place, and how many have met a receive.
    pub arrivals: u64,
    pub matches: u64,
    /// How many of the `transfers` the core holds.
    pub with_core: usize,

    /// The bytes that have been read of a run that is still at the head of its ring.
    pub run_taken: usize,
    pub store: Store,
    /// What the worker counts a lost link and its store for.
    pub left_behind: usize,
    /// Whether the worker counts the store as full.
    pub is_full: bool,
    /// When a full store that blocks a receive will be reported, if nothing is taken from it meanwhile.
    pub stalls_at: Moment,
    /// Whether the sender has been told to hold its messages back.
    pub is_holding: bool,
    pub inflow: Inflow,
    /// When a window that has grown is next looked at, and what had been sent at the last look.
    pub narrowing: (Moment, u64),
}

pub(super) enum Life {
    Dialling(Dialling),
    Direct(Direct),
    /// With the route's number.
    Routed(u32),

    /// Kept only for the messages in its store.
    Lost,
}

pub(super) struct Dialling {
    pub next: Moment,
    pub pause: Duration,
    /// What the engine last answered.
    pub reason: String,
    /// When a peer that is still absent is given up.
    pub ends: Moment,
}

/// A route's incoming packets, in ring units.
#[derive(Clone, Copy, Default)]
pub(super) struct Inflow {
    pub consumed: u64,
    /// What the last credit said, for all packets and for messages.
    pub credited: (u64, u64),
}

impl Link {
    pub fn new(peer: Peer, store: usize) -> Self {
        Self {
            peer,
            life: Life::Dialling(Dialling {
                next: Moment::now(),
                pause: Duration::ZERO,
                reason: String::new(),
                ends: Moment::NEVER,
            }),
            addresses: Vec::new(),
            id: 0,

            is_busy: false,
            replies: VecDeque::new(),
            sends: VecDeque::new(),
            streams: VecDeque::new(),
            transfers: VecDeque::new(),
            pulls: VecDeque::new(),
            with_core: 0,
            run_taken: 0,
            store: Store::new(store),
            left_behind: 0,
            stalls_at: Moment::NEVER,
            is_holding: false,
            inflow: Inflow::default(),
            narrowing: (Moment::NEVER, 0),
            offered: VecDeque::new(),
            fetching: FxHashMap::default(),
            arrivals: 0,
            matches: 0,
            is_full: false,
        }
    }

    pub fn is_dialling(&self) -> bool {
        matches!(self.life, Life::Dialling(_))
    }

    /// Whether what has been sent is lost only if the peer is. On a direct link that holds once the
    /// peer has its end, which until then is with an engine that may be killed.
    pub fn is_established(&self) -> bool {
        !matches!(&self.life, Life::Direct(direct) if !direct.membership.0.has_its_end())
    }

    pub fn is_live(&self) -> bool {
        matches!(self.life, Life::Direct(_) | Life::Routed(_))
    }

    /// Whether a message is an offer that its sender has taken back.
    #[inline]
    pub fn is_withdrawn(&self, arrival: Arrival<'_>) -> bool {
        let Arrival::Offer(offer) = arrival else {
            return false;
        };
        let way = self.peer.way().filter(|_| self.is_live());
        way.is_some_and(|way| way.offers_received().is_withdrawn(offer.ticket.get()))
    }

    /// Whether a message needs more than `room`. A lost peer's offer cannot be had with any.
    #[inline]
    pub fn is_too_long(&self, arrival: Arrival<'_>, room: usize) -> bool {
        arrival.len() > room && (self.is_live() || matches!(arrival, Arrival::Whole(_)))
    }

    pub fn queues(&mut self) -> [&mut VecDeque<Token>; 4] {
        [
            &mut self.sends,
            &mut self.streams,
            &mut self.transfers,
            &mut self.pulls,
        ]
    }
}
