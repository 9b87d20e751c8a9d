//! Shared receive queues: a ring of entries, each of which names the one to use after it.

use std::sync::atomic::Ordering::Acquire;

use zerocopy::big_endian::U16;

use crate::dma::Span;
use crate::wqe::SEGMENT;

/// Where an entry's first segment holds the next entry's index.
const NEXT_INDEX: usize = 2;

pub struct Srq {
    pub pd: u32,
    pub ring: Span,
    entry_size: usize,
    record: Span,
    head: u16,
    taken: u16,
}

impl Srq {
    pub fn new(pd: u32, ring: Span, entry_size: usize, record: Span) -> Self {
        Self {
            pd,
            ring,
            entry_size,
            record,
            head: 0,
            taken: 0,
        }
    }

    /// The index of the next entry, if the doorbell record announces one.
    pub fn take(&mut self) -> Option<u16> {
        let posted = u32::from_be(self.record.word(0).load(Acquire)) as u16;
        if posted == self.taken {
            return None;
        }
        let index = self.head;
        self.head = self.entry(index).read::<U16>(NEXT_INDEX).get();
        self.taken = self.taken.wrapping_add(1);
        Some(index)
    }

    pub fn scatter_list(&self, index: u16) -> Span {
        self.entry(index).part(SEGMENT, self.entry_size - SEGMENT)
    }

    fn entry(&self, index: u16) -> Span {
        let offset = usize::from(index) * self.entry_size;
        self.ring.part(offset % self.ring.len(), self.entry_size)
    }
}
