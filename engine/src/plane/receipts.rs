//! Receipts: the far core's word that a route's packets are in the receiver's completion ring.
//! That is the client's own memory, so they then outlive the sender and both engines. A flush, and
//! a transfer with a notification, complete only with one.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use corelane::abi::record;
use corelane::abi::ring::Label;
use corelane_drivers::transport::{Fault, RouteId};

use super::signals::Signal;
use super::switch::Switch;

/// One route's receipts, in both directions.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Receipts {
    /// The number of the last one asked for.
    asked: u64,
    /// The operations that wait, each with its receipt's number, in order.
    pub awaited: VecDeque<(u64, u64)>,
    /// Whether a packet has come since the other end last asked.
    pub has_news: bool,
    /// The requests that wait in the lane's backlog.
    backlogged: usize,
    /// The number of the last request. With no packet before it, it shares an earlier one's place.
    latest: u64,
}

impl Switch {
    /// Has the operation `word`, whose route is open, wait for a receipt as well.
    pub fn ask_receipt(&mut self, id: RouteId, word: u64) {
        let route = self.route(id);
        route.receipts.asked += 1;
        let (lane, far, number) = (route.lane, route.far, route.receipts.asked);
        route.receipts.awaited.push_back((number, word));
        if let Some(flight) = self.lane(lane).flight(word) {
            flight.awaited += 1;
        }
        self.signal(far, Signal::AskReceipt, number);
    }

    pub fn take_receipt(&mut self, id: RouteId, number: u64) {
        loop {
            let route = self.route(id);
            let (lane, awaited) = (route.lane, &mut route.receipts.awaited);
            let Some(&(_, word)) = awaited.front().filter(|(its, _)| *its <= number) else {
                return;
            };
            awaited.pop_front();
            self.count_down(lane, word, Ok(0));
        }
    }

    /// Stops waiting for the receipt of the operation `word`, if it waits for one.
    pub fn forgo_receipt(&mut self, id: RouteId, word: u64) {
        if let Some(route) = self.routes.get_mut(&id)
            && let awaited = &mut route.receipts.awaited
            && let Some(position) = awaited.iter().position(|&(_, its)| its == word)
        {
            awaited.remove(position);
            let lane = route.lane;
            self.count_down(lane, word, Err(Fault::Cancelled.outcome_unknown()));
        }
    }

    /// For a route that has closed.
    pub fn fail_receipts(&mut self, lane: usize, receipts: Receipts) {
        for (_, word) in receipts.awaited {
            self.count_down(lane, word, Err(Fault::PeerLost.outcome_unknown()));
        }
    }

    pub fn owe_receipt(&mut self, id: RouteId, number: u64) {
        let index = self.route(id).lane;
        let lane = self.lane(index);
        lane.end_burst();
        let (is_open, has_backlog) = (lane.is_open(), lane.has_backlog());
        let route = self.route(id);
        let receipts = &mut route.receipts;
        receipts.latest = number;
        if std::mem::take(&mut receipts.has_news) && has_backlog {
            receipts.backlogged += 1;
            let label = Label {
                kind: record::SIGNAL,
                route: id.0,
                word: number,
            };
            self.emit(index, label, (&[]).into());
        } else if receipts.backlogged == 0 && is_open {
            let far = route.far;
            self.signal(far, Signal::Receipt, number);
        }
    }

    /// Answers a request that has reached the head of its lane's backlog.
    pub fn give_receipt(&mut self, request: Label) {
        if let Some(route) = self.routes.get_mut(&RouteId(request.route)) {
            let receipts = &mut route.receipts;
            receipts.backlogged -= 1;
            let number = if receipts.backlogged == 0 {
                receipts.latest
            } else {
                request.word
            };
            let far = route.far;
            self.signal(far, Signal::Receipt, number);
        }
    }
}
