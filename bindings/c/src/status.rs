//! Status codes, the calling thread's last message, and the barrier that no panic crosses.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use corelane::ErrorKind;
use corelane_dynamic::Failure;

/// `CORELANE_OK`, or what went wrong. Later releases may add codes.
pub type corelane_status = i32;

/// Success.
pub const CORELANE_OK: corelane_status = 0;
/// There is no room, or no message, just now. Nothing was done; try again.
pub const CORELANE_WOULD_BLOCK: corelane_status = 1;
/// The deadline passed.
pub const CORELANE_TIMED_OUT: corelane_status = 2;
/// The operation was cancelled, here or by the other end of a large message.
pub const CORELANE_CANCELLED: corelane_status = 3;
/// No engine could be found.
pub const CORELANE_NO_ENGINE: corelane_status = 4;
/// The engine said no: the name is taken, the versions differ, or a limit was reached.
pub const CORELANE_REFUSED: corelane_status = 5;
/// This client's engine stopped or died. The client attaches again by itself.
pub const CORELANE_ENGINE_LOST: corelane_status = 6;
/// The address cannot be reached until some setting changes.
pub const CORELANE_UNREACHABLE: corelane_status = 7;
/// The peer, or the way to it, is gone.
pub const CORELANE_PEER_LOST: corelane_status = 8;
/// No live region has that key.
pub const CORELANE_BAD_KEY: corelane_status = 9;
/// The access leaves a region.
pub const CORELANE_OUT_OF_BOUNDS: corelane_status = 10;
/// The region's rights forbid the access.
pub const CORELANE_DENIED: corelane_status = 11;
/// An atomic's word is not aligned to 8 bytes.
pub const CORELANE_MISALIGNED: corelane_status = 12;
/// The message does not fit. It stays, to be received into a larger buffer.
pub const CORELANE_TRUNCATED: corelane_status = 13;
/// Messages that nobody receives hold back a peer that this receive waits for.
pub const CORELANE_STORE_FULL: corelane_status = 14;
/// The NIC or the network failed.
pub const CORELANE_TRANSPORT: corelane_status = 15;
/// This path cannot do that.
pub const CORELANE_UNSUPPORTED: corelane_status = 16;
/// Registered memory could not be read or written.
pub const CORELANE_INACCESSIBLE: corelane_status = 17;
/// An argument makes no sense, or passes a limit.
pub const CORELANE_INVALID_INPUT: corelane_status = 18;
/// The handle belongs to the parent of this forked process.
pub const CORELANE_FORKED: corelane_status = 19;
/// The operating system refused memory, a descriptor, a port or a thread.
pub const CORELANE_SYSTEM: corelane_status = 20;
/// The calling thread broke the lane's thread mode. Nothing was done.
pub const CORELANE_WRONG_THREAD: corelane_status = 21;
/// The settings of an embedded engine are wrong.
pub const CORELANE_BAD_CONFIG: corelane_status = 22;
/// A bug in Corelane. Close the lane.
pub const CORELANE_INTERNAL: corelane_status = 23;

thread_local! {
    static LAST: RefCell<Last> = const { RefCell::new(Last { failure: None, text: None }) };
}

/// The text is made when it is asked for, since "would block" is met in tight loops.
struct Last {
    failure: Option<Failure>,
    text: Option<CString>,
}

pub(crate) fn status_of(kind: ErrorKind) -> corelane_status {
    match kind {
        ErrorKind::WouldBlock => CORELANE_WOULD_BLOCK,
        ErrorKind::TimedOut => CORELANE_TIMED_OUT,
        ErrorKind::Cancelled => CORELANE_CANCELLED,
        ErrorKind::NoEngine => CORELANE_NO_ENGINE,
        ErrorKind::Refused => CORELANE_REFUSED,
        ErrorKind::EngineLost => CORELANE_ENGINE_LOST,
        ErrorKind::Unreachable => CORELANE_UNREACHABLE,
        ErrorKind::PeerLost => CORELANE_PEER_LOST,
        ErrorKind::BadKey => CORELANE_BAD_KEY,
        ErrorKind::OutOfBounds => CORELANE_OUT_OF_BOUNDS,
        ErrorKind::Denied => CORELANE_DENIED,
        ErrorKind::Misaligned => CORELANE_MISALIGNED,
        ErrorKind::Truncated => CORELANE_TRUNCATED,
        ErrorKind::StoreFull => CORELANE_STORE_FULL,
        ErrorKind::Transport => CORELANE_TRANSPORT,
        ErrorKind::Unsupported => CORELANE_UNSUPPORTED,
        ErrorKind::Inaccessible => CORELANE_INACCESSIBLE,
        ErrorKind::InvalidInput => CORELANE_INVALID_INPUT,
        ErrorKind::Forked => CORELANE_FORKED,
        ErrorKind::System => CORELANE_SYSTEM,
        _ => CORELANE_INTERNAL,
    }
}

pub(crate) fn c_text(text: impl ToString) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).expect("no NUL is left")
}

/// Runs the body of a C function.
#[inline(always)]
pub(crate) fn guarded(body: impl FnOnce() -> Result<(), Failure>) -> corelane_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => CORELANE_OK,
        Ok(Err(failure)) => note_failure(failure),
        Err(panic) => note_panic(panic),
    }
}

fn note(failure: Option<Failure>, text: Option<CString>) {
    // A call from a thread's exit handlers has nowhere to keep its message.
    let _ = LAST.try_with(|last| last.replace(Last { failure, text }));
}

#[cold]
fn note_failure(failure: Failure) -> corelane_status {
    let status = match &failure {
        Failure::Library(error) => status_of(error.kind()),
        Failure::ThreadMode(_) => CORELANE_WRONG_THREAD,
        Failure::Config(_) => CORELANE_BAD_CONFIG,
    };
    note(Some(failure), None);
    status
}

#[cold]
fn note_panic(panic: Box<dyn Any + Send>) -> corelane_status {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let why = formatted.or(panic.downcast_ref::<&str>().copied());
    let text = format!("a bug in Corelane: {}", why.unwrap_or("unknown"));
    note(None, Some(c_text(text)));
    CORELANE_INTERNAL
}

/// The cause and remedy of this thread's last failed call. Valid until its next one.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_last_error() -> *const c_char {
    let text = LAST.try_with(|last| {
        let Last { failure, text } = &mut *last.borrow_mut();
        if let Some(failure) = failure.take() {
            *text = Some(c_text(failure));
        }
        text.as_deref().map(CStr::as_ptr)
    });
    text.ok().flatten().unwrap_or(c"".as_ptr())
}

/// A few words for a status, such as "timed out".
#[unsafe(no_mangle)]
pub extern "C" fn corelane_status_name(status: corelane_status) -> *const c_char {
    let name = match status {
        CORELANE_OK => c"ok",
        CORELANE_WOULD_BLOCK => c"would block",
        CORELANE_TIMED_OUT => c"timed out",
        CORELANE_CANCELLED => c"cancelled",
        CORELANE_NO_ENGINE => c"no engine",
        CORELANE_REFUSED => c"refused",
        CORELANE_ENGINE_LOST => c"engine lost",
        CORELANE_UNREACHABLE => c"unreachable",
        CORELANE_PEER_LOST => c"peer lost",
        CORELANE_BAD_KEY => c"bad key",
        CORELANE_OUT_OF_BOUNDS => c"out of bounds",
        CORELANE_DENIED => c"denied",
        CORELANE_MISALIGNED => c"misaligned",
        CORELANE_TRUNCATED => c"truncated",
        CORELANE_STORE_FULL => c"store full",
        CORELANE_TRANSPORT => c"transport failure",
        CORELANE_UNSUPPORTED => c"unsupported",
        CORELANE_INACCESSIBLE => c"inaccessible",
        CORELANE_INVALID_INPUT => c"invalid input",
        CORELANE_FORKED => c"forked",
        CORELANE_SYSTEM => c"system failure",
        CORELANE_WRONG_THREAD => c"wrong thread",
        CORELANE_BAD_CONFIG => c"bad config",
        CORELANE_INTERNAL => c"internal error",
        _ => c"unknown status",
    };
    name.as_ptr()
}

/// The library's release, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn corelane_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
