//! Ending operations early: cancellation, deadlines, and receives that a full store blocks.

#![forbid(unsafe_code)]

use super::pending::{Kind, Stage, Token};
use super::worker::Worker;
use crate::abi::clock::Moment;
use crate::abi::record;
use crate::{Error, ErrorKind, OpId};

impl Worker {
    /// Says whether the operation was still in flight.
    pub fn cancel(&mut self, id: OpId) -> bool {
        let found = self
            .table
            .iter()
            .find(|(_, pending)| pending.receipt.id == id);
        let Some((token, _)) = found else {
            return false;
        };
        self.stop(token, ErrorKind::Cancelled.into());
        true
    }

    pub fn stop(&mut self, token: Token, why: Error) {
        self.needs_wakeup = true;
        let pending = self.table.get(token);
        if pending.stage == Stage::WithCore {
            pending.deadline = Moment::NEVER;
            if pending.stopped.replace(why.kind()).is_none() && self.submitting != Some(token) {
                self.cancels.push_back(token);
                self.submit_loose();
            }
            return;
        }
        let (kind, stage, is_matched, offer) = (
            pending.kind,
            pending.stage,
            pending.is_matched,
            pending.word,
        );
        let index = pending.peer.clone().and_then(|peer| self.index_of(&peer));
        let link_queues = index
            .and_then(|index| self.links[index].as_mut())
            .into_iter()
            .flat_map(|link| link.queues());
        for queue in link_queues.chain([&mut self.receives, &mut self.nops]) {
            if let Some(position) = queue.iter().position(|&other| other == token) {
                queue.remove(position);
            }
        }
        // A large message that is withdrawn is never delivered, however much of it has gone.
        let started = is_matched || matches!(stage, Stage::Staging | Stage::Notifying);
        self.complete(token, Err(why.started(started)));
        match (index, kind) {
            (Some(index), Kind::Send) if stage != Stage::Waiting => {
                self.reply(index, record::WITHDRAW, token, 0)
            }
            (Some(index), Kind::Recv) if is_matched => self.reply(index, record::DECLINE, offer, 0),
            _ => {}
        }
    }

    /// Does what the alarm was set for, and sets it again.
    #[cold]
    pub fn ring_alarm(&mut self) {
        let now = Moment::now();
        for token in self.table.tokens(|pending| pending.deadline <= now) {
            // Stopping one operation can let another complete.
            let Some(pending) = self.table.find(token) else {
                continue;
            };
            let error = match pending.peer.clone() {
                Some(peer) => Error::from(ErrorKind::TimedOut).because(self.explain_wait(&peer)),
                None => ErrorKind::TimedOut.into(),
            };
            self.stop(token, error);
        }
        self.alarm = self
            .table
            .iter()
            .map(|(_, pending)| pending.deadline)
            .min()
            .unwrap_or(Moment::NEVER);
        for position in (0..self.receives.len()).rev() {
            let token = self.receives[position];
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
        let links = self
            .stocked
            .iter()
            .filter_map(|&index| self.links[index].as_ref());
        // A store that has stalled is looked at again, for the receives that are posted later.
        let again = Moment::after(std::time::Duration::from_millis(100));
        let next_stall = links
            .map(|link| {
                if link.stalls_at > now {
                    link.stalls_at
                } else {
                    again
                }
            })
            .min();
        self.set_alarm(next_stall.unwrap_or(Moment::NEVER));
    }
}
