//! A wire: a stream of bytes carried by sends between fixed slots of registered memory.
//!
//! A send with data spends a credit, which stands for one posted receive at the other end. Every
//! send's immediate returns the credits of the slots emptied since the last. When half of them
//! are owed and there is no data to carry them, an empty send does. That one spends no credit:
//! only two can be unread at once, because each returns half of all credits and they are not
//! spent again until it has been read and its receive replaced. So two spare receives are enough
//! for a NIC never to find its receiver unready.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::time::Duration;

use super::endpoint::WireEndpoint;
use super::queues::{Port, Queues};
use crate::protocol::{Link, LinkError, Span, Spans, Wire};
use crate::rdma::{
    Backend, Buffer, CompletionQueue, Depths, Event, Fault, Lookups, Payload, QueuePair,
    RemoteAccess, Request, SetupError, Signal, Ticket,
};

const SPARE_RECEIVES: u16 = 2;
const SEND_DEPTH: u16 = 64;

/// How a wire's memory is divided.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    slot_len: u32,
    send_slots: u16,
    credits: u16,
}

impl Shape {
    /// Many short slots, in 96 KiB. Most sends here are inline and take no send slot.
    pub const SMALL: Self = Self {
        slot_len: 2 << 10,
        send_slots: 16,
        credits: 30,
    };
    /// A few long slots, in 288 KiB.
    pub const BULK: Self = Self {
        slot_len: 16 << 10,
        send_slots: 8,
        credits: 8,
    };

    fn receives(self) -> u16 {
        self.credits + SPARE_RECEIVES
    }

    /// The receive slots come first, then the send slots.
    #[inline]
    fn offset(self, slot: u16) -> usize {
        usize::from(slot) * self.slot_len as usize
    }
}

/// The unread part of a send that has arrived.
struct Arrival {
    slot: u16,
    unread: Span,
}

pub(super) struct RcWire<B: Backend> {
    // Declared first, so that the NIC has stopped before `slots` goes.
    queues: Queues<B>,
    slots: Buffer,
    shape: Shape,
    /// The receive slots that the NIC holds, in the order in which it fills them.
    posted: VecDeque<u16>,
    arrived: VecDeque<Arrival>,
    /// The sends whose slots the NIC may still read, oldest first; `next_send` follows the newest.
    sending: VecDeque<Ticket>,
    next_send: u16,
    /// The most bytes that fit both ends' slots.
    longest: usize,
    credits: u16,
    spent: u16,
    owed: u16,
}

impl<B: Backend> RcWire<B> {
    pub fn new(backend: &B, port: &Port, shape: Shape) -> Result<Self, SetupError> {
        port.require(
            port.facts.limits.max_queue_depth >= shape.receives().into(),
            "its queues are too short",
        )?;
        let slots = Buffer::new(
            &port.nic.device,
            shape.offset(shape.receives() + shape.send_slots),
            RemoteAccess::NONE,
        )?;
        let mut wire = Self {
            queues: Queues::new(
                backend,
                port,
                Depths {
                    send: SEND_DEPTH,
                    receive: shape.receives(),
                },
            )?,
            slots,
            shape,
            posted: VecDeque::with_capacity(shape.receives().into()),
            arrived: VecDeque::with_capacity(shape.receives().into()),
            sending: VecDeque::with_capacity(shape.send_slots.into()),
            next_send: 0,
            longest: 0,
            credits: 0,
            spent: 0,
            owed: 0,
        };
        (0..shape.receives()).for_each(|slot| wire.post_receive(slot));
        wire.ring_receives();
        Ok(wire)
    }

    pub fn endpoint(&self) -> WireEndpoint {
        WireEndpoint {
            place: self.queues.place(),
            credits: self.shape.credits,
            slot_len: self.shape.slot_len,
        }
    }

    pub fn connect(&mut self, remote: &WireEndpoint, patience: Duration) -> Result<(), SetupError> {
        if remote.credits == 0 || remote.slot_len == 0 {
            return Err(SetupError::BadEndpoint("a wire has no room to receive"));
        }
        self.credits = remote.credits;
        self.longest = self.shape.slot_len.min(remote.slot_len) as usize;
        self.queues.connect(Lookups::Two, &remote.place, patience)
    }

    fn post_receive(&mut self, slot: u16) {
        let buffer = self
            .slots
            .registration()
            .local(self.shape.offset(slot), self.shape.slot_len);
        // SAFETY: the queue holds all receive slots at once, and this one has nothing unread.
        unsafe { self.queues.pair.post_receive(buffer) };
        self.posted.push_back(slot);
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
                while self
                    .sending
                    .front()
                    .is_some_and(|send| send.is_at_or_before(ticket))
                {
                    self.sending.pop_front();
                }
            }
            // Nothing is accepted after a fault, for the stream would have a gap.
            Event::Received {
                len,
                immediate: Some(returned),
            } if returned <= self.spent.into() && self.queues.fault.is_none() => {
                self.spent -= returned as u16;
                let slot = self.posted.pop_front().ok_or(Fault::PeerMisbehaved)?;
                if len == 0 {
                    self.post_receive(slot);
                } else {
                    self.arrived.push_back(Arrival {
                        slot,
                        unread: self.span(slot).part(0, len as usize),
                    });
                }
            }
            Event::Received { .. } | Event::Written { .. } => return Err(Fault::PeerMisbehaved),
            Event::Failed(_, fault) | Event::ReceiveFailed(fault) => return Err(fault),
        }
        Ok(())
    }

    #[inline]
    fn span(&self, slot: u16) -> Span {
        let bytes = self
            .slots
            .bytes(self.shape.offset(slot), self.shape.slot_len as usize);
        Span {
            start: bytes.cast(),
            len: bytes.len(),
        }
    }

    /// Posts a send that returns all credits owed.
    ///
    /// # Safety
    /// As for [`QueuePair::post`].
    #[inline(always)]
    unsafe fn send(&mut self, payload: Payload<'_>) -> Ticket {
        let immediate = Some(std::mem::take(&mut self.owed).into());
        // SAFETY: passed on to the caller.
        unsafe { self.queues.post(Request::Send { payload, immediate }) }
    }

    /// Each of these comes back with a completion, so a sleeping core is woken for it.
    #[inline]
    fn can_send(&self) -> bool {
        self.spent < self.credits
            && self.sending.len() < self.shape.send_slots.into()
            && self.queues.pair.inline_room() > 0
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
        let (mut source, mut taken, mut signal) = (Spans::new(from), 0, Signal::Lazily);
        while self.can_send() {
            let slot = self.shape.receives() + self.next_send;
            let bytes = self.span(slot);
            let mut len = 0;
            while let Some(part) = source.next(self.longest - len) {
                // SAFETY: the caller answers for the source; the slot is free and has the room.
                unsafe { ptr::copy_nonoverlapping(part.start, bytes.start.add(len), part.len) };
                len += part.len;
            }
            if len == 0 {
                break;
            }
            if len <= self.queues.pair.max_inline() {
                // SAFETY: there is room, and the bytes were just written and are ours alone.
                unsafe {
                    self.send(Payload::Inline(std::slice::from_raw_parts(
                        bytes.start,
                        len,
                    )))
                };
            } else {
                let local = self
                    .slots
                    .registration()
                    .local(self.shape.offset(slot), len as u32);
                // SAFETY: there is room, and `sending` holds the slot until the send completes.
                let ticket = unsafe { self.send(Payload::Registered(local)) };
                self.sending.push_back(ticket);
                self.next_send = (self.next_send + 1) % self.shape.send_slots;
                signal = Signal::Now;
            }
            self.spent += 1;
            taken += len;
        }
        self.ring(signal);
        self.queues.health()?;
        Ok(taken)
    }

    unsafe fn receive(&mut self, into: &[Span]) -> Result<usize, LinkError> {
        let news = self.take_completions();
        let (mut target, mut got) = (Spans::new(into), 0);
        while let Some(arrival) = self.arrived.front_mut()
            && let Some(part) = target.next(arrival.unread.len)
        {
            // SAFETY: the caller answers for the target, and the NIC has finished with the slot.
            unsafe { ptr::copy_nonoverlapping(arrival.unread.start, part.start, part.len) };
            got += part.len;
            arrival.unread = arrival.unread.skip(part.len);
            if arrival.unread.len == 0 {
                let slot = arrival.slot;
                self.arrived.pop_front();
                self.post_receive(slot);
                self.owed += 1;
            }
        }
        if news || got != 0 {
            self.ring_receives();
            if self.owed >= self.shape.credits.div_ceil(2) && self.queues.pair.room() > 0 {
                // SAFETY: there is room, and the request names no memory.
                unsafe { self.send(Payload::EMPTY) };
                self.ring(Signal::Lazily);
            }
        }
        // What arrived before a failure is delivered first.
        if got == 0 && self.arrived.is_empty() {
            self.queues.health()?;
        }
        Ok(got)
    }
}
