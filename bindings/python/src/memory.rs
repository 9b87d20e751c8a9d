//! The bytes of Python objects, held in place without a copy.

use corelane::{Piece, View};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::buffer::{self, Packed};
use crate::dlpack;
use crate::errors::invalid;
use crate::package::{ARRAYS, PAGES};
use crate::stream::Named;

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

/// Refuses memory for one of the reasons that `corelane._arrays` words.
pub fn unfit(py: Python<'_>, reason: &str) -> PyErr {
    let text = ARRAYS
        .get(py)
        .and_then(|it| it.getattr(reason)?.extract::<String>());
    text.map_or_else(|error| error, invalid)
}

/// Whether a format of the buffer protocol has Python objects, or pointers that ctypes follows.
fn holds_objects(format: &[u8]) -> bool {
    // Fields' names stand between colons. A `Z` before a float's letter means "complex".
    let mut codes = format.split(|&byte| byte == b':').step_by(2);
    codes.any(|codes| {
        codes.iter().enumerate().any(|(index, code)| match code {
            b'Z' => !matches!(codes.get(index + 1), Some(b'e' | b'f' | b'd' | b'g')),
            code => b"Oz&".contains(code),
        })
    })
}

impl Memory {
    /// Takes anything with the buffer protocol, an array interface or DLPack, for use after `stream`.
    pub fn of(object: &Bound<'_, PyAny>, stream: Option<Named>) -> PyResult<Self> {
        let py = object.py();
        // CuPy and JAX refuse a buffer for GPU memory, and NumPy for dtypes such as datetime64.
        let refusal = match buffer::is_offered(object).then(|| PyMemoryView::from(object)) {
            Some(Ok(view)) => return Self::of_view(view),
            refusal => refusal.and_then(Result::err),
        };
        let extent = ARRAYS
            .get(py)?
            .call_method1(intern!(py, "locate"), (object,))?;
        if let Some((address, len, is_writable, is_on_gpu, _holder)) = extent.extract()? {
            return Ok(Self {
                address,
                len,
                is_writable,
                is_on_gpu,
                _holder,
            });
        }
        if object.hasattr(intern!(py, "__dlpack__"))? {
            let mut memory = dlpack::memory_of(object, stream)?;
            let is_immutable = ARRAYS
                .get(py)?
                .call_method1(intern!(py, "is_immutable"), (object,))?;
            memory.is_writable &= !is_immutable.is_truthy()?;
            return Ok(memory);
        }
        let kind = object.get_type().name()?;
        let why = format!("a {kind} has no buffer protocol, DLPack or array interface");
        Err(refusal.unwrap_or_else(|| PyTypeError::new_err(why)))
    }

    fn of_view(view: Bound<'_, PyMemoryView>) -> PyResult<Self> {
        let py = view.py();
        let facts = |it: Packed<'_>| {
            (
                it.start as usize,
                it.len,
                it.is_writable,
                holds_objects(it.format),
            )
        };
        let facts = buffer::with_packed(&view, facts);
        let (address, len, is_writable, holds_objects) =
            facts.ok_or_else(|| unfit(py, "NOT_CONTIGUOUS"))?;
        if holds_objects {
            return Err(unfit(py, "HOLDS_OBJECTS"));
        }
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
        Some(Self::of(object, None)?)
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

/// Appends a copy of a page list, so that no other thread can change it after it has been checked. A negative
/// number becomes one that lies outside every region.
pub fn copy_pages(pages: &Bound<'_, PyAny>, into: &mut Vec<Piece>) -> PyResult<()> {
    let is_word = |format: &[u8]| {
        matches!(
            format,
            [b'q' | b'Q' | b'l' | b'L'] | [b'@' | b'=' | b'<', b'q' | b'Q']
        )
    };
    let mut copy = |table: Packed<'_>| {
        let &[count, 3] = table.shape else {
            return None;
        };
        let count = count as usize;
        (is_word(table.format) && table.len == count * size_of::<Piece>()).then(|| {
            into.reserve(count);
            // SAFETY: the buffer has `count` rows of three words, which is what a piece is.
            unsafe {
                table.start.copy_to_nonoverlapping(
                    into.spare_capacity_mut().as_mut_ptr().cast(),
                    table.len,
                );
                into.set_len(into.len() + count);
            }
        })
    };
    if buffer::with_packed(pages, &mut copy).flatten().is_none() {
        let table = PAGES.get(pages.py())?.call_method1("as_table", (pages,))?;
        buffer::with_packed(&table, copy)
            .flatten()
            .expect("as_table makes a table");
    }
    Ok(())
}
