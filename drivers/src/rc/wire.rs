//! A wire: a stream of bytes carried by sends between slots of registered memory.
//!
//! Every send spends a credit, which stands for one posted receive at the other end, and returns
//! in its immediate the credits of the receives that have been replaced. When half of them are owed
//! and there is no data to carry them, an empty send does, and the last two are kept for that.
//!
//! A wire's own slots are short. Once a send has filled one, the receiver replaces its receives
//! with long slots from the NIC's [`Pool`], and each credit says which kind it stands for. A receive
//! cannot be withdrawn, so an idle receiver asks the other end to use them up with empty sends.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::endpoint::Place;
use super::pool::{self, LONG_SLOT, Loan, Pool};
use super::queues::{Port, Queues};
use crate::protocol::{Link, LinkError, Span, Spans, Wire};
use crate::rdma::{
    Backend, Buffer, CompletionQueue, Depths, Event, Fault, Local, Lookups, Payload, QueuePair,
    RemoteAccess, Request, SetupError, Signal, Ticket,
};

const SHORT_SLOT: usize = 2 << 10;
const RECEIVES: u32 = 32;
/// The credits that only a return of credits may spend. Each of the two returns half of all, so
/// the other end can then answer.
const RESERVE: u32 = 2;
/// Most sends are inline or long, and take none of these.
const SHORT_SENDS: usize = 16;
const SEND_DEPTH: u16 = 64;

/// A queue of credits, oldest in the lowest bit: 1 for a long slot, 0 for a short one.
#[derive(Default)]
struct Credits {
    bits: u64,
    len: u32,
}

impl Credits {
    #[inline]
    fn push(&mut self, bits: u64, len: u32) {
        self.bits |= bits << self.len;
        self.len += len;
    }

    #[inline]
    fn pop(&mut self, len: u32) -> u64 {
        let bits = self.bits & ((1 << len) - 1);
        (self.bits, self.len) = (self.bits >> len, self.len - len);
        bits
    }

    /// Takes as many as fit in an immediate, below a 1 that marks their end.
    #[inline]
    fn pop_immediate(&mut self) -> u32 {
        let len = self.len.min(u32::BITS - 1);
        self.pop(len) as u32 | 1 << len
    }

    #[inline]
    fn push_immediate(&mut self, immediate: u32) -> Result<(), Fault> {
        let len = immediate.checked_ilog2();
        let len = (len.filter(|len| self.len + len <= RECEIVES)).ok_or(Fault::PeerMisbehaved)?;
        self.push((immediate ^ 1 << len).into(), len);
        Ok(())
    }
}

/// A receive: one of the wire's own slots, and the long one that stands in for it, if any.
struct Receive {
    slot: usize,
    loan: Option<Loan>,
    /// Where the NIC may write; after that, what it wrote and is yet to be read.
    bytes: Span,
}

pub(super) struct RcWire<B: Backend> {
    // Declared first, so that the NIC has stopped before any slot goes.
    queues: Queues<B>,
    /// The receive slots, and then the send slots.
    slots: Buffer,
    pool: Option<Arc<Pool>>,
    loans: usize,
    /// The receives that the NIC holds, in the order in which it fills them.
    posted: VecDeque<Receive>,
    arrived: VecDeque<Receive>,
    wants_long_slots: bool,
    /// The sends whose slots the NIC may still read, oldest first.
    sending: VecDeque<(Ticket, Option<Loan>)>,
    short_sends: usize,
    next_short_send: usize,
    credits: Credits,
    owed: Credits,
    /// How many more sends the other end wants, to get its long slots back.
    padding: u32,
}

impl<B: Backend> RcWire<B> {
    pub fn new(backend: &B, port: &Port) -> Result<Self, SetupError> {
        let has_depth = port.facts.limits.max_queue_depth >= RECEIVES;
        port.require(has_depth, "its queues are too short")?;
        let len = (RECEIVES as usize + SHORT_SENDS) * SHORT_SLOT;
        let slots = Buffer::new(&port.nic.device, len, RemoteAccess::NONE)?;
        let depths = Depths {
            send: SEND_DEPTH,
            receive: RECEIVES as u16,
        };
        let mut wire = Self {
            queues: Queues::new(backend, port, depths)?,
            slots,
            pool: port.nic.pool(),
            loans: 0,
            posted: VecDeque::with_capacity(RECEIVES as usize),
            arrived: VecDeque::with_capacity(RECEIVES as usize),
            wants_long_slots: false,
            sending: VecDeque::with_capacity(SEND_DEPTH.into()),
            short_sends: 0,
            next_short_send: 0,
            credits: Credits::default(),
            owed: Credits::default(),
            padding: 0,
        };
        (0..RECEIVES as usize).for_each(|slot| wire.post_receive(slot, None));
        // Both ends start with a credit for each of the other's short slots.
        wire.credits = std::mem::take(&mut wire.owed);
        wire.ring_receives();
        Ok(wire)
    }

    pub fn place(&self) -> Place {
        self.queues.place()
    }

    pub fn connect(&mut self, remote: &Place, patience: Duration) -> Result<(), SetupError> {
        self.queues.connect(Lookups::Two, remote, patience)
    }

    fn borrow(&mut self) -> Option<Loan> {
        let loan = self.pool.as_ref()?.lend(self.loans)?;
        self.loans += 1;
        Some(loan)
    }

    #[inline]
    fn memory(&self, slot: usize, loan: Option<&Loan>) -> (Span, Local) {
        loan.map_or_else(|| pool::slot(&self.slots, slot, SHORT_SLOT), Loan::memory)
    }

    /// Replaces a receive that has nothing unread. Its loan goes back first, for others' sake.
    #[inline]
    fn post_receive(&mut self, slot: usize, old: Option<Loan>) {
        self.loans -= usize::from(old.is_some());
        drop(old);
        let loan = self.wants_long_slots.then(|| self.borrow()).flatten();
        let (bytes, local) = self.memory(slot, loan.as_ref());
        // SAFETY: the queue holds a receive for each slot at once, and the memory is unused.
        unsafe { self.queues.pair.post_receive(local) };
        self.owed.push(loan.is_some().into(), 1);
        self.posted.push_back(Receive { slot, loan, bytes });
    }

    fn ring_receives(&mut self) {
        let outcome = self.queues.pair.ring_receives();
        self.queues.note(outcome);
    }

    fn ring(&mut self, signal: Signal) {
        let outcome = self.queues.pair.ring(signal);
        self.queues.note(outcome);
    }

    /// Takes every completion, and says whether there was one.
    #[inline]
    fn take_completions(&mut self) -> bool {
        let mut any = false;
        while let Some(completion) = self.queues.completions.poll() {
            let outcome = self.complete(completion.event);
            self.queues.note(outcome);
            any = true;
        }
        any
    }

    fn complete(&mut self, event: Event) -> Result<(), Fault> {
        match event {
            Event::Done(ticket) => {
                self.queues.retire(ticket);
                while let Some((send, loan)) = self.sending.front()
                    && send.is_at_or_before(ticket)
                {
                    match loan {
                        Some(_) => self.loans -= 1,
                        None => self.short_sends -= 1,
                    }
                    self.sending.pop_front();
                }
            }
            // Nothing is accepted after a fault, for the stream would have a gap.
            Event::Received { len, immediate } if self.queues.fault.is_none() => {
                match immediate {
                    Some(returned) => self.credits.push_immediate(returned)?,
                    None => self.padding = RECEIVES,
                }
                let mut receive = self.posted.pop_front().ok_or(Fault::PeerMisbehaved)?;
                if len == 0 {
                    self.post_receive(receive.slot, receive.loan);
                } else {
                    self.wants_long_slots |= len as usize >= SHORT_SLOT;
                    receive.bytes = receive.bytes.part(0, len as usize);
                    self.arrived.push_back(receive);
                }
            }
            Event::Received { .. } | Event::Written { .. } => return Err(Fault::PeerMisbehaved),
            Event::Failed(_, fault) | Event::ReceiveFailed(fault) => return Err(fault),
        }
        Ok(())
    }

    /// Posts a send that spends a credit, and returns those that are owed.
    ///
    /// # Safety
    /// As for [`QueuePair::post`].
    #[inline(always)]
    unsafe fn send(&mut self, payload: Payload<'_>) -> Ticket {
        self.credits.pop(1);
        self.padding = self.padding.saturating_sub(1);
        let immediate = Some(self.owed.pop_immediate());
        // SAFETY: passed on to the caller.
        unsafe { self.queues.post(Request::Send { payload, immediate }) }
    }

    /// Each of these comes back with a completion, so a sleeping core is woken for it.
    #[inline]
    fn can_send(&self) -> bool {
        self.credits.len > RESERVE
            && self.short_sends < SHORT_SENDS
            && self.queues.pair.inline_room() > 0
    }

    fn send_empties(&mut self) {
        while self.queues.pair.room() > 0
            && (self.owed.len >= RECEIVES / 2 && self.credits.len > 0
                || self.padding > 0 && self.credits.len > RESERVE)
        {
            // SAFETY: there is room, and the request names no memory.
            unsafe { self.send(Payload::EMPTY) };
        }
        self.ring(Signal::Lazily);
    }
}

impl<B: Backend> Link for RcWire<B> {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.queues.completions.descriptor()
    }

    fn arm(&mut self) -> Result<(), LinkError> {
        self.queues.arm();
        if self.arrived.is_empty() {
            self.queues.health()
        } else {
            Ok(())
        }
    }

    fn check(&mut self, period: Duration) -> Result<bool, LinkError> {
        // Most sends ask for no completion, so an empty write asks for them. A full queue has asked.
        if self.queues.silence_begins() && self.queues.pair.room() > 0 {
            // SAFETY: there is room, and the request names no memory.
            unsafe { self.queues.post(Request::EMPTY_WRITE) };
            self.ring(Signal::Now);
        }
        self.queues.check(period)
    }
}

impl<B: Backend> Wire for RcWire<B> {
    fn polls_memory(&self) -> bool {
        true
    }

    unsafe fn transmit(&mut self, from: &[Span]) -> Result<usize, LinkError> {
        let offered: usize = from.iter().map(|span| span.len).sum();
        let (mut source, mut taken, mut signal) = (Spans::new(from), 0, Signal::Lazily);
        while taken < offered && self.can_send() {
            let is_long = offered - taken > SHORT_SLOT && self.credits.bits & 1 == 1;
            let loan = is_long.then(|| self.borrow()).flatten();
            let slot = RECEIVES as usize + self.next_short_send;
            let (bytes, mut local) = self.memory(slot, loan.as_ref());
            let mut len = 0;
            while let Some(part) = source.next(bytes.len - len) {
                // SAFETY: the caller answers for the source; the slot is free and has the room.
                unsafe { ptr::copy_nonoverlapping(part.start, bytes.start.add(len), part.len) };
                len += part.len;
            }
            taken += len;
            if len <= self.queues.pair.max_inline() {
                // SAFETY: there is room, and the bytes were just written and are ours alone.
                unsafe { self.send(Payload::Inline(bytes.part(0, len).view().as_slice())) };
                continue;
            }
            local.len = len as u32;
            // SAFETY: there is room, and `sending` holds the slot until the send completes.
            let ticket = unsafe { self.send(Payload::Registered(local)) };
            if loan.is_none() {
                self.short_sends += 1;
                self.next_short_send = (self.next_short_send + 1) % SHORT_SENDS;
            }
            self.sending.push_back((ticket, loan));
            signal = Signal::Now;
            // The NIC need not wait while the next is copied.
            if len == LONG_SLOT {
                self.ring(signal);
            }
        }
        self.ring(signal);
        self.queues.health()?;
        Ok(taken)
    }

    unsafe fn receive(&mut self, into: &[Span]) -> Result<usize, LinkError> {
        let news = self.take_completions();
        let (mut target, mut got) = (Spans::new(into), 0);
        while let Some(Receive { bytes, .. }) = self.arrived.front_mut()
            && let Some(part) = target.next(bytes.len)
        {
            // SAFETY: the caller answers for the target, and the NIC has finished with the slot.
            unsafe { ptr::copy_nonoverlapping(bytes.start, part.start, part.len) };
            got += part.len;
            *bytes = bytes.skip(part.len);
            if bytes.len == 0
                && let Some(read) = self.arrived.pop_front()
            {
                self.post_receive(read.slot, read.loan);
            }
        }
        if news || got != 0 {
            self.ring_receives();
            self.send_empties();
        }
        // What arrived before a failure is delivered first.
        if got == 0 && self.arrived.is_empty() {
            self.queues.health()?;
        }
        Ok(got)
    }

    fn trim(&mut self) {
        self.wants_long_slots = false;
        if self.posted.iter().any(|receive| receive.loan.is_some()) && self.can_send() {
            self.credits.pop(1);
            let (payload, immediate) = (Payload::EMPTY, None);
            // SAFETY: there is room, and the request names no memory.
            unsafe { self.queues.post(Request::Send { payload, immediate }) };
            self.ring(Signal::Lazily);
        }
    }
}
