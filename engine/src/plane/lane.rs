//! A lane as its core sees it: where its results go, and what it has in flight.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use corelane::View;
use corelane::abi::duplex::Outlet;
use corelane::abi::record::{MAX_DEPTH, WINDOW};
use corelane::abi::ring::{Burst, Class, Label, UNIT};
use corelane_drivers::protocol::PathId;
use corelane_drivers::transport::{Fault, Notice, Piece, RouteId, Token};

use super::backlog::Backlog;
use super::copying::Job;
use super::{LaneKey, Traffic};

/// An operation that the core has taken and not completed.
#[derive(Clone, Copy)]
pub(super) struct Flight {
    /// The client's name for it, and the core's.
    pub word: u64,
    pub token: Token,
    pub route: RouteId,
    /// The path that carries it, if it is not local.
    pub path: Option<PathId>,
    /// When the core took it, if it is one of those that are timed.
    pub began: Option<Instant>,
}

pub(super) struct Lane {
    pub key: LaneKey,
    pub weight: u32,
    pub traffic: Arc<Traffic>,
    /// `None` once the lane is closed. It keeps its index until its flights have ended.
    completions: Option<Outlet>,
    /// A turn's records after its first, which goes at once.
    burst: Burst,
    backlog: Backlog,
    /// Routes opened since the backlog was last empty, and those open then.
    senders: usize,
    /// Whether the lane is in the switch's list of those to publish.
    pub is_touched: bool,
    pub routes: Vec<RouteId>,
    /// At the place that the client's token names.
    flights: Vec<Option<Flight>>,
    pub in_flight: usize,
    /// The parts of the next read or write that have come ahead of it.
    pub pieces: Vec<Piece>,
    pub notice: Option<Notice>,
    pub pieces_in_flight: usize,
    pub jobs: VecDeque<Job>,
    /// The slices that the lane has had in this round.
    pub served: u32,
    /// For a command ring's lane, which has no client to tell: how its operations have ended.
    pub outcomes: Option<Vec<(u64, Result<(), Fault>)>>,
}

impl Lane {
    pub fn new(key: LaneKey, completions: Outlet, weight: u32, traffic: Arc<Traffic>) -> Self {
        Self {
            completions: Some(completions),
            outcomes: None,
            traffic,
            ..Self::for_commands(key, weight)
        }
    }

    pub fn for_commands(key: LaneKey, weight: u32) -> Self {
        Self {
            key,
            weight,
            traffic: Arc::default(),
            completions: None,
            outcomes: Some(Vec::new()),
            burst: Burst::default(),
            backlog: Backlog::default(),
            senders: 0,
            is_touched: false,
            routes: Vec::new(),
            flights: Vec::new(),
            in_flight: 0,
            pieces: Vec::new(),
            notice: None,
            pieces_in_flight: 0,
            jobs: VecDeque::new(),
            served: 0,
        }
    }

    pub fn is_open(&self) -> bool {
        self.completions.is_some()
    }

    pub fn close(&mut self) {
        self.publish();
        (self.completions, self.backlog) = (None, Backlog::default());
    }

    pub fn add_route(&mut self, route: RouteId) {
        self.routes.push(route);
        self.senders += 1;
    }

    /// Gives the client a record, now or when it has made room.
    #[inline(always)]
    pub fn emit(&mut self, label: Label, payload: View<'_>) {
        let Some(ring) = self.completions.as_ref().map(Outlet::ring) else {
            return;
        };
        if self.backlog.is_empty()
            && let Some(slot) = ring.reserve::<false>(Class::Control, payload.len())
        {
            slot.payload().write(0, payload);
            match self.is_touched {
                true => ring.publish_in(&mut self.burst, slot, label),
                false => slot.publish(label),
            }
        } else {
            self.backlog.push(label, payload);
        }
    }

    /// Ends a turn in which the lane was given records, and says whether its backlog shrank.
    #[inline]
    pub fn publish(&mut self) -> bool {
        let Some(outlet) = &self.completions else {
            return false;
        };
        outlet.ring().end(&mut self.burst);
        let moved = !self.backlog.is_empty()
            && self.backlog.drain(|label, payload| {
                outlet.ring().push::<false>(Class::Control, label, payload)
            });
        if self.backlog.is_empty() {
            self.senders = self.routes.len();
        }
        outlet.wake();
        moved
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Whether more waits than the windows and the depth allow, which takes a client that gives
    /// credit for, or posts beyond, what it has not read.
    pub fn is_overrun(&self) -> bool {
        self.backlog.bytes() > self.senders * 2 * WINDOW as usize * UNIT + MAX_DEPTH * 256
    }

    pub fn words_in_flight(&self) -> Vec<u64> {
        self.flights
            .iter()
            .flatten()
            .map(|flight| flight.word)
            .collect()
    }

    /// The place of the operation that the client calls `word`.
    #[inline]
    pub fn flight(&mut self, word: u64) -> &mut Option<Flight> {
        let place = word as usize % MAX_DEPTH;
        if self.flights.len() <= place {
            self.flights.resize(place + 1, None);
        }
        &mut self.flights[place]
    }
}
