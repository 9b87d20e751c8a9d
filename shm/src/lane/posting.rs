//! Posting operations and taking their completions.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use super::gate::Marks;
use super::pending::{Kind, Pending, Receipt};
use super::worker::deregistered;
use super::{Lane, State};
use crate::abi::clock::Moment;
use crate::abi::piece::MAX_PIECES;
use crate::abi::record::{self, MAX_EAGER};
use crate::abi::ring::Class;
use crate::op::What;
use crate::{
    Completion, Error, ErrorKind, Op, OpId, Peer, Region, Result, Rights, ThreadMode, WouldBlock,
};

/// The most sends that may wait for one peer, so that a slow one cannot use up the lane's depth.
const MOST_WAITING: u64 = 256;

/// Bounds the operations that have been posted and whose completions have not been taken.
pub(super) struct Admission {
    posted: AtomicU64,
    /// Changed only by the holder of the state.
    taken: AtomicU64,
    depth: u64,
}

impl Admission {
    pub fn new(depth: usize) -> Self {
        Self {
            posted: 0.into(),
            taken: 0.into(),
            depth: depth as u64,
        }
    }

    /// The ids for as many of `count` operations as there is room for.
    #[inline(always)]
    fn admit<M: ThreadMode>(&self, count: usize) -> Range<u64> {
        let limit = self.taken.load(Acquire) + self.depth;
        let next = |posted: u64| (posted + count as u64).min(limit.max(posted));
        let posted = if M::SHARED {
            let update = self
                .posted
                .fetch_update(Relaxed, Relaxed, |it| Some(next(it)));
            update.unwrap_or_else(|posted| posted)
        } else {
            let posted = self.posted.load(Relaxed);
            self.posted.store(next(posted), Relaxed);
            posted
        };
        posted + 1..next(posted) + 1
    }

    #[inline(always)]
    fn note_taken(&self, count: usize) {
        self.taken
            .store(self.taken.load(Relaxed) + count as u64, Release);
    }
}

impl<M: ThreadMode> Lane<M> {
    /// Posts an operation. Unless it would block, it completes exactly once, and any error in it
    /// comes back in that completion.
    ///
    /// In a forked child it always would block; [`Lane::run`] and the other calls name the cause.
    #[inline]
    pub fn post(&self, mut op: Op<'_>) -> Result<OpId, WouldBlock> {
        let Some(id) = self.admit(&op) else {
            return Err(WouldBlock {
                buffer: op.take_buffer(),
            });
        };
        self.launch(&mut op, id, false);
        Ok(id)
    }

    /// Posts operations from the front of `ops` until one would block, removes those, and appends
    /// their ids to `ids`. Returns how many there were.
    pub fn post_burst(&self, ops: &mut Vec<Op<'_>>, ids: &mut Vec<OpId>) -> usize {
        let count = ops.iter().take_while(|op| self.may_admit(op)).count();
        let admitted = self.admission.admit::<M>(count).map(OpId);
        let count = admitted.size_hint().0;
        ids.extend(admitted.clone());
        let burst = ops.iter_mut().zip(admitted);
        match (count > 0).then(|| self.state_for_post()).flatten() {
            Some(mut state) => {
                state.worker.begin_burst();
                for (op, id) in burst {
                    self.launch_in(&mut state, op, id, false);
                }
                state.worker.end_burst();
            }
            None => burst.for_each(|(op, id)| self.launch(op, id, false)),
        }
        ops.drain(..count);
        count
    }

    /// Posts an operation and waits for it. Other operations' completions stay for [`Lane::poll`].
    pub fn run(&self, op: Op<'_>) -> Result<Completion> {
        let completion = self.run_to_completion(op)?;
        completion.result.clone().map(|()| completion)
    }

    /// As [`Lane::run`], but an operation that was posted gives its completion even if it failed.
    #[doc(hidden)]
    pub fn run_to_completion(&self, mut op: Op<'_>) -> Result<Completion> {
        self.check_process()?;
        let timeout = op.timeout.unwrap_or(self.timeout());
        let id = self.admit(&op).or_else(|| {
            self.wait_for(timeout, |state| {
                state.turn(None);
                self.admit(&op)
            })
        });
        let id = id.ok_or_else(|| {
            let why =
                "the lane had no room for the operation before the deadline; take completions";
            Error::new(ErrorKind::TimedOut, why)
        })?;
        self.launch(&mut op, id, true);
        let take = |state: &mut State| {
            let position = state
                .worker
                .private
                .iter()
                .position(|completion| completion.id == id)?;
            self.admission.note_taken(1);
            state.worker.needs_wakeup = true;
            Some(state.worker.private.swap_remove(position))
        };
        // The operation's own deadline ends the wait.
        let completion = self.wait_for(Duration::MAX, |state| {
            take(state).or_else(|| {
                state.turn(None);
                take(state)
            })
        });
        Ok(completion.expect("a wait without a deadline ends with a result"))
    }

    /// Makes progress, and takes a completion if there is one.
    #[inline]
    pub fn poll(&self) -> Option<Completion> {
        self.check_process().ok()?;
        self.take_completion(&mut self.lock())
    }

    /// Makes progress, and appends all the completions that there are. Returns how many.
    pub fn poll_burst(&self, completions: &mut Vec<Completion>) -> usize {
        if self.birthplace.is_forked() {
            return 0;
        }
        let mut state = self.lock();
        state.turn(None);
        let count = state.worker.completions.len();
        if count > 0 && completions.is_empty() && completions.capacity() >= count {
            // The two buffers change places, so that no completion is moved.
            let spare = std::mem::take(completions).into();
            *completions = std::mem::replace(&mut state.worker.completions, spare).into();
        } else {
            completions.extend(state.worker.completions.drain(..));
        }
        self.admission.note_taken(count);
        state.worker.needs_wakeup |= M::SHARED && count > 0;
        count
    }

    /// Waits for a completion, for at most `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<Completion> {
        self.check_process().ok()?;
        self.wait_for(timeout, |state| self.take_completion(state))
    }

    /// Stops an operation, and says whether it was still in flight. It completes as ever: with
    /// [`ErrorKind::Cancelled`], or as it would have if that was too late. What a NIC already
    /// holds is waited for.
    pub fn cancel(&self, id: OpId) -> bool {
        if self.birthplace.is_forked() {
            return false;
        }
        let mut state = self.lock();
        state.read_events();
        let was_in_flight = state.worker.cancel(id);
        state.worker.leave_work();
        was_in_flight
    }

    #[inline(always)]
    fn take_completion(&self, state: &mut State) -> Option<Completion> {
        if state.worker.completions.is_empty() || state.credit == 0 {
            state.turn(None);
        }
        let completion = state.worker.completions.pop_front()?;
        state.credit -= 1;
        // Another thread may sleep until there is room for its operation.
        state.worker.needs_wakeup |= M::SHARED;
        self.admission.note_taken(1);
        Some(completion)
    }

    #[inline(always)]
    fn may_admit(&self, op: &Op<'_>) -> bool {
        let is_backed_up = |peer: &Peer| peer.resolved().backlog() >= MOST_WAITING;
        !op.recipient().is_some_and(is_backed_up) && !self.birthplace.is_forked()
    }

    #[inline(always)]
    fn admit(&self, op: &Op<'_>) -> Option<OpId> {
        let count = usize::from(self.may_admit(op));
        self.admission.admit::<M>(count).next().map(OpId)
    }

    #[inline(always)]
    fn state_for_post(&self) -> Option<super::guard::Guard<'_, M>> {
        let mut state = if M::SHARED {
            self.try_lock()?
        } else {
            self.lock()
        };
        state.read_events();
        Some(state)
    }

    /// An operation is large, so it stays where it is, and what must be kept is taken out of it.
    #[inline(always)]
    fn launch(&self, op: &mut Op<'_>, id: OpId, is_private: bool) {
        match self.state_for_post() {
            Some(mut state) => self.launch_in(&mut state, op, id, is_private),
            None => {
                let receipt = Receipt {
                    id,
                    context: op.context,
                    is_private,
                };
                self.leave(self.own(op, receipt, self.prepare(op)));
            }
        }
    }

    #[inline(never)]
    fn launch_in(&self, state: &mut State, op: &mut Op<'_>, id: OpId, is_private: bool) {
        let receipt = Receipt {
            id,
            context: op.context,
            is_private,
        };
        let marks = self.prepare(op);
        let outcome = match &marks {
            Err(refusal) => Some(Err(refusal.clone())),
            Ok(marks) if marks.is_empty() && state.worker.gated.is_empty() => {
                self.finish_at_once(state, op)
            }
            Ok(_) => None,
        };
        let Some(outcome) = outcome else {
            return state.worker.begin(self.own(op, receipt, marks));
        };
        let value = *outcome.as_ref().unwrap_or(&0);
        let completion = Completion::new(id, op.context, outcome.map(drop));
        state.worker.report(
            receipt,
            Completion {
                value,
                buffer: op.take_buffer(),
                ..completion
            },
        );
    }

    /// Checks an operation, and marks the GPU work that it must follow.
    #[inline(always)]
    fn prepare(&self, op: &Op<'_>) -> Result<Marks> {
        self.check(op)?;
        if op.follows_stream() {
            self.mark_streams(op)
        } else {
            Ok(Marks::new())
        }
    }

    /// Checks the region of a buffer that is not this client's live one. Another client's will do.
    #[cold]
    fn check_borrowed(&self, region: &Region) -> Result<()> {
        // First, so that a deregistration either finds this lane or is seen here.
        region.context().progress.add_user(&self.handle());
        if region.is_live() {
            Ok(())
        } else {
            Err(deregistered())
        }
    }

    /// Finds what is wrong with an operation as far as this end can tell.
    #[inline(always)]
    fn check(&self, op: &Op<'_>) -> Result<()> {
        let invalid = |why: &str| Err(Error::new(ErrorKind::InvalidInput, why));
        match (&op.what, op.notice) {
            (What::Copy { .. }, Some((_, data))) if data.len() > MAX_EAGER => {
                return invalid(&format!(
                    "a notification may have {MAX_EAGER} bytes, not {}",
                    data.len()
                ));
            }
            (What::Copy { .. }, _) | (_, None) => {}
            _ => return invalid("only a read or a write can have a notification"),
        }
        if let What::SendBuffer { buffer, .. } | What::Recv { buffer, .. } = &op.what
            && let Some((region, _)) = buffer.region()
            && !region.is_live_in(&self.session.context)
        {
            self.check_borrowed(region)?;
        }
        match &op.what {
            What::Send { peer, .. } | What::SendBuffer { peer, .. } | What::Flush { peer } => {
                self.check_peer(peer)
            }
            What::Recv { filter, .. } => filter.peer.map_or(Ok(()), |peer| self.check_peer(peer)),
            What::Copy {
                peer,
                direction,
                local,
                key,
                pieces,
            } => {
                let pieces = pieces.as_slice();
                if pieces.len() > MAX_PIECES {
                    return invalid(&format!(
                        "a page list may have {MAX_PIECES} pieces, not {}",
                        pieces.len()
                    ));
                }
                if !local.is_live_in(&self.session.context) {
                    return invalid("the local region is deregistered, or is another client's");
                }
                if let Some(piece) = pieces
                    .iter()
                    .find(|piece| !piece.fits(local.len() as u64, key.len))
                {
                    let (local, remote) = (local.len(), key.len);
                    let why = format!(
                        "{piece:?} does not fit regions of {local} bytes here and {remote} at the peer"
                    );
                    return Err(Error::new(ErrorKind::OutOfBounds, why));
                }
                if !key.rights.contains(direction.right()) {
                    return Err(ErrorKind::Denied.into());
                }
                self.check_peer(peer)
            }
            What::Atomic {
                peer, key, offset, ..
            } => match () {
                () if key.len < 8 || *offset > key.len - 8 => Err(ErrorKind::OutOfBounds.into()),
                () if offset % 8 != 0 => Err(ErrorKind::Misaligned.into()),
                () if !key.rights.contains(Rights::ATOMIC) => Err(ErrorKind::Denied.into()),
                () => self.check_peer(peer),
            },
            What::Nop => Ok(()),
        }
    }

    /// The fast path: a small send with room, or work on a mapped region that nothing waits before.
    #[inline(always)]
    fn finish_at_once(&self, state: &mut State, op: &Op<'_>) -> Option<Result<u64>> {
        let send = |peer: &Peer, tag, data: crate::View<'_>| {
            let way = peer.open_way(self.id).filter(|_| data.len() <= MAX_EAGER)?;
            way.send(M::SHARED, Class::Message, record::MESSAGE, tag, data)
                .then_some(Ok(0))
        };
        match &op.what {
            What::Send { peer, tag, data } => send(peer, *tag, *data),
            What::SendBuffer { peer, tag, buffer } => send(peer, *tag, buffer.view()?),
            _ => state.worker.finish_direct(op),
        }
    }

    /// Copies or holds all that an operation borrows.
    fn own(&self, op: &mut Op<'_>, receipt: Receipt, marks: Result<Marks>) -> Pending {
        let deadline = Moment::after(op.timeout.unwrap_or(self.timeout()));
        let marks = match marks {
            Ok(marks) => marks,
            Err(refusal) => {
                let mut payload = self.payloads.take(0);
                payload.refusal = Some(refusal);
                return Pending {
                    payload: Some(payload),
                    buffer: op.take_buffer(),
                    ..Pending::new(receipt, Kind::Refused, deadline, None)
                };
            }
        };
        let new = |kind, peer| Pending {
            marks,
            ..Pending::new(receipt, kind, deadline, peer)
        };
        let recipient = op.recipient().map(|peer| peer.resolved());
        recipient.inspect(|peer| peer.bar());
        match std::mem::replace(&mut op.what, What::Nop) {
            What::Send { tag, data, .. } => {
                let mut payload = self.payloads.take(data.len());
                data.append_to(&mut payload.bytes);
                Pending {
                    tag,
                    payload: Some(payload),
                    ..new(Kind::Send, recipient)
                }
            }
            What::SendBuffer { tag, buffer, .. } => Pending {
                tag,
                buffer: Some(buffer),
                ..new(Kind::Send, recipient)
            },
            What::Recv { filter, buffer } => Pending {
                tag: filter.tag,
                mask: filter.mask,
                buffer: Some(buffer),
                ..new(Kind::Recv, filter.peer)
            },
            What::Copy {
                peer,
                direction,
                local,
                key,
                pieces,
            } => {
                let notice_len = op.notice.map_or(0, |(_, data)| data.len());
                let mut payload = self
                    .payloads
                    .take(size_of_val(pieces.as_slice()) + notice_len);
                payload.pieces.extend_from_slice(pieces.as_slice());
                (payload.remote, payload.has_notice) = (key.id, op.notice.is_some());
                let tag = op.notice.map_or(0, |(tag, data)| {
                    data.append_to(&mut payload.bytes);
                    tag
                });
                Pending {
                    tag,
                    buffer: Some(local.into()),
                    payload: Some(payload),
                    ..new(Kind::Copy(direction), Some(peer))
                }
            }
            What::Atomic {
                peer,
                key,
                offset,
                atomic,
            } => {
                let mut payload = self.payloads.take(0);
                (payload.remote, payload.atomic) = (key.id, Some((offset, atomic)));
                Pending {
                    payload: Some(payload),
                    ..new(Kind::Atomic, Some(peer))
                }
            }
            What::Flush { peer } => new(Kind::Flush, Some(peer)),
            What::Nop => new(Kind::Nop, None),
        }
    }
}
