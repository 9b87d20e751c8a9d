//! Completion queues. Reading one makes progress on the endpoints that are bound to it.

use std::collections::VecDeque;
use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::abi::{Context, CqAttr, CqFid, Entry, ErrorEntry, Fid, fi, table};
use crate::domain::Domain;
use crate::endpoint::Members;
use crate::failure::{AGAIN, Errno, Failure, INVALID, Result, count, status};
use crate::guarded::Guarded;
use crate::handle::{Class, Handle, Open, Out, close, copy_text, publish, text};
use crate::info::ERROR_TEXT;
use crate::waiting::{self, WaitObject};

#[repr(C)]
pub struct Cq {
    handle: Handle<CqFid>,
    queue: Guarded<Queue>,
    /// Every format is a prefix of the longest.
    entry_size: usize,
    is_signalled: AtomicBool,
    pub wait: Option<WaitObject>,
    pub endpoints: Members,
    _domain: Arc<Domain>,
}

impl Class for Cq {
    const CLASS: usize = fi::CLASS_CQ;
}

/// What an entry has besides, if its operation failed.
pub struct Trouble {
    pub failure: Failure,
    /// The bytes of a message that did not fit.
    pub overflow: usize,
}

impl<E: Into<Failure>> From<E> for Box<Trouble> {
    fn from(error: E) -> Self {
        Box::new(Trouble {
            failure: error.into(),
            overflow: 0,
        })
    }
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<(Entry, Option<Box<Trouble>>)>,
    /// The text of the error that was read last, which the application may still point to.
    last_error: CString,
}

impl Cq {
    #[inline(always)]
    pub fn push(&self, entry: Entry, trouble: Option<Box<Trouble>>) {
        self.queue
            .write(|queue| queue.entries.push_back((entry, trouble)));
        if let Some(wait) = &self.wait {
            wait.signal();
        }
    }

    /// Says whether its descriptor may be slept on.
    pub fn arm(&self) -> bool {
        self.wait.iter().for_each(WaitObject::arm);
        self.endpoints.arm()
            && self.queue.read(|queue| queue.entries.is_empty())
            && !self.is_signalled.load(SeqCst)
    }

    /// # Safety
    /// `into` must have room for `most` entries.
    #[inline(always)]
    unsafe fn read(&self, into: *mut u8, most: usize) -> Result<usize> {
        if self.queue.read(|queue| queue.entries.len()) < most.max(1) {
            self.endpoints.progress();
        }
        self.queue.write(|Queue { entries, .. }| {
            let mut taken = 0;
            while taken < most
                && let Some((entry, None)) = entries.front()
            {
                // SAFETY: the caller's promise; a format is never longer than `Entry`.
                unsafe {
                    let into = into.add(taken * self.entry_size);
                    if self.entry_size == size_of::<Entry>() {
                        into.cast::<Entry>().write_unaligned(*entry);
                    } else {
                        into.copy_from(std::ptr::from_ref(entry).cast(), self.entry_size);
                    }
                }
                entries.pop_front();
                taken += 1;
            }
            match (taken, entries.front()) {
                (0, None) => Err(AGAIN),
                (0, Some((_, Some(_)))) => Err(Errno(fi::EAVAIL)),
                _ => Ok(taken),
            }
        })
    }
}

pub extern "C" fn open(
    domain: Open<Domain>,
    attr: Option<&CqAttr>,
    out: Out<'_, Cq>,
    context: Context,
) -> isize {
    publish(out, || {
        let attr = attr.ok_or(INVALID)?;
        let handle = CqFid {
            fid: Fid {
                fclass: Cq::CLASS,
                context,
                ops: table!(Ops {
                    close: close::<Cq>,
                    control: control
                }),
            },
            ops: table!(CqOps {
                read: read,
                readfrom: read_from,
                readerr: read_error,
                sread: wait,
                sreadfrom: wait_from,
                signal: signal,
                strerror: describe,
            }),
        };
        Ok(Arc::new(Cq {
            handle: handle.into(),
            queue: Guarded::new(domain.threading, Queue::default()),
            entry_size: match attr.format {
                fi::CQ_FORMAT_UNSPEC | fi::CQ_FORMAT_CONTEXT => offset_of!(Entry, flags),
                fi::CQ_FORMAT_MSG => offset_of!(Entry, buf),
                fi::CQ_FORMAT_DATA => offset_of!(Entry, tag),
                fi::CQ_FORMAT_TAGGED => size_of::<Entry>(),
                _ => return Err(INVALID),
            },
            is_signalled: false.into(),
            wait: WaitObject::new(attr.wait_obj)?,
            endpoints: Members::new(domain.threading),
            _domain: domain.share(),
        }))
    })
}

unsafe extern "C" fn control(cq: Open<Cq>, command: c_int, argument: *mut c_void) -> isize {
    // SAFETY: libfabric's contract.
    status(|| unsafe { waiting::control(cq.wait.as_ref(), command, argument) })
}

unsafe extern "C" fn read(cq: Open<Cq>, into: *mut u8, most: usize) -> isize {
    // SAFETY: libfabric's contract.
    let taken = unsafe { cq.read(into, most) };
    // A program that probes without a pause gets an error each time.
    waiting::pace(taken.is_ok());
    count(|| taken)
}

unsafe extern "C" fn wait(
    cq: Open<Cq>,
    into: *mut u8,
    most: usize,
    _threshold: usize,
    timeout: c_int,
) -> isize {
    // SAFETY: libfabric's contract.
    let attempt = || match unsafe { cq.read(into, most) } {
        Err(AGAIN) if !cq.is_signalled.swap(false, SeqCst) => None,
        taken => Some(taken),
    };
    count(|| waiting::wait(cq.wait.as_ref(), timeout, || cq.arm(), attempt).ok_or(AGAIN)?)
}

/// The provider does not offer `FI_SOURCE`.
///
/// # Safety
/// `sources` must have room for `taken` addresses.
unsafe fn with_no_sources(sources: *mut u64, taken: isize) -> isize {
    // SAFETY: the caller's promise.
    (0..taken).for_each(|index| unsafe { sources.offset(index).write(fi::ADDR_NOTAVAIL) });
    taken
}

unsafe extern "C" fn read_from(
    cq: Open<Cq>,
    into: *mut u8,
    most: usize,
    sources: *mut u64,
) -> isize {
    // SAFETY: libfabric's contract.
    unsafe { with_no_sources(sources, read(cq, into, most)) }
}

unsafe extern "C" fn wait_from(
    cq: Open<Cq>,
    into: *mut u8,
    most: usize,
    sources: *mut u64,
    threshold: usize,
    timeout: c_int,
) -> isize {
    // SAFETY: libfabric's contract.
    unsafe { with_no_sources(sources, wait(cq, into, most, threshold, timeout)) }
}

unsafe extern "C" fn read_error(cq: Open<Cq>, out: &mut ErrorEntry, _flags: u64) -> isize {
    let read = |queue: &mut Queue| {
        let (entry, trouble) = queue.entries.front_mut().ok_or(AGAIN)?;
        let (entry, Trouble { failure, overflow }) = (*entry, *trouble.take().ok_or(AGAIN)?);
        queue.entries.pop_front();
        let mut words = failure.text.into_bytes();
        words.truncate(ERROR_TEXT - 1);
        queue.last_error = CString::new(words).unwrap_or_default();
        let words = &queue.last_error;
        let (err_data, err_data_size) = match out.err_data_size {
            // A peek that finds nothing has no text, and its caller may not have set these.
            _ if words.is_empty() => (out.err_data, 0),
            0 => (words.as_ptr().cast_mut(), words.count_bytes() + 1),
            // SAFETY: by libfabric's contract, a size comes with a buffer.
            room => (out.err_data, unsafe {
                copy_text(words.as_bytes(), out.err_data, room)
            }),
        };
        let Entry {
            op_context,
            flags,
            len,
            buf,
            data,
            tag,
        } = entry;
        *out = ErrorEntry {
            op_context,
            flags,
            len,
            buf,
            data,
            tag,
            olen: overflow,
            err: failure.errno.0,
            prov_errno: if words.is_empty() { 0 } else { failure.errno.0 },
            err_data,
            err_data_size,
        };
        Ok(1)
    };
    count(|| cq.queue.write(read))
}

extern "C" fn signal(cq: Open<Cq>) -> isize {
    status(|| {
        let object = cq.wait.as_ref().ok_or(INVALID)?;
        cq.is_signalled.store(true, SeqCst);
        object.signal();
        Ok(())
    })
}

unsafe extern "C" fn describe(
    _: Open<Cq>,
    errno: c_int,
    words: *const c_char,
    into: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: by libfabric's contract, `words` is an error's `err_data`, and `into` has the room.
    unsafe {
        let words = (errno != 0).then(|| text(words)).flatten();
        let words = words.unwrap_or(c"the provider has nothing to add");
        match copy_text(words.to_bytes(), into, room) {
            0 => words.as_ptr(),
            _ => into,
        }
    }
}
