//! A lock-free ring of variable-length records, for one consumer and one or many producers.
//!
//! A record announces itself: its header carries a stamp that changes with each lap, so the
//! consumer watches the very cache line that will hold the message and no producer cursor is
//! shared. Payload left by an earlier lap could pass for a header, so the consumer clears the
//! words that could before it gives the space back.
//!
//! Neither side trusts the other. Indices are masked, lengths are checked, and a header is read
//! once.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::AtomicU64;
use super::view::{View, ViewMut};

/// The bytes of a [`Unit`].
pub const UNIT: usize = 32;
/// The longest payload of a record.
pub const MAX_PAYLOAD: usize = (16 << 10) + 64;

const PREAMBLE: usize = 16;
const PADDING: u8 = 0;

/// What a ring is made of. A record starts on a unit and its payload runs on through later ones.
#[derive(Debug, Default)]
#[repr(C, align(32))]
pub struct Unit {
    header: AtomicU64,
    word: AtomicU64,
    payload: [AtomicU64; 2],
}

/// Written by the consumer, and read by producers when their cached copies run out. Both count
/// units since the ring was made, and start at zero.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub struct Cursors {
    /// Everything before this has been consumed.
    head: AtomicU64,
    /// The head as [`Class::Message`] records see it; it stands still while they are held back.
    credit: AtomicU64,
}

/// Which allowance a record draws on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// The consumer can hold these back, and they never fill the last eighth of the ring.
    Message = 0,
    /// Needs only room.
    Control = 1,
}

/// What a record says besides its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Label {
    /// From 1 to 31.
    pub kind: u8,
    /// The route that the record travels, where it travels one.
    pub route: u32,
    /// A tag or a token, depending on the kind.
    pub word: u64,
}

/// A record, still in its ring.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// A private copy of the record's label.
    pub label: Label,
    /// The payload, which a hostile producer could still change.
    pub payload: View<'a>,
}

/// The producer wrote a header that no correct producer writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a record in the ring has an impossible length")]
pub struct Corrupt;

/// The units that a record with `len` bytes of payload takes.
#[inline]
pub const fn units_for(len: usize) -> u64 {
    (PREAMBLE + len).div_ceil(UNIT) as u64
}

/// A header word: from the top, 12 bits of stamp, 5 of kind, 15 of length and 32 of route.
#[derive(Clone, Copy, Debug, Default)]
struct Header(u64);

impl Header {
    #[inline]
    fn new(stamp: u64, kind: u8, len: usize, route: u32) -> Self {
        Self(stamp << 52 | u64::from(kind & 31) << 47 | (len as u64) << 32 | u64::from(route))
    }

    #[inline]
    fn stamp(self) -> u64 {
        self.0 >> 52
    }

    #[inline]
    fn stamp_and_kind(self) -> u64 {
        self.0 >> 47
    }

    #[inline]
    fn kind(self) -> u8 {
        (self.0 >> 47) as u8 & 31
    }

    #[inline]
    fn len(self) -> usize {
        (self.0 >> 32) as usize & 0x7fff
    }
}

/// The memory of one ring.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    units: NonNull<Unit>,
    capacity: u64,
    lap_shift: u32,
    cursors: NonNull<Cursors>,
}

// SAFETY: a ring points at atomics, and at payloads that are only ever copied.
unsafe impl Send for Ring {}
// SAFETY: as above.
unsafe impl Sync for Ring {}

impl Ring {
    /// # Safety
    /// `units` and `cursors` must outlive the ring and every producer and consumer made from it.
    pub unsafe fn new(units: &[Unit], cursors: &Cursors) -> Self {
        assert!(units.len().is_power_of_two());
        Self {
            units: NonNull::from(units).cast(),
            capacity: units.len() as u64,
            lap_shift: units.len().trailing_zeros(),
            cursors: cursors.into(),
        }
    }

    /// The ends of a ring that has already carried `position` units.
    #[cfg(test)]
    pub fn ends_at(self, position: u64) -> (Producer, Consumer) {
        let mut consumer = Consumer::at(self, position);
        consumer.store_cursors();
        (Producer::at(self, position), consumer)
    }

    #[inline]
    fn address(&self, position: u64) -> *mut Unit {
        self.units
            .as_ptr()
            .wrapping_add((position & (self.capacity - 1)) as usize)
    }

    #[inline]
    fn unit(&self, position: u64) -> &Unit {
        // SAFETY: the index is masked to the ring, which outlives `self`.
        unsafe { &*self.address(position) }
    }

    #[inline]
    fn cursors(&self) -> &Cursors {
        // SAFETY: the cursors outlive `self`.
        unsafe { self.cursors.as_ref() }
    }

    /// Never zero, and unlike the top bits of small integers, text and common floats.
    #[inline]
    fn stamp(&self, position: u64) -> u64 {
        0x900 | (position >> self.lap_shift) & 0xff
    }

    #[inline]
    fn units_to_end(&self, position: u64) -> u64 {
        self.capacity - (position & (self.capacity - 1))
    }

    /// # Safety
    /// A record of `len` bytes at `position` must end inside the ring.
    #[inline]
    unsafe fn payload(&self, position: u64, len: usize) -> ViewMut<'_> {
        // SAFETY: the caller's promise keeps the range inside the ring.
        unsafe { ViewMut::from_raw(self.address(position).cast::<u8>().add(PREAMBLE), len) }
    }

    /// Starts taking a line that will soon be written out of the consumer's cache.
    #[inline]
    fn prefetch_for_write(&self, position: u64) {
        let _line = self.address(position);
        #[cfg(all(target_arch = "x86_64", not(miri)))]
        // SAFETY: a prefetch has no effect that a program can see, and never faults.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, preserves_flags, readonly));
        }
    }
}

/// The writing end.
#[derive(Debug)]
pub struct Producer {
    ring: Ring,
    tail: AtomicU64,
    /// How far each [`Class`] could write when the cursors were last read.
    limits: [AtomicU64; 2],
}

impl Producer {
    /// The producer of a ring that nothing has been written to.
    pub fn new(ring: Ring) -> Self {
        Self::at(ring, 0)
    }

    /// The successor of a producer that had come to `position`.
    pub fn at(ring: Ring, position: u64) -> Self {
        Self {
            ring,
            tail: AtomicU64::new(position),
            limits: Default::default(),
        }
    }

    /// Whether no record has ever been claimed.
    pub fn is_unused(&self) -> bool {
        self.position() == 0
    }

    /// How many units have been claimed.
    pub fn position(&self) -> u64 {
        self.tail.load(Relaxed)
    }

    /// Claims room for a record of `len` bytes, or `None` if the ring has none just now.
    ///
    /// With `SHARED`, any threads may call at once. Without it they must take turns, or their
    /// records are garbled.
    #[inline(always)]
    pub fn reserve<const SHARED: bool>(&self, class: Class, len: usize) -> Option<Slot<'_>> {
        assert!(len <= MAX_PAYLOAD);
        let position = self.claim::<SHARED>(class, units_for(len))?;
        Some(self.slot(position, len))
    }

    /// Claims room for all of `records` in one step and writes them. Together they must take no
    /// more than a record of [`MAX_PAYLOAD`] does; `units` is their sum.
    #[inline(always)]
    pub fn push_all<'a, const SHARED: bool>(
        &self,
        units: u64,
        records: impl Iterator<Item = Record<'a>>,
    ) -> bool {
        assert!(units <= units_for(MAX_PAYLOAD));
        let Some(mut position) = self.claim::<SHARED>(Class::Message, units) else {
            return false;
        };
        let (end, mut burst) = (position + units, Burst::default());
        for record in records {
            let len = record.payload.len();
            assert!(position + units_for(len) <= end);
            self.ring
                .prefetch_for_write(position + Self::PREFETCH_AHEAD);
            let slot = self.slot(position, len);
            slot.payload().write(0, record.payload);
            self.publish_in(&mut burst, slot, record.label);
            position += units_for(len);
        }
        self.end(&mut burst);
        true
    }

    /// As [`Slot::publish`], but the consumer may see nothing more until [`Producer::end`].
    #[inline(always)]
    pub fn publish_in(&self, burst: &mut Burst, slot: Slot<'_>, label: Label) {
        if slot.position < burst.end {
            return slot.publish(label);
        }
        self.end(burst);
        slot.unit.word.store(label.word, Relaxed);
        burst.header = slot.header(label.kind, label.route);
        burst.end = slot.position + Burst::UNITS;
        std::mem::forget(slot);
    }

    /// Shows the consumer a burst's records.
    #[inline(always)]
    pub fn end(&self, burst: &mut Burst) {
        if let Some(first) = std::mem::take(&mut burst.end).checked_sub(Burst::UNITS) {
            self.ring.unit(first).header.store(burst.header.0, Release);
        }
    }

    /// Writes one record, and says whether there was room.
    #[inline(always)]
    pub fn push<const SHARED: bool>(&self, class: Class, label: Label, payload: View<'_>) -> bool {
        let Some(slot) = self.reserve::<SHARED>(class, payload.len()) else {
            return false;
        };
        slot.payload().write(0, payload);
        slot.publish(label);
        true
    }

    /// For room that `claim` has handed out.
    #[inline(always)]
    fn slot(&self, position: u64, len: usize) -> Slot<'_> {
        Slot {
            position,
            unit: self.ring.unit(position),
            stamp: self.ring.stamp(position),
            // SAFETY: `claim` never hands out room that straddles the ring's end.
            payload: unsafe { self.ring.payload(position, len) },
        }
    }

    const PREFETCH_AHEAD: u64 = 64;

    /// Claims `units` that do not straddle the ring's end, padding up to the end if they would.
    #[inline(always)]
    fn claim<const SHARED: bool>(&self, class: Class, units: u64) -> Option<u64> {
        let mut tail = self.tail.load(Relaxed);
        let padding = loop {
            let to_end = self.ring.units_to_end(tail);
            let padding = if units > 1 && units > to_end {
                to_end
            } else {
                0
            };
            let end = tail + padding + units;
            if end > self.limits[class as usize].load(Acquire)
                && (units > self.ring.capacity || end > self.refresh(class))
            {
                return None;
            }
            if !SHARED {
                self.tail.store(end, Relaxed);
                break padding;
            }
            match self.tail.compare_exchange_weak(tail, end, Relaxed, Relaxed) {
                Ok(_) => break padding,
                Err(moved) => tail = moved,
            }
        };
        if padding > 0 {
            let len = padding as usize * UNIT - PREAMBLE;
            drop(self.slot(tail, len));
        }
        // Every line is asked for, or the stores would wait for those between one at a time.
        for line in 0..units.min(Self::PREFETCH_AHEAD).div_ceil(2) {
            self.ring
                .prefetch_for_write(tail + padding + Self::PREFETCH_AHEAD + 2 * line);
        }
        Some(tail + padding)
    }

    #[cold]
    fn refresh(&self, class: Class) -> u64 {
        let (cursors, capacity) = (self.ring.cursors(), self.ring.capacity);
        let (cursor, room) = match class {
            Class::Message => (&cursors.credit, capacity - capacity / 8),
            Class::Control => (&cursors.head, capacity),
        };
        // A consumer cannot be ahead of its producers. One that says so gains nothing by it.
        let limit = cursor.load(Acquire).min(self.tail.load(Relaxed)) + room;
        self.limits[class as usize].store(limit, Release);
        limit
    }
}

/// The first header of some records, kept back until all are written. A consumer that followed them
/// one by one would keep taking away the cache line that is being written.
#[derive(Clone, Copy, Debug, Default)]
pub struct Burst {
    header: Header,
    /// The position at which a new burst starts, or 0 if no header is kept.
    end: u64,
}

impl Burst {
    /// A burst is cut at this length, so that the consumer can work beside the producer.
    const UNITS: u64 = 64;

    /// Whether nothing is kept back.
    pub fn is_empty(&self) -> bool {
        self.end == 0
    }
}

/// Room for one record. If it is dropped unpublished, the consumer skips it.
#[derive(Debug)]
pub struct Slot<'a> {
    position: u64,
    unit: &'a Unit,
    stamp: u64,
    payload: ViewMut<'a>,
}

impl Slot<'_> {
    /// Where the payload goes.
    #[inline]
    pub fn payload(&self) -> ViewMut<'_> {
        self.payload
    }

    /// Shows the record to the consumer.
    #[inline]
    pub fn publish(self, label: Label) {
        self.unit.word.store(label.word, Relaxed);
        self.announce(label.kind, label.route);
        std::mem::forget(self);
    }

    #[inline]
    fn header(&self, kind: u8, route: u32) -> Header {
        Header::new(self.stamp, kind, self.payload.len(), route)
    }

    #[inline]
    fn announce(&self, kind: u8, route: u32) {
        self.unit.header.store(self.header(kind, route).0, Release);
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.announce(PADDING, 0);
    }
}

/// The reading end.
#[derive(Debug)]
pub struct Consumer {
    ring: Ring,
    /// The unit at the head, which always lies inside the ring, and the stamp that it is to have.
    next: *const Unit,
    stamp: u64,
    /// The end of the eighth of the ring that `next` is in.
    stop: *const Unit,
    /// The position of the ring's first unit in this lap.
    lap: u64,
    /// The units of the record that `peek` last returned.
    peeked: usize,
    /// Whether a stop has been passed since space was last given back.
    is_due: bool,
    holding: bool,
}

// SAFETY: the pointers lead into the ring.
unsafe impl Send for Consumer {}
// SAFETY: as above.
unsafe impl Sync for Consumer {}

impl Consumer {
    /// The consumer of a ring that nothing has been read from.
    pub fn new(ring: Ring) -> Self {
        Self::at(ring, 0)
    }

    /// The successor of a consumer that had come to `position`.
    pub fn at(ring: Ring, position: u64) -> Self {
        let mut consumer = Self {
            ring,
            next: ring.address(0),
            stamp: 0,
            stop: ring.address(0),
            lap: 0,
            peeked: 0,
            is_due: false,
            holding: false,
        };
        consumer.move_to(position);
        consumer
    }

    /// How many units have been consumed.
    pub fn position(&self) -> u64 {
        self.lap + self.offset()
    }

    fn move_to(&mut self, head: u64) {
        let eighth = (self.ring.capacity / 8).max(1);
        self.lap = head & !(self.ring.capacity - 1);
        (self.next, self.stamp) = (self.ring.address(head), self.ring.stamp(head));
        self.stop = self.next.wrapping_add((eighth - head % eighth) as usize);
    }

    /// How many units of this lap have been consumed.
    #[inline(always)]
    fn offset(&self) -> u64 {
        ((self.next.addr() - self.ring.units.addr().get()) / UNIT) as u64
    }

    #[inline(always)]
    fn unit(&self) -> &Unit {
        // SAFETY: `next` lies inside the ring, which outlives `self`.
        unsafe { &*self.next }
    }

    #[inline(always)]
    fn header(&self) -> Option<Header> {
        let header = Header(self.unit().header.load(Acquire));
        (header.stamp() == self.stamp).then_some(header)
    }

    /// Whether a record, or padding before one, is waiting.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.header().is_some()
    }

    /// The oldest record, which stays in the ring until [`Consumer::advance`]. It skips at most
    /// one piece of padding, so `None` does not prove the ring empty: [`Consumer::is_ready`] does.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Record<'_>>, Corrupt> {
        let header = match self.header() {
            Some(header) if header.kind() == PADDING => self.skip(header)?,
            header => header,
        };
        let Some(header) = header else {
            return Ok(None);
        };
        self.peeked = self.measure(header.len(), MAX_PAYLOAD)?;
        // SAFETY: the record was just measured.
        Ok(Some(unsafe { self.open(header) }))
    }

    /// [`Consumer::peek`] and [`Consumer::advance`] with the least work. If the next record is sound
    /// and of this `kind`, `take` sees it, and it is consumed unless that gives `None`.
    #[inline(always)]
    pub fn take_kind<R>(
        &mut self,
        kind: u8,
        take: impl FnOnce(Record<'_>) -> Option<R>,
    ) -> Option<R> {
        let header = Header(self.unit().header.load(Acquire));
        if header.stamp_and_kind() != Header::new(self.stamp, kind, 0, 0).stamp_and_kind() {
            return None;
        }
        let (next, units) = (self.next, self.measure(header.len(), MAX_PAYLOAD).ok()?);
        // SAFETY: the record was just measured.
        let result = take(unsafe { self.open(header) })?;
        self.pass(next, units);
        Some(result)
    }

    /// Moves past padding, and gives the header of a record that follows it.
    #[cold]
    fn skip(&mut self, padding: Header) -> Result<Option<Header>, Corrupt> {
        self.pass(
            self.next,
            self.measure(padding.len(), MAX_PAYLOAD + PREAMBLE)?,
        );
        Ok(self.header().filter(|header| header.kind() != PADDING))
    }

    /// The units of the next record, which must end inside the ring.
    #[inline(always)]
    fn measure(&self, len: usize, longest: usize) -> Result<usize, Corrupt> {
        // As a branch, this lets the CPU run ahead to the next record before this one has arrived.
        if len <= UNIT - PREAMBLE {
            Ok(1)
        } else if len <= longest && units_for(len) <= self.ring.capacity - self.offset() {
            Ok(units_for(len) as usize)
        } else {
            Err(Corrupt)
        }
    }

    /// # Safety
    /// `measure` must have passed the header's length.
    #[inline(always)]
    unsafe fn open(&self, header: Header) -> Record<'_> {
        let label = Label {
            kind: header.kind(),
            route: header.0 as u32,
            word: self.unit().word.load(Relaxed),
        };
        // SAFETY: the record ends inside the ring.
        let payload = unsafe { View::from_raw(self.next.cast::<u8>().add(PREAMBLE), header.len()) };
        Record { label, payload }
    }

    /// Moves past the record that [`Consumer::peek`] returned.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.pass(self.next, self.peeked);
    }

    /// Moves past the `units` at the head, which is at `next`.
    #[inline(always)]
    fn pass(&mut self, next: *const Unit, units: usize) {
        if units > 1 {
            self.clear_headers(units);
        }
        (self.next, self.peeked) = (next.wrapping_add(units), 0);
        if self.next >= self.stop {
            self.pass_stop();
        }
    }

    #[cold]
    fn pass_stop(&mut self) {
        self.move_to(self.lap + self.offset());
        self.is_due = true;
    }

    /// Leaves nothing in the `units` at the head that could pass for a header.
    ///
    /// It stores where a look would do, because the producer gets a written line back several times
    /// faster than one that both cores still share. A line that the next record begins in is spared.
    fn clear_headers(&self, units: usize) {
        let in_next_line = (self.offset() as usize + units) % 2;
        // SAFETY: `measure` saw that the record's units end inside the ring.
        let units = unsafe { std::slice::from_raw_parts(self.next, units) };
        let (own, shared) = units.split_at(units.len() - in_next_line);
        for unit in own {
            unit.header.store(0, Relaxed);
        }
        let next_lap = self.ring.stamp(self.lap + self.ring.capacity);
        if let [unit] = shared
            && Header(unit.header.load(Relaxed)).stamp() == next_lap
        {
            unit.header.store(0, Relaxed);
        }
    }

    /// Gives consumed space back after each eighth of the ring, and says whether it did.
    #[inline(always)]
    pub fn release(&mut self) -> bool {
        let is_due = self.is_due;
        if is_due {
            self.store_cursors();
        }
        is_due
    }

    /// Starts or stops holding back [`Class::Message`] records. Up to a ringful may still come.
    pub fn hold(&mut self, holding: bool) {
        self.holding = holding;
        self.store_cursors();
    }

    #[cold]
    fn store_cursors(&mut self) {
        let head = self.lap + self.offset();
        self.is_due = false;
        self.ring.cursors().head.store(head, Release);
        if !self.holding {
            self.ring.cursors().credit.store(head, Release);
        }
    }
}
