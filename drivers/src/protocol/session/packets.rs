//! The numbering of frames; packets; and the fences that order them after writes on rails.

#![forbid(unsafe_code)]

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use super::{Landing, Session};
use crate::protocol::LinkError;
use crate::protocol::frame::{
    FIRST_COUNT, Header, Kind, MarkCount, PacketHead, has_reached, head_as, violation, wrong_length,
};
use crate::protocol::inbox::Next;
use crate::protocol::job::Job;
use crate::protocol::outbox::SmallOutbox;
use crate::transport::{Host, MAX_PAYLOAD, Packet, RouteId, Token};

/// With nothing to ride on, an acknowledgement goes alone after this many bytes on the small wire.
/// The sender keeps all that follows an unacknowledged frame, so frames of every kind count.
const ACK_AFTER: usize = 32 << 10;

/// What has arrived.
pub(super) struct Inbound {
    next_sequence: u32,
    unacknowledged_bytes: usize,
}

impl Inbound {
    pub fn new() -> Self {
        Self {
            next_sequence: FIRST_COUNT,
            unacknowledged_bytes: 0,
        }
    }

    #[inline]
    pub fn accept(&mut self, header: &Header) -> Result<(), LinkError> {
        if header.sequence.get() != self.next_sequence {
            return Err(violation("a frame is out of sequence"));
        }
        self.next_sequence = self.next_sequence.wrapping_add(1);
        self.unacknowledged_bytes += header.frame_len();
        Ok(())
    }

    /// Counts a frame of the small wire that has no number.
    #[inline]
    pub fn pass(&mut self, header: &Header) {
        if self.unacknowledged_bytes > 0 {
            self.unacknowledged_bytes += header.frame_len();
        }
    }

    pub fn must_acknowledge(&self) -> bool {
        self.unacknowledged_bytes >= ACK_AFTER
    }

    pub fn acknowledge(&mut self, outbox: &mut SmallOutbox) {
        if self.unacknowledged_bytes > 0 {
            self.tell(Kind::Ack, outbox);
        }
    }

    /// Tells the other end which frame is expected next.
    pub fn tell(&mut self, kind: Kind, outbox: &mut SmallOutbox) {
        self.unacknowledged_bytes = 0;
        outbox.say(kind, U32::new(self.next_sequence));
    }
}

/// A fence that has not been acknowledged.
pub(super) struct Fence {
    /// The sequence number after its own.
    end: u32,
    /// How many of the present rails it names.
    pub rails: usize,
    /// The token and serial of the flush that it completes.
    flush: Option<(Token, u64)>,
}

impl Session {
    #[inline]
    pub fn send(&mut self, packet: Packet<'_>) {
        assert!(packet.payload.len() <= MAX_PAYLOAD);
        let head = PacketHead {
            route: packet.to.0.into(),
            kind: packet.kind,
            word: packet.word.into(),
        };
        (self.small).push_numbered(Kind::Packet, head.as_bytes(), packet.payload);
        self.counters.packets_sent.add(1);
    }

    pub(super) fn send_fence(&mut self, flush: Option<(Token, u64)>) {
        let marks = self.rails.fence();
        let end = self
            .small
            .push_numbered(Kind::Fence, &[], marks.as_bytes().into());
        let rails = marks.len();
        self.fences.push_back(Fence { end, rails, flush });
    }

    /// Whether every transfer has completed and every packet has arrived. If the packets are in
    /// doubt, asks.
    pub fn drain(&mut self) -> bool {
        if !self.small.is_acknowledged() && self.fences.is_empty() {
            self.send_fence(None);
        }
        let is_done = self.jobs.is_empty() && self.bursts.is_empty() && self.completed.is_empty();
        self.small.is_acknowledged() && is_done
    }

    #[inline]
    pub(super) fn on_packet(
        &mut self,
        header: &Header,
        body: &[u8],
        host: &mut dyn Host,
    ) -> Result<(), LinkError> {
        let (head, payload) = head_as::<PacketHead>(body)?;
        self.inbound.accept(header)?;
        self.counters.packets_received.add(1);
        host.deliver(Packet {
            to: RouteId(head.route.get()),
            kind: head.kind,
            word: head.word.get(),
            payload: payload.into(),
        });
        Ok(())
    }

    pub(super) fn on_fence(
        &mut self,
        header: &Header,
        body: &[u8],
    ) -> Result<Next<Landing>, LinkError> {
        let marks = <[MarkCount]>::ref_from_bytes(body).map_err(|_| wrong_length())?;
        if !self.rails.have_arrived(marks)? {
            return Ok(Next::Hold);
        }
        self.inbound.accept(header)?;
        self.inbound.unacknowledged_bytes += ACK_AFTER;
        Ok(Next::Frame)
    }

    pub(super) fn on_ack(&mut self, next: u32) -> Result<(), LinkError> {
        self.small.acknowledge(next)?;
        while self
            .fences
            .front()
            .is_some_and(|fence| has_reached(next, fence.end))
        {
            let Some(fence) = self.fences.pop_front() else {
                break;
            };
            self.rails.confirm(fence.rails);
            let Some((token, serial)) = fence.flush else {
                continue;
            };
            // A cancelled flush has completed already, and its token may be in use again.
            let is_it = |job: &Job| job.serial == serial;
            if self.jobs.get(&token).is_some_and(is_it) {
                self.complete(token);
            }
        }
        Ok(())
    }
}
