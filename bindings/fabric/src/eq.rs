//! Event queues. Programs open one as a matter of course, and it only ever holds what they write.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::abi::{Context, EqAttr, EqFid, Fid, fi, table};
use crate::domain::Fabric;
use crate::failure::{AGAIN, Errno, INVALID, Result, count, status};
use crate::handle::{Class, Handle, Open, Out, array, close, publish};
use crate::waiting::{self, WaitObject};

const DEFAULT_SIZE: usize = 1024;

#[repr(C)]
pub struct Eq {
    handle: Handle<EqFid>,
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    size: usize,
    is_writable: bool,
    wait: Option<WaitObject>,
    _fabric: Arc<Fabric>,
}

impl Class for Eq {
    const CLASS: usize = fi::CLASS_EQ;
}

impl Eq {
    fn events(&self) -> MutexGuard<'_, VecDeque<(u32, Vec<u8>)>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says whether its descriptor may be slept on.
    pub fn arm(&self) -> bool {
        self.wait.iter().for_each(WaitObject::arm);
        self.events().is_empty()
    }

    /// # Safety
    /// `into` must have `room` writable bytes.
    unsafe fn read(&self, kind: &mut u32, into: *mut u8, room: usize, flags: u64) -> Result<usize> {
        let mut events = self.events();
        let (found, bytes) = events.front().ok_or(AGAIN)?;
        let len = bytes.len();
        if len > room {
            return Err(Errno(fi::ETOOSMALL));
        }
        *kind = *found;
        // SAFETY: the caller's promise.
        unsafe { into.copy_from(bytes.as_ptr(), len) };
        if flags & fi::PEEK == 0 {
            events.pop_front();
        }
        Ok(len)
    }
}

pub extern "C" fn open(
    fabric: Open<Fabric>,
    attr: Option<&EqAttr>,
    out: Out<'_, Eq>,
    context: Context,
) -> isize {
    publish(out, || {
        let attr = attr.ok_or(INVALID)?;
        let handle = EqFid {
            fid: Fid {
                fclass: Eq::CLASS,
                context,
                ops: table!(Ops {
                    close: close::<Eq>,
                    control: control
                }),
            },
            ops: table!(EqOps {
                read: read,
                readerr: read_error,
                write: write,
                sread: wait,
                strerror: describe
            }),
        };
        Ok(Arc::new(Eq {
            handle: handle.into(),
            events: Mutex::default(),
            size: attr.size.max(DEFAULT_SIZE),
            is_writable: attr.flags & fi::WRITE != 0,
            wait: WaitObject::new(attr.wait_obj)?,
            _fabric: fabric.share(),
        }))
    })
}

unsafe extern "C" fn control(eq: Open<Eq>, command: c_int, argument: *mut c_void) -> isize {
    // SAFETY: libfabric's contract.
    status(|| unsafe { waiting::control(eq.wait.as_ref(), command, argument) })
}

unsafe extern "C" fn read(
    eq: Open<Eq>,
    kind: &mut u32,
    into: *mut u8,
    room: usize,
    flags: u64,
) -> isize {
    // SAFETY: libfabric's contract.
    count(|| unsafe { eq.read(kind, into, room, flags) })
}

unsafe extern "C" fn wait(
    eq: Open<Eq>,
    kind: &mut u32,
    into: *mut u8,
    room: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    // SAFETY: libfabric's contract.
    let attempt =
        || Some(unsafe { eq.read(kind, into, room, flags) }).filter(|it| *it != Err(AGAIN));
    count(|| waiting::wait(eq.wait.as_ref(), timeout, || eq.arm(), attempt).ok_or(AGAIN)?)
}

unsafe extern "C" fn write(
    eq: Open<Eq>,
    kind: u32,
    bytes: *const u8,
    len: usize,
    _flags: u64,
) -> isize {
    count(|| {
        let mut events = Some(eq.events())
            .filter(|_| eq.is_writable)
            .ok_or(INVALID)?;
        if events.len() >= eq.size {
            return Err(AGAIN);
        }
        // SAFETY: libfabric's contract.
        events.push_back((kind, unsafe { array(bytes, len) }.into()));
        eq.wait.iter().for_each(WaitObject::signal);
        Ok(len)
    })
}

extern "C" fn read_error() -> isize {
    status(|| Err(AGAIN))
}

extern "C" fn describe() -> *const c_char {
    c"this queue reports no errors".as_ptr()
}
