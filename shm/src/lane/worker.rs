//! The worker: a lane's links and operations, and how an operation enters and leaves it. It is all of
//! the lane's state but the incoming rings, so that a record can be acted on where it lies.

#![forbid(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::link::Link;
use super::pending::{Kind, Payloads, Pending, Receipt, Table, Token};
use crate::abi::address::Address;
use crate::abi::clock::Moment;
use crate::abi::duplex::Outlet;
use crate::abi::record;
use crate::abi::ring::{Burst, Class, Label};
use crate::session::Context;
use crate::{Completion, Error, Peer, Result, View};

/// The index of the ring from the core. A direct link's ring has the link's own index.
pub(super) const CORE: usize = 0;

pub(super) struct Worker {
    pub context: Arc<Context>,
    pub lane_id: u32,
    pub number: u32,
    /// Whether other threads write to the outgoing rings too.
    pub is_shared: bool,
    /// The submission ring, or why there is none.
    pub core: Result<Arc<Outlet>>,
    /// What has been submitted since [`Worker::begin_burst`], until its end.
    burst: Burst,
    is_bursting: bool,

    /// The entry at [`CORE`] stays empty.
    pub links: Vec<Option<Box<Link>>>,
    pub by_address: HashMap<Address, usize>,
    pub by_route: FxHashMap<u32, usize>,
    /// The links with work that waits.
    pub busy: Vec<usize>,
    /// The links with stored messages, in the order in which they are searched.
    pub stocked: VecDeque<usize>,

    pub table: Table,
    pub payloads: Arc<Payloads>,
    /// The receives that have not met a message, in order.
    pub receives: VecDeque<Token>,
    /// Nops that wait for room.
    pub nops: VecDeque<Token>,
    /// Nops that the core has. It answers them in order, so they need no place in the table.
    pub nops_with_core: VecDeque<Receipt>,
    /// Operations that the core must still be told to stop.
    pub cancels: VecDeque<Token>,
    /// A page list that the core has only a part of. No other may be started meanwhile.
    pub submitting: Option<Token>,
    pub pieces_with_core: usize,
    /// How much more one-sided work the core takes.
    pub room_with_core: usize,
    /// Whether staged work waits, whose end wakes nobody.
    pub is_staging: bool,
    /// Holds a part of a message on its way from a GPU to a ring.
    pub scratch: Vec<u8>,

    pub completions: VecDeque<Completion>,
    /// The completions that blocking calls wait for.
    pub private: Vec<Completion>,
    /// No deadline, redial or report of a full store is due before this.
    pub alarm: Moment,
    /// Whether anything has happened that a sleeping thread might wait for.
    pub needs_wakeup: bool,
}

impl Worker {
    pub fn new(
        context: Arc<Context>,
        lane_id: u32,
        is_shared: bool,
        payloads: Arc<Payloads>,
    ) -> Self {
        Self {
            context,
            lane_id,
            number: 0,
            is_shared,
            core: Err(crate::ErrorKind::EngineLost.into()),
            burst: Burst::default(),
            is_bursting: false,
            links: vec![None],
            by_address: HashMap::new(),
            by_route: FxHashMap::default(),
            busy: Vec::new(),
            stocked: VecDeque::new(),
            table: Table::default(),
            payloads,
            receives: VecDeque::new(),
            nops: VecDeque::new(),
            nops_with_core: VecDeque::new(),
            cancels: VecDeque::new(),
            submitting: None,
            pieces_with_core: 0,
            room_with_core: 0,
            is_staging: false,
            scratch: Vec::new(),
            completions: VecDeque::new(),
            private: Vec::new(),
            alarm: Moment::NEVER,
            needs_wakeup: false,
        }
    }

    #[inline(always)]
    pub fn link(&mut self, index: usize) -> &mut Link {
        self.links[index]
            .as_mut()
            .expect("an index in use names a link")
    }

    /// The index of a peer's link, which a lost peer may no longer have.
    #[inline(always)]
    pub fn index_of(&self, peer: &Peer) -> Option<usize> {
        let peer = peer.resolved();
        let link = self.links.get(peer.link())?.as_ref()?;
        link.peer.is(peer).then_some(peer.link())
    }

    pub fn make_busy(&mut self, index: usize) {
        if !std::mem::replace(&mut self.link(index).is_busy, true) {
            self.busy.push(index);
        }
    }

    #[inline]
    pub fn set_alarm(&mut self, moment: Moment) {
        self.alarm = self.alarm.min(moment);
    }

    /// Takes an operation in, and gets it as far as it can go now.
    pub fn begin(&mut self, mut pending: Pending) {
        // A send that was left for this thread may have barred what has become an alias since.
        if pending.bars_sends()
            && let Some(alias) = pending.peer.take_if(|peer| !peer.is(peer.resolved()))
        {
            pending.peer.insert(alias.resolved().clone()).bar();
            alias.unbar();
        }
        self.needs_wakeup = true;
        self.set_alarm(pending.deadline);
        let kind = pending.kind;
        let peer = pending.peer.as_ref();
        let (index, loss) = (
            peer.and_then(|peer| self.index_of(peer)),
            peer.and_then(Peer::loss).cloned(),
        );
        let token = self.table.insert(pending);
        match (kind, index, loss) {
            (Kind::Recv, index, loss) => self.begin_receive(token, index, loss),
            (Kind::Refused, ..) => {
                let refusal = self
                    .table
                    .get(token)
                    .payload
                    .as_mut()
                    .and_then(|payload| payload.refusal.take());
                self.complete(token, refusal.map_or(Ok(()), Err));
            }
            (_, _, Some(loss)) => self.complete(token, Err(loss)),
            (Kind::Send, Some(index), _) => {
                self.link(index).sends.push_back(token);
                self.advance(index);
            }
            (_, Some(index), _) => {
                self.link(index).transfers.push_back(token);
                self.advance(index);
            }
            (_, None, _) => {
                self.nops.push_back(token);
                self.submit_loose();
            }
        }
    }

    /// Moves a link's waiting work on, and keeps the link on the busy list if some remains.
    /// Returns whether any moved.
    pub fn advance(&mut self, index: usize) -> bool {
        let mut moved = false;
        if self.link(index).is_live() {
            moved = self.send_waiting(index) | self.start_transfers(index);
        }
        let link = self.link(index);
        if !link.replies.is_empty() || link.queues().iter().any(|queue| !queue.is_empty()) {
            self.dial(index);
            self.make_busy(index);
        }
        moved
    }

    /// Gives the core a record that draws on no window, and says whether there was room.
    #[inline(always)]
    pub fn submit(&mut self, kind: u8, route: u32, word: u64, payload: View<'_>) -> bool {
        self.submit_parts(Label { kind, route, word }, payload, (&[]).into())
    }

    #[inline(always)]
    pub fn submit_parts(&mut self, label: Label, head: View<'_>, tail: View<'_>) -> bool {
        let Ok(core) = &self.core else { return false };
        let len = head.len() + tail.len();
        let slot = match self.is_shared {
            true => core.ring().reserve::<true>(Class::Control, len),
            false => core.ring().reserve::<false>(Class::Control, len),
        };
        let Some(slot) = slot else { return false };
        if len > 0 {
            slot.payload().write(0, head);
            slot.payload().write(head.len(), tail);
        }
        if self.is_bursting {
            core.ring().publish_in(&mut self.burst, slot, label);
        } else {
            slot.publish(label);
            core.wake();
        }
        true
    }

    /// Keeps what is submitted from the core until [`Worker::end_burst`].
    pub fn begin_burst(&mut self) {
        self.is_bursting = true;
    }

    pub fn end_burst(&mut self) {
        self.is_bursting = false;
        if let Ok(core) = &self.core
            && !self.burst.is_empty()
        {
            core.ring().end(&mut self.burst);
            core.wake();
        }
    }

    /// Says whether there was room.
    #[inline(always)]
    pub fn submit_nop(&mut self, receipt: Receipt) -> bool {
        let has_room = self.submit(record::NOP, 0, 0, (&[]).into());
        if has_room {
            self.nops_with_core.push_back(receipt);
            self.needs_wakeup = true;
        }
        has_room
    }

    /// Ends up to `count` of the nops that the core has, oldest first.
    pub fn end_nops(&mut self, count: usize, result: impl Fn() -> Result<()>) {
        let end = |receipt: &Receipt| Completion::new(receipt.id, receipt.context, result());
        let nops = &mut self.nops_with_core;
        let count = count.min(nops.len());
        if count > 1 && !nops.range(..count).any(|receipt| receipt.is_private) {
            // With a known length, each is built where it will lie.
            self.completions.extend(nops.range(..count).map(end));
            nops.drain(..count);
            self.needs_wakeup = true;
        } else {
            for _ in 0..count {
                if let Some(receipt) = self.nops_with_core.pop_front() {
                    self.report(receipt, end(&receipt));
                }
            }
        }
    }

    /// Ends an operation that is in no queue.
    #[inline]
    pub fn complete(&mut self, token: Token, result: Result<()>) {
        self.complete_with(token, result, 0);
    }

    pub fn complete_with(&mut self, token: Token, result: Result<(), Error>, value: u64) {
        let pending = self.table.remove(token);
        if let Some(peer) = pending.peer.as_ref().filter(|_| pending.bars_sends()) {
            peer.unbar();
        }
        if result.is_err() {
            pending.peer.as_ref().and_then(Peer::report_loss);
        }
        if let Some(payload) = pending.payload {
            self.payloads.give(payload);
        }
        let completion = Completion {
            id: pending.receipt.id,
            context: pending.receipt.context,
            result,
            peer: pending.peer.filter(|_| pending.is_matched),
            tag: if pending.is_matched { pending.tag } else { 0 },
            len: pending.len,
            value,
            buffer: pending
                .buffer
                .filter(|_| !matches!(pending.kind, Kind::Copy(_))),
        };
        self.report(pending.receipt, completion);
    }

    #[inline(always)]
    pub fn report(&mut self, receipt: Receipt, completion: Completion) {
        self.needs_wakeup = true;
        if receipt.is_private {
            self.private.push(completion);
        } else {
            self.completions.push_back(completion);
        }
    }
}
