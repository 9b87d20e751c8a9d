//! The frames that cross a wire, and the checks on their form. docs/wire-protocol.md says what
//! each one means.

#![forbid(unsafe_code)]

use zerocopy::little_endian::{U16, U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::LinkError;
use crate::transport::MAX_PAYLOAD;

/// The most rails that a path has.
pub const MAX_RAILS: usize = 8;
/// The most data that follows one frame.
pub(super) const MAX_DATA: usize = 256 << 10;
/// The most data that follows a frame on the small wire.
pub(super) const SMALL_DATA: usize = 4 << 10;
/// The most extents in one request.
pub(super) const MAX_EXTENTS: usize = 256;
/// The longest frame, not counting the data that follows it.
pub(super) const MAX_FRAME: usize = size_of::<Header>() + MAX_PAYLOAD;
/// Where every 32-bit count on a path starts: so near the wrap that all use crosses it early.
pub(super) const FIRST_COUNT: u32 = u32::MAX - 40;
/// The epoch of a path's first links.
pub(super) const FIRST_EPOCH: u16 = 1;

/// The `code` of an answer to an atomic that the region's NIC has to carry out.
pub(super) const USE_NIC: u8 = 0xff;

/// Whether the wrapping count `count` has reached `goal`.
pub(super) fn has_reached(count: u32, goal: u32) -> bool {
    count.wrapping_sub(goal).cast_signed() >= 0
}

/// The error for a peer that broke the rule `rule`.
#[cold]
pub(super) fn violation(rule: &'static str) -> LinkError {
    LinkError::from(format!("the remote engine broke the protocol: {rule}"))
        .fatal("the peer's engine broke the protocol")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Kind {
    Packet = 1,
    Fence = 2,
    Ack = 3,
    Write = 4,
    Read = 5,
    Atomic = 6,
    Data = 7,
    Answer = 8,
    Abandon = 9,
    Ask = 10,
    Grant = 11,
    Recall = 12,
    Return = 13,
    Fetched = 14,
    Resume = 15,
}

/// The start of every frame. What the last three fields and `code` hold depends on the kind.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Header {
    kind: u8,
    pub code: u8,
    pub epoch: U16,
    /// The length of the body.
    pub len: U32,
    /// A sequence number, a slice's tag or a lease's id.
    pub id: U32,
    pub route: U32,
    pub word: U64,
}

impl Header {
    /// A header whose epoch and length the outbox fills in.
    pub fn new(kind: Kind, id: u32) -> Self {
        Self {
            kind: kind as u8,
            code: 0,
            epoch: U16::ZERO,
            len: U32::ZERO,
            id: id.into(),
            route: U32::ZERO,
            word: U64::ZERO,
        }
    }

    pub fn code(self, code: u8) -> Self {
        Self { code, ..self }
    }

    pub fn route(self, route: u32) -> Self {
        Self {
            route: route.into(),
            ..self
        }
    }

    pub fn word(self, word: u64) -> Self {
        Self {
            word: word.into(),
            ..self
        }
    }

    pub fn kind(&self) -> Result<Kind, LinkError> {
        use Kind::*;
        const KINDS: [Kind; 15] = [
            Packet, Fence, Ack, Write, Read, Atomic, Data, Answer, Abandon, Ask, Grant, Recall,
            Return, Fetched, Resume,
        ];
        let found = KINDS.get(usize::from(self.kind).wrapping_sub(1));
        found
            .copied()
            .ok_or_else(|| violation("unknown kind of frame"))
    }

    /// Whether the frame's `id` is a sequence number, and it outlives its epoch.
    pub fn is_numbered(&self) -> bool {
        use Kind::*;
        matches!(self.kind(), Ok(Packet | Fence | Atomic | Fetched))
    }

    /// How many bytes of data follow the body.
    pub fn data_len(&self) -> usize {
        match self.kind() {
            Ok(Kind::Write | Kind::Data) => self.word.get() as usize,
            _ => 0,
        }
    }
}

/// The start of a `Write`'s or `Read`'s body; its extents follow.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Request {
    pub region: U128,
    /// Names the transfer in an `Abandon`.
    pub transfer: U64,
    /// The end of the whole transfer's farthest piece, so that all of its slices fail alike.
    pub reach: U64,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Extent {
    pub offset: U64,
    pub len: U32,
}

/// An `Atomic`'s body. The header's `code` says which operation it is.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct AtomicRequest {
    pub region: U128,
    pub transfer: U64,
    pub offset: U64,
    pub operands: [U64; 2],
}

pub(super) const FETCH_ADD: u8 = 1;
pub(super) const COMPARE_SWAP: u8 = 2;

/// A `Fence`'s body: for each rail, the count of marks that must have arrived.
pub(super) type Marks = [U32; MAX_RAILS];

/// The marks of a fence that waits for nothing.
pub(super) const NO_MARKS: Marks = [U32::new(FIRST_COUNT); MAX_RAILS];

/// A `Grant`'s body.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Terms {
    pub address: U64,
    pub len: U64,
    pub rkeys: [U32; MAX_RAILS],
    /// A bit for each rail whose key is valid; none if the region can only be served.
    pub rails: u8,
    pub rights: u8,
}

const _: () = {
    assert!(size_of::<Header>() == 24);
    assert!(size_of::<Request>() == 32);
    assert!(size_of::<Extent>() == 12);
    assert!(size_of::<AtomicRequest>() == 48);
    assert!(size_of::<Terms>() == 50);
    assert!(size_of::<Request>() + MAX_EXTENTS * size_of::<Extent>() <= MAX_PAYLOAD);
};

/// The first frame in `bytes` and its body, or `None` if it has not all arrived.
pub(super) fn split(bytes: &[u8]) -> Result<Option<(&Header, &[u8])>, LinkError> {
    let Ok((header, rest)) = Header::ref_from_prefix(bytes) else {
        return Ok(None);
    };
    let len = header.len.get() as usize;
    if len > MAX_PAYLOAD {
        return Err(violation("a frame is too long"));
    }
    Ok(rest.get(..len).map(|body| (header, body)))
}

/// A body of fixed length.
pub(super) fn body_as<T: FromBytes>(body: &[u8]) -> Result<T, LinkError> {
    T::read_from_bytes(body).map_err(|_| violation("a frame has the wrong length for its kind"))
}

/// The body of a `Write` or `Read`, whose extents lie within its reach and add up to the header's
/// `word`, which is at most [`MAX_DATA`].
pub(super) fn request<'a>(
    header: &Header,
    body: &'a [u8],
) -> Result<(&'a Request, &'a [Extent]), LinkError> {
    let parse = || {
        let (request, rest) = Request::ref_from_prefix(body).ok()?;
        let extents = <[Extent]>::ref_from_bytes(rest).ok()?;
        let mut total = 0;
        for extent in extents {
            let len = u64::from(extent.len.get());
            // A reach of `u64::MAX`, which an overflow gives, fits no region.
            (extent.offset.get().saturating_add(len) <= request.reach.get()).then_some(())?;
            total += len;
        }
        (extents.len() <= MAX_EXTENTS && total <= MAX_DATA as u64 && total == header.word.get())
            .then_some((request, extents))
    };
    parse().ok_or_else(|| violation("a request's extents are malformed"))
}
