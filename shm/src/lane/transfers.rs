//! One-sided work: carried out here on a direct link, and handed to the core on a route.

#![forbid(unsafe_code)]

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::link::{Life, Link};
use super::pending::{Kind, Stage, Token};
use super::worker::Worker;
use crate::abi::fault::Fault;
use crate::abi::memory::{Atomic, Direction};
use crate::abi::piece::MAX_PIECES;
use crate::abi::record::{self, AtomicRequest, CopyHead, Outcome, PIECES_A_RECORD, Pull};
use crate::abi::ring::{Class, Label, units_for};
use crate::{Error, ErrorKind, Result, View};

pub(super) type Queue = fn(&mut Link) -> &mut VecDeque<Token>;

impl Worker {
    /// Starts the waiting transfers that can start, and says whether there were any.
    pub fn start_transfers(&mut self, index: usize) -> bool {
        self.start_queue(index, |link| &mut link.pulls)
            | self.start_queue(index, |link| &mut link.transfers)
    }

    fn start_queue(&mut self, index: usize, queue: Queue) -> bool {
        if matches!(self.link(index).life, Life::Direct(_)) {
            return self.advance_direct(index, queue);
        }
        let mut moved = false;
        while let Some(&token) = queue(self.link(index)).front()
            && self.may_start(index, token)
            && self.hand_over(index, token)
        {
            queue(self.link(index)).pop_front();
            moved = true;
        }
        moved
    }

    /// Whether the work at the head of a queue has nothing to wait for. Only a flush can have.
    pub fn may_start(&mut self, index: usize, token: Token) -> bool {
        if self.table.get(token).kind != Kind::Flush {
            return true;
        }
        let link = self.link(index);
        // Tokens rise in the order of the posts.
        link.with_core == 0
            && link.offered.front().is_none_or(|&send| send > token)
            && link.sends.iter().all(|&send| send > token)
    }

    /// Follows the end of work that the lane carried out itself, and has taken out of its queue.
    pub fn end_direct(&mut self, index: usize, token: Token, outcome: Result<u64>) {
        let pending = self.table.get(token);
        match outcome {
            _ if pending.kind == Kind::Recv => self.end_pull(token, index, outcome.map(drop)),
            Ok(_)
                if pending
                    .payload
                    .as_ref()
                    .is_some_and(|payload| payload.has_notice) =>
            {
                pending.stage = Stage::Notifying;
                self.link(index).sends.push_back(token);
                self.send_waiting(index);
            }
            Ok(value) => self.complete_with(token, Ok(()), value),
            Err(error) => self.complete(token, Err(error)),
        }
    }

    /// Gives the core as much of an operation as there is room for, and says whether that was all.
    fn hand_over(&mut self, index: usize, token: Token) -> bool {
        let link = self.links[index]
            .as_ref()
            .expect("an index in use names a link");
        let way = link.peer.way().expect("a live link has a way");
        let route = way.route();
        let pending = self.table.get(token);
        let (kind, is_new) = (pending.kind, pending.stage == Stage::Waiting);
        if is_new && self.room_with_core == 0 {
            return false;
        }
        let is_handed = match (kind, &mut pending.payload) {
            (Kind::Atomic, Some(payload)) => {
                let (offset, atomic) = payload.atomic.expect("an atomic has operands");
                let (kind, operands) = match atomic {
                    Atomic::FetchAdd(addend) => (record::FETCH_ADD, [addend, 0]),
                    Atomic::CompareSwap { expected, new } => {
                        (record::COMPARE_SWAP, [expected, new])
                    }
                };
                let request = AtomicRequest {
                    remote: payload.remote.into(),
                    offset: offset.into(),
                    operands: operands.map(Into::into),
                };
                self.submit(kind, route, token, request.as_bytes().into())
            }
            (Kind::Recv, Some(payload)) => {
                let (local, offset) = pending
                    .buffer
                    .as_ref()
                    .and_then(|it| it.region())
                    .expect("a core copies regions");
                let pull = Pull {
                    offer: payload
                        .fetch
                        .expect("only a large message is read")
                        .offer
                        .token,
                    local: local.key().id.into(),
                    offset: (offset as u64).into(),
                };
                // The core takes no other transfer in the middle of a page list.
                self.submitting.is_none()
                    && self.pieces_with_core < MAX_PIECES
                    && self.submit(record::PULL, route, token, pull.as_bytes().into())
                    && {
                        self.pieces_with_core += 1;
                        true
                    }
            }
            (_, None) => self.submit(record::FLUSH, route, token, (&[]).into()),
            (_, Some(payload)) => {
                if is_new {
                    let has_room = self.submitting.is_none()
                        && self.pieces_with_core + payload.pieces.len() <= MAX_PIECES
                        && (!payload.has_notice
                            || way.take_credit::<true>(
                                Class::Message,
                                units_for(payload.bytes.len()),
                            ));
                    if !has_room {
                        return false;
                    }
                    self.pieces_with_core += payload.pieces.len();
                    (pending.stage, self.submitting) = (Stage::WithCore, Some(token));
                }
                self.submit_copy(route, token)
            }
        };
        if is_new && (is_handed || self.submitting == Some(token)) {
            self.table.get(token).stage = Stage::WithCore;
            self.link(index).with_core += usize::from(kind != Kind::Recv);
            self.room_with_core -= 1;
            self.with_core += 1;
        }
        is_handed
    }

    fn submit_copy(&mut self, route: u32, token: Token) -> bool {
        let pending = self.table.get(token);
        let mut payload = pending.payload.take().expect("a copy has a payload");
        let (tag, mut done) = (pending.tag, pending.done);
        let (local, _) = pending
            .buffer
            .as_ref()
            .and_then(|it| it.region())
            .expect("a core copies regions");
        let head = CopyHead {
            local: local.key().id.into(),
            remote: payload.remote.into(),
        };
        let kind = if pending.kind == Kind::Copy(Direction::Write) {
            record::WRITE
        } else {
            record::READ
        };
        if payload.has_notice && !payload.notice_is_sent {
            payload.notice_is_sent =
                self.submit(record::NOTICE, route, tag, (&payload.bytes).into());
        }
        let is_handed = payload.has_notice == payload.notice_is_sent
            && loop {
                let rest = &payload.pieces[done..];
                if rest.len() <= PIECES_A_RECORD {
                    let label = Label {
                        kind,
                        route,
                        word: token,
                    };
                    break self.submit_parts(label, head.as_bytes().into(), rest.as_bytes().into());
                }
                if !self.submit(
                    record::PIECES,
                    route,
                    payload.pieces.len() as u64,
                    rest[..PIECES_A_RECORD].as_bytes().into(),
                ) {
                    break false;
                }
                done += PIECES_A_RECORD;
            };
        let pending = self.table.get(token);
        (pending.payload, pending.done) = (Some(payload), done);
        if is_handed {
            self.submitting = None;
            self.cancels
                .extend(pending.stopped.is_some().then_some((0, token)));
        }
        is_handed
    }

    /// Gives the core the records that belong to no link, and says whether there were any.
    pub fn submit_loose(&mut self) -> bool {
        let mut moved = false;
        while let Some(&(route, token)) = self.cancels.front()
            && self.submit(record::CANCEL, route, token, (&[]).into())
        {
            self.cancels.pop_front();
            moved = true;
        }
        // The core has a part of a page list whose route has closed. It fails the list at its end.
        if let Some(token) = self.submitting
            && (self.table.get(token).peer.as_ref()).is_some_and(|peer| peer.loss().is_some())
        {
            moved |= self.submit_copy(0, token);
        }
        while let Some(&token) = self.nops.front() {
            if let Err(absence) = self.core.as_ref().map_err(Error::clone) {
                self.complete(token, Err(absence));
            } else if self.submit(record::NOP, 0, token, (&[]).into()) {
                self.table.get(token).stage = Stage::WithCore;
                self.with_core += 1;
            } else {
                break;
            }
            self.nops.pop_front();
            moved = true;
        }
        moved
    }

    /// Ends an operation that the core held.
    pub fn take_outcome(&mut self, token: Token, payload: View<'_>) {
        let Some(pending) = self
            .table
            .find(token)
            .filter(|it| it.stage == Stage::WithCore)
        else {
            return;
        };
        let Some(outcome) = payload.load::<Outcome>() else {
            return;
        };
        self.with_core -= 1;
        if pending.kind == Kind::Nop {
            return self.complete(token, Ok(()));
        }
        self.room_with_core += 1;
        let (kind, stopped, peer) = (pending.kind, pending.stopped.clone(), pending.peer.clone());
        if let Some(payload) = &pending.payload {
            self.pieces_with_core -= payload.pieces.len();
            if let Some(way) = peer.as_ref().and_then(|peer| peer.resolved().way())
                && payload.has_notice
                && outcome.fault != 0
                && outcome.notified == 0
            {
                way.refund(units_for(payload.bytes.len()));
            }
        }
        let loss = peer.as_ref().and_then(|peer| peer.loss().cloned());
        let result = match outcome.fault {
            0 => Ok(()),
            code => Err(failure(
                Fault::from_code(code),
                stopped.clone(),
                loss.clone(),
                payload,
            )
            .started(outcome.started != 0)),
        };
        let index = peer
            .and_then(|peer| self.index_of(&peer))
            .filter(|_| loss.is_none());
        match (kind, index, stopped) {
            // The core has told the sender.
            (Kind::Recv, ..) if result.is_ok() => self.complete(token, result),
            (Kind::Recv, Some(index), None) => self.end_pull(token, index, result),
            (Kind::Recv, Some(index), Some(why)) => self.stop_fetch(token, index, why),
            (Kind::Recv, None, _) => {
                self.complete(
                    token,
                    Err(loss.unwrap_or(ErrorKind::PeerLost.into()).started(true)),
                );
            }
            _ => {
                index
                    .into_iter()
                    .for_each(|index| self.link(index).with_core -= 1);
                self.complete_with(token, result, outcome.value.get());
            }
        }
    }
}

#[cold]
fn failure(fault: Fault, stopped: Option<Error>, loss: Option<Error>, payload: View<'_>) -> Error {
    let error = match (fault, stopped, loss) {
        (Fault::Cancelled, Some(why), _) => why,
        (Fault::PeerLost, _, Some(loss)) => loss,
        _ => Error::from(fault),
    };
    match &payload.to_vec()[size_of::<Outcome>()..] {
        [] => error,
        detail => error.because(String::from_utf8_lossy(detail)),
    }
}
