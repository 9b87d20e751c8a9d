//! Messages with no operation to describe: blocking calls, and the fastest ones.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use corelane::{Buffer, ErrorKind, MAX_IN_PLACE, Message, Op, ViewMut};
use corelane_dynamic::{Failure, on_lane};

use crate::arguments::{array, given, view};
use crate::client::{corelane_lane, enter};
use crate::completion::{conclude, corelane_completion, of_message};
use crate::op::{CORELANE_MAX_IN_PLACE, filter};
use crate::peer::corelane_peer;
use crate::status::{corelane_status, guarded};

// A later, larger limit must not overrun the buffers of programs built before it.
const _: () = assert!(CORELANE_MAX_IN_PLACE == MAX_IN_PLACE);

/// Sends a message of any length, and waits until `data` is free again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_send(
    lane: Option<&corelane_lane>,
    peer: Option<&corelane_peer>,
    tag: u64,
    data: *const c_void,
    len: usize,
) -> corelane_status {
    guarded(|| {
        // SAFETY: the header's contract.
        let data = unsafe { view(data, len, "data")? };
        let peer = &given(peer, "peer")?.peer;
        Ok(on_lane!(enter(lane)?, |lane| lane.send(peer, tag, data))?)
    })
}

/// Sends up to `CORELANE_MAX_IN_PLACE` bytes now, or returns `CORELANE_WOULD_BLOCK`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_try_send(
    lane: Option<&corelane_lane>,
    peer: Option<&corelane_peer>,
    tag: u64,
    data: *const c_void,
    len: usize,
) -> corelane_status {
    guarded(|| {
        // SAFETY: the header's contract.
        let data = unsafe { view(data, len, "data")? };
        let peer = &given(peer, "peer")?.peer;
        Ok(on_lane!(enter(lane)?, |it| it.try_send(peer, tag, data))?)
    })
}

/// Waits for a message from `peer`, or from anyone if that is null, whose tag equals `tag` in every
/// bit that `ignore` does not set. `completion` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_recv(
    lane: Option<&corelane_lane>,
    peer: Option<&corelane_peer>,
    tag: u64,
    ignore: u64,
    data: *mut c_void,
    capacity: usize,
    completion: Option<&mut MaybeUninit<corelane_completion>>,
) -> corelane_status {
    guarded(|| {
        let start = array(data.cast::<u8>(), capacity, "data")?;
        // SAFETY: the header's contract, and the receive ends before this call does.
        let buffer = unsafe { Buffer::from_raw(start, capacity) };
        let op = Op::recv(filter(peer, tag, ignore), buffer);
        let ended = on_lane!(enter(lane)?, |lane| lane.run_to_completion(op))?;
        conclude(ended, completion)
    })
}

/// As `corelane_recv` for a message that has come, or returns `CORELANE_WOULD_BLOCK`. `capacity`
/// must be at least `CORELANE_MAX_IN_PLACE`. A longer message gives `CORELANE_TRUNCATED`, and stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_try_recv(
    lane: Option<&corelane_lane>,
    peer: Option<&corelane_peer>,
    tag: u64,
    ignore: u64,
    data: *mut c_void,
    capacity: usize,
    completion: Option<&mut MaybeUninit<corelane_completion>>,
) -> corelane_status {
    guarded(|| {
        if capacity < MAX_IN_PLACE {
            let why = format!("capacity must be at least {MAX_IN_PLACE}; or use corelane_recv");
            return Err(Failure::invalid(why));
        }
        let start = array(data.cast::<u8>(), capacity, "data")?;
        // SAFETY: the header's contract.
        let into = unsafe { ViewMut::from_raw(start, capacity) };
        let read = |message: Message<'_>| {
            into.write(0, message.data);
            if let Some(out) = completion {
                let peer = message.peer.clone();
                out.write(of_message(peer, message.tag, message.data.len()));
            }
        };
        let filter = filter(peer, tag, ignore);
        let found = on_lane!(enter(lane)?, |lane| lane.try_recv(filter, read))?;
        found.ok_or_else(|| Failure::Library(ErrorKind::WouldBlock.into()))
    })
}
