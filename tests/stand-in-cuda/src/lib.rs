//! A stand-in for libcuda, for tests: it lists made-up GPUs, and computes nothing.
//!
//! Each function has the signature and the contract of its namesake in cuda.h.

#![allow(non_snake_case, missing_docs, clippy::missing_safety_doc)]

#[allow(dead_code, reason = "each stand-in reads its own part")]
mod host;

use std::ffi::{c_char, c_int, c_uint};
use std::sync::OnceLock;
use std::{env, slice};

use host::{GPUS, Gpu, MODEL, record};

type Status = c_int;
const SUCCESS: Status = 0;
const INVALID_VALUE: Status = 1;
const NOT_INITIALIZED: Status = 3;
const NO_DEVICE: Status = 100;
const INVALID_DEVICE: Status = 101;
const NOT_SUPPORTED: Status = 801;

struct Device {
    gpu: &'static Gpu,
    /// The GPU's own, or in MIG mode one instance's.
    uuid: &'static str,
}

/// By ordinal; set by `cuInit`.
static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();

fn whole(gpu: &'static Gpu) -> Device {
    let uuid = gpu.instances.first().unwrap_or(&gpu.uuid);
    Device { gpu, uuid }
}

fn visible_devices() -> Vec<Device> {
    match env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => list.split(',').map_while(named).collect(),
        Err(_) => GPUS.iter().map(whole).collect(),
    }
}

/// The device that an index, or the unique start of a UUID, names.
fn named(entry: &str) -> Option<Device> {
    if let Ok(index) = entry.parse::<usize>() {
        return GPUS.get(index).map(whole);
    }
    let mut matches = Vec::new();
    for gpu in GPUS.iter() {
        if entry.starts_with("GPU-") && gpu.uuid.starts_with(entry) {
            matches.push(whole(gpu));
        }
        for uuid in &gpu.instances {
            if entry.starts_with("MIG-") && uuid.starts_with(entry) {
                matches.push(Device { gpu, uuid });
            }
        }
    }
    matches.pop().filter(|_| matches.is_empty())
}

fn with_device(call: &str, device: c_int, answer: impl FnOnce(&Device) -> Status) -> Status {
    record(call);
    match DEVICES.get() {
        None => NOT_INITIALIZED,
        Some(devices) => devices.get(device as usize).map_or(INVALID_DEVICE, answer),
    }
}

fn put<T>(out: Option<&mut T>, value: T) -> Status {
    out.map_or(INVALID_VALUE, |out| {
        *out = value;
        SUCCESS
    })
}

fn put_uuid(out: Option<&mut [u8; 16]>, uuid: &str) -> Status {
    let digits = uuid["GPU-".len()..].replace('-', "");
    let number = u128::from_str_radix(&digits, 16).expect("a UUID in STAND_IN_GPUS");
    put(out, number.to_be_bytes())
}

/// `out` must be null or have room for `len` bytes.
unsafe fn put_text(out: *mut c_char, len: c_int, text: &str) -> Status {
    if out.is_null() || len <= 0 {
        return INVALID_VALUE;
    }
    // SAFETY: the caller's promise.
    let buffer = unsafe { slice::from_raw_parts_mut(out, len as usize) };
    if host::copy_text(text, buffer) {
        SUCCESS
    } else {
        INVALID_VALUE
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(flags: c_uint) -> Status {
    record("cuInit");
    match flags {
        0 if DEVICES.get_or_init(visible_devices).is_empty() => NO_DEVICE,
        0 => SUCCESS,
        _ => INVALID_VALUE,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: Option<&mut c_int>) -> Status {
    record("cuDeviceGetCount");
    DEVICES.get().map_or(NOT_INITIALIZED, |devices| {
        put(count, devices.len() as c_int)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: Option<&mut c_int>, ordinal: c_int) -> Status {
    with_device("cuDeviceGet", ordinal, |_| put(device, ordinal))
}

/// The first version names the whole GPU even for a MIG instance.
#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid(uuid: Option<&mut [u8; 16]>, device: c_int) -> Status {
    with_device("cuDeviceGetUuid", device, |device| {
        put_uuid(uuid, &device.gpu.uuid)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid_v2(uuid: Option<&mut [u8; 16]>, device: c_int) -> Status {
    with_device("cuDeviceGetUuid_v2", device, |device| {
        put_uuid(uuid, device.uuid)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int) -> Status {
    // SAFETY: the caller gives room for `len` bytes.
    with_device("cuDeviceGetName", device, |_| unsafe {
        put_text(name, len, MODEL)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuDeviceGetPCIBusId(id: *mut c_char, len: c_int, device: c_int) -> Status {
    with_device("cuDeviceGetPCIBusId", device, |device| {
        // SAFETY: the caller gives room for `len` bytes.
        unsafe { put_text(id, len, &device.gpu.pci.to_uppercase()) }
    })
}

/// Exports functions that are recorded and refused, whatever their arguments.
macro_rules! refuse {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> Status {
            record(stringify!($name));
            NOT_SUPPORTED
        }
    )*};
}

// Every way to make a context, so that an attempt shows in the record.
refuse!(
    cuDevicePrimaryCtxRetain,
    cuCtxCreate,
    cuCtxCreate_v2,
    cuCtxCreate_v3,
    cuCtxCreate_v4,
    cuGreenCtxCreate
);
