//! One-sided work on a direct link, which the lane carries out itself.

#![forbid(unsafe_code)]

use std::sync::{Arc, Weak};
use std::task::{Poll, ready};

use rustc_hash::{FxHashMap, FxHashSet};

use super::crossing::Crossing;
use super::link::Life;
use super::pending::{Kind, Payload, Stage, Token};
use super::transfers::Queue;
use super::worker::Worker;
use crate::abi::fault::{Failure, Fault};
use crate::abi::memory::{Direction, copy_pieces};
use crate::abi::table::Tag;
use crate::op::What;
use crate::session::{Context, Grant, Membership, Name};
use crate::{Buffer, Error, Op, Result, Rights};

pub(super) struct Direct {
    pub membership: Membership,
    /// By the id in the key. Weak, so that a lane that is never called again keeps nothing mapped.
    grants: FxHashMap<u128, Weak<Grant>>,
    /// The regions whose oldest work is waiting, during one pass over a queue.
    waiting: FxHashSet<u128>,
}

impl Direct {
    pub fn new(membership: Membership) -> Self {
        Self {
            membership,
            grants: FxHashMap::default(),
            waiting: FxHashSet::default(),
        }
    }

    /// The peer's region with the key `id`, if it has been used before.
    #[inline(always)]
    fn known(&self, id: u128) -> Option<Arc<Grant>> {
        self.grants.get(&id)?.upgrade()
    }

    /// The same, borrowed if need be.
    fn grant(&mut self, id: u128, context: &Context) -> Poll<Result<Arc<Grant>>> {
        if let Some(grant) = self.known(id).filter(|grant| grant.loan.is_live()) {
            return Poll::Ready(Ok(grant));
        }
        let grant = ready!(self.membership.0.find(Name::Key(id), context))?;
        if self.grants.len() == self.grants.capacity() {
            self.grants.retain(|_, grant| grant.strong_count() > 0);
        }
        self.grants.insert(id, Arc::downgrade(&grant));
        Poll::Ready(Ok(grant))
    }
}

#[cold]
fn refusal(failure: Failure) -> Error {
    let error = Error::from(failure.fault).started(failure.started);
    match failure.detail {
        "" => error,
        detail => error.because(detail),
    }
}

/// Takes one step of a copy that is allowed.
fn copy(
    grant: &Grant,
    direction: Direction,
    buffer: &mut Buffer,
    payload: &mut Payload,
) -> Poll<Result<(), Fault>> {
    let pieces = &payload.pieces;
    if let Some(bytes) = buffer.view_mut() {
        return (grant.memory).copy(&mut payload.ticket, direction, bytes, pieces);
    }
    let (local, _) = buffer.region().expect("only a region is on a GPU");
    let crossing = match &mut payload.crossing {
        Some(crossing) => crossing,
        none => none.insert(Box::new(Crossing::start(grant, direction, local, pieces)?)),
    };
    let outcome = ready!(crossing.poll(grant, direction, local, pieces));
    payload.crossing = None;
    Poll::Ready(outcome)
}

impl Grant {
    /// Takes a step of an access, and fails it if the owner has taken the region back.
    fn access<T>(
        &self,
        direction: Direction,
        step: impl FnOnce() -> Poll<Result<T, Fault>>,
    ) -> Poll<Result<T, Fault>> {
        match direction {
            Direction::Read => {
                let outcome = ready!(step());
                Poll::Ready(self.loan.confirm_read().and(outcome))
            }
            Direction::Write if self.memory.bytes().is_some() => {
                self.loan.write(step).ok_or_else(|| self.loan.fault())?
            }
            // Each system call, and the owner's thread, checks for itself.
            Direction::Write => step(),
        }
    }
}

impl Worker {
    fn direct(&mut self, index: usize) -> Option<&mut Direct> {
        match &mut self.link(index).life {
            Life::Direct(direct) => Some(direct),
            _ => None,
        }
    }

    /// The fast path: work on a mapped region that nothing waits before. `None` if it is not that,
    /// or fails.
    #[inline(always)]
    pub fn finish_direct(&mut self, op: &Op<'_>) -> Option<Result<u64>> {
        let mut known = |peer, id| {
            let index = self.index_of(peer)?;
            let link = self.link(index);
            match &link.life {
                Life::Direct(direct) if link.transfers.is_empty() => direct.known(id),
                _ => None,
            }
        };
        let value = match &op.what {
            What::Copy {
                peer,
                direction,
                local,
                key,
                pieces,
            } if op.notice.is_none() => {
                let (grant, pieces) = (known(peer, key.id)?, pieces.as_slice());
                let (memory, local) = (grant.memory.bytes()?, local.host_bytes()?);
                grant.terms.allow_copy(*direction, pieces).ok()?;
                let copy = || copy_pieces(*direction, memory, local, pieces);
                match direction {
                    Direction::Write => grant.loan.write(copy)?.ok()?,
                    Direction::Read => {
                        grant.loan.is_live().then(copy)?.ok()?;
                        if let Err(fault) = grant.loan.confirm_read() {
                            return Some(Err(refusal(fault.outcome_unknown())));
                        }
                    }
                }
                0
            }
            What::Atomic {
                peer,
                key,
                offset,
                atomic,
            } => {
                let grant = known(peer, key.id)?;
                let memory = grant.memory.bytes()?;
                grant.terms.allow_atomic(*offset).ok()?;
                grant.loan.write(|| atomic.apply(memory, *offset))?.ok()?
            }
            _ => return None,
        };
        Some(Ok(value))
    }

    /// Carries out what can be of the work in one of a direct link's queues, and says whether any
    /// moved. Work that waits holds up only what follows it on its own region, or after a flush.
    pub fn advance_direct(&mut self, index: usize, queue: Queue) -> bool {
        let (mut moved, mut position) = (false, 0);
        while let Some(&token) = queue(self.link(index)).get(position) {
            let payload = self.table.get(token).payload.as_ref();
            let outcome = match payload.map(|payload| payload.remote) {
                None if position == 0 && self.may_start(index, token) => Ok(0),
                None => break,
                Some(region) => {
                    let is_behind = |it: &mut Direct| it.waiting.contains(&region);
                    if position > 0 && self.direct(index).is_some_and(is_behind) {
                        position += 1;
                        continue;
                    }
                    let Poll::Ready(outcome) = self.carry_out(index, token) else {
                        let payload = self.table.get(token).payload.as_mut();
                        if payload.is_some_and(|it| it.ticket.take_progress()) {
                            moved = true;
                        }
                        self.direct(index).map(|it| it.waiting.insert(region));
                        position += 1;
                        continue;
                    };
                    outcome
                }
            };
            if let (Err(_), Some(payload)) = (&outcome, &mut self.table.get(token).payload) {
                // A receive goes on by fragments, which nothing of this attempt may overwrite.
                (payload.ticket, payload.crossing) = Default::default();
            }
            queue(self.link(index)).remove(position);
            self.end_direct(index, token, outcome);
            moved = true;
        }
        if position > 0
            && let Some(direct) = self.direct(index)
        {
            direct.waiting.clear();
        }
        moved
    }

    fn carry_out(&mut self, index: usize, token: Token) -> Poll<Result<u64>> {
        let pending = self.table.get(token);
        let (Some(payload), Some(Life::Direct(direct))) = (
            &mut pending.payload,
            self.links[index].as_mut().map(|link| &mut link.life),
        ) else {
            unreachable!("the work has a payload, and its link is direct");
        };
        let started = pending.stage == Stage::Staging;
        let grant = match pending.kind {
            Kind::Recv => {
                let name = Name::Offered(Tag(payload.remote as u64));
                direct.membership.0.find(name, &self.context)
            }
            _ => direct.grant(payload.remote, &self.context),
        };
        let grant = ready!(grant).map_err(|error| error.started(started))?;
        let mut terms = grant.terms;
        let progress = match (pending.kind, payload.atomic, &mut pending.buffer) {
            (Kind::Atomic, Some((offset, atomic)), _) => {
                terms.allow_atomic(offset).map_err(refusal)?;
                let step = || grant.memory.atomic(&mut payload.ticket, offset, atomic);
                grant.access(Direction::Write, step)
            }
            (kind, _, Some(buffer)) => {
                let direction = match kind {
                    Kind::Copy(direction) => direction,
                    _ => {
                        terms.rights = Rights::READ;
                        Direction::Read
                    }
                };
                if !started {
                    let allowed = terms.allow_copy(direction, &payload.pieces);
                    allowed.map_err(refusal)?;
                }
                let step = || copy(&grant, direction, buffer, payload);
                grant.access(direction, step).map_ok(|()| 0)
            }
            _ => unreachable!("a copy has a buffer"),
        };
        if progress.is_pending() {
            pending.stage = Stage::Staging;
            // An owner's answer wakes the lane; a GPU's end does not.
            self.is_staging |= matches!(payload.crossing.as_deref(), Some(Crossing::OnGpu { .. }));
        }
        let is_atomic = pending.kind == Kind::Atomic;
        progress.map_err(|fault| Error::from(fault).started(!is_atomic || fault == Fault::PeerLost))
    }
}
