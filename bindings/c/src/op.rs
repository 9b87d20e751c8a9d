//! Describing operations and posting them.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{ptr, slice};

use corelane::{Buffer, Error, ErrorKind, Filter, Key, Op};
use corelane_dynamic::{Failure, on_lane};

use crate::arguments::{CORELANE_NO_STREAM, array, duration, given, grown, stream, view};
use crate::client::{corelane_lane, enter};
use crate::completion::{conclude, corelane_completion};
use crate::part::{Parts, corelane_part, corelane_piece, corelane_strided, listed, pages};
use crate::peer::corelane_peer;
use crate::region::{corelane_key, corelane_region};
use crate::status::{corelane_status, guarded};

/// Sends `len` bytes at `data`, or at `offset` in `region`, to `peer` with `tag`.
pub const CORELANE_OP_SEND: u32 = 1;
/// Receives up to `len` bytes at `data`, or at `offset` in `region`, from `peer` or, if that is
/// null, from anyone. The message's tag must equal `tag` in every bit that `ignore` does not set.
pub const CORELANE_OP_RECV: u32 = 2;
/// Copies `pieces` from `region` into the region of `peer` that `key` opens, or does so for `parts`.
pub const CORELANE_OP_WRITE: u32 = 3;
/// Copies `pieces` into `region` from the region of `peer` that `key` opens, or does so for `parts`.
pub const CORELANE_OP_READ: u32 = 4;
/// Adds `value` to the 64-bit word at `offset` in the region of `peer` that `key` opens.
pub const CORELANE_OP_FETCH_ADD: u32 = 5;
/// Stores `value` in that word if it equals `expected`.
pub const CORELANE_OP_COMPARE_SWAP: u32 = 6;
/// Completes after the earlier reads, writes and atomics on `peer`, and holds back later ones.
pub const CORELANE_OP_FLUSH: u32 = 7;
/// As a receive, but throws the message away, and never fetches a large one. Its send succeeds.
pub const CORELANE_OP_DISCARD: u32 = 8;

/// After a read's or a write's data has moved, sends the peer `len` bytes at `data` with `tag`.
pub const CORELANE_NOTIFY: u32 = 1;

/// As `ignore`: any tag.
#[allow(dead_code, reason = "for the header")]
pub const CORELANE_ANY_TAG: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// The longest notification, and the longest message of `corelane_try_send`.
pub const CORELANE_MAX_IN_PLACE: usize = 16384;

/// An operation. Its kind says which fields count; leave the others zero. The post copies it all,
/// but for the bytes of a send or a receive, which the operation owns until it completes.
#[repr(C)]
pub struct corelane_op {
    /// `sizeof(corelane_op)`.
    pub size: usize,
    /// `CORELANE_OP_*`.
    pub kind: u32,
    /// Any of `CORELANE_NOTIFY` and `CORELANE_NO_STREAM`.
    pub flags: u32,
    /// The other end.
    pub peer: *const corelane_peer,
    /// The local region.
    pub region: *const corelane_region,
    /// The key of the peer's region.
    pub key: *const corelane_key,
    /// A page list, of up to 4,194,304 pieces.
    pub pieces: *const corelane_piece,
    /// The number of `pieces`.
    pub count: usize,
    /// The bytes of a message or a notification.
    pub data: *mut c_void,
    /// Their number.
    pub len: usize,
    /// The tag of a message or a notification.
    pub tag: u64,
    /// The bits of the tag that a receive does not compare.
    pub ignore: u64,
    /// Where an atomic's word or a message lies in its region.
    pub offset: u64,
    /// An atomic's operand.
    pub value: u64,
    /// What a compare-swap expects.
    pub expected: u64,
    /// The deadline, counted from the post, in place of the client's.
    pub timeout_ns: u64,
    /// Comes back in the completion.
    pub context: u64,
    /// A `cudaStream_t`, whose work so far must end before this starts; the post does not wait. By
    /// default an operation on GPU memory follows the default streams of that memory's context.
    pub stream: *mut c_void,
    /// A page list, in place of `pieces`.
    pub strided: *const corelane_strided,
    /// Up to 4,096 pairs of regions for one read or write, in place of `region` and `key`.
    pub parts: *const corelane_part,
    /// The number of `parts`.
    pub part_count: usize,
}

pub(crate) fn filter(peer: Option<&corelane_peer>, tag: u64, ignore: u64) -> Filter<'_> {
    let filter = Filter::masked(tag, !ignore);
    peer.map_or(filter, |it| filter.from(&it.peer))
}

/// An operation that has been copied from the caller, who has vouched for its pointers.
struct Described {
    op: corelane_op,
    key: Option<Key>,
    parts: Option<Box<Parts>>,
}

impl Described {
    /// # Safety
    /// The header's contract, for as long as the result is used.
    #[inline(always)]
    unsafe fn new(op: *const corelane_op) -> Result<Self, Failure> {
        // SAFETY: the caller's promise.
        let op = unsafe { grown(op, "op")? };
        // SAFETY: the caller's promise.
        let key = unsafe { op.key.as_ref() }.map(corelane_key::open);
        let key = key.transpose()?;
        let has_parts = !op.parts.is_null() || op.part_count > 0 || !op.strided.is_null();
        // SAFETY: the caller's promise.
        let parts = has_parts.then(|| unsafe { Self::parts(&op) }).transpose()?;
        Ok(Self { op, key, parts })
    }

    /// # Safety
    /// As for `new`.
    #[cold]
    unsafe fn parts(op: &corelane_op) -> Result<Box<Parts>, Failure> {
        let is_single = op.parts.is_null() && op.part_count == 0;
        if !is_single && (!op.region.is_null() || !op.key.is_null()) {
            return Err(Failure::invalid(
                "give op.parts, or op.region and op.key, and not both",
            ));
        }
        let single = [corelane_part {
            region: op.region,
            key: op.key,
            pieces: ptr::null(),
            count: 0,
            strided: ptr::null(),
        }];
        // SAFETY: the caller's promise.
        unsafe {
            let parts = match is_single {
                true => &single,
                false => slice::from_raw_parts(
                    array(op.parts, op.part_count, "op.parts")?,
                    op.part_count,
                ),
            };
            Parts::new(parts, pages(op.pieces, op.count, op.strided)?).map(Box::new)
        }
    }

    #[inline(always)]
    fn buffer(&self) -> Result<Buffer, Failure> {
        let corelane_op { offset, len, .. } = self.op;
        // SAFETY: the promise made to `new`.
        let Some(corelane_region { region, .. }) = (unsafe { self.op.region.as_ref() }) else {
            let start = array(self.op.data.cast::<u8>(), len, "op.data")?;
            // SAFETY: the caller leaves the bytes to the operation until it completes.
            return Ok(unsafe { Buffer::from_raw(start, len) });
        };
        let (offset, total) = (offset as usize, region.len());
        if offset > total || len > total - offset {
            let why = format!("{len} bytes at {offset} lie outside a region of {total} bytes");
            return Err(Error::new(ErrorKind::OutOfBounds, why).into());
        }
        Ok(region.slice(offset, len))
    }

    #[inline(always)]
    fn build(&self) -> Result<Op<'_>, Failure> {
        let it = &self.op;
        // SAFETY: the promise made to `new`.
        let (handle, region) = unsafe { (it.peer.as_ref(), it.region.as_ref()) };
        let peer = || given(handle, "op.peer").map(|it| &it.peer);
        let region = || given(region, "op.region").map(|it| &it.region);
        let key = || given(self.key.as_ref(), "op.key");
        // SAFETY: the promise made to `new`.
        let pieces = || unsafe { listed(it.pieces, it.count) };
        let parts = self.parts.as_deref().map(Parts::get);
        let op = match it.kind {
            CORELANE_OP_SEND => Op::send_buffer(peer()?, it.tag, self.buffer()?),
            CORELANE_OP_RECV => Op::recv(filter(handle, it.tag, it.ignore), self.buffer()?),
            CORELANE_OP_DISCARD => Op::discard(filter(handle, it.tag, it.ignore)),
            CORELANE_OP_WRITE => match parts {
                Some(parts) => Op::write_many(peer()?, parts),
                None => Op::write_pages(peer()?, region()?, key()?, pieces()?),
            },
            CORELANE_OP_READ => match parts {
                Some(parts) => Op::read_many(peer()?, parts),
                None => Op::read_pages(peer()?, region()?, key()?, pieces()?),
            },
            CORELANE_OP_FETCH_ADD => Op::fetch_add(peer()?, key()?, it.offset, it.value),
            CORELANE_OP_COMPARE_SWAP => {
                Op::compare_swap(peer()?, key()?, it.offset, it.expected, it.value)
            }
            CORELANE_OP_FLUSH => Op::flush(peer()?),
            other => return Err(Failure::invalid(format!("op.kind cannot be {other}"))),
        };
        let op = op.stream(stream(it.stream, it.flags)?);
        let op = match it.flags & !CORELANE_NO_STREAM {
            0 => op,
            CORELANE_NOTIFY => {
                // SAFETY: the promise made to `new`.
                op.notify(it.tag, unsafe { view(it.data, it.len, "op.data")? })
            }
            _ => return Err(Failure::invalid(format!("op.flags cannot be {}", it.flags))),
        };
        Ok(match it.timeout_ns {
            0 => op.context(it.context),
            timeout => op.context(it.context).timeout(duration(timeout)?),
        })
    }
}

/// Posts an operation. If this succeeds the operation completes exactly once, and otherwise never.
/// `id`, which may be null, is for `corelane_cancel`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_post(
    lane: Option<&corelane_lane>,
    op: *const corelane_op,
    id: Option<&mut MaybeUninit<u64>>,
) -> corelane_status {
    guarded(|| {
        // SAFETY: the header's contract.
        let described = unsafe { Described::new(op)? };
        let op = described.build()?;
        let posted = on_lane!(enter(lane)?, |lane| lane.post(op)).map_err(Error::from)?;
        if let Some(id) = id {
            id.write(posted.into());
        }
        Ok(())
    })
}

/// Posts from the front of `ops` until one would block, and says in `posted` how many that was. If
/// one is malformed, none is posted. `ids` is null, or has room for `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_post_burst(
    lane: Option<&corelane_lane>,
    ops: *const corelane_op,
    count: usize,
    ids: *mut u64,
    posted: Option<&mut MaybeUninit<usize>>,
) -> corelane_status {
    guarded(|| {
        let posted = given(posted, "posted")?.write(0);
        let (mut next, mut described) = (array(ops, count, "ops")?, Vec::with_capacity(count));
        for _ in 0..count {
            // SAFETY: the header's contract. The caller's release sets the size of its items.
            unsafe {
                let item = Described::new(next)?;
                next = next.byte_add(item.op.size);
                described.push(item);
            }
        }
        let ops = described.iter().map(Described::build);
        let (mut ops, mut given_ids) = (ops.collect::<Result<_, _>>()?, Vec::with_capacity(count));
        *posted = on_lane!(enter(lane)?, |it| it.post_burst(&mut ops, &mut given_ids));
        for (index, &id) in given_ids.iter().enumerate().filter(|_| !ids.is_null()) {
            // SAFETY: there is room for `count`, and no more were posted.
            unsafe { ids.add(index).write(id.into()) };
        }
        Ok(())
    })
}

/// Posts an operation, waits for it and returns its status. `completion` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_run(
    lane: Option<&corelane_lane>,
    op: *const corelane_op,
    completion: Option<&mut MaybeUninit<corelane_completion>>,
) -> corelane_status {
    guarded(|| {
        // SAFETY: the header's contract.
        let described = unsafe { Described::new(op)? };
        let op = described.build()?;
        let ended = on_lane!(enter(lane)?, |lane| lane.run_to_completion(op))?;
        conclude(ended, completion)
    })
}

/// Stops an operation that is still in flight. It completes as ever: with `CORELANE_CANCELLED`, or
/// as it would have if that was too late.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_cancel(lane: Option<&corelane_lane>, id: u64) -> corelane_status {
    guarded(|| {
        on_lane!(enter(lane)?, |lane| lane.cancel(id.into()));
        Ok(())
    })
}
