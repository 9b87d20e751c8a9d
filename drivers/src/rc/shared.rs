//! The queues that a core's queue pairs on one NIC share: a completion queue, a receive queue and,
//! for wires, the buffers. So a pair costs only its send ring, and an idle one costs a turn nothing.
//!
//! Whoever polls sorts the completions into a [`Mailbox`] for each pair. That is the core, but for
//! the moments in which another thread adds or removes a pair, so the lock is all but never contended.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

use super::nics::OpenNic;
use crate::protocol::{SharedQueue, Span};
use crate::rdma::{
    Backend, Buffer, Completion, CompletionQueue, Depths, Event, Fault, Local, PortFacts,
    QueuePair, RemoteAccess, SetupError, SharedReceives, Sink, Ticket,
};

/// The most bytes in one send.
pub(super) const SLOT: usize = 16 << 10;

/// The counts are one short of a power of two, since each queue keeps an entry spare.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Sizes {
    completions: u32,
    receives: u16,
    /// The slots to send from. With none, the receives have no slots either.
    sends: u16,
    /// How many unread sends one wire accepts.
    pub credits: u32,
}

impl Sizes {
    /// For wires and for rails.
    pub const FULL: [Self; 2] = [Self::new(8191, 511, 256, 128), Self::new(8191, 1023, 0, 0)];
    /// The same, within a low limit on locked memory.
    pub const SMALL: [Self; 2] = [Self::new(1023, 31, 8, 16), Self::new(2047, 255, 0, 0)];

    const fn new(completions: u32, receives: u16, sends: u16, credits: u32) -> Self {
        Self {
            completions,
            receives,
            sends,
            credits,
        }
    }
}

/// What is left to read of one send.
pub(super) struct Arrival {
    pub bytes: Span,
    place: Place,
}

enum Place {
    Slot(u16),
    Heap(#[expect(dead_code, reason = "read through the span")] Vec<u8>),
}

/// What has happened to a queue pair since it last looked.
#[derive(Default)]
pub(super) struct Mailbox {
    /// The newest request that has finished.
    pub done: Option<Ticket>,
    /// The first failure. Those after it only report the flush.
    pub fault: Option<Fault>,
    /// On a rail, how many marks of each kind have come.
    pub marks: [u32; 2],
    /// On a wire, the credits that have come back, and the data.
    pub credits: u32,
    pub arrived: VecDeque<Arrival>,
    /// The sends whose slots the NIC may still read, oldest first.
    pub sending: VecDeque<(Ticket, u16)>,
    /// What a wire's news is reported as.
    pub tag: Option<u64>,
    has_news: bool,
    is_listed: bool,
    is_starved: bool,
}

impl Mailbox {
    #[inline]
    fn announce(&mut self, pair: u32, news: &mut Vec<u32>) {
        self.has_news = true;
        if self.tag.is_some() && !mem::replace(&mut self.is_listed, true) {
            news.push(pair);
        }
    }
}

/// The receives, and the buffers of wires: first a slot for each receive, then those for sends.
pub(super) struct Slots<B: Backend> {
    receives: B::Receives,
    buffer: Option<Buffer>,
    sizes: Sizes,
    /// How many receive slots wait to be read.
    unread: u16,
    free_sends: Vec<u16>,
}

impl<B: Backend> Slots<B> {
    /// A slot, as the CPU and the NIC name it.
    #[inline]
    pub fn memory(&self, slot: u16) -> (Span, Local) {
        let Some(buffer) = &self.buffer else {
            return (Span::of(&[]), Local::default());
        };
        let offset = usize::from(slot) * SLOT;
        let start = buffer.bytes(offset, SLOT).cast();
        let local = buffer.registration().local(offset, SLOT as u32);
        (Span { start, len: SLOT }, local)
    }

    /// Lends a send slot to a wire that `holds` fewer than are left, so that a wire whose peer has
    /// gone cannot take them all.
    #[inline]
    pub fn lend(&mut self, holds: usize) -> Option<u16> {
        (holds < self.free_sends.len()).then(|| self.free_sends.pop())?
    }

    #[inline]
    fn post(&mut self, slot: u16) {
        // SAFETY: each receive is posted once at a time, its slot has been read, and the buffer
        // outlives every queue pair.
        unsafe { self.receives.post(slot, self.memory(slot).1) };
    }

    /// Keeps what has arrived in a slot. Wires that are not being read must not leave the others
    /// without receives, so past half of them it is moved to the heap.
    #[inline]
    fn keep(&mut self, slot: u16, len: usize) -> Arrival {
        let bytes = self.memory(slot).0.part(0, len);
        if self.unread <= self.sizes.receives / 2 {
            self.unread += 1;
            let place = Place::Slot(slot);
            return Arrival { bytes, place };
        }
        // SAFETY: the NIC has finished with the slot.
        let mut copy = unsafe { bytes.view() }.to_vec();
        self.post(slot);
        Arrival {
            bytes: Span::of_mut(&mut copy),
            place: Place::Heap(copy),
        }
    }

    /// Lets go of an arrival. [`ring`](Self::ring) has to follow.
    #[inline]
    pub fn release(&mut self, arrival: Arrival) {
        if let Place::Slot(slot) = arrival.place {
            self.unread -= 1;
            self.post(slot);
        }
    }

    #[inline]
    pub fn ring(&mut self) -> Result<(), Fault> {
        self.receives.ring()
    }
}

pub(super) struct State<B: Backend> {
    completions: B::Completions,
    slots: Slots<B>,
    mailboxes: FxHashMap<u32, Mailbox>,
    /// The wires that have had news since the core last asked.
    news: Vec<u32>,
    /// The wires that found no send slot, and have no completion to wait for.
    starved: VecDeque<u32>,
    fault: Option<Fault>,
}

impl<B: Backend> State<B> {
    /// The mailbox of a pair that has joined, with no poll.
    #[inline]
    pub fn of(&mut self, pair: u32) -> (&mut Mailbox, &mut Slots<B>) {
        let mailbox = self.mailboxes.get_mut(&pair);
        (mailbox.expect("the pair has joined"), &mut self.slots)
    }

    /// The same, for a pair that will act on all of its news.
    #[inline]
    pub fn collect(&mut self, pair: u32) -> (&mut Mailbox, &mut Slots<B>) {
        let (mailbox, slots) = self.of(pair);
        mailbox.has_news = false;
        (mailbox, slots)
    }

    /// Has a wire be read again.
    #[cold]
    pub fn remind(&mut self, pair: u32) {
        if let Some(mailbox) = self.mailboxes.get_mut(&pair) {
            mailbox.announce(pair, &mut self.news);
        }
    }

    /// Has a wire hear of a free send slot.
    pub fn await_slot(&mut self, pair: u32) {
        let (mailbox, _) = self.of(pair);
        if mailbox.sending.is_empty() && !mem::replace(&mut mailbox.is_starved, true) {
            self.starved.push_back(pair);
        }
    }

    #[inline]
    fn drain(&mut self) {
        let mut any = false;
        while let Some(completion) = self.completions.poll() {
            self.sort(completion);
            any = true;
        }
        if any {
            self.conclude();
        }
    }

    fn conclude(&mut self) {
        if let Err(fault) = self.slots.ring() {
            self.fail(fault);
        }
        while !self.slots.free_sends.is_empty()
            && let Some(pair) = self.starved.pop_front()
        {
            if let Some(mailbox) = self.mailboxes.get_mut(&pair) {
                mailbox.is_starved = false;
                mailbox.announce(pair, &mut self.news);
            }
        }
    }

    #[inline]
    fn sort(&mut self, completion: Completion) {
        let Completion {
            pair,
            event,
            receive,
        } = completion;
        let slots = &mut self.slots;
        let is_request = matches!(event, Event::Done(_) | Event::Failed(..));
        let mut slot = (!is_request).then(|| slots.receives.take(receive));
        if let Some(mailbox) = self.mailboxes.get_mut(&pair) {
            mailbox.announce(pair, &mut self.news);
            if let Event::Done(ticket) | Event::Failed(ticket, _) = event {
                while let Some(&(send, slot)) = mailbox.sending.front()
                    && send.is_at_or_before(ticket)
                {
                    slots.free_sends.push(slot);
                    mailbox.sending.pop_front();
                }
            }
            let is_wire = slots.buffer.is_some();
            match event {
                Event::Done(ticket) => mailbox.done = Some(ticket),
                // Nothing is accepted after a fault, for the stream would have a gap.
                _ if mailbox.fault.is_some() => {}
                Event::Written { immediate, .. } if !is_wire => {
                    let marks = &mut mailbox.marks[usize::from(immediate != 0)];
                    *marks = marks.wrapping_add(1);
                }
                Event::Received {
                    len,
                    immediate: Some(credits),
                } if is_wire
                    && (len == 0 || mailbox.arrived.len() < slots.sizes.credits as usize) =>
                {
                    mailbox.credits = mailbox.credits.saturating_add(credits);
                    if let Some(slot) = slot.take_if(|_| len > 0) {
                        mailbox.arrived.push_back(slots.keep(slot, len as usize));
                    }
                }
                Event::Received { .. } | Event::Written { .. } => {
                    mailbox.fault = Some(Fault::PeerMisbehaved);
                }
                Event::Failed(_, fault) | Event::ReceiveFailed(fault) => {
                    mailbox.fault = Some(fault)
                }
            }
        }
        if let Some(slot) = slot {
            slots.post(slot);
        }
    }

    #[cold]
    fn fail(&mut self, fault: Fault) {
        self.fault = Some(fault);
        for (&pair, mailbox) in &mut self.mailboxes {
            mailbox.fault.get_or_insert(fault);
            mailbox.announce(pair, &mut self.news);
        }
    }
}

pub(super) struct Shared<B: Backend> {
    sink: Sink,
    state: Mutex<State<B>>,
    /// Held while a pair is made or destroyed, so that none gets the completions of an earlier
    /// pair with its number.
    numbers: Mutex<()>,
    backend: Arc<B>,
    pub sizes: Sizes,
    nic: Arc<OpenNic>,
}

impl<B: Backend> Shared<B> {
    pub fn new(backend: Arc<B>, nic: &Arc<OpenNic>, sizes: Sizes) -> Result<Self, SetupError> {
        let count = sizes.receives + sizes.sends;
        // A slot is read only after its completion, which no write passes.
        let access = RemoteAccess {
            relaxed: nic.relaxed_ordering,
            ..RemoteAccess::NONE
        };
        let buffer = || Buffer::new(&nic.device, usize::from(count) * SLOT, access);
        let buffer = (sizes.sends > 0).then(buffer).transpose()?;
        let completions = backend.completion_queue(sizes.completions)?;
        let (receives, sink) = backend.shared_receives(&completions, sizes.receives)?;
        let mut state = State {
            completions,
            slots: Slots {
                receives,
                buffer,
                sizes,
                unread: 0,
                free_sends: (sizes.receives..count).collect(),
            },
            mailboxes: FxHashMap::default(),
            news: Vec::new(),
            starved: VecDeque::new(),
            fault: None,
        };
        (0..sizes.receives).for_each(|slot| state.slots.post(slot));
        state.conclude();
        Ok(Self {
            sink,
            state: Mutex::new(state),
            numbers: Mutex::default(),
            backend,
            sizes,
            nic: nic.clone(),
        })
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State<B>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The state, with every completion in its mailbox.
    #[inline]
    pub fn drained(&self) -> MutexGuard<'_, State<B>> {
        let mut state = self.lock();
        state.drain();
        if self.nic.device.is_lost() && state.fault.is_none() {
            state.fail(Fault::DeviceLost);
        }
        state
    }

    /// Creates a queue pair with room for `depth` requests. Slow.
    pub fn join(&self, port: &PortFacts, depth: u16) -> Result<B::Pair, SetupError> {
        let _numbers = self.numbers.lock();
        let depths = Depths {
            send: depth,
            receive: 0,
        };
        let pair = self.backend.queue_pair_on(port, &self.sink, depths)?;
        let room = if self.sizes.sends > 0 { 4 } else { 0 };
        let mut mailbox = Mailbox {
            arrived: VecDeque::with_capacity(room),
            sending: VecDeque::with_capacity(room),
            ..Mailbox::default()
        };
        let mut state = self.lock();
        mailbox.fault = state.fault;
        state.mailboxes.insert(pair.handle().number(), mailbox);
        Ok(pair)
    }

    /// Destroys a queue pair, and takes back the receives and slots that it held. Slow.
    pub fn leave(&self, pair: B::Pair) {
        let number = pair.handle().number();
        pair.handle().leave_shared_receives();
        // A provider throws away the completions of a pair that is destroyed.
        drop(self.drained());
        let _numbers = self.numbers.lock();
        drop(pair);
        let state = &mut *self.drained();
        if let Some(mailbox) = state.mailboxes.remove(&number) {
            let slots = &mut state.slots;
            (mailbox.arrived.into_iter()).for_each(|arrival| slots.release(arrival));
            (slots.free_sends).extend(mailbox.sending.iter().map(|&(_, slot)| slot));
        }
        state.conclude();
    }
}

impl<B: Backend> SharedQueue for Shared<B> {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.sink.descriptor()
    }

    fn arm(&self) {
        let completions = &mut self.lock().completions;
        completions.acknowledge();
        completions.arm();
    }

    fn poll(&self, tags: &mut Vec<u64>) {
        let state = &mut *self.drained();
        while let Some(pair) = state.news.pop() {
            if let Some(mailbox) = state.mailboxes.get_mut(&pair) {
                mailbox.is_listed = false;
                tags.extend(mailbox.tag.filter(|_| mailbox.has_news));
            }
        }
    }
}
