//! What modelled NICs say to each other.
//!
//! A message is cut into requests of at most [`CHUNK`] bytes, and each request gets one reply. A
//! packet that a real network would drop is answered with [`Verdict::Lost`], so that retries
//! depend on what happened and never on how late the other process was scheduled.

use zerocopy::{FromZeros, Immutable, IntoBytes, TryFromBytes};

use crate::address::Route;
use crate::timing::Time;

pub const CHUNK: usize = 64 << 10;
pub const PSN_MASK: u32 = 0xff_ffff;

#[derive(Clone, Copy, PartialEq, FromZeros, IntoBytes, Immutable)]
#[repr(u8)]
pub enum Verdict {
    /// The packet is a request.
    None = 0,
    Done,
    /// The detail is the responder's RNR timer.
    NotReady,
    /// The detail is a syndrome.
    Refused,
    /// The detail is a [`Loss`].
    Lost,
}

/// Why a request got no answer.
#[derive(Clone, Copy, TryFromBytes)]
#[repr(u8)]
pub enum Loss {
    NoProcess,
    NoQueuePair,
    NotReceiving,
    PortDown,
    ReplyLost,
    OtherRail,
    WrongAddress,
    NotRoutable,
    OtherPeer,
    OtherPartition,
    WrongPsn,
}

impl Loss {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NoProcess => "the peer's process is gone",
            Self::NoQueuePair => "the peer has no such queue pair",
            Self::NotReceiving => "the peer's queue pair is not ready to receive",
            Self::PortDown => "a port is down",
            Self::ReplyLost => "replies are being lost",
            Self::OtherRail => "the peer is on another rail",
            Self::WrongAddress => "the peer's port has no such LID, or GID of this RoCE version",
            Self::NotRoutable => "the peer is on another subnet and the address is not routable",
            Self::OtherPeer => "the peer's queue pair is connected to another address",
            Self::OtherPartition => "the P_Keys are of two partitions, or both limited",
            Self::WrongPsn => "the peer expects another PSN",
        }
    }
}

/// A reply repeats its request's header, with a verdict.
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub route: Route,
    /// Changes whenever the requester starts again, so that it can ignore older replies.
    pub attempt: u64,
    /// When the packet's last byte reaches the other port.
    pub reaches_at: Time,
    pub remote_address: u64,
    pub swap_or_add: u64,
    pub compare: u64,
    pub remote_key: u32,
    /// That of the requester's first segment, whose socket the reply has to reach.
    pub local_key: u32,
    pub reserved: u32,
    pub immediate: u32,
    pub requester: u32,
    pub responder: u32,
    pub psn: u32,
    pub mtu: u32,
    pub message_len: u32,
    /// Which part of the message this request carries or asks for.
    pub offset: u32,
    pub len: u32,
    /// The bytes that follow this header.
    pub payload_len: u32,
    pub max_rd_atomic: u32,
    pub opcode: u8,
    pub solicited: u8,
    pub verdict: Verdict,
    pub detail: u8,
}

impl Header {
    /// The offset and length of this request's part of the message.
    pub fn part(&self) -> (usize, usize) {
        (self.offset as usize, self.len as usize)
    }

    pub fn ends_message(&self) -> bool {
        self.offset + self.len == self.message_len
    }

    /// How many packets of the path's MTU this request stands for.
    pub fn psn_count(&self) -> u32 {
        self.len.div_ceil(self.mtu).max(1)
    }

    pub fn next_psn(&self) -> u32 {
        (self.psn + self.psn_count()) & PSN_MASK
    }
}

pub struct Packet {
    pub header: Header,
    pub payload: Vec<u8>,
}

/// A responder's reply to a request.
pub enum Answer {
    Done(Vec<u8>),
    NotReady { timer: u8 },
    Refused { syndrome: u8 },
    Lost(Loss),
}

impl Answer {
    pub fn into_reply(self, mut header: Header) -> Packet {
        let payload;
        (header.verdict, header.detail, payload) = match self {
            Self::Done(payload) => (Verdict::Done, 0, payload),
            Self::NotReady { timer } => (Verdict::NotReady, timer, Vec::new()),
            Self::Refused { syndrome } => (Verdict::Refused, syndrome, Vec::new()),
            Self::Lost(loss) => (Verdict::Lost, loss as u8, Vec::new()),
        };
        Packet { header, payload }
    }

    /// The answer that a packet holds, unless it is a request.
    pub fn of_reply(Packet { header, payload }: Packet) -> Option<Self> {
        let detail = header.detail;
        Some(match header.verdict {
            Verdict::None => return None,
            Verdict::Done => Self::Done(payload),
            Verdict::NotReady => Self::NotReady { timer: detail },
            Verdict::Refused => Self::Refused { syndrome: detail },
            Verdict::Lost => Self::Lost(Loss::try_read_from_bytes(&[detail]).ok()?),
        })
    }
}
