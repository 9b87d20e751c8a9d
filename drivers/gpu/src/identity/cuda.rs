//! The devices that the CUDA driver lists. None of these calls needs or creates a context.
//!
//! cudarc finds the library, but the symbols are looked up here: its wrappers panic on a missing
//! one, and return an enum that cannot hold a status from a newer driver.

use std::ffi::{CStr, c_char, c_int, c_uint};

use cudarc::driver::sys::{self, CUdevice, CUresult, CUuuid};

use super::{Uuid, sysfs_address};

type Status = c_int;
type Init = unsafe extern "C" fn(flags: c_uint) -> Status;
type GetCount = unsafe extern "C" fn(count: *mut c_int) -> Status;
type Get = unsafe extern "C" fn(device: *mut CUdevice, ordinal: c_int) -> Status;
type GetUuid = unsafe extern "C" fn(uuid: *mut CUuuid, device: CUdevice) -> Status;
type GetText = unsafe extern "C" fn(text: *mut c_char, len: c_int, device: CUdevice) -> Status;

const SUCCESS: Status = CUresult::CUDA_SUCCESS as Status;
const NO_DEVICE: Status = CUresult::CUDA_ERROR_NO_DEVICE as Status;
const STUB_LIBRARY: Status = CUresult::CUDA_ERROR_STUB_LIBRARY as Status;
const DRIVER_MISMATCH: Status = CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH as Status;

pub(super) struct Device {
    pub uuid: Uuid,
    pub model: Option<String>,
    pub pci_address: Option<String>,
}

/// The devices by ordinal, after the driver has applied `CUDA_VISIBLE_DEVICES`.
pub(super) fn devices() -> Result<Vec<Device>, String> {
    let driver = Driver::load()?;
    // SAFETY: takes no pointers; the flags must be 0.
    match unsafe { (driver.init)(0) } {
        NO_DEVICE => return Ok(Vec::new()),
        status => check("cuInit", status)?,
    }
    let mut count = 0;
    // SAFETY: writes one int.
    check("cuDeviceGetCount", unsafe {
        (driver.get_count)(&mut count)
    })?;
    (0..count).map(|ordinal| driver.device(ordinal)).collect()
}

struct Driver {
    init: Init,
    get_count: GetCount,
    get: Get,
    get_uuid: GetUuid,
    get_name: Option<GetText>,
    get_bus_id: Option<GetText>,
}

impl Driver {
    fn load() -> Result<Self, String> {
        // SAFETY: loading runs the initialisers of the system's own CUDA driver.
        if !unsafe { sys::is_culib_present() } {
            return Err("libcuda.so.1 was not found".into());
        }
        // SAFETY: the library is present, and each field's type is the signature in cuda.h.
        unsafe {
            Ok(Self {
                init: symbol("cuInit")?,
                get_count: symbol("cuDeviceGetCount")?,
                get: symbol("cuDeviceGet")?,
                // Only the second version, from CUDA 11.4 on, tells MIG instances apart.
                get_uuid: symbol("cuDeviceGetUuid_v2").or_else(|_| symbol("cuDeviceGetUuid"))?,
                get_name: symbol("cuDeviceGetName").ok(),
                get_bus_id: symbol("cuDeviceGetPCIBusId").ok(),
            })
        }
    }

    fn device(&self, ordinal: c_int) -> Result<Device, String> {
        let mut device = 0;
        // SAFETY: writes one device handle.
        check("cuDeviceGet", unsafe { (self.get)(&mut device, ordinal) })?;
        let mut uuid = CUuuid { bytes: [0; 16] };
        // SAFETY: writes one UUID.
        check("cuDeviceGetUuid", unsafe {
            (self.get_uuid)(&mut uuid, device)
        })?;
        Ok(Device {
            uuid: Uuid::from_bytes(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])),
            model: text(self.get_name, device),
            pci_address: text(self.get_bus_id, device).and_then(|id| sysfs_address(&id)),
        })
    }
}

/// # Safety
/// libcuda must be present, and `F` the signature of its function `name`.
unsafe fn symbol<F: Copy>(name: &str) -> Result<F, String> {
    // SAFETY: the caller's promise. cudarc never unloads the library, so the pointer stays valid.
    let found = unsafe { sys::culib().get::<F>(name.as_bytes()) };
    found
        .map(|function| *function)
        .map_err(|_| format!("libcuda lacks {name}"))
}

fn text(get: Option<GetText>, device: CUdevice) -> Option<String> {
    let mut buffer = [0_u8; 256];
    // SAFETY: writes at most the length that it is given.
    let status = unsafe { get?(buffer.as_mut_ptr().cast(), buffer.len() as c_int, device) };
    let text = CStr::from_bytes_until_nul(&buffer).ok()?;
    (status == SUCCESS).then(|| text.to_string_lossy().into_owned())
}

fn check(function: &str, status: Status) -> Result<(), String> {
    match status {
        SUCCESS => Ok(()),
        STUB_LIBRARY => {
            Err("libcuda is the toolkit's stub; take its folder out of LD_LIBRARY_PATH".into())
        }
        DRIVER_MISMATCH => Err("libcuda and the NVIDIA kernel module differ in version".into()),
        _ => Err(format!("{function} failed with CUDA error {status}")),
    }
}
