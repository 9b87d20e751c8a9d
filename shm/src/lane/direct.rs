//! One-sided work on a direct link, which the lane carries out itself.

#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};
use std::task::{Poll, ready};

use rustc_hash::FxHashMap;

use super::crossing::Crossing;
use super::link::Life;
use super::pending::{Kind, Payload, Stage, Token};
use super::transfers::Queue;
use super::worker::Worker;
use crate::abi::access::Terms;
use crate::abi::fault::{Failure, Fault};
use crate::abi::memory::{Direction, Ticket, copy_pieces};
use crate::op::What;
use crate::session::{Grant, Membership};
use crate::{Buffer, Error, Op, Piece, Result};

pub(super) struct Direct {
    pub membership: Membership,
    /// Weak, so that a lane that is never called again keeps nothing from its owner.
    grants: FxHashMap<u128, Weak<Grant>>,
}

impl Direct {
    pub fn new(membership: Membership) -> Self {
        Self {
            membership,
            grants: FxHashMap::default(),
        }
    }

    /// The peer's region `id`, if it has been used before and is still lent.
    #[inline(always)]
    pub fn known(&self, id: u128) -> Option<Arc<Grant>> {
        self.grants
            .get(&id)?
            .upgrade()
            .filter(|grant| !grant.is_revoked())
    }

    /// The peer's region `id`, asked for if need be.
    pub fn grant(&mut self, id: u128) -> Poll<Result<Arc<Grant>>> {
        if let Some(grant) = self.known(id) {
            return Poll::Ready(Ok(grant));
        }
        let grant = ready!(self.membership.0.find(id))?;
        if self.grants.len() == self.grants.capacity() {
            self.grants.retain(|_, grant| grant.strong_count() > 0);
        }
        self.grants.insert(id, Arc::downgrade(&grant));
        Poll::Ready(Ok(grant))
    }
}

impl Grant {
    #[inline]
    fn terms(&self) -> Terms {
        Terms {
            len: self.memory.size(),
            rights: self.rights,
            has_cpu_atomics: self.has_cpu_atomics,
        }
    }

    #[inline]
    pub(super) fn allow_copy(&self, direction: Direction, pieces: &[Piece]) -> Result<()> {
        self.terms().allow_copy(direction, pieces).map_err(refusal)
    }

    #[inline]
    pub(super) fn allow_atomic(&self, offset: u64) -> Result<()> {
        self.terms().allow_atomic(offset).map_err(refusal)
    }
}

#[cold]
fn refusal(failure: Failure) -> Error {
    match failure.detail {
        "" => failure.fault.into(),
        detail => Error::from(failure.fault).because(detail),
    }
}

/// Goes on with a copy whose buffer is on a GPU.
#[cold]
fn cross(
    grant: &Grant,
    direction: Direction,
    buffer: &Buffer,
    payload: &mut Payload,
) -> Poll<Result<(), Fault>> {
    let (local, _) = buffer.region().expect("only a region is on a GPU");
    let crossing = match &mut payload.crossing {
        Some(crossing) => crossing,
        none => none.insert(Box::new(Crossing::start(
            grant,
            direction,
            local,
            &payload.pieces,
        )?)),
    };
    let outcome = ready!(crossing.poll(grant, direction, local, &payload.pieces));
    payload.crossing = None;
    Poll::Ready(outcome)
}

impl Worker {
    /// The fast path: work on a mapped region that nothing waits before. `None` if it is not that.
    #[inline(always)]
    pub fn finish_direct(&mut self, op: &Op<'_>) -> Option<Result<u64>> {
        let mut mapped = |peer, id| {
            let index = self.index_of(peer)?;
            let link = self.link(index);
            let Life::Direct(direct) = &link.life else {
                return None;
            };
            direct
                .known(id)
                .filter(|grant| link.transfers.is_empty() && grant.memory.bytes().is_some())
        };
        match &op.what {
            What::Copy {
                peer,
                direction,
                local,
                key,
                pieces,
            } if op.notice.is_none() => {
                let (grant, pieces) = (mapped(peer, key.id)?, pieces.as_slice());
                let (memory, local) = (grant.memory.bytes()?, local.host_bytes()?);
                let copy = || Ok(copy_pieces(*direction, memory, local, pieces).map(|()| 0)?);
                Some(grant.allow_copy(*direction, pieces).and_then(|()| copy()))
            }
            What::Atomic {
                peer,
                key,
                offset,
                atomic,
            } => {
                let grant = mapped(peer, key.id)?;
                if let Err(error) = grant.allow_atomic(*offset) {
                    return Some(Err(error));
                }
                match grant
                    .memory
                    .atomic(&mut Ticket::default(), *offset, *atomic)
                {
                    Poll::Ready(outcome) => Some(outcome.map_err(Error::from)),
                    Poll::Pending => unreachable!("mapped memory needs no owner"),
                }
            }
            _ => None,
        }
    }

    /// Carries out what can be of the work in one of a direct link's queues, and says whether any ended.
    pub fn advance_direct(&mut self, index: usize, queue: Queue) -> bool {
        let mut moved = false;
        while let Some(&token) = queue(self.link(index)).front()
            && self.may_start(index, token)
            && let Poll::Ready(outcome) = self.carry_out(index, token)
        {
            queue(self.link(index)).pop_front();
            self.end_direct(index, token, outcome);
            moved = true;
        }
        moved
    }

    fn carry_out(&mut self, index: usize, token: Token) -> Poll<Result<u64>> {
        let pending = self.table.get(token);
        let (Some(payload), Some(Life::Direct(direct))) = (
            &mut pending.payload,
            self.links[index].as_mut().map(|link| &mut link.life),
        ) else {
            return Poll::Ready(Ok(0));
        };
        let started = pending.stage == Stage::Staging;
        let grant = ready!(direct.grant(payload.remote)).map_err(|error| error.started(started))?;
        let progress = match (pending.kind, payload.atomic, &mut pending.buffer) {
            (Kind::Atomic, Some((offset, atomic)), _) => {
                grant.allow_atomic(offset)?;
                grant.memory.atomic(&mut payload.ticket, offset, atomic)
            }
            (kind, _, Some(buffer)) => {
                let direction = if let Kind::Copy(direction) = kind {
                    direction
                } else {
                    Direction::Read
                };
                if !started {
                    grant.allow_copy(direction, &payload.pieces)?;
                }
                let progress = match buffer.view_mut() {
                    Some(bytes) => {
                        grant
                            .memory
                            .copy(&mut payload.ticket, direction, bytes, &payload.pieces)
                    }
                    None => cross(&grant, direction, buffer, payload),
                };
                progress.map_ok(|()| 0)
            }
            _ => unreachable!("a copy has a buffer"),
        };
        if progress.is_pending() {
            (pending.stage, self.is_staging) = (Stage::Staging, true);
        }
        let is_atomic = pending.kind == Kind::Atomic;
        progress.map_err(|fault| Error::from(fault).started(!is_atomic || fault == Fault::PeerLost))
    }
}
