//! Numbered messages that travel in place, and the check of each one that arrives.

use corelane::{Message, ThreadMode, ViewMut};

use super::{DATA, END, End};
use crate::clock;
use crate::tally::Tally;

/// A message's bytes. Eight are an array, as an application's own small struct would be.
pub trait Payload: AsRef<[u8]> + AsMut<[u8]> + Clone {
    /// Puts `number` into the first eight bytes, or as many as there are.
    #[inline(always)]
    fn number(&mut self, number: u64) {
        match self.as_mut().first_chunk_mut() {
            Some(head) => *head = number.to_le_bytes(),
            None => {
                let bytes = self.as_mut();
                bytes.copy_from_slice(&number.to_le_bytes()[..bytes.len()]);
            }
        }
    }
}

impl Payload for [u8; 8] {}
impl Payload for Vec<u8> {}

/// The receiving side of a pass. It copies each message out, and checks its length and number.
pub struct Inbox<'a> {
    size: usize,
    sink: ViewMut<'a>,
    pub tally: Tally,
    pub has_ended: bool,
}

impl<'a> Inbox<'a> {
    pub(super) fn new<M: ThreadMode>(end: &'a End<'_, M>, tally: Tally) -> Self {
        Self {
            size: end.case.size,
            sink: end.sink.bytes(),
            tally,
            has_ended: false,
        }
    }

    #[inline(always)]
    pub fn take(&mut self, message: Message<'_>) {
        if message.tag != DATA && !self.read_tag(message.tag) {
            return;
        }
        let (mut head, mut expected) = ([0; 8], self.tally.ops);
        let len = message.data.len();
        if len != self.size {
            expected = u64::MAX;
        } else if len == 8 {
            message.data.read(0, &mut head);
        } else {
            self.sink.write(0, message.data);
            message.data.read(0, &mut head[..len.min(8)]);
            expected &= u64::MAX
                .checked_shr(64 - 8 * len.min(8) as u32)
                .unwrap_or(0);
        }
        if u64::from_le_bytes(head) != expected {
            self.tally.is_sound = false;
        }
        self.tally.ops += 1;
    }

    /// Notes the time or the end that a tag carries, and says whether its message is data.
    #[cold]
    fn read_tag(&mut self, tag: u64) -> bool {
        let value = tag & (END - 1);
        if tag & END == 0 {
            self.tally.times.record(value, clock::now());
        } else {
            self.has_ended = true;
            self.tally.is_sound &= value == self.tally.ops;
        }
        !self.has_ended
    }
}

impl<M: ThreadMode> End<'_, M> {
    /// A message of the case's size, before it is numbered.
    pub(super) fn blank(&self) -> Vec<u8> {
        crate::pattern::bytes(0, self.case.size)
    }

    /// The tag of a message that was sent at `now`.
    pub(super) fn timed(&self, now: u64) -> u64 {
        if self.case.across_hosts {
            DATA
        } else {
            DATA | now
        }
    }
}
