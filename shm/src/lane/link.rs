//! What a lane knows about one peer, and the work that waits for it.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::time::Duration;

use super::direct::Direct;
use super::pending::Token;
use super::store::Store;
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
    pub is_trusted: bool,
    /// Whether the link is in the worker's list of those with work.
    pub is_busy: bool,

    /// Control packets that wait for room: kind, word and payload.
    pub replies: VecDeque<(u8, u64, Token)>,
    /// Sends and notifications that wait for room, in order.
    pub sends: VecDeque<Token>,
    /// Large sends that the peer has asked for.
    pub streams: VecDeque<Token>,
    /// Reads, writes, atomics and flushes that have not been started, in order.
    pub transfers: VecDeque<Token>,
    /// Receives that will read their message out of the peer's region.
    pub pulls: VecDeque<Token>,
    /// How many of the `transfers` the core holds.
    pub with_core: usize,

    /// The bytes that have been read of a run that is still at the head of its ring.
    pub run_taken: usize,
    pub store: Store,
    /// When a full store will be reported, if nothing is taken from it meanwhile.
    pub stalls_at: Moment,
    /// Whether the sender has been told to hold its messages back.
    pub is_holding: bool,
    pub inflow: Inflow,
}

pub(super) enum Life {
    Dialling(Dialling),
    Direct(Direct),
    Routed,
    /// Kept only for the messages in its store.
    Lost,
}

pub(super) struct Dialling {
    pub next: Moment,
    pub pause: Duration,
    /// What the engine last answered.
    pub reason: String,
}

/// A route's incoming packets, in ring units.
#[derive(Clone, Copy, Default)]
pub(super) struct Inflow {
    pub consumed: u64,
    /// What the last credit said, for all packets and for messages.
    pub credited: (u64, u64),
}

impl Link {
    pub fn new(peer: Peer) -> Self {
        Self {
            peer,
            life: Life::Dialling(Dialling {
                next: Moment::now(),
                pause: Duration::ZERO,
                reason: String::new(),
            }),
            addresses: Vec::new(),
            id: 0,
            is_trusted: false,
            is_busy: false,
            replies: VecDeque::new(),
            sends: VecDeque::new(),
            streams: VecDeque::new(),
            transfers: VecDeque::new(),
            pulls: VecDeque::new(),
            with_core: 0,
            run_taken: 0,
            store: Store::default(),
            stalls_at: Moment::NEVER,
            is_holding: false,
            inflow: Inflow::default(),
        }
    }

    pub fn is_dialling(&self) -> bool {
        matches!(self.life, Life::Dialling(_))
    }

    pub fn is_live(&self) -> bool {
        matches!(self.life, Life::Direct(_) | Life::Routed)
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
