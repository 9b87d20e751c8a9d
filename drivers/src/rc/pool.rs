//! The long slots that a NIC's wires borrow while they are busy, so that a path that fills the
//! link can have megabytes in flight, and a thousand idle ones hold none.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::protocol::Span;
use crate::rdma::{Buffer, Device, Local, RemoteAccess, SetupError};

pub(super) const LONG_SLOT: usize = 64 << 10;
const WORDS: usize = 2;
const BITS: usize = u64::BITS as usize;

pub(super) struct Pool {
    buffer: Buffer,
    /// A bit for each slot that is not lent.
    free: [AtomicU64; WORDS],
}

// SAFETY: the buffer is reached only through raw pointers, and each slot by its one borrower.
unsafe impl Sync for Pool {}

impl Pool {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>, SetupError> {
        Ok(Arc::new(Self {
            buffer: Buffer::new(device, WORDS * BITS * LONG_SLOT, RemoteAccess::NONE)?,
            free: [const { AtomicU64::new(u64::MAX) }; WORDS],
        }))
    }

    /// Lends a slot to a wire that `holds` fewer than are left, which shares them among all that
    /// ask. The lowest is likeliest to be in the CPU's cache.
    pub fn lend(self: &Arc<Self>, holds: usize) -> Option<Loan> {
        let count = |word: &AtomicU64| word.load(Relaxed).count_ones() as usize;
        if holds >= self.free.iter().map(count).sum() {
            return None;
        }
        self.free.iter().zip(0..).find_map(|(word, at)| {
            let without_lowest = |bits: u64| Some(bits & bits.checked_sub(1)?);
            let bits = word.fetch_update(Acquire, Relaxed, without_lowest).ok()?;
            Some(Loan {
                pool: self.clone(),
                index: at * BITS + bits.trailing_zeros() as usize,
            })
        })
    }
}

/// A slot, which goes back when this is dropped. By then the NIC must have finished with it.
pub(super) struct Loan {
    pool: Arc<Pool>,
    index: usize,
}

impl Loan {
    pub fn memory(&self) -> (Span, Local) {
        slot(&self.pool.buffer, self.index, LONG_SLOT)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.pool.free[self.index / BITS].fetch_or(1 << (self.index % BITS), Release);
    }
}

/// One of a buffer's slots of `len` bytes, as the CPU and the NIC name it.
#[inline]
pub(super) fn slot(buffer: &Buffer, index: usize, len: usize) -> (Span, Local) {
    let start = buffer.bytes(index * len, len).cast();
    let local = buffer.registration().local(index * len, len as u32);
    (Span { start, len }, local)
}
