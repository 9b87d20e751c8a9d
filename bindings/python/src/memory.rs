//! The bytes of Python objects, held in place without a copy.

use corelane::{Piece, View};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use pyo3::{ffi, intern};

use crate::dlpack;
use crate::errors::invalid;

/// Contiguous bytes that stay where they are for as long as this lives.
///
/// A Python object holds them, and not a `Py_buffer`, because dropping one never waits for the GIL.
/// The library's service thread drops regions' memory, and a thread with the GIL may wait for it.
pub struct Memory {
    pub address: usize,
    pub len: usize,
    pub is_writable: bool,
    pub is_on_gpu: bool,
    pub _holder: Py<PyAny>,
}

pub fn not_contiguous() -> PyErr {
    invalid(
        "the memory is not contiguous; use numpy.ascontiguousarray or Tensor.contiguous, or \
         register the whole array and give a page list",
    )
}

impl Memory {
    /// Takes anything with the buffer protocol or DLPack.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        // SAFETY: the pointer is to a live object, and this thread has the GIL.
        if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
            if object.hasattr(intern!(object.py(), "__dlpack__"))? {
                return dlpack::memory_of(object);
            }
            let kind = object.get_type().name()?;
            let why = format!("a {kind} has neither the buffer protocol nor DLPack");
            return Err(PyTypeError::new_err(why));
        }
        let view = PyMemoryView::from(object)?;
        let mut buffer = ffi::Py_buffer::new();
        // SAFETY: as above, and a buffer that was got is released once.
        let (address, len, is_writable) = unsafe {
            if ffi::PyObject_GetBuffer(view.as_ptr(), &raw mut buffer, ffi::PyBUF_SIMPLE) != 0 {
                drop(PyErr::take(object.py()));
                return Err(not_contiguous());
            }
            let facts = (
                buffer.buf as usize,
                buffer.len as usize,
                buffer.readonly == 0,
            );
            ffi::PyBuffer_Release(&raw mut buffer);
            facts
        };
        Ok(Self {
            address,
            len,
            is_writable,
            is_on_gpu: false,
            _holder: view.into_any().unbind(),
        })
    }

    /// As [`Memory::of`], for bytes that the CPU will touch.
    pub fn on_host(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Some(Self::of(object)?)
            .filter(|memory| !memory.is_on_gpu)
            .ok_or_else(|| invalid("GPU memory must be registered first; pass its region"))
    }

    pub fn start(&self) -> *mut u8 {
        match self.len {
            0 => std::ptr::dangling_mut(),
            _ => self.address as *mut u8,
        }
    }

    pub fn view(&self) -> View<'_> {
        assert!(!self.is_on_gpu, "only host memory is viewed");
        // SAFETY: the holder keeps the bytes, and a view allows others to change them.
        unsafe { View::from_raw(self.start(), self.len) }
    }
}

/// Copies a page list, so that no other thread can change it after it has been checked. A negative
/// number becomes one that lies outside every region.
pub fn copy_pages(pages: &Bound<'_, PyAny>, into: &mut Vec<Piece>) -> PyResult<()> {
    let is_word = |format: &[u8]| {
        matches!(
            format,
            [b'q' | b'Q' | b'l' | b'L'] | [b'@' | b'=' | b'<', b'q' | b'Q']
        )
    };
    let buffer = PyUntypedBuffer::get(pages).ok().filter(|it| {
        let is_table = matches!(it.shape(), [_, 3]) && it.is_c_contiguous();
        is_table && it.item_size() == 8 && is_word(it.format().to_bytes())
    });
    let buffer = buffer.ok_or_else(|| {
        invalid(
            "pages must be a contiguous int64 or uint64 array of shape (n, 3): local offset, \
             remote offset, length; corelane.page_list makes one",
        )
    })?;
    let count = buffer.shape()[0];
    into.clear();
    into.reserve(count);
    // SAFETY: the buffer has `count` rows of three words, which is what a piece is.
    unsafe {
        let (from, to) = (buffer.buf_ptr().cast::<u8>(), into.as_mut_ptr().cast());
        from.copy_to_nonoverlapping(to, count * size_of::<Piece>());
        into.set_len(count);
    }
    Ok(())
}
