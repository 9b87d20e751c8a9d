//! Posts buffers to an mlx5 receive ring.

use super::barrier;
use super::layout::{DataSegment, DirectPair, END_OF_LIST, RECORD_RECEIVE};
use super::send::data_segment;
use crate::rdma::queue::Local;

pub struct ReceiveRing {
    start: *mut DataSegment,
    mask: u16,
    head: u16,
    record: *mut u32,
}

// SAFETY: the ring is reached only through this value.
unsafe impl Send for ReceiveRing {}

impl ReceiveRing {
    /// # Safety
    /// What `direct` describes must outlive the ring, have no other writer, and hold one segment
    /// for each receive.
    pub unsafe fn new(direct: &DirectPair) -> Self {
        Self {
            start: direct.receive.start.cast(),
            mask: direct.receive.count.wrapping_sub(1) as u16,
            head: 0,
            record: direct.record.wrapping_add(RECORD_RECEIVE),
        }
    }

    /// # Safety
    /// The ring must not be full.
    #[inline(always)]
    pub unsafe fn post(&mut self, buffer: Local) {
        // SAFETY: the slot is in the ring, and the NIC has finished with it.
        unsafe {
            self.start
                .add((self.head & self.mask).into())
                .write(scatter_segment(buffer))
        };
        self.head = self.head.wrapping_add(1);
    }

    /// The NIC reads the record when a message arrives, so there is no doorbell.
    #[inline(always)]
    pub fn ring(&mut self) {
        barrier::stores_to_memory();
        // SAFETY: the record outlives the ring.
        unsafe { self.record.write_volatile(u32::from(self.head).to_be()) };
    }
}

/// A receive's one segment, which ends its list if there is no buffer.
#[inline(always)]
pub fn scatter_segment(buffer: Local) -> DataSegment {
    let none = Local {
        address: 0,
        len: 0,
        key: END_OF_LIST,
    };
    data_segment(if buffer.len == 0 { none } else { buffer })
}
