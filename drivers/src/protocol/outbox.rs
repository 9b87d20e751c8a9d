//! Frames on their way out. The small wire's are copied, and the numbered ones kept until they are
//! acknowledged; the bulk wire's data is sent from where it lies.

use std::collections::VecDeque;

use zerocopy::{Immutable, IntoBytes};

use super::frame::{self, FIRST_COUNT, Header, Kind, has_reached, violation};
use super::{LinkError, Span, Wire};
use crate::transport::View;

/// The most that one call hands to a wire, which bounds the length of a turn.
const CALL_BYTES: usize = 512 << 10;
const CALL_SPANS: usize = 1024;

/// What one call to a wire did.
#[derive(Clone, Copy, Default)]
pub(super) struct Sent {
    pub bytes: usize,
    /// The wire took less than it was offered.
    pub blocked: bool,
}

/// Frames end to end. A position counts the bytes ever pushed.
struct Log {
    bytes: Vec<u8>,
    /// The position of `bytes[0]`.
    base: u64,
    /// The position of the first byte that the wire has not taken.
    sent: u64,
    epoch: u16,
}

impl Log {
    fn new(epoch: u16) -> Self {
        Self {
            bytes: Vec::new(),
            base: 0,
            sent: 0,
            epoch,
        }
    }

    fn end(&self) -> u64 {
        self.base + self.bytes.len() as u64
    }

    fn unsent(&self) -> &[u8] {
        &self.bytes[(self.sent - self.base) as usize..]
    }

    /// Adds a frame whose body is `head` and then `tail`, and returns its length.
    #[inline]
    fn push(&mut self, mut header: Header, head: &[u8], tail: View<'_>) -> usize {
        header.epoch = self.epoch.into();
        header.body_len = ((head.len() + tail.len()) as u16).into();
        self.bytes.extend_from_slice(header.as_bytes());
        self.bytes.extend_from_slice(head);
        tail.append_to(&mut self.bytes);
        size_of::<Header>() + head.len() + tail.len()
    }

    /// Frees what lies before `position`, once that is worth moving the rest for.
    fn forget_before(&mut self, position: u64) {
        let dead = (position - self.base) as usize;
        if dead >= 3 * (self.bytes.len() - dead) {
            self.bytes.drain(..dead);
            self.base = position;
        }
    }
}

/// The small wire's frames.
pub(super) struct SmallOutbox {
    log: Log,
    next_sequence: u32,
    acknowledged: u32,
    /// For each transmission with unacknowledged frames: its first sequence number, and where that
    /// frame starts. A replay on a new wire starts from the front one.
    kept: VecDeque<(u32, u64)>,
    /// The bytes of frames other than packets that lie behind a position that is still needed.
    owed: (usize, u64),
}

impl SmallOutbox {
    pub fn new(epoch: u16) -> Self {
        Self {
            log: Log::new(epoch),
            next_sequence: FIRST_COUNT,
            acknowledged: FIRST_COUNT,
            kept: VecDeque::new(),
            owed: (0, 0),
        }
    }

    pub fn has_unsent(&self) -> bool {
        self.log.sent < self.log.end()
    }

    pub fn is_acknowledged(&self) -> bool {
        self.acknowledged == self.next_sequence
    }

    /// The number of the oldest frame that is kept.
    pub fn acknowledged(&self) -> u32 {
        self.acknowledged
    }

    /// At least half of what is held in frames that no client's window bounds.
    pub fn owed(&self) -> usize {
        self.owed.0
    }

    /// Adds a frame that has no number. Its data is to follow.
    pub fn push(&mut self, header: Header, head: &[u8], tail: &[u8]) {
        self.owed.0 += self.log.push(header, head, tail.into()) + header.data_len();
    }

    /// Adds a frame that has no number and no data.
    pub fn say(&mut self, kind: Kind, body: impl IntoBytes + Immutable) {
        self.push(kind.into(), body.as_bytes(), &[]);
    }

    /// Adds data after the last frame.
    pub fn push_data(&mut self, data: View<'_>) {
        data.append_to(&mut self.log.bytes);
    }

    /// Numbers a frame, and keeps it until it is acknowledged. Returns the next number.
    #[inline]
    pub fn push_numbered(&mut self, kind: Kind, head: &[u8], tail: View<'_>) -> u32 {
        if self
            .kept
            .back()
            .is_none_or(|&(_, start)| start < self.log.sent)
        {
            self.kept.push_back((self.next_sequence, self.log.end()));
        }
        let mut header = Header::from(kind);
        header.sequence = self.next_sequence.into();
        let len = self.log.push(header, head, tail);
        self.owed.0 += if kind == Kind::Packet { 0 } else { len };
        self.next_sequence = self.next_sequence.wrapping_add(1);
        self.next_sequence
    }

    /// Lets go of the frames numbered before `next`.
    pub fn acknowledge(&mut self, next: u32) -> Result<(), LinkError> {
        let open = self.next_sequence.wrapping_sub(self.acknowledged);
        if next.wrapping_sub(self.acknowledged) > open {
            return Err(violation("it acknowledged a frame that was not sent"));
        }
        self.acknowledged = next;
        while self
            .kept
            .get(1)
            .is_some_and(|&(first, _)| has_reached(next, first))
        {
            self.kept.pop_front();
        }
        if self.is_acknowledged() {
            self.kept.clear();
        }
        self.forget();
        Ok(())
    }

    /// Starts over for a new wire, with the numbered frames that are not acknowledged and nothing
    /// else.
    pub fn replay(&mut self, epoch: u16) {
        let old = std::mem::replace(&mut self.log, Log::new(epoch));
        let start = self.kept.front().map_or(old.end(), |&(_, start)| start);
        let mut rest = &old.bytes[(start - old.base) as usize..];
        self.kept.clear();
        (self.next_sequence, self.owed) = (self.acknowledged, (0, 0));
        while let Ok(Some((header, body))) = frame::split(rest) {
            rest = &rest[header.frame_len()..];
            if let Ok(kind) = header.kind()
                && kind.is_numbered()
                && header.sequence.get() == self.next_sequence
            {
                // The other end's old rails are gone, so their writes have landed.
                let body = if kind == Kind::Fence { &[] } else { body };
                self.push_numbered(kind, &[], body.into());
            }
        }
    }

    fn forget(&mut self) {
        let needed = self.kept.front().map_or(u64::MAX, |&(_, start)| start);
        let needed = needed.min(self.log.sent);
        if needed >= self.owed.1 {
            self.owed = (0, self.log.end());
        }
        self.log.forget_before(needed);
    }

    pub fn transmit(&mut self, wire: &mut dyn Wire) -> Result<Sent, LinkError> {
        let unsent = self.log.unsent();
        let offer = Span::of(&unsent[..unsent.len().min(CALL_BYTES)]);
        // SAFETY: the span covers a part of the log, which is not changed during the call.
        let bytes = unsafe { wire.transmit(&[offer]) }?;
        self.log.sent += bytes as u64;
        self.forget();
        Ok(Sent {
            bytes,
            blocked: bytes < offer.len,
        })
    }

    pub fn trim(&mut self) {
        self.log.bytes.shrink_to_fit();
        self.kept.shrink_to_fit();
    }
}

enum Part<T> {
    /// So many bytes of the log.
    Frame(usize),
    Data(Span),
    /// What keeps the data before it in place.
    Keeper(T),
}

/// The bulk wire's frames, and the memory that is lent to follow them.
pub(super) struct BulkOutbox<T> {
    log: Log,
    parts: VecDeque<Part<T>>,
    backlog: usize,
}

impl<T> BulkOutbox<T> {
    pub fn new(epoch: u16) -> Self {
        Self {
            log: Log::new(epoch),
            parts: VecDeque::new(),
            backlog: 0,
        }
    }

    /// The bytes that the wire has yet to take.
    pub fn backlog(&self) -> usize {
        self.backlog
    }

    /// Whether one call to the wire could take more than is waiting.
    pub fn has_room(&self) -> bool {
        self.backlog < CALL_BYTES
    }

    /// The memory that describes the backlog.
    pub fn overhead(&self) -> usize {
        self.log.bytes.len() + self.parts.len() * size_of::<Part<T>>()
    }

    pub fn push(&mut self, header: Header, head: &[u8], tail: &[u8]) {
        let len = self.log.push(header, head, tail.into());
        self.backlog += len;
        self.parts.push_back(Part::Frame(len));
    }

    /// Adds data after the last frame.
    ///
    /// # Safety
    /// The spans must stay readable until `keeper` has come back or the outbox is dropped.
    pub unsafe fn lend(&mut self, data: &[Span], keeper: T) {
        self.backlog += data.iter().map(|span| span.len).sum::<usize>();
        self.parts.extend(data.iter().copied().map(Part::Data));
        self.parts.push_back(Part::Keeper(keeper));
    }

    /// Makes one call to the wire, and adds the keepers of what has gone to `returned`.
    pub fn transmit(
        &mut self,
        wire: &mut dyn Wire,
        spans: &mut Vec<Span>,
        returned: &mut Vec<T>,
    ) -> Result<Sent, LinkError> {
        let offered = self.gather(spans);
        // SAFETY: each span is a part of the log, or was lent and its keeper is still here.
        let bytes = unsafe { wire.transmit(spans) }?;
        self.advance(bytes, returned);
        Ok(Sent {
            bytes,
            blocked: bytes < offered,
        })
    }

    fn gather(&self, spans: &mut Vec<Span>) -> usize {
        spans.clear();
        let mut frames = Span::of(self.log.unsent());
        let mut total = 0;
        for part in &self.parts {
            let span = match *part {
                // Stopping only between frames keeps a slice from leaving as two segments.
                Part::Frame(_) if total >= CALL_BYTES => break,
                _ if spans.len() == CALL_SPANS => break,
                Part::Frame(len) => {
                    let frame = frames.part(0, len);
                    frames = frames.skip(len);
                    frame
                }
                Part::Data(span) => span,
                Part::Keeper(_) => continue,
            };
            total += span.len;
            spans.push(span);
        }
        total
    }

    fn advance(&mut self, mut bytes: usize, returned: &mut Vec<T>) {
        self.backlog -= bytes;
        while let Some(part) = self.parts.front_mut() {
            let left = match part {
                Part::Frame(len) => {
                    let taken = bytes.min(*len);
                    self.log.sent += taken as u64;
                    bytes -= taken;
                    *len -= taken;
                    *len
                }
                Part::Data(span) => {
                    let taken = bytes.min(span.len);
                    bytes -= taken;
                    *span = span.skip(taken);
                    span.len
                }
                Part::Keeper(_) => 0,
            };
            if left > 0 {
                break;
            }
            if let Some(Part::Keeper(keeper)) = self.parts.pop_front() {
                returned.push(keeper);
            }
        }
        self.log.forget_before(self.log.sent);
    }

    pub fn trim(&mut self) {
        self.log.bytes.shrink_to_fit();
        self.parts.shrink_to_fit();
    }
}
