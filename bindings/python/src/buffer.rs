//! The buffer protocol. It joined Python's stable interface, and so PyO3's, only in 3.11, but is the
//! same in 3.10. Declaring it here lets one wheel serve both.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use pyo3::ffi;
use pyo3::prelude::*;

/// `PyBUF_C_CONTIGUOUS | PyBUF_FORMAT`.
const PACKED_WITH_FORMAT: c_int = 0x3c;

/// `Py_buffer`.
#[repr(C)]
pub struct Raw {
    buf: *mut c_void,
    obj: *mut ffi::PyObject,
    len: isize,
    itemsize: isize,
    readonly: c_int,
    ndim: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut c_void,
}

const _: () = assert!(size_of::<Raw>() == 80);

unsafe extern "C" {
    fn PyObject_CheckBuffer(object: *mut ffi::PyObject) -> c_int;
    fn PyObject_GetBuffer(object: *mut ffi::PyObject, view: *mut Raw, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut Raw);
    pub fn PyBuffer_FillInfo(
        view: *mut Raw,
        object: *mut ffi::PyObject,
        start: *mut c_void,
        len: isize,
        is_read_only: c_int,
        flags: c_int,
    ) -> c_int;
}

/// Whether the object's type has the protocol. The object may still refuse.
pub fn is_offered(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive, and this thread has the GIL.
    unsafe { PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

/// A C-contiguous buffer, while it is held.
pub struct Packed<'a> {
    pub start: *mut u8,
    pub len: usize,
    pub is_writable: bool,
    pub format: &'a [u8],
    pub shape: &'a [isize],
}

/// Shows `read` the object's buffer, if it gives a C-contiguous one.
pub fn with_packed<R>(object: &Bound<'_, PyAny>, read: impl FnOnce(Packed<'_>) -> R) -> Option<R> {
    let mut raw = MaybeUninit::<Raw>::uninit();
    // SAFETY: the object is alive, and this thread has the GIL. On success the struct is filled, with
    // a format unless that is bytes and `ndim` extents. It does not move, and is released once.
    unsafe {
        if PyObject_GetBuffer(object.as_ptr(), raw.as_mut_ptr(), PACKED_WITH_FORMAT) != 0 {
            ffi::PyErr_Clear();
            return None;
        }
        let it = raw.assume_init_ref();
        let result = read(Packed {
            start: it.buf.cast(),
            len: it.len as usize,
            is_writable: it.readonly == 0,
            format: match it.format.is_null() {
                true => b"B",
                false => CStr::from_ptr(it.format).to_bytes(),
            },
            shape: match it.shape.is_null() {
                true => &[],
                false => slice::from_raw_parts(it.shape, it.ndim as usize),
            },
        });
        PyBuffer_Release(raw.as_mut_ptr());
        Some(result)
    }
}

pub type GetBuffer = unsafe extern "C" fn(*mut ffi::PyObject, *mut Raw, c_int) -> c_int;

/// A subclass of `base` that adds only the protocol.
pub fn exporter<'py>(
    base: &Bound<'py, PyAny>,
    name: &'static CStr,
    get: GetBuffer,
) -> PyResult<Bound<'py, PyAny>> {
    let slot = |slot, pfunc| ffi::PyType_Slot { slot, pfunc };
    let mut slots = [
        slot(ffi::Py_bf_getbuffer, get as *mut c_void),
        slot(0, ptr::null_mut()),
    ];
    let mut spec = ffi::PyType_Spec {
        name: name.as_ptr(),
        basicsize: 0,
        itemsize: 0,
        flags: ffi::Py_TPFLAGS_DEFAULT as _,
        slots: slots.as_mut_ptr(),
    };
    // SAFETY: the slots end with a zero, and Python keeps nothing of the spec but the name.
    unsafe {
        let class = ffi::PyType_FromSpecWithBases(&raw mut spec, base.as_ptr());
        Bound::from_owned_ptr_or_err(base.py(), class)
    }
}
