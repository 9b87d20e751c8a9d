//! Posting operations and taking their completions.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::gate::Marks;
use super::pending::{Kind, Pending, Receipt};
use super::submitting::Target;
use super::{Lane, State};
use crate::abi::clock::Moment;
use crate::abi::memory::Direction;
use crate::abi::record::{self, MAX_DEPTH, MAX_EAGER, PIECES_A_RECORD};
use crate::abi::ring::Class;
use crate::op::{Pieces, What};
use crate::{
    Completion, Error, ErrorKind, Op, OpId, Part, Peer, Piece, Result, ThreadMode, WouldBlock,
};

impl<M: ThreadMode> Lane<M> {
    /// Posts an operation. Unless it would block, it completes exactly once, and any error in it
    /// comes back in that completion.
    ///
    /// In a forked child it always would block; [`Lane::run`] and the other calls name the cause.
    #[inline]
    pub fn post(&self, mut op: Op<'_>) -> Result<OpId, WouldBlock> {
        let Some(id) = self.admit(&op) else {
            self.note_refusal(&op);
            return Err(WouldBlock {
                buffer: op.take_buffer(),
            });
        };
        self.launch(&mut op, id, false);
        Ok(id)
    }

    /// Posts an operation that would block, to wait its turn in the lane's queues. The caller
    /// bounds their bytes. It still would block if the lane has the most that any depth allows.
    #[doc(hidden)]
    pub fn post_beyond_depth(&self, mut op: Op<'_>) -> Result<OpId, WouldBlock> {
        let count = usize::from(!self.birthplace.is_forked());
        let mut admitted = self.admission.admit_within::<M>(MAX_DEPTH as u64, count);
        let id = admitted.next().map(OpId).ok_or_else(|| WouldBlock {
            buffer: op.take_buffer(),
        })?;
        // Never left with another thread, whose queue has room only for the depth.
        let mut state = self.lock();
        state.read_events();
        self.launch_in(&mut state, &mut op, id, false);
        Ok(id)
    }

    /// Posts operations from the front of `ops` until one would block, removes those, and appends
    /// their ids to `ids`. Returns how many there were.
    ///
    /// Neighbouring reads or writes of up to 4 KiB between one pair of regions go fastest.
    pub fn post_burst(&self, ops: &mut Vec<Op<'_>>, ids: &mut Vec<OpId>) -> usize {
        let count = ops.iter().take_while(|op| self.may_admit(op)).count();
        let admitted = self.admission.admit::<M>(count);
        let (first, count) = (admitted.start, admitted.size_hint().0);
        ids.extend(admitted.map(OpId));
        ops.get(count).inspect(|op| self.note_refusal(op));
        let id = |position: usize| OpId(first + position as u64);
        match (count > 0).then(|| self.state_for_post()).flatten() {
            Some(mut state) => {
                state.worker.begin_burst();
                let mut done = 0;
                while done < count {
                    let batch = self.launch_batch(&mut state, &ops[done..count], id(done));
                    if batch == 0 {
                        self.launch_in(&mut state, &mut ops[done], id(done), false);
                    }
                    done += batch.max(1);
                }
                state.worker.end_burst();
            }
            None => {
                (0..count).for_each(|position| self.launch(&mut ops[position], id(position), false))
            }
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

    /// A read or a write of one pair of regions that is in order, and has nothing to wait for or to
    /// say afterwards.
    #[inline(always)]
    fn plain_copy<'a>(&self, state: &State, op: &'a Op<'_>) -> Option<(Target<'a>, &'a [Piece])> {
        let What::Copy {
            peer,
            direction,
            local,
            key,
            ref pieces,
        } = op.what
        else {
            return None;
        };
        let (target, pieces) = (
            Target {
                peer,
                direction,
                local,
                key,
            },
            pieces.as_slice(),
        );
        let is_plain = op.notice.is_none() && state.worker.gated.is_empty() && !op.follows_stream();
        (is_plain && self.allows_copy(target, pieces)).then_some((target, pieces))
    }

    #[inline(always)]
    fn deadline(&self, op: &Op<'_>) -> Moment {
        Moment::after(op.timeout.unwrap_or(self.timeout()))
    }

    fn launch_batch(&self, state: &mut State, ops: &[Op<'_>], id: OpId) -> usize {
        let is_routed = matches!(ops[0].what, What::Copy { peer, .. } if !peer.is_direct());
        let target = is_routed.then(|| self.plain_copy(state, &ops[0])).flatten();
        target.map_or(0, |(target, _)| {
            state
                .worker
                .submit_batch(ops, target, id, || self.deadline(&ops[0]))
        })
    }

    #[inline(always)]
    fn launch_in(&self, state: &mut State, op: &mut Op<'_>, id: OpId, is_private: bool) {
        let receipt = Receipt {
            id,
            context: op.context,
            is_private,
        };
        if !matches!(op.what, What::Copy { .. }) || !self.launch_copy(state, op, receipt) {
            self.launch_other(state, op, receipt);
        }
    }

    /// Carries out a plain copy, or submits it, and says whether it could.
    #[inline(never)]
    fn launch_copy(&self, state: &mut State, op: &Op<'_>, receipt: Receipt) -> bool {
        // Compiled twice, so that one piece needs no loops.
        match op.what {
            What::Copy {
                pieces: Pieces::One(_),
                ..
            } => self.launch_plain(state, op, receipt),
            What::Copy {
                pieces: Pieces::List(list),
                ..
            } if list.len() <= PIECES_A_RECORD => self.launch_list(state, op, receipt),
            _ => false,
        }
    }

    #[inline(never)]
    fn launch_list(&self, state: &mut State, op: &Op<'_>, receipt: Receipt) -> bool {
        self.launch_plain(state, op, receipt)
    }

    #[inline(always)]
    fn launch_plain(&self, state: &mut State, op: &Op<'_>, receipt: Receipt) -> bool {
        let Some((target, pieces)) = self.plain_copy(state, op) else {
            return false;
        };
        let worker = &mut state.worker;
        if let Some(result) = worker.copy_at_once(target, pieces) {
            worker.report(
                receipt,
                Completion::new(receipt.id, receipt.context, result),
            );
            return true;
        }
        let Some(way) = worker.clear_route(target.peer, pieces.len()) else {
            return false;
        };
        let terms = (receipt, self.deadline(op));
        worker
            .submit_at_once(way, target, pieces, 1, terms)
            .is_some()
    }

    #[inline(never)]
    fn launch_other(&self, state: &mut State, op: &mut Op<'_>, receipt: Receipt) {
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
        let completion = Completion::new(receipt.id, op.context, outcome.map(drop));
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

    /// Carries out a small send with room, or an atomic on a mapped region that nothing waits before.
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
            &What::Atomic {
                peer,
                key,
                offset,
                atomic,
            } => state
                .worker
                .apply_at_once(peer, key, offset, atomic)
                .map(Ok),
            _ => None,
        }
    }

    /// Copies or holds all that an operation borrows.
    fn own(&self, op: &mut Op<'_>, receipt: Receipt, marks: Result<Marks>) -> Pending {
        let deadline = self.deadline(op);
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
        let copy = |direction: Direction, parts: &[Part<'_>]| {
            let notice_len = op.notice.map_or(0, |(_, data)| data.len());
            let mut payload = self
                .payloads
                .take(parts[0].pages.len() * size_of::<Piece>() + notice_len);
            payload.keep_parts(parts);
            payload.has_notice = op.notice.is_some();
            op.notice
                .inspect(|(_, data)| data.append_to(&mut payload.bytes));
            (
                Kind::Copy(direction),
                op.notice.map_or(0, |it| it.0),
                Some(payload),
            )
        };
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
            What::Discard { filter } => Pending {
                tag: filter.tag,
                mask: filter.mask,
                ..new(Kind::Recv, filter.peer)
            },
            What::Claimed { claim, buffer } => {
                claim.is_used.store(true, Relaxed);
                Pending {
                    is_claimed: true,
                    arrival: claim.arrival,
                    buffer,
                    ..new(Kind::Recv, Some(&claim.peer))
                }
            }
            What::Copy {
                peer,
                direction,
                local,
                key,
                pieces,
            } => {
                let (kind, tag, payload) =
                    copy(direction, &[Part::new(local, key, pieces.as_slice())]);
                Pending {
                    tag,
                    payload,
                    ..new(kind, Some(peer))
                }
            }
            What::Copies {
                peer,
                direction,
                parts,
            } => {
                let (kind, tag, payload) = copy(direction, parts);
                Pending {
                    tag,
                    payload,
                    ..new(kind, Some(peer))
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
