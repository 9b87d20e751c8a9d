//! The large messages that are offered to a lane along a route.
//!
//! The core keeps the place of each in its sender's region, and never shows it to the receiver, who
//! can only ask for that message to be read. The core also settles the race between that read and
//! a withdrawal, so neither client has to run for the other's operation to end.

#![forbid(unsafe_code)]

use corelane::View;
use corelane::abi::offers::OfferWords;
use corelane::abi::record::{self, MAX_DEPTH, Offer};
use corelane::abi::ring::Label;
use corelane_drivers::transport::{Piece, RegionId, RouteId};
use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use super::signals::{Deferred, Signal};
use super::switch::Switch;

/// By the sender's token.
pub(super) type Offers = FxHashMap<u64, Offered>;

#[derive(serde::Serialize, serde::Deserialize)]
pub(super) struct Offered {
    /// As it came, but for the ticket.
    #[serde(with = "super::saving::payload")]
    offer: Offer,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
enum State {
    Standing,
    /// The receiver has asked for fragments.
    Streaming,
    /// The operation with this word reads it.
    Reading(u64),
    /// Withdrawn during a read, whose end decides.
    Contested,
}

impl Offered {
    pub fn is_moving(&self) -> bool {
        self.state != State::Standing
    }
}

/// Hands out the tickets for one lane's [`OfferWords`].
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Tickets {
    /// The next ticket of each word that has been used and is free.
    free: Vec<u64>,
    words_used: u64,
}

impl Tickets {
    const STEP: u64 = OfferWords::COUNT as u64;

    fn take(&mut self) -> Option<u64> {
        self.free.pop().or_else(|| {
            (self.words_used < Self::STEP).then(|| {
                self.words_used += 1;
                Self::STEP + self.words_used - 1
            })
        })
    }

    pub fn give(&mut self, offered: &Offered) {
        let ticket = offered.offer.ticket.get();
        self.free
            .extend((ticket != 0).then_some(ticket + Self::STEP));
    }
}

impl Switch {
    /// Passes an offer on to its lane, with the place of the message left out.
    pub fn take_offer(&mut self, id: RouteId, label: Label, payload: View<'_>) {
        let route = self.route(id);
        let index = route.lane;
        // No correct sender makes these, and the lane cuts off one that sends an empty offer.
        let offer = payload.load::<Offer>().filter(|offer| {
            route.offers.len() < MAX_DEPTH && !route.offers.contains_key(&offer.token.get())
        });
        let Some(mut offer) = offer else {
            return self.emit(index, label, (&[]).into());
        };
        let lane = self.lane(index);
        let ticket = lane.tickets.take();
        ticket
            .zip(lane.offer_words())
            .inspect(|(ticket, words)| words.open(*ticket));
        offer.ticket.set(ticket.unwrap_or(0));
        let offered = Offered {
            offer,
            state: State::Standing,
        };
        self.route(id).offers.insert(offer.token.get(), offered);
        offer.region.set(offer.region.get().min(1));
        offer.offset.set(0);
        self.emit(index, label, offer.as_bytes().into());
    }

    /// For the sender's core. The far core's answer ends the send.
    pub fn withdraw_offer(&mut self, id: RouteId, token: u64) {
        let route = self.route(id);
        if let Some(rest) = route.withdrawals_allowed.checked_sub(1) {
            route.withdrawals_allowed = rest;
            let far = route.far;
            self.signal(far, Signal::Withdraw, token);
        }
    }

    pub fn take_withdrawal(&mut self, id: RouteId, token: u64) {
        let route = self.route(id);
        let lane = route.lane;
        match route.offers.get_mut(&token).map(|it| &mut it.state) {
            Some(State::Contested) => {}
            Some(state @ &mut State::Reading(word)) => {
                *state = State::Contested;
                self.deferred.push_back(Deferred::Cancel(lane, word));
            }
            _ => self.settle_offer(id, token, Some(Signal::Withdrawn)),
        }
    }

    /// Follows an offer by a packet that this end's lane sends about it.
    pub fn note_packet(&mut self, id: RouteId, kind: u8, token: u64) {
        if kind == record::OFFER {
            let allowed = &mut self.route(id).withdrawals_allowed;
            *allowed = (*allowed + 1).min(MAX_DEPTH as u64);
            return;
        }
        let Some(offered) = self.route(id).offers.get_mut(&token) else {
            return;
        };
        match (offered.state, kind) {
            (State::Reading(_) | State::Contested, _) => {}
            (_, record::ASK) => offered.state = State::Streaming,
            (_, record::PUT_BACK) => offered.state = State::Standing,
            _ => self.settle_offer(id, token, None),
        }
    }

    /// The region and the piece that the operation `word` must read to have a message at `local`.
    pub fn find_offer(&self, id: RouteId, token: u64, local: u64) -> Option<(RegionId, Piece)> {
        let offered = self.routes.get(&id)?.offers.get(&token)?;
        let Offer {
            region,
            offset,
            len,
            ..
        } = offered.offer;
        let piece = Piece {
            local,
            remote: offset.get(),
            len: len.get(),
        };
        (!offered.is_moving() && region != 0).then_some((RegionId(region.get()), piece))
    }

    pub fn begin_pull(&mut self, id: RouteId, token: u64, word: u64) {
        if let Some(offered) = self.route(id).offers.get_mut(&token) {
            offered.state = State::Reading(word);
        }
    }

    pub fn end_pull(&mut self, id: RouteId, token: u64, is_whole: bool) {
        let offered = self
            .routes
            .get_mut(&id)
            .and_then(|route| route.offers.get_mut(&token));
        match offered {
            Some(_) if is_whole => self.settle_offer(id, token, Some(Signal::Taken)),
            Some(offered) if offered.state != State::Contested => offered.state = State::Standing,
            Some(_) => self.settle_offer(id, token, Some(Signal::Withdrawn)),
            None => {}
        }
    }

    fn settle_offer(&mut self, id: RouteId, token: u64, verdict: Option<Signal>) {
        let route = self.route(id);
        let (index, far) = (route.lane, route.far);
        if let Some(offered) = route.offers.remove(&token) {
            let lane = self.lane(index);
            let ticket = offered.offer.ticket.get();
            lane.offer_words().map(|words| words.settle(ticket));
            lane.tickets.give(&offered);
        }
        if let Some(verdict) = verdict {
            self.signal(far, verdict, token);
        }
    }
}
