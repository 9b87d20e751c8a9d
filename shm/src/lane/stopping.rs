//! Ending operations early: cancellation, deadlines, deregistration, and receives that a full store
//! blocks.

#![forbid(unsafe_code)]

use super::pending::{Kind, Pending, Stage, Token};
use super::worker::Worker;
use crate::abi::clock::Moment;
use crate::{Error, ErrorKind, OpId};

impl Worker {
    /// Says whether the operation was still in flight.
    pub fn cancel(&mut self, id: OpId) -> bool {
        let Some(token) = self.table.token_of(id) else {
            return false;
        };
        match self.table.at(token).batch() {
            [] => self.stop(token, ErrorKind::Cancelled.into()),
            _ => self.cancel_in_batch(token, id),
        }
        true
    }

    /// Stops the operations on a region that is being deregistered.
    pub fn stop_work_on(&mut self, region: u128) {
        let uses_it = |pending: &Pending| pending.regions().any(|local| local.key().id == region);
        let tokens = self.table.tokens(uses_it);
        // So that none of them takes the message that another puts back.
        tokens.iter().for_each(|&token| self.receives.remove(token));
        for token in tokens {
            let why = "the operation's local region was deregistered while it was in flight";
            self.stop(token, Error::new(ErrorKind::Cancelled, why));
        }
    }

    /// Stops an operation, unless it has completed; stopping one can complete another.
    pub fn stop(&mut self, token: Token, why: Error) {
        let Some(pending) = self.table.find(token) else {
            return;
        };
        self.needs_wakeup = true;
        let (kind, stage, is_matched) = (pending.kind, pending.stage, pending.is_matched);
        if stage == Stage::WithCore {
            if pending.defer_stop(why) && self.submitting != Some(token) {
                self.cancel_with_core(0, token);
            }
            return;
        }
        let started = pending.has_effect || matches!(stage, Stage::Staging | Stage::Notifying);
        let Some(index) = pending.peer.clone().and_then(|peer| self.index_of(&peer)) else {
            self.nops.retain(|&other| other != token);
            return self.complete(token, Err(why.started(started)));
        };
        let link = self.link(index);
        let queue = match (kind, stage) {
            (Kind::Send, Stage::Waiting | Stage::Gated) | (_, Stage::Notifying) => &mut link.sends,
            (Kind::Send, _) => return self.withdraw(index, token, why),
            (Kind::Recv, _) => &mut link.pulls,
            _ => &mut link.transfers,
        };
        if let Some(position) = queue.iter().position(|&other| other == token) {
            queue.remove(position);
        }
        match is_matched {
            true => self.stop_fetch(token, index, why),
            false => self.complete(token, Err(why.started(started))),
        }
    }

    /// Asks the core to stop an operation that it holds, or with a `route`, to withdraw an offer.
    pub fn cancel_with_core(&mut self, route: u32, token: Token) {
        self.cancels.push_back((route, token));
        self.submit_loose();
    }

    /// Does what the alarm was set for, and sets it again.
    #[cold]
    pub fn ring_alarm(&mut self) {
        let now = Moment::now();
        let late = self.table.tokens(|pending| pending.deadline <= now);
        // So that none of them takes the message that another puts back.
        late.iter().for_each(|&token| self.receives.remove(token));
        for token in late {
            if self.table.find(token).is_some() {
                let error = self.time_out(self.table.at(token));
                self.stop(token, error);
            }
        }
        let deadlines = self.table.iter().map(|(_, pending)| pending.deadline);
        self.alarm = deadlines.min().unwrap_or(Moment::NEVER);
        for token in self.table.tokens(|pending| pending.kind == Kind::Recv) {
            if !self.receives.contains(token) {
                continue;
            }
            let peer = self.table.get(token).peer.clone();
            if let Some(error) = self.stall(peer.as_ref()) {
                self.stop(token, error);
            } else if let Some(index) = peer.and_then(|peer| self.index_of(&peer)) {
                self.dial(index);
            }
        }
        for index in self.busy.clone() {
            self.dial(index);
        }
        self.narrow_idle_windows();
    }
}
