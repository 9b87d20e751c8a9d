//! Finds the bytes of a DLPack tensor, such as PyTorch's.

use std::slice;

use corelane::Stream;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};

use crate::errors::invalid;
use crate::memory::{Memory, unfit};
use crate::stream::{Named, Source};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLTensor`, with which `DLManagedTensor` starts.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: usize,
    deleter: usize,
    flags: u64,
    tensor: Tensor,
}

const _: () = assert!(size_of::<Tensor>() == 48 && size_of::<Versioned>() == 80);

/// The capsule is held and never consumed, so its own destructor frees the tensor.
pub fn memory_of(object: &Bound<'_, PyAny>, named: Option<Named>) -> PyResult<Memory> {
    let py = object.py();
    let keywords = [("max_version", (1, 0))].into_py_dict(py)?;
    if let Some(stream) = consumer_stream(object, named)? {
        keywords.set_item("stream", stream)?;
    }
    // Older producers know fewer keywords.
    let mut capsule = object.call_method("__dlpack__", (), Some(&keywords));
    for keyword in ["max_version", "stream"] {
        let is_unknown = |error: &PyErr| error.is_instance_of::<PyTypeError>(py);
        if capsule.as_ref().is_err_and(is_unknown) && keywords.del_item(keyword).is_ok() {
            capsule = object.call_method("__dlpack__", (), Some(&keywords));
        }
    }
    let capsule = capsule?.cast_into::<PyCapsule>()?;
    // SAFETY: a capsule's name says what it points at, and the major version comes first in each
    // version of the layout.
    let (tensor, flags) = unsafe {
        match capsule.pointer_checked(Some(c"dltensor_versioned")) {
            Ok(start) if start.cast::<u32>().read() == 1 => {
                let managed = start.cast::<Versioned>().as_ref();
                (&managed.tensor, managed.flags)
            }
            Ok(_) => return Err(invalid("the tensor is of a DLPack version after 1")),
            Err(_) => (
                capsule.pointer_checked(Some(c"dltensor"))?.cast().as_ref(),
                0,
            ),
        }
    };
    if ![CPU, CUDA, CUDA_HOST].contains(&tensor.device_type) {
        let kind = tensor.device_type;
        let why = format!("the tensor is on DLPack device type {kind}, not on a CPU or a CUDA GPU");
        return Err(invalid(why));
    }
    if flags & IS_COPIED != 0 {
        return Err(invalid("the tensor gave a copy in place of its own memory"));
    }
    Ok(Memory {
        address: tensor.data as usize + tensor.byte_offset as usize,
        len: contiguous_len(tensor).ok_or_else(|| unfit(py, "NOT_CONTIGUOUS"))?,
        is_writable: flags & READ_ONLY == 0,
        is_on_gpu: tensor.device_type == CUDA,
        _holder: capsule.into_any().unbind(),
    })
}

/// The stream that the registration will follow, which the producer makes wait for the tensor.
fn consumer_stream(object: &Bound<'_, PyAny>, named: Option<Named>) -> PyResult<Option<usize>> {
    let Some(device) = object.getattr_opt("__dlpack_device__")? else {
        return Ok(None);
    };
    if device.call0()?.get_item(0)?.extract::<i32>()? != CUDA {
        return Ok(None);
    }
    let stream = match named {
        Some(Named(stream)) => stream,
        None => Source::of(object)?.current(object.py())?,
    };
    // DLPack calls the legacy default stream 1, and never 0.
    Ok(Some(match stream {
        Stream::Cuda(handle) => handle.max(1),
        _ => 1,
    }))
}

fn contiguous_len(tensor: &Tensor) -> Option<usize> {
    let ndim = usize::try_from(tensor.ndim).ok()?;
    let axes = |start: *const i64| match start.is_null() {
        true => &[][..],
        // SAFETY: a tensor's shape and strides, where it has them, have `ndim` items.
        false => unsafe { slice::from_raw_parts(start, ndim) },
    };
    let (shape, strides) = (axes(tensor.shape), axes(tensor.strides));
    if shape.contains(&0) {
        return Some(0);
    }
    let mut items = 1i64;
    for (axis, &extent) in shape.iter().enumerate().rev() {
        if extent != 1 && strides.get(axis).is_some_and(|&stride| stride != items) {
            return None;
        }
        items = items.checked_mul(extent)?;
    }
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    Some(usize::try_from(items).ok()?.checked_mul(bits)?.div_ceil(8))
}
