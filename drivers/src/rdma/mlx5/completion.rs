//! Reads an mlx5 completion ring, and arms it for sleep.

use super::barrier;
use super::layout::*;
use crate::rdma::error::Fault;
use crate::rdma::objects::LOW_24;
use crate::rdma::queue::{Completion, Event, Ticket};

pub struct CompletionRing {
    /// The first entry, which with a stride of 128 bytes is the second half of its slot.
    first: *const u8,
    count: u32,
    stride: usize,
    consumed: u32,
    record: *mut u32,
    register: *mut u64,
    number: u32,
    /// The events seen so far. The NIC ignores a request to arm that quotes a stale count.
    events: u32,
}

// SAFETY: the ring is reached only through this value.
unsafe impl Send for CompletionRing {}

impl CompletionRing {
    /// # Safety
    /// What `direct` describes must be new, outlive the ring, and have no other reader.
    pub unsafe fn new(direct: &DirectCompletions) -> Self {
        Self {
            first: direct
                .start
                .wrapping_add(direct.stride as usize - size_of::<Entry>()),
            count: direct.count,
            stride: direct.stride as usize,
            consumed: 0,
            record: direct.record,
            register: direct.page.wrapping_add(ARM_REGISTER).cast(),
            number: direct.number,
            events: 0,
        }
    }

    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        let entry = self
            .first
            .wrapping_add((self.consumed & (self.count - 1)) as usize * self.stride)
            .cast::<Entry>();
        // SAFETY: the entry is in the ring.
        let kind_owner = unsafe { (&raw const (*entry).kind_owner).read_volatile() };
        let kind = kind_owner >> 4;
        if kind == ENTRY_INVALID || (kind_owner & 1 != 0) != (self.consumed & self.count != 0) {
            return None;
        }
        barrier::loads_from_device();
        // SAFETY: the NIC has finished the entry, and leaves it alone until the record moves.
        let completion = decode(kind, unsafe { &*entry });
        self.consumed = self.consumed.wrapping_add(1);
        barrier::loads_before_stores();
        // SAFETY: the record outlives the ring.
        unsafe {
            self.record
                .add(RECORD_CONSUMED)
                .write_volatile((self.consumed & LOW_24).to_be())
        };
        Some(completion)
    }

    pub fn arm(&mut self) {
        let command = (self.events & 3) << 28 | self.consumed & LOW_24;
        // SAFETY: the record and the page outlive the ring. The page is shared, which is safe for
        // a single 8-byte store.
        unsafe {
            self.record.add(RECORD_ARM).write_volatile(command.to_be());
            barrier::stores_to_device();
            self.register
                .write_volatile((u64::from(command) << 32 | u64::from(self.number)).to_be());
        }
        barrier::stores_to_device();
    }

    pub fn count_events(&mut self, events: u32) {
        self.events = self.events.wrapping_add(events);
    }
}

#[inline(always)]
fn decode(kind: u8, entry: &Entry) -> Completion {
    let event = match kind {
        ENTRY_DONE => Event::Done(Ticket(entry.index.get())),
        ENTRY_RECEIVED => Event::Received {
            len: entry.len.get(),
            immediate: None,
        },
        ENTRY_RECEIVED_IMMEDIATE => Event::Received {
            len: entry.len.get(),
            immediate: Some(entry.immediate.get()),
        },
        ENTRY_WRITTEN => Event::Written {
            len: entry.len.get(),
            immediate: entry.immediate.get(),
        },
        _ => failure(kind, entry),
    };
    Completion {
        pair: entry.pair.get() & LOW_24,
        event,
        receive: entry.index.get(),
    }
}

#[cold]
fn failure(kind: u8, entry: &Entry) -> Event {
    let fault = match entry.syndrome {
        SYNDROME_LENGTH => Fault::Length,
        SYNDROME_LOCAL_OPERATION => Fault::LocalOperation,
        SYNDROME_LOCAL_PROTECTION => Fault::LocalProtection,
        SYNDROME_FLUSHED => Fault::Flushed,
        SYNDROME_BAD_RESPONSE => Fault::BadResponse,
        SYNDROME_LOCAL_ACCESS => Fault::LocalAccess,
        SYNDROME_INVALID_REQUEST => Fault::InvalidRequest,
        SYNDROME_REMOTE_ACCESS => Fault::RemoteAccess,
        SYNDROME_REMOTE_OPERATION => Fault::RemoteOperation,
        SYNDROME_RETRIES_SPENT => Fault::Unreachable,
        SYNDROME_NOT_READY => Fault::ReceiverNotReady,
        SYNDROME_ABORTED => Fault::Aborted,
        other => Fault::Other(other),
    };
    match kind {
        ENTRY_FAILED => Event::Failed(Ticket(entry.index.get()), fault),
        ENTRY_RECEIVE_FAILED => Event::ReceiveFailed(fault),
        // A send with an invalidation, which no engine makes.
        _ => Event::ReceiveFailed(Fault::InvalidRequest),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_of_either_size_are_read_once_across_each_counter_wrap() {
        for (stride, wrap) in [(64, 1 << 24), (128, 1 << 24), (64, 1 << 31), (64, 0u32)] {
            let (mut slots, mut record, mut page) =
                (vec![ENTRY_INVALID << 4; 4 * stride], [0u32; 2], [0u64; 8]);
            let direct = DirectCompletions {
                start: slots.as_mut_ptr(),
                record: record.as_mut_ptr(),
                count: 4,
                stride: stride as u32,
                page: page.as_mut_ptr().cast(),
                number: 9,
                mask: 0,
            };
            // SAFETY: the memory outlives the ring.
            let mut ring = unsafe { CompletionRing::new(&direct) };
            ring.consumed = wrap.wrapping_sub(6);
            for step in 0..12u8 {
                assert_eq!(ring.poll(), None, "an entry of the previous lap was taken");
                let position = wrap.wrapping_sub(6).wrapping_add(step.into());
                let tail = [0xff, 0, 0, 7, 0, step, 0, (position >> 2 & 1) as u8];
                // SAFETY: these are the last 8 bytes of a slot.
                unsafe {
                    direct
                        .start
                        .add((position as usize % 4 + 1) * stride - 8)
                        .cast::<[u8; 8]>()
                        .write(tail)
                };
                assert_eq!(
                    ring.poll().unwrap(),
                    Completion {
                        pair: 7,
                        event: Event::Done(Ticket(step.into())),
                        receive: step.into(),
                    }
                );
            }
            ring.count_events(5);
            ring.arm();
            assert_eq!(record.map(u32::from_be), [6, 0x1000_0006]);
            assert_eq!(u64::from_be(page[4]), 0x1000_0006_0000_0009);
        }
    }
}
