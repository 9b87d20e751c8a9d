//! Posts buffers to an mlx5 shared receive queue. Its entries form a list, because they complete
//! in any order: receives are written at its head, and used entries rejoin at its tail.

use super::barrier;
use super::layout::{DirectReceives, SharedEntry};
use super::receive::scatter_segment;
use crate::rdma::error::Fault;
use crate::rdma::queue::{Local, SharedReceives, Sink};

/// A shared receive queue that we post to ourselves.
pub struct Mlx5Receives {
    start: *mut SharedEntry,
    head: u16,
    tail: u16,
    posted: u16,
    record: *mut u32,
    /// The caller's number for the receive in each entry.
    ids: Box<[u16]>,
    _sink: Sink,
}

// SAFETY: the list is reached only through this value.
unsafe impl Send for Mlx5Receives {}

impl Mlx5Receives {
    /// # Safety
    /// `direct` must describe the new queue of `sink`, listed from entry 0 to its tail, which
    /// nothing else writes.
    pub(super) unsafe fn new(direct: &DirectReceives, sink: Sink) -> Self {
        Self {
            start: direct.start.cast(),
            head: 0,
            tail: direct.tail as u16,
            posted: 0,
            record: direct.record,
            ids: vec![0; direct.tail as usize + 1].into(),
            _sink: sink,
        }
    }
}

impl SharedReceives for Mlx5Receives {
    #[inline]
    unsafe fn post(&mut self, id: u16, buffer: Local) {
        self.ids[usize::from(self.head)] = id;
        // SAFETY: the line above has checked the index. The caller leaves one entry spare, so the
        // head is not the NIC's and has a successor.
        unsafe {
            let entry = self.start.add(self.head.into());
            (&raw mut (*entry).buffer).write(scatter_segment(buffer));
            self.head = (&raw const (*entry).next).read().get();
        }
        self.posted = self.posted.wrapping_add(1);
    }

    #[inline]
    fn ring(&mut self) -> Result<(), Fault> {
        barrier::stores_to_memory();
        // SAFETY: the record lives as long as the queue.
        unsafe { self.record.write_volatile(u32::from(self.posted).to_be()) };
        Ok(())
    }

    #[inline]
    fn take(&mut self, receive: u16) -> u16 {
        let id = self.ids[usize::from(receive)];
        // SAFETY: the tail is an entry whose index was checked, and is never the NIC's.
        unsafe { (&raw mut (*self.start.add(self.tail.into())).next).write(receive.into()) };
        self.tail = receive;
        id
    }
}
