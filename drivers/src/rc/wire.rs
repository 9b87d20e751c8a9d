//! A wire: a stream of bytes carried by sends, between the slots that a core's wires share.
//!
//! A send with data spends a credit, which bounds what the other end has to keep unread. Each send
//! returns in its immediate the credits of those that have been read. When a quarter of them are
//! owed and there is no data to carry them, an empty send does.

use std::mem::{self, MaybeUninit};
use std::sync::Arc;
use std::time::Duration;
use std::{ptr, slice};

use super::endpoint::Place;
use super::queues::{Port, Queues};
use super::shared::{SLOT, Shared};
use crate::protocol::{LinkError, Source, Span, Spans, Wire};
use crate::rdma::{
    Backend, Fault, MAX_INLINE, Payload, QueuePair, Request, SetupError, Signal, Ticket,
};

/// With full slots this is 2 MiB in flight: four round trips of 10 µs at 400 Gbit/s.
const SEND_DEPTH: u16 = 128;
/// The NIC gets a doorbell for so many slots, and need not wait while the next are copied.
const SLOTS_A_DOORBELL: usize = 4;

pub(super) struct RcWire<B: Backend> {
    queues: Queues<B>,
    shared: Arc<Shared<B>>,
    credits: u32,
    most_credits: u32,
    owed: u32,
}

impl<B: Backend> RcWire<B> {
    pub fn new(shared: &Arc<Shared<B>>, port: &Arc<Port>) -> Result<Self, SetupError> {
        Ok(Self {
            queues: Queues::new(shared, port, SEND_DEPTH)?,
            shared: shared.clone(),
            credits: 0,
            most_credits: 0,
            owed: 0,
        })
    }

    pub fn place(&self) -> Place {
        self.queues.place()
    }

    /// The other end gives so many `credits`.
    pub fn connect(&mut self, remote: &Place, credits: u32) -> Result<(), SetupError> {
        (self.credits, self.most_credits) = (credits, credits);
        self.queues.connect(remote)
    }

    /// Each of these comes back with a completion, so a sleeping core is woken for it.
    #[inline]
    fn can_send(&self) -> bool {
        self.credits > 0 && self.queues.pair.inline_room() > 0
    }

    /// Sends `len` bytes from slots, or as many as there are credits and slots for.
    ///
    /// # Safety
    /// The spans must be readable.
    unsafe fn send_slots(&mut self, source: &mut Spans<'_>, len: usize) -> usize {
        let (pair, mut taken) = (self.queues.number(), 0);
        let mut state = self.shared.lock();
        let (mailbox, slots) = state.of(pair);
        while taken < len && self.can_send() {
            let Some(slot) = slots.lend(mailbox.sending.len()) else {
                state.await_slot(pair);
                break;
            };
            let (bytes, mut local) = slots.memory(slot);
            // SAFETY: the caller answers for the source, and the slot is free.
            local.len = unsafe { gather(source, bytes) } as u32;
            taken += local.len as usize;
            self.credits -= 1;
            // SAFETY: there is room, and `sending` holds the slot until the send completes.
            let ticket =
                unsafe { send(&mut self.queues, &mut self.owed, Payload::Registered(local)) };
            mailbox.sending.push_back((ticket, slot));
            if taken.is_multiple_of(SLOTS_A_DOORBELL * SLOT) {
                self.queues.ring(Signal::Now);
            }
        }
        self.queues.ring(Signal::Now);
        taken
    }
}

/// Posts a send that returns the credits that are `owed`.
///
/// # Safety
/// As for [`QueuePair::post`].
#[inline(always)]
unsafe fn send<B: Backend>(queues: &mut Queues<B>, owed: &mut u32, payload: Payload<'_>) -> Ticket {
    let immediate = Some(mem::take(owed));
    // SAFETY: passed on to the caller.
    unsafe { queues.post(Request::Send { payload, immediate }) }
}

/// Copies as much of `source` as fits, and returns how much that was.
///
/// # Safety
/// The source must be readable, and `into` writable.
#[inline]
unsafe fn gather(source: &mut Spans<'_>, into: Span) -> usize {
    let mut len = 0;
    while let Some(part) = source.next(into.len - len) {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(part.start, into.start.add(len), part.len) };
        len += part.len;
    }
    len
}

impl<B: Backend> Wire for RcWire<B> {
    fn source(&self) -> Source<'_> {
        Source::Queue(self.shared.clone())
    }

    fn tag(&mut self, tag: u64) {
        self.shared.lock().of(self.queues.number()).0.tag = Some(tag);
    }

    fn check(&mut self, period: Duration) -> Result<bool, LinkError> {
        // Most sends ask for no completion, so an empty write asks for them. A full queue has asked.
        if self.queues.silence_begins() && self.queues.pair.room() > 0 {
            // SAFETY: there is room, and the request names no memory.
            unsafe { self.queues.post(Request::EMPTY_WRITE) };
            self.queues.ring(Signal::Now);
        }
        self.queues.check(period)
    }

    unsafe fn transmit(&mut self, from: &[Span]) -> Result<usize, LinkError> {
        let offered: usize = from.iter().map(|span| span.len).sum();
        let mut source = Spans::new(from);
        let taken = if offered == 0 || !self.can_send() {
            0
        } else if offered > self.queues.pair.max_inline() {
            // SAFETY: the caller's promise.
            unsafe { self.send_slots(&mut source, offered) }
        } else {
            let mut bytes = MaybeUninit::<[u8; MAX_INLINE]>::uninit();
            let (start, len) = (bytes.as_mut_ptr().cast(), MAX_INLINE);
            self.credits -= 1;
            // SAFETY: the caller answers for the source, the slice is what was copied, and there
            // is room for it.
            unsafe {
                let bytes = slice::from_raw_parts(start, gather(&mut source, Span { start, len }));
                send(&mut self.queues, &mut self.owed, Payload::Inline(bytes));
            }
            self.queues.ring(Signal::Lazily);
            offered
        };
        self.queues.health()?;
        Ok(taken)
    }

    unsafe fn receive(&mut self, into: &[Span]) -> Result<usize, LinkError> {
        let mut state = self.shared.drained();
        let (mailbox, slots) = state.collect(self.queues.number());
        self.queues.retire(mailbox);
        self.credits = self.credits.saturating_add(mem::take(&mut mailbox.credits));
        if self.credits > self.most_credits {
            self.queues.note(Err(Fault::PeerMisbehaved));
        }
        let (mut target, mut got) = (Spans::new(into), 0);
        while let Some(arrival) = mailbox.arrived.front_mut()
            && let Some(part) = target.next(arrival.bytes.len)
        {
            // SAFETY: the caller answers for the target, and the NIC has finished with the bytes.
            unsafe { ptr::copy_nonoverlapping(arrival.bytes.start, part.start, part.len) };
            got += part.len;
            arrival.bytes = arrival.bytes.skip(part.len);
            if arrival.bytes.len == 0
                && let Some(read) = mailbox.arrived.pop_front()
            {
                slots.release(read);
                self.owed += 1;
            }
        }
        if got != 0 {
            self.queues.note(slots.ring());
        }
        if self.owed >= self.shared.sizes.credits / 4 && self.queues.pair.room() > 0 {
            // SAFETY: there is room, and the request names no memory.
            unsafe { send(&mut self.queues, &mut self.owed, Payload::EMPTY) };
            self.queues.ring(Signal::Lazily);
        }
        // What arrived before a failure is delivered first, and the failure is news again.
        if let Err(error) = self.queues.health() {
            if got == 0 && mailbox.arrived.is_empty() {
                return Err(error);
            }
            state.remind(self.queues.number());
        }
        Ok(got)
    }

    fn trim(&mut self) {
        let mut state = self.shared.lock();
        let (mailbox, _) = state.of(self.queues.number());
        mailbox.arrived.shrink_to(4);
        mailbox.sending.shrink_to(4);
    }
}
