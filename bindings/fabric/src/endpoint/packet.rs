//! What endpoints send each other, as Corelane messages.
//!
//! An application's message travels as an *envelope*, under the application's tag, so the library
//! matches it. An envelope is a [`Head`] and then the bytes. If they are more than [`INLINE`], they
//! follow as a *body*, under a tag of its own, which the receiver asks for once it has the envelope.
//!
//! A read, a write or an atomic is a [`Request`], which the target answers with a *reply*.

#![forbid(unsafe_code)]

use std::ffi::c_int;

use corelane::MAX_IN_PLACE;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The most bytes that travel with their envelope or request.
pub const INLINE: usize = MAX_IN_PLACE - 64;

/// The bits of a tag that are the application's. With the top bit set, the next two say what else a
/// message is, and the low ones hold the number that its initiator gave the operation.
pub const TAG_BITS: u64 = u64::MAX >> 1;
pub const UNTAGGED: u64 = 0b100 << 61;
pub const REQUEST: u64 = 0b101 << 61;
const BODY: u64 = 0b110 << 61;
const REPLY: u64 = 0b111 << 61;
const NUMBER_BITS: u64 = (1 << 48) - 1;
/// A reply's error number, or 0.
pub const ERRNO_BITS: u64 = 0xfff << 48;

pub fn body_tag(number: u64) -> u64 {
    BODY | number & NUMBER_BITS
}

pub fn reply_tag(number: u64, errno: c_int) -> u64 {
    REPLY | (errno as u64) << 48 & ERRNO_BITS | number & NUMBER_BITS
}

pub fn errno_of(tag: u64) -> c_int {
    ((tag & ERRNO_BITS) >> 48) as c_int
}

// The flags of a head.
const HAS_DATA: u32 = 1;
pub const HAS_BODY: u32 = 2;
/// The sender waits for a reply that says the message is in the receiver's buffer.
pub const WANTS_REPLY: u32 = 4;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Head {
    /// The remote CQ data.
    data: U32,
    flags: U32,
}

impl Head {
    #[inline(always)]
    pub fn new(data: Option<u64>, flags: u32) -> Self {
        Self {
            data: (data.unwrap_or(0) as u32).into(),
            flags: (flags | data.map_or(0, |_| HAS_DATA)).into(),
        }
    }

    #[inline(always)]
    pub fn data(self) -> Option<u64> {
        self.has(HAS_DATA).then_some(self.data.get().into())
    }

    #[inline(always)]
    pub fn has(self, flags: u32) -> bool {
        self.flags.get() & flags != 0
    }
}

/// Follows the head of an envelope that has a body or wants a reply.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Sequel {
    pub number: U64,
    pub len: U64,
}

pub struct Envelope<'a> {
    pub head: Head,
    pub number: u64,
    /// Of the whole message.
    pub len: usize,
    pub inline: &'a [u8],
}

impl<'a> Envelope<'a> {
    #[inline(always)]
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        let (head, mut inline) = Head::read_from_prefix(bytes).ok()?;
        let (mut number, mut len) = (0, inline.len());
        if head.has(HAS_BODY | WANTS_REPLY) {
            let (sequel, rest) = Sequel::read_from_prefix(inline).ok()?;
            (number, len, inline) = (sequel.number.get(), sequel.len.get() as usize, rest);
        }
        (head.has(HAS_BODY) || len == inline.len()).then_some(Self {
            head,
            number,
            len,
            inline,
        })
    }
}

// The kinds of request.
pub const READ: u8 = 0;
pub const WRITE: u8 = 1;
pub const UPDATE: u8 = 2;
pub const FETCH: u8 = 3;
pub const COMPARE: u8 = 4;

/// It is followed by a write's bytes, unless they are a body, or by an atomic's arguments. The reply
/// holds what was read or fetched.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Request {
    pub head: Head,
    pub number: U64,
    pub key: U64,
    pub addr: U64,
    /// In bytes.
    pub len: U64,
    pub kind: u8,
    pub datatype: u8,
    pub op: u8,
}

const _: () = assert!(INLINE + size_of::<Request>() <= MAX_IN_PLACE);
