//! Batches: short reads or writes that follow each other in a burst, between one pair of regions,
//! and cross the core as one page list. Each still has its own id and completion. If one is
//! cancelled, or may be the cause of a failure, the others go again by themselves.

#![forbid(unsafe_code)]

use super::pending::{Leg, Pending, Receipt, Token};
use super::submitting::Target;
use super::worker::Worker;
use crate::abi::clock::Moment;
use crate::op::{Pieces, What};
use crate::{Completion, Error, ErrorKind, Op, OpId, Piece, Result};

/// One for each bit of the mask of those that are cancelled.
const MOST_OPERATIONS: usize = u64::BITS as usize;
/// A longer piece has its own completion sooner by itself, and gains little here.
const LONGEST: u64 = 4 << 10;

/// The piece of `op`, if that can join a batch with `first`, which has been checked.
#[inline(always)]
fn piece_beside<'a>(first: &Op<'_>, target: &Target<'_>, op: &'a Op<'_>) -> Option<&'a Piece> {
    let What::Copy {
        peer,
        direction,
        local,
        key,
        pieces: Pieces::One([piece]),
    } = &op.what
    else {
        return None;
    };
    let is_alike = *direction == target.direction
        && (std::ptr::eq(*peer, target.peer) || peer.is(target.peer))
        && (std::ptr::eq(*local, target.local) || local.key() == target.local.key())
        && (std::ptr::eq(*key, target.key) || *key == target.key)
        && op.notice.is_none()
        && op.timeout == first.timeout
        && op.stream == first.stream;
    (is_alike && piece.len <= LONGEST).then_some(piece)
}

/// How many of `ops` make a batch. By itself, the loop keeps all that it needs in registers.
#[inline(never)]
fn batch_len(ops: &[Op<'_>], target: &Target<'_>) -> usize {
    let (local_len, remote_len) = (target.local.len() as u64, target.key.len);
    let joins = |op: &&Op<'_>| {
        piece_beside(&ops[0], target, op).is_some_and(|it| it.fits(local_len, remote_len))
    };
    ops.iter().take(MOST_OPERATIONS).take_while(joins).count()
}

impl Worker {
    /// Submits the operations at the front of `ops` as a batch, and says how many; 0 if they make none.
    /// The first has the id `id`, goes to `target`, and has passed its checks.
    #[inline(always)]
    pub fn submit_batch(
        &mut self,
        ops: &[Op<'_>],
        target: Target<'_>,
        id: OpId,
        deadline: impl FnOnce() -> Moment,
    ) -> usize {
        let count = batch_len(ops, &target);
        let Some(way) = self.clear_route(target.peer, count).filter(|_| count > 1) else {
            return 0;
        };
        let mut payload = self.payloads.take(count * size_of::<(Piece, u64)>());
        payload
            .pieces
            .extend(ops[..count].iter().map(|op| match op.what {
                What::Copy {
                    pieces: Pieces::One([piece]),
                    ..
                } => piece,
                _ => unreachable!("only copies of one piece join a batch"),
            }));
        payload
            .contexts
            .extend(ops[..count].iter().map(|op| op.context));
        payload.remote = target.key.id;
        let receipt = Receipt {
            id,
            context: 0,
            is_private: false,
        };
        let terms = (receipt, deadline());
        let Some(token) = self.submit_at_once(way, target, &payload.pieces, count, terms) else {
            self.payloads.give(Some(payload));
            return 0;
        };
        self.table.get(token).payload = Some(payload);
        count
    }

    pub fn report_batch(&mut self, batch: &Pending, result: &Result<()>) {
        let members = (batch.receipt.id.0..).map(OpId).zip(batch.batch());
        match result {
            Ok(()) => self
                .completions
                .extend(members.map(|(id, &context)| Completion::new(id, context, Ok(())))),
            Err(_) => self
                .completions
                .extend(members.map(|(id, &context)| Completion::new(id, context, result.clone()))),
        }
        self.needs_wakeup = true;
    }

    pub fn cancel_in_batch(&mut self, token: Token, id: OpId) {
        let batch = self.table.get(token);
        let payload = batch.payload.as_mut().expect("a batch has a payload");
        let is_first = payload.cancelled == 0;
        payload.cancelled |= 1 << (id.0 - batch.receipt.id.0);
        if is_first {
            self.cancel_with_core(0, token);
        }
    }

    /// Ends the cancelled operations of a batch that has failed, and queues the others by themselves.
    pub fn break_batch(&mut self, token: Token, index: usize, started: bool) {
        let mut batch = self.table.remove(token);
        // Its first operation may get its very token.
        self.table.forget_completed();
        self.cancels.retain(|&(_, other)| other != token);
        let members = batch.payload.take().expect("a batch has a payload");
        let local = batch.regions().next().expect("a copy has a region");
        // Ahead of any flush, but behind a page list that the core has a part of.
        let head = self.link(index).transfers.front().copied();
        let mut position = usize::from(head.is_some() && head == self.submitting);
        for (number, (&piece, &context)) in members.pieces.iter().zip(&members.contexts).enumerate()
        {
            let id = OpId(batch.receipt.id.0 + number as u64);
            let receipt = Receipt {
                id,
                context,
                is_private: false,
            };
            if members.cancelled >> number & 1 != 0 {
                let error = Error::from(ErrorKind::Cancelled).started(started);
                self.report(receipt, Completion::new(id, context, Err(error)));
                continue;
            }
            let mut payload = self.payloads.take(size_of::<Piece>());
            payload.pieces.push(piece);
            payload.legs.push(Leg {
                crossing: None,
                local: local.into(),
                remote: members.remote,
                pieces: 0..1,
                is_done: false,
            });

            let token = self.table.insert(Pending {
                has_effect: started,
                payload: Some(payload),
                ..Pending::new(receipt, batch.kind, batch.deadline, batch.peer.as_ref())
            });
            self.link(index).transfers.insert(position, token);
            position += 1;
        }
        self.payloads.give(Some(members));
        self.make_busy(index);
    }
}
