//! Taking completions: by polling, by waiting, or from an event loop.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::{iter, mem, ptr, slice};

use corelane::{Completion, ErrorKind, Peer};
use corelane_dynamic::{Failure, on_lane};

use crate::arguments::{Out, array, duration, given};
use crate::client::{corelane_lane, enter};
use crate::peer::corelane_peer;
use crate::status::{CORELANE_OK, c_text, corelane_status, guarded, status_of};

/// The end of an operation. `error` and `peer` are lent until this thread's next call that takes a
/// `corelane_completion` has returned.
#[repr(C)]
pub struct corelane_completion {
    /// What the post gave.
    pub id: u64,
    /// The operation's `context`.
    pub context: u64,
    /// Whether it succeeded.
    pub status: corelane_status,
    /// Whether failed work may have had some or all of its effect. If not, it had none.
    pub outcome_is_unknown: bool,
    /// The cause and remedy of a failure, or null.
    pub error: *const c_char,
    /// For a receive that met a message, its sender; else null.
    pub peer: *const corelane_peer,
    /// For a receive that met a message, its tag.
    pub tag: u64,
    /// For a receive that met a message, its length, even if it did not fit.
    pub len: usize,
    /// For an atomic, the word's previous value.
    pub value: u64,
    /// Zero; for later releases.
    pub reserved: [u64; 4],
}

/// What the completions that this thread took last point at.
#[derive(Default)]
struct Lent {
    peers: Vec<corelane_peer>,
    /// Those of the loan before, one of which may be an argument of the running call.
    earlier_peers: Vec<corelane_peer>,
    errors: Vec<CString>,
}

thread_local!(static LENT: RefCell<Lent> = RefCell::default());

impl Lent {
    /// Ends the last loan, and begins one for at most `count` completions.
    fn with<R>(count: usize, body: impl FnOnce(&mut Self) -> R) -> R {
        LENT.with_borrow_mut(|lent| {
            mem::swap(&mut lent.peers, &mut lent.earlier_peers);
            lent.peers.clear();
            lent.errors.clear();
            // The peers must not move once they are pointed at.
            lent.peers.reserve(count);
            body(lent)
        })
    }

    fn peer(&mut self, peer: Peer) -> *const corelane_peer {
        self.peers.push(peer.into());
        self.peers.as_ptr().wrapping_add(self.peers.len() - 1)
    }

    fn lend(&mut self, completion: Completion) -> corelane_completion {
        let error = completion.result.as_ref().err();
        self.errors.extend(error.map(c_text));
        let text = error.and(self.errors.last());
        corelane_completion {
            id: completion.id.into(),
            context: completion.context,
            status: error.map_or(CORELANE_OK, |error| status_of(error.kind())),
            outcome_is_unknown: error.is_some_and(corelane::Error::outcome_is_unknown),
            error: text.map_or(ptr::null(), |text| text.as_ptr()),
            peer: completion.peer.map_or(ptr::null(), |peer| self.peer(peer)),
            tag: completion.tag,
            len: completion.len,
            value: completion.value,
            reserved: [0; 4],
        }
    }
}

/// Gives a blocking call's completion to the caller, and its result as the call's own.
pub(crate) fn conclude(
    completion: Completion,
    out: Out<'_, corelane_completion>,
) -> Result<(), Failure> {
    let result = completion.result.clone();
    if let Some(out) = out {
        out.write(Lent::with(1, |lent| lent.lend(completion)));
    }
    Ok(result?)
}

/// The completion of a message that was read with no operation.
pub(crate) fn of_message(peer: Peer, tag: u64, len: usize) -> corelane_completion {
    corelane_completion {
        id: 0,
        context: 0,
        status: CORELANE_OK,
        outcome_is_unknown: false,
        error: ptr::null(),
        peer: Lent::with(1, |lent| lent.peer(peer)),
        tag,
        len,
        value: 0,
        reserved: [0; 4],
    }
}

/// Makes progress, waits up to `timeout_ns` for a completion, and takes up to `capacity`. `count`
/// says how many, and is 0 if the time passed. A time-out of 0 polls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_wait(
    lane: Option<&corelane_lane>,
    timeout_ns: u64,
    completions: *mut corelane_completion,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> corelane_status {
    guarded(|| {
        let count = given(count, "count")?.write(0);
        if capacity == 0 {
            return Err(Failure::invalid("capacity must be at least 1"));
        }
        let start = array(completions, capacity, "completions")?.cast::<MaybeUninit<_>>();
        // SAFETY: the header's contract.
        let places = unsafe { slice::from_raw_parts_mut(start, capacity) };
        on_lane!(enter(lane)?, |lane| {
            let Some(first) = lane.wait(duration(timeout_ns)?) else {
                return Ok(());
            };
            let taken = iter::once(first).chain(iter::from_fn(|| lane.poll()));
            Lent::with(capacity, |lent| {
                for (place, completion) in places.iter_mut().zip(taken) {
                    place.write(lent.lend(completion));
                    *count += 1;
                }
            });
        });
        Ok(())
    })
}

/// Gives a descriptor, always the same, that becomes readable when the lane next needs a call.
/// Never read or close it. `CORELANE_WOULD_BLOCK` means that there is work now: poll, and arm
/// again. Do not mix this with waits by other threads on the same lane.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_arm(
    lane: Option<&corelane_lane>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> corelane_status {
    guarded(|| {
        let is_armed = on_lane!(enter(lane)?, |lane| {
            given(fd, "fd")?.write(lane.as_fd().as_raw_fd());
            lane.arm()
        });
        let busy = || Failure::Library(ErrorKind::WouldBlock.into());
        is_armed.then_some(()).ok_or_else(busy)
    })
}
