//! Decodes the work requests in a queue pair's rings.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use crate::cq::{Failure, syndrome};
use crate::dma::Span;

pub const BLOCK: usize = 64;
pub const SEGMENT: usize = 16;
/// The longest send request, in bytes.
pub const MAX_SEND_REQUEST: usize = 512;
pub const MAX_MESSAGE: usize = 1 << 30;

const INLINE: u32 = 1 << 31;
const END_OF_LIST_KEY: u32 = 0x100;
const SOLICITED: u8 = 0x02;
const SIGNALLED: u8 = 0x08;
const FENCE: u8 = 0x80;
const SMALL_FENCE: u8 = 0x20;

#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
pub enum Opcode {
    #[default]
    Nop = 0x00,
    Write = 0x08,
    WriteImm = 0x09,
    Send = 0x0a,
    SendImm = 0x0b,
    Read = 0x10,
    CompareSwap = 0x11,
    FetchAdd = 0x12,
}

impl Opcode {
    pub fn from_byte(byte: u8) -> Option<Self> {
        use Opcode::*;
        let all = [
            Nop,
            Write,
            WriteImm,
            Send,
            SendImm,
            Read,
            CompareSwap,
            FetchAdd,
        ];
        all.into_iter().find(|&opcode| opcode as u8 == byte)
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    /// Whether data travels in the reply.
    pub fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }

    pub fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendImm)
    }
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Control {
    modifier: u8,
    index: U16,
    opcode: u8,
    qpn_and_size: U32,
    reserved: [u8; 3],
    flags: u8,
    immediate: U32,
}

#[derive(FromBytes)]
#[repr(C)]
struct RemoteAddress {
    address: U64,
    key: U32,
    /// UCX leaves old bytes here, so a NIC cannot be looking.
    _reserved: U32,
}

#[derive(FromBytes)]
#[repr(C)]
struct Operands {
    swap_or_add: U64,
    compare: U64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct DataPointer {
    len: U32,
    key: U32,
    address: U64,
}

const _: () = assert!(size_of::<Control>() == SEGMENT && size_of::<RemoteAddress>() == SEGMENT);
const _: () = assert!(size_of::<Operands>() == SEGMENT && size_of::<DataPointer>() == SEGMENT);

/// Memory named by a key.
#[derive(Clone, Copy)]
pub struct Segment {
    pub key: u32,
    pub address: u64,
    pub len: usize,
}

impl From<DataPointer> for Segment {
    fn from(pointer: DataPointer) -> Self {
        let len = pointer.len.get();
        Self {
            key: pointer.key.get(),
            address: pointer.address.get(),
            len: if len == 0 { 1 << 31 } else { len as usize },
        }
    }
}

/// A decoded send request. Its payload is `inline`, then `list`.
#[derive(Default)]
pub struct SendRequest {
    pub opcode: Opcode,
    pub signalled: bool,
    pub solicited: bool,
    pub fenced: bool,
    pub immediate: u32,
    pub remote_address: u64,
    pub remote_key: u32,
    pub swap_or_add: u64,
    pub compare: u64,
    pub inline: Vec<u8>,
    pub list: Vec<Segment>,
    pub len: usize,
}

/// Copies the request at block `index` out of the ring, as long as its control segment says.
pub fn copy_request(ring: Span, index: u16) -> Vec<u8> {
    let start = usize::from(index) * BLOCK;
    let control: Control = ring.read(start % ring.len());
    let len = (control.qpn_and_size.get() as usize & 0x3f).max(1) * SEGMENT;
    let mut bytes = Vec::with_capacity(len);
    for done in (0..len).step_by(BLOCK) {
        let block = ring.part((start + done) % ring.len(), BLOCK.min(len - done));
        block.append_to(&mut bytes);
    }
    bytes
}

/// Decodes a request that was found at block `index` of queue pair `qpn`.
pub fn decode(mut bytes: &[u8], qpn: u32, index: u16) -> Result<SendRequest, Failure> {
    let control: Control = take(&mut bytes, "control")?;
    let opcode = check_control(&control, qpn, index).map_err(malformed)?;
    let mut request = SendRequest {
        opcode,
        signalled: control.flags & SIGNALLED != 0,
        solicited: control.flags & SOLICITED != 0,
        fenced: control.flags & FENCE != 0,
        immediate: control.immediate.get(),
        ..SendRequest::default()
    };
    if opcode == Opcode::Nop {
        return Ok(request);
    }
    if !opcode.is_send() {
        let remote: RemoteAddress = take(&mut bytes, "remote address")?;
        (request.remote_address, request.remote_key) = (remote.address.get(), remote.key.get());
    }
    if opcode.is_atomic() {
        let operands: Operands = take(&mut bytes, "atomic")?;
        request.swap_or_add = operands.swap_or_add.get();
        request.compare = operands.compare.get();
    }
    decode_payload(bytes, &mut request)?;

    let len = request.len;
    let rule = match len {
        _ if len > MAX_MESSAGE => format!("{len} bytes are too many (a length of 0 means 2 GiB)"),
        _ if opcode.is_atomic() && len != 8 => format!("an atomic has 8 bytes, not {len}"),
        _ => return Ok(request),
    };
    Err(Failure::new(syndrome::LOCAL_LENGTH, rule))
}

fn check_control(control: &Control, qpn: u32, index: u16) -> Result<Opcode, String> {
    let [.., segments] = control.qpn_and_size.to_bytes();
    let named_qpn = control.qpn_and_size.get() >> 8;
    if control.index != index {
        return Err(format!("the control segment has index {}", control.index));
    }
    if named_qpn != qpn {
        return Err(format!(
            "the control segment names queue pair {named_qpn:#x}"
        ));
    }
    if segments == 0 || usize::from(segments) * SEGMENT > MAX_SEND_REQUEST {
        return Err(format!("the control segment counts {segments} segments"));
    }
    let known_flags = SOLICITED | SIGNALLED | FENCE | SMALL_FENCE;
    if control.modifier != 0 || control.reserved != [0; 3] || control.flags & !known_flags != 0 {
        return Err("reserved bits of the control segment are set".into());
    }
    Opcode::from_byte(control.opcode)
        .ok_or_else(|| format!("opcode {:#x} is not supported", control.opcode))
}

fn decode_payload(mut bytes: &[u8], request: &mut SendRequest) -> Result<(), Failure> {
    while let Ok((header, rest)) = U32::read_from_prefix(bytes) {
        if header.get() & INLINE == 0 {
            let pointer: DataPointer = take(&mut bytes, "data")?;
            request.list.push(pointer.into());
            continue;
        }
        if request.opcode.fetches() || !request.list.is_empty() {
            return Err(malformed(
                "inline data is in a read, in an atomic or after a pointer",
            ));
        }
        let len = (header.get() & !INLINE) as usize;
        let data = rest.get(..len);
        let data = data.ok_or_else(|| malformed("inline data runs past the last segment"))?;
        request.inline.extend_from_slice(data);
        bytes = &bytes[(size_of::<U32>() + len).next_multiple_of(SEGMENT)..];
    }
    request.len = request.inline.len() + total_len(&request.list);
    Ok(())
}

/// The scatter list of one entry of a receive ring.
pub fn decode_receive(entry: Span) -> Vec<Segment> {
    (0..entry.len())
        .step_by(SEGMENT)
        .map(|offset| entry.read::<DataPointer>(offset))
        .take_while(|pointer| pointer.key != END_OF_LIST_KEY)
        .map(Segment::from)
        .collect()
}

pub fn total_len(list: &[Segment]) -> usize {
    list.iter().map(|segment| segment.len).sum()
}

fn take<T: FromBytes>(bytes: &mut &[u8], name: &str) -> Result<T, Failure> {
    let (segment, rest) = T::read_from_prefix(bytes)
        .map_err(|_| malformed(format!("the {name} segment is missing")))?;
    *bytes = rest;
    Ok(segment)
}

fn malformed(rule: impl Into<String>) -> Failure {
    Failure::new(syndrome::LOCAL_QP_OPERATION, rule)
}
