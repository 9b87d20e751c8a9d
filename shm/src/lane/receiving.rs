//! The receiver's side of messages: matching, the stores, and the fetching of a large message.

#![forbid(unsafe_code)]

use std::time::Duration;

use super::link::Life;
use super::pending::{Kind, Pending, Stage, Token};
use super::store::{Arrival, Body};
use super::worker::Worker;
use crate::abi::clock::Moment;
use crate::abi::record::{self, Offer};
use crate::{Buffer, Error, ErrorKind, Filter, Peer, Piece, Result, View};

/// How long a store may be full with nothing taken from it before receives that it blocks fail.
const STALL: Duration = Duration::from_millis(500);

fn filter_of(pending: &Pending) -> Filter<'_> {
    Filter {
        peer: pending.peer.as_ref(),
        tag: pending.tag,
        mask: pending.word,
    }
}

/// The link and the position of the first stored message that passes `filter`.
fn search(worker: &Worker, filter: &Filter<'_>) -> Option<(usize, usize)> {
    let in_link = |index: usize| {
        let store = &worker.links[index].as_ref()?.store;
        Some((index, store.position(|tag, _| filter.takes_tag(tag))?))
    };
    match filter.peer {
        Some(peer) => in_link(worker.index_of(peer)?),
        None => worker.stocked.iter().find_map(|&index| in_link(index)),
    }
}

impl Worker {
    #[inline(always)]
    pub fn find_stored(&self, filter: &Filter<'_>) -> Option<(usize, usize)> {
        if self.stocked.is_empty() {
            None
        } else {
            search(self, filter)
        }
    }

    pub fn begin_receive(&mut self, token: Token, index: Option<usize>, loss: Option<Error>) {
        if self.match_stored(token) {
            return;
        }
        if let Some(loss) = loss {
            return self.complete(token, Err(loss));
        }
        self.receives.push_back(token);
        index.into_iter().for_each(|index| self.dial(index));
    }

    /// Gives a receive its message if that is stored, and says whether it was.
    fn match_stored(&mut self, token: Token) -> bool {
        if self.stocked.is_empty() {
            return false;
        }
        let pending = self.table.get(token);
        let (peer, tag, mask) = (pending.peer.clone(), pending.tag, pending.word);
        let Some((index, position)) = search(
            self,
            &Filter {
                peer: peer.as_ref(),
                tag,
                mask,
            },
        ) else {
            return false;
        };
        let (tag, arrival) = self.link(index).store.get(position);
        let len = arrival.len();
        if self.meet(token, index, tag, len) {
            let (_, body) = self.link(index).store.remove(position);
            self.accept(token, index, body.arrival());
            self.note_removal(index);
        }
        true
    }

    /// For when receives turn out to be for a peer that has messages stored under another name.
    pub fn match_stored_again(&mut self) {
        for token in std::mem::take(&mut self.receives) {
            if !self.match_stored(token) {
                self.receives.push_back(token);
            }
        }
    }

    /// Follows the removal of a message from a link's store.
    pub fn note_removal(&mut self, index: usize) {
        // Its turn is over, so that no peer's store keeps another's waiting.
        self.stocked.retain(|&other| other != index);
        let link = self.link(index);
        link.stalls_at = if link.store.is_full() {
            Moment::after(STALL)
        } else {
            Moment::NEVER
        };
        let (stalls_at, is_empty) = (link.stalls_at, link.store.is_empty());
        if is_empty && matches!(link.life, Life::Lost) {
            return drop(self.remove_link(index));
        }
        if link.is_holding {
            self.set_alarm(stalls_at);
            self.make_busy(index);
            self.needs_wakeup = true;
        }
        if !is_empty {
            self.stocked.push_back(index);
        }
    }

    /// Where in the queue the first posted receive for such a message is.
    #[inline(always)]
    pub fn first_receive(&mut self, index: usize, tag: u64) -> Option<usize> {
        if self.receives.is_empty() {
            return None;
        }
        let sender = &self.links[index].as_ref()?.peer;
        self.receives.iter().position(|&token| {
            let filter = filter_of(self.table.get(token));
            filter.takes_tag(tag) && filter.takes_from(sender)
        })
    }

    /// Gives a message to the first posted receive that takes it, or else to the store.
    pub fn take_message(&mut self, index: usize, tag: u64, arrival: Arrival<'_>) {
        while let Some(token) = self
            .first_receive(index, tag)
            .and_then(|at| self.receives.remove(at))
        {
            if self.meet(token, index, tag, arrival.len()) {
                return self.accept(token, index, arrival);
            }
        }
        if self.link(index).store.is_empty() {
            self.stocked.push_back(index);
        }
        let link = self.link(index);
        link.store.push(tag, arrival);
        if link.store.is_full() && link.stalls_at == Moment::NEVER {
            let stalls_at = Moment::after(STALL);
            link.stalls_at = stalls_at;
            self.set_alarm(stalls_at);
            self.make_busy(index);
        }
    }

    /// Tells a receive what its message is, and fails it if a larger buffer would do better.
    fn meet(&mut self, token: Token, index: usize, tag: u64, len: usize) -> bool {
        let sender = &self.links[index]
            .as_ref()
            .expect("a message has a link")
            .peer;
        let pending = self.table.get(token);
        pending.peer.get_or_insert_with(|| sender.clone());
        (pending.is_matched, pending.tag, pending.len) = (true, tag, len);
        // A lost peer's large message cannot be fetched, so no buffer would.
        let is_void = len > record::MAX_EAGER && sender.loss().is_some();
        let takes = |buffer: &Buffer| buffer.grows() || len <= buffer.len();
        let fits = is_void || pending.buffer.as_ref().is_some_and(takes);
        if !fits {
            let why =
                format!("a message of {len} bytes does not fit; receive it into a larger buffer");
            self.complete(token, Err(Error::new(ErrorKind::Truncated, why)));
        }
        fits
    }

    fn accept(&mut self, token: Token, index: usize, arrival: Arrival<'_>) {
        let len = arrival.len();
        if let (Arrival::Offer(_), Some(loss)) = (arrival, self.link(index).peer.loss().cloned()) {
            return self.complete(token, Err(loss));
        }
        if !self
            .table
            .get(token)
            .buffer
            .as_mut()
            .is_some_and(|buffer| buffer.fit(len))
        {
            // Kept, it would fail every receive after this one too.
            if let Arrival::Offer(offer) = arrival {
                self.reply(index, record::DECLINE, offer.token.get(), 0);
            }
            let why = format!("cannot allocate {len} bytes for a message, which was declined");
            return self.complete(token, Err(Error::new(ErrorKind::System, why).started(true)));
        }
        match arrival {
            Arrival::Whole(data) => {
                let buffer = self.table.get(token).buffer.as_mut();
                let outcome = buffer.map_or(Ok(()), |buffer| buffer.write(0, data));
                self.complete(token, outcome.map_err(|error| error.started(true)));
            }
            Arrival::Offer(offer) => self.fetch(token, index, offer),
        }
    }

    fn fetch(&mut self, token: Token, index: usize, offer: Offer) {
        let link = self.link(index);
        let is_direct = link.peer.is_direct();
        let pending = self.table.get(token);
        pending.word = offer.token.get();
        let into = pending.buffer.as_ref().and_then(|buffer| buffer.region());
        let into = into.filter(|(region, _)| region.is_live_in(&self.context));
        // The lane can read into any buffer of the host's; a core or a GPU needs a region.
        let is_on_host = pending
            .buffer
            .as_ref()
            .is_some_and(|it| it.view().is_some());
        let local = if is_direct && is_on_host {
            Some(0)
        } else {
            into.map(|(_, offset)| offset as u64)
        };
        let Some(local) = local.filter(|_| offer.region.get() != 0) else {
            pending.stage = Stage::Filling;
            return self.reply(index, record::ASK, offer.token.get(), token);
        };
        let payload = pending.payload.insert(self.payloads.take());
        payload.remote = offer.region.get();
        payload.pieces.push(Piece {
            local,
            remote: offer.offset.get(),
            len: offer.len.get(),
        });
        self.link(index).pulls.push_back(token);
        self.make_busy(index);
    }

    /// Follows a receive's reading of its message out of the sender's region.
    pub fn end_pull(&mut self, token: Token, index: usize, outcome: Result<()>) {
        let pending = self.table.get(token);
        let offer = pending.word;
        match outcome {
            Ok(()) => {
                pending.stage = Stage::Taken;
                self.reply(index, record::TAKEN, offer, token);
            }
            // The sender can still send what it holds, whatever became of its region's ids.
            Err(_) => {
                (pending.stage, pending.done) = (Stage::Filling, 0);
                self.reply(index, record::ASK, offer, token);
            }
        }
    }

    fn large_receive(&mut self, index: usize, token: Token, stage: Stage) -> Option<&mut Pending> {
        let peer = &self.links[index].as_ref()?.peer;
        self.table
            .find(token)
            .filter(|pending| pending.stage == stage && pending.is_for(peer))
    }

    /// Says whether the fragment was one that a correct sender could have sent.
    pub fn take_fragment(&mut self, index: usize, token: Token, data: View<'_>) -> bool {
        let Some(pending) = self.large_receive(index, token, Stage::Filling) else {
            return true;
        };
        let (done, end) = (pending.done, pending.done + data.len());
        if end > pending.len {
            return false;
        }
        if let Some(Err(error)) = pending.buffer.as_mut().map(|it| it.write(done, data)) {
            self.stop(token, error);
            return true;
        }
        pending.done = end;
        if end == pending.len {
            self.complete(token, Ok(()));
        }
        true
    }

    pub fn take_confirmation(&mut self, index: usize, token: Token) {
        if self.large_receive(index, token, Stage::Taken).is_some() {
            self.complete(token, Ok(()));
        }
    }

    pub fn take_withdrawal(&mut self, index: usize, offer: Token) {
        let link = self.link(index);
        let is_it = |_, body: &Body| matches!(body, Body::Offer(it) if it.token.get() == offer);
        if let Some(position) = link.store.position(is_it) {
            link.store.remove(position);
            return self.note_removal(index);
        }
        // A receive that is still reading hears of it when it has finished.
        let peer = link.peer.clone();
        let waits =
            |it: &Pending| matches!(it.stage, Stage::Filling | Stage::Taken) && it.word == offer;
        for token in self
            .table
            .tokens(|it| it.kind == Kind::Recv && waits(it) && it.is_for(&peer))
        {
            let why = format!(
                "{} withdrew the message; its send failed or was cancelled",
                peer.address()
            );
            self.complete(
                token,
                Err(Error::new(ErrorKind::Cancelled, why).started(true)),
            );
        }
    }

    /// The error for a receive from `peer`, or from any, that a stalled store blocks.
    pub fn stall(&self, peer: Option<&Peer>) -> Option<Error> {
        let links = self
            .stocked
            .iter()
            .filter_map(|&index| self.links[index].as_deref());
        let mut full = links.filter(|link| link.store.is_full() && link.is_live());
        let link = full.find(|link| {
            peer.is_none_or(|peer| *peer == link.peer) && link.stalls_at <= Moment::now()
        })?;
        let (address, count, (tag, _)) = (link.peer.address(), link.store.len(), link.store.get(0));
        Some(Error::new(
            ErrorKind::StoreFull,
            format!(
                "{address} is held back by {count} of its messages that no receive has matched, the \
                 first with tag {tag:#x}; receive those first"
            ),
        ))
    }
}
