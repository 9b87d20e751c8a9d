//! A stand-in for libnvidia-ml, for tests. Unlike the stand-in for libcuda it numbers GPUs by PCI
//! address and ignores `CUDA_VISIBLE_DEVICES`, as NVML does.
//!
//! Each function has the signature and the contract of its namesake in nvml.h.

#![allow(non_snake_case, missing_docs, clippy::missing_safety_doc)]

#[path = "../../stand-in-cuda/src/host.rs"]
mod host;

use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong};
use std::slice;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use host::{GPUS, Gpu, MODEL, record};

type Status = c_int;
const SUCCESS: Status = 0;
const UNINITIALIZED: Status = 1;
const INVALID_ARGUMENT: Status = 2;
const NOT_SUPPORTED: Status = 3;
const NOT_FOUND: Status = 6;
const INSUFFICIENT_SIZE: Status = 7;

/// One more than an index into `DEVICES`, so that null is invalid.
type Handle = usize;

struct Device {
    gpu: &'static Gpu,
    uuid: &'static str,
    /// Set for a MIG instance.
    parent: Option<Handle>,
}

/// Whole GPUs by index, then the MIG instances.
static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let mut gpus: Vec<&Gpu> = GPUS.iter().collect();
    gpus.sort_by_key(|gpu| &gpu.pci);
    let whole = |&gpu: &&'static Gpu| Device {
        gpu,
        uuid: &gpu.uuid,
        parent: None,
    };
    let mut devices: Vec<Device> = gpus.iter().map(whole).collect();
    for (handle, gpu) in (1..).zip(gpus) {
        let parent = Some(handle);
        devices.extend(
            gpu.instances
                .iter()
                .map(|uuid| Device { gpu, uuid, parent }),
        );
    }
    devices
});

/// Calls of `nvmlInit_v2` that `nvmlShutdown` has not yet matched.
static USERS: AtomicUsize = AtomicUsize::new(0);

#[repr(C)]
#[derive(Default)]
pub struct PciInfo {
    bus_id_legacy: [c_char; 16],
    domain: c_uint,
    bus: c_uint,
    device: c_uint,
    pci_device_id: c_uint,
    pci_sub_system_id: c_uint,
    bus_id: [c_char; 32],
}
const _: () = assert!(size_of::<PciInfo>() == 68);

fn when_ready(call: &str, answer: impl FnOnce() -> Status) -> Status {
    record(call);
    if USERS.load(SeqCst) == 0 {
        UNINITIALIZED
    } else {
        answer()
    }
}

fn with_device(call: &str, handle: Handle, answer: impl FnOnce(&Device) -> Status) -> Status {
    when_ready(call, || {
        DEVICES
            .get(handle.wrapping_sub(1))
            .map_or(INVALID_ARGUMENT, answer)
    })
}

fn with_whole_gpu(call: &str, handle: Handle, answer: impl FnOnce(&Gpu) -> Status) -> Status {
    with_device(call, handle, |device| match device.parent {
        Some(_) => INVALID_ARGUMENT,
        None => answer(device.gpu),
    })
}

fn put<T>(out: Option<&mut T>, value: T) -> Status {
    out.map_or(INVALID_ARGUMENT, |out| {
        *out = value;
        SUCCESS
    })
}

/// `out` must be null or have room for `len` bytes.
unsafe fn put_text(out: *mut c_char, len: c_uint, text: &str) -> Status {
    if out.is_null() {
        return INVALID_ARGUMENT;
    }
    // SAFETY: the caller's promise.
    let buffer = unsafe { slice::from_raw_parts_mut(out, len as usize) };
    if host::copy_text(text, buffer) {
        SUCCESS
    } else {
        INSUFFICIENT_SIZE
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> Status {
    record("nvmlInit_v2");
    USERS.fetch_add(1, SeqCst);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> Status {
    when_ready("nvmlShutdown", || {
        USERS.fetch_sub(1, SeqCst);
        SUCCESS
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCount_v2(count: Option<&mut c_uint>) -> Status {
    when_ready("nvmlDeviceGetCount_v2", || put(count, GPUS.len() as c_uint))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, out: Option<&mut Handle>) -> Status {
    when_ready("nvmlDeviceGetHandleByIndex_v2", || match index as usize {
        index if index < GPUS.len() => put(out, index + 1),
        _ => INVALID_ARGUMENT,
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetHandleByUUID(
    uuid: *const c_char,
    out: Option<&mut Handle>,
) -> Status {
    when_ready("nvmlDeviceGetHandleByUUID", || {
        if uuid.is_null() {
            return INVALID_ARGUMENT;
        }
        // SAFETY: the caller gives a C string.
        let uuid = unsafe { CStr::from_ptr(uuid) }.to_bytes();
        let index = DEVICES
            .iter()
            .position(|device| device.uuid.as_bytes() == uuid);
        index.map_or(NOT_FOUND, |index| put(out, index + 1))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(
    instance: Handle,
    out: Option<&mut Handle>,
) -> Status {
    with_device(
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle",
        instance,
        |device| {
            device
                .parent
                .map_or(INVALID_ARGUMENT, |parent| put(out, parent))
        },
    )
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetUUID(
    handle: Handle,
    out: *mut c_char,
    len: c_uint,
) -> Status {
    // SAFETY: the caller gives room for `len` bytes.
    with_device("nvmlDeviceGetUUID", handle, |device| unsafe {
        put_text(out, len, device.uuid)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetName(
    handle: Handle,
    out: *mut c_char,
    len: c_uint,
) -> Status {
    // SAFETY: the caller gives room for `len` bytes.
    with_device("nvmlDeviceGetName", handle, |_| unsafe {
        put_text(out, len, MODEL)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetPciInfo_v3(handle: Handle, out: Option<&mut PciInfo>) -> Status {
    with_whole_gpu("nvmlDeviceGetPciInfo_v3", handle, |gpu| {
        let mut numbers = gpu
            .pci
            .split([':', '.'])
            .map(|n| c_uint::from_str_radix(n, 16).ok());
        let mut next = || {
            numbers
                .next()
                .flatten()
                .expect("a PCI address in STAND_IN_GPUS")
        };
        let (domain, bus, device) = (next(), next(), next());
        let mut info = PciInfo {
            domain,
            bus,
            device,
            ..PciInfo::default()
        };
        let rest = format!("{bus:02X}:{device:02X}.0");
        host::copy_text(&format!("{domain:04X}:{rest}"), &mut info.bus_id_legacy);
        host::copy_text(&format!("{domain:08X}:{rest}"), &mut info.bus_id);
        put(out, info)
    })
}

/// Answers alike for every scope, and records which was asked for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetCpuAffinityWithinScope(
    handle: Handle,
    words: c_uint,
    mask: *mut c_ulong,
    scope: c_uint,
) -> Status {
    let call = format!("nvmlDeviceGetCpuAffinityWithinScope scope={scope}");
    with_whole_gpu(&call, handle, |gpu| {
        if mask.is_null() || words == 0 || scope > 1 {
            return INVALID_ARGUMENT;
        }
        let Some(cpus) = &gpu.cpus else {
            return NOT_SUPPORTED;
        };
        // SAFETY: the caller gives room for `words` words.
        let mask = unsafe { slice::from_raw_parts_mut(mask, words as usize) };
        mask.fill(0);
        let bits = c_ulong::BITS as usize;
        for cpu in cpus {
            if let Some(word) = mask.get_mut(cpu / bits) {
                *word |= 1 << (cpu % bits);
            }
        }
        SUCCESS
    })
}
