//! The sender's side of messages: queued sends, and the offer, fragments and end of a large one.

#![forbid(unsafe_code)]

use zerocopy::IntoBytes;

use super::SendPath;
use super::pending::{Kind, Pending, Stage, Token, place_of};
use super::worker::Worker;
use crate::abi::offers::OfferWords;
use crate::abi::record::{self, MAX_EAGER, Offer};
use crate::abi::ring::Class;
use crate::{Error, ErrorKind, Result};

/// Fragments sent in one turn, so that a peer that keeps up cannot keep the turn from ending.
const FRAGMENTS_A_TURN: usize = 16;

impl Worker {
    /// Sends what there is room for, and says whether there was any.
    pub fn send_waiting(&mut self, index: usize) -> bool {
        let link = self.link(index);
        if link.replies.is_empty() && link.sends.is_empty() && link.streams.is_empty() {
            return false;
        }
        let peer = link.peer.clone();
        let way = peer.way().expect("a live link has a way");
        self.send_replies(index, way)
            | self.send_messages(index, way)
            | self.send_streams(index, way)
    }

    /// Sends a control packet, now or when there is room.
    pub fn reply(&mut self, index: usize, kind: u8, word: u64, token: Token) {
        let link = self.link(index);
        if link.is_live() {
            link.replies.push_back((kind, word, token));
            let peer = link.peer.clone();
            self.send_replies(index, peer.way().expect("a live link has a way"));
            self.make_busy(index);
        }
    }

    fn send_replies(&mut self, index: usize, way: &SendPath) -> bool {
        let is_shared = self.is_shared;
        let replies = &mut self.link(index).replies;
        let before = replies.len();
        while let Some(&(kind, word, token)) = replies.front()
            && way.send(
                is_shared,
                Class::Control,
                kind,
                word,
                (&token.to_le_bytes()).into(),
            )
        {
            replies.pop_front();
        }
        replies.len() < before
    }

    fn send_messages(&mut self, index: usize, way: &SendPath) -> bool {
        let mut moved = false;
        while let Some(&token) = self.link(index).sends.front() {
            if self.table.at(token).stage == Stage::Notifying && !self.link(index).is_established()
            {
                break;
            }
            let pending = self.table.get(token);
            let len = pending.message_len();
            if len > MAX_EAGER {
                if !self.send_offer(index, token, way) {
                    break;
                }
            } else {
                let message = match pending.message(0, len, &mut self.scratch) {
                    Ok(message) => message,
                    Err(error) => {
                        self.stop(token, error);
                        continue;
                    }
                };
                if !way.send(
                    self.is_shared,
                    Class::Message,
                    record::MESSAGE,
                    pending.tag,
                    message,
                ) {
                    break;
                }
                self.complete(token, Ok(()));
            }
            self.link(index).sends.pop_front();
            moved = true;
        }
        moved
    }

    /// Says whether there was room.
    fn send_offer(&mut self, index: usize, token: Token, way: &SendPath) -> bool {
        let pending = self.table.get(token);
        // On a route, the receiver's core gives the ticket.
        let has_ticket = way.is_direct() && place_of(token) < OfferWords::COUNT;
        let source = pending.buffer.as_ref().and_then(|buffer| buffer.region());
        let source = source.filter(|(region, _)| {
            region.is_live_in(&self.context) && (has_ticket || !way.is_direct())
        });
        let (region, offset) = source.map_or((0, 0), |(region, at)| {
            (region.offer_id(way.is_direct()), at as u64)
        });
        let offer = Offer {
            token: token.into(),
            len: (pending.message_len() as u64).into(),
            region: region.into(),
            offset: offset.into(),
            ticket: if has_ticket { token } else { 0 }.into(),
        };
        if has_ticket {
            way.offers_sent().open(token);
        }
        if !way.send(
            self.is_shared,
            Class::Message,
            record::OFFER,
            pending.tag,
            offer.as_bytes().into(),
        ) {
            return false;
        }
        (pending.stage, pending.has_ticket) = (Stage::Offered, has_ticket);
        pending.is_lent = region != 0 && !way.is_direct();
        pending.peer.iter().for_each(|peer| peer.unbar());
        let offered = &mut self.link(index).offered;
        offered.insert(offered.partition_point(|&other| other < token), token);
        true
    }

    fn send_streams(&mut self, index: usize, way: &SendPath) -> bool {
        let mut sent = 0;
        while let Some(&token) = self.link(index).streams.front()
            && sent < FRAGMENTS_A_TURN
        {
            let pending = self.table.get(token);
            let Stage::Streaming(to) = pending.stage else {
                unreachable!("a send that is {:?} is not streaming", pending.stage)
            };
            let (total, done) = (pending.message_len(), pending.done);
            let len = (total - done).min(MAX_EAGER);
            let part = match pending.message(done, len, &mut self.scratch) {
                Ok(part) => part,
                Err(error) => {
                    self.stop(token, error);
                    continue;
                }
            };
            if !way.send(self.is_shared, Class::Control, record::FRAGMENT, to, part) {
                break;
            }
            sent += 1;
            pending.done += len;
            if pending.done == total {
                pending.stage = Stage::Streamed;
                self.link(index).streams.pop_front();
            }
        }
        sent > 0
    }

    /// The large send that a peer's packet names. It leaves the queue of those that stream.
    fn large_send(&mut self, index: usize, token: Token) -> Option<&mut Pending> {
        let link = self.links[index].as_mut()?;
        link.offered.binary_search(&token).ok()?;
        let pending = self.table.get(token);
        if let Stage::Streaming(_) = pending.stage {
            link.streams.retain(|&other| other != token);
            pending.stage = Stage::Offered;
        }
        Some(pending)
    }

    /// The receive `to` wants the message in fragments; with `None`, no receive does any more.
    pub fn take_request(&mut self, index: usize, token: Token, to: Option<u64>) {
        let Some(pending) = self
            .large_send(index, token)
            .filter(|it| it.stage != Stage::Withdrawing)
        else {
            // Its receiver hears of the withdrawal by an earlier packet.
            return;
        };
        (pending.stage, pending.done) = (to.map_or(Stage::Offered, Stage::Streaming), 0);
        if to.is_some() {
            self.link(index).streams.push_back(token);
            self.make_busy(index);
        }
    }

    pub fn take_acceptance(&mut self, index: usize, token: Token) {
        if self.large_send(index, token).is_some() {
            self.complete(token, Ok(()));
        }
    }

    pub fn take_decline(&mut self, index: usize, token: Token) {
        if self.large_send(index, token).is_some() {
            let why = "the receiver could not allocate room for this message";
            self.complete(token, Err(Error::new(ErrorKind::Cancelled, why)));
        }
    }

    /// Ends a large send that has been offered, unless its receiver turns out to have it.
    pub fn withdraw(&mut self, index: usize, token: Token, why: Error) {
        let Some(pending) = self
            .large_send(index, token)
            .filter(|it| it.stage != Stage::Withdrawing)
        else {
            return;
        };
        // With every fragment on its way and no ticket, nothing can keep the message from arriving.
        let why = why.started(pending.stage == Stage::Streamed && !pending.has_ticket);
        if pending.is_lent {
            pending.defer_stop(why);
            pending.stage = Stage::Withdrawing;
            let route = self.link(index).peer.way().map_or(0, SendPath::route);
            self.cancel_with_core(route, token);
        } else {
            self.complete(token, Err(why));
        }
        self.reply(index, record::WITHDRAW, token, 0);
    }

    /// The receiver's core says that nothing reads a withdrawn message any more.
    pub fn end_withdrawal(&mut self, index: usize, token: Token) {
        let pending = self
            .table
            .find(token)
            .filter(|it| it.stage == Stage::Withdrawing);
        if let Some(why) = pending.and_then(|it| it.stopped.clone())
            && self.large_send(index, token).is_some()
        {
            self.complete(token, Err(why));
        }
    }

    /// Follows a send's leaving the table, and gives its true result.
    pub fn close_send(
        &mut self,
        token: Token,
        send: &Pending,
        mut result: Result<()>,
    ) -> Result<()> {
        let Some(index) = send.peer.as_ref().and_then(|peer| self.index_of(peer)) else {
            return result;
        };
        let link = self.link(index);
        if let Ok(position) = link.offered.binary_search(&token) {
            link.offered.remove(position);
        }
        if send.has_ticket
            && link
                .peer
                .way()
                .is_some_and(|way| !way.offers_sent().settle(token))
        {
            result = Ok(());
        }
        if let Err(error) = &result {
            self.fail_flushes(index, token, error);
        }
        result
    }

    /// A flush cannot vouch for a send that failed while it waited.
    #[cold]
    fn fail_flushes(&mut self, index: usize, send: Token, error: &Error) {
        let waiting = self.links[index]
            .iter()
            .flat_map(|link| &link.transfers)
            .copied();
        let is_later_flush =
            |&token: &Token| token > send && self.table.at(token).kind == Kind::Flush;
        for flush in waiting.filter(is_later_flush).collect::<Vec<_>>() {
            let why = format!(
                "a send that the flush waited for has failed: {}",
                error.clone().started(false)
            );
            self.stop(flush, Error::new(error.kind(), why));
        }
    }

    /// Keeps receivers from accepting messages out of memory that is about to be given back.
    pub fn abandon_offers(&self) {
        for link in self.links.iter().flatten() {
            if let Some(way) = link.peer.way().filter(|way| way.is_direct()) {
                link.offered
                    .iter()
                    .for_each(|&token| way.offers_sent().abandon(token));
            }
        }
    }
}
