//! `Region`, which is registered memory, and the `Key` that opens it to a peer.

use std::ffi::c_int;
use std::sync::Mutex;

use corelane::{AtomicDomain, RegionOptions, Rights};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};

use crate::buffer;
use crate::errors::{closed, invalid, raise};
use crate::flights::lock;
use crate::stream::Source;

const LETTERS: [(char, Rights); 3] = [
    ('r', Rights::READ),
    ('w', Rights::WRITE),
    ('a', Rights::ATOMIC),
];

pub fn options(rights: &str, atomic_nic: Option<String>) -> PyResult<RegionOptions> {
    let add = |all, letter| Some(all | LETTERS.iter().find(|it| it.0 == letter)?.1);
    let rights = rights.chars().try_fold(Rights::NONE, add).ok_or_else(|| {
        invalid(format!(
            "rights are the letters r (read), w (write) and a (atomic), not {rights:?}"
        ))
    })?;
    let domain = atomic_nic.map_or(AtomicDomain::Cpu, AtomicDomain::Nic);
    Ok(RegionOptions::new().rights(rights).atomic_domain(domain))
}

/// What a peer needs to reach a region. It pickles, and `Key(bytes(key))` is the same key.
#[pyclass(module = "corelane", frozen, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct Key(pub corelane::Key);

#[pymethods]
impl Key {
    #[new]
    fn new(data: &[u8]) -> PyResult<Self> {
        corelane::Key::from_bytes(data).map(Self).map_err(raise)
    }

    /// The length of the region.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.0.region_len()
    }

    /// What the key's holder may do, as letters of "rwa".
    #[getter]
    fn rights(&self) -> String {
        let held = LETTERS.iter().filter(|it| self.0.rights().contains(it.1));
        held.map(|it| it.0).collect()
    }

    fn __bytes__(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Vec<u8>,)) {
        (py.get_type::<Self>(), (self.0.to_bytes(),))
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// Registered memory. One from `alloc` has the buffer protocol, so NumPy and PyTorch can view it.
#[pyclass(module = "corelane", frozen, subclass)]
pub struct Region {
    key: corelane::Key,
    open: Mutex<Option<corelane::Region>>,
    /// Shared memory stays mapped after `close`, since arrays may still view it.
    shared: Option<corelane::Region>,
    is_writable: bool,
    /// For GPU memory.
    pub source: Option<Source>,
}

impl Region {
    pub fn shared(py: Python<'_>, region: corelane::Region) -> PyResult<Bound<'_, Self>> {
        static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let class = CLASS.get_or_try_init(py, || {
            let base = py.get_type::<Self>();
            buffer::exporter(&base, c"corelane.SharedRegion", get_buffer).map(Bound::unbind)
        })?;
        let shared = Self {
            shared: Some(region.clone()),
            ..Self::foreign(region, true, None)
        };
        let shared = Bound::new(py, shared)?;
        shared.setattr("__class__", class).map(|()| shared)
    }

    pub fn foreign(region: corelane::Region, is_writable: bool, source: Option<Source>) -> Self {
        Self {
            key: region.key(),
            open: Mutex::new(Some(region)),
            shared: None,
            is_writable,
            source,
        }
    }

    pub fn for_operation(&self, will_be_written: bool) -> PyResult<corelane::Region> {
        if will_be_written && !self.is_writable {
            return Err(invalid("the local region is read-only"));
        }
        let region = lock(&self.open).clone();
        region.ok_or_else(|| closed("region"))
    }
}

unsafe extern "C" fn get_buffer(
    this: *mut ffi::PyObject,
    view: *mut buffer::Raw,
    flags: c_int,
) -> c_int {
    // SAFETY: Python calls this with the GIL, an instance of the subclass of `Region`, and a view to
    // fill, which then holds the instance and so the mapping.
    unsafe {
        let region = Borrowed::from_ptr(Python::assume_attached(), this).cast_unchecked::<Region>();
        let Some(bytes) = region.get().shared.as_ref().map(corelane::Region::bytes) else {
            ffi::PyErr_SetString(
                ffi::PyExc_BufferError,
                c"the region is not from alloc".as_ptr(),
            );
            return -1;
        };
        buffer::PyBuffer_FillInfo(
            view,
            this,
            bytes.as_ptr().cast(),
            bytes.len() as isize,
            0,
            flags,
        )
    }
}

#[pymethods]
impl Region {
    /// What a peer needs to reach this region.
    #[getter]
    fn key(&self) -> Key {
        Key(self.key)
    }

    /// The length in bytes.
    #[getter]
    fn nbytes(&self) -> u64 {
        self.key.region_len()
    }

    /// Kills the key, stops the region's operations, and waits until nothing can touch the memory.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(region) = lock(&self.open).clone() else {
            return Ok(());
        };
        py.detach(move || {
            region.deregister()?;
            let _closed = lock(&self.open).take();
            Ok(())
        })
        .map_err(raise::<corelane::Error>)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, _details: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(_details.py())
    }

    fn __repr__(&self) -> String {
        format!("Region({:?})", self.key)
    }
}
