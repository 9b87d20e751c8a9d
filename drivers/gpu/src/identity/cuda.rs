//! The devices that the CUDA driver lists. None of these calls needs or creates a context.

use std::ffi::{CStr, c_char, c_int};

use cudarc::driver::sys::{CUdevice, CUdevice_attribute, CUresult, CUuuid};

use super::{Uuid, sysfs_address};
use crate::Error;
use crate::cuda::call;

#[derive(Clone, Debug)]
pub(crate) struct Device {
    pub handle: CUdevice,
    pub uuid: Uuid,
    pub model: Option<String>,
    pub pci_address: Option<String>,
}

/// Initialises CUDA, and lists its devices.
pub(super) fn devices() -> Result<Vec<Device>, Error> {
    // SAFETY: takes no pointers; the flags must be 0.
    match unsafe { call!(cuInit(0)) } {
        Err(error) if error.is(CUresult::CUDA_ERROR_NO_DEVICE) => Ok(Vec::new()),
        outcome => outcome.and_then(|()| Device::all()),
    }
}

/// Whether there is a driver, and nothing in this process has initialised it.
pub(super) fn awaits_init() -> bool {
    // SAFETY: writes one int.
    let asked = unsafe { call!(cuDeviceGetCount(&mut 0)) };
    asked.is_err_and(|error| error.is(CUresult::CUDA_ERROR_NOT_INITIALIZED))
}

impl Device {
    /// By ordinal, after the driver has applied `CUDA_VISIBLE_DEVICES`. CUDA must be initialised.
    pub fn all() -> Result<Vec<Self>, Error> {
        let mut count = 0;
        // SAFETY: writes one int.
        unsafe { call!(cuDeviceGetCount(&mut count)) }?;
        (0..count).map(Self::at).collect()
    }

    pub fn at(ordinal: c_int) -> Result<Self, Error> {
        let mut handle = 0;
        // SAFETY: writes one device handle.
        unsafe { call!(cuDeviceGet(&mut handle, ordinal)) }?;
        let mut uuid = CUuuid { bytes: [0; 16] };
        // Only the second version, from CUDA 11.4 on, tells MIG instances apart.
        // SAFETY: each writes one UUID.
        unsafe {
            match call!(cuDeviceGetUuid_v2(&mut uuid, handle)) {
                Err(Error::MissingFunction(_)) => call!(cuDeviceGetUuid(&mut uuid, handle)),
                outcome => outcome,
            }
        }?;
        // SAFETY: writes at most the length that it is given.
        let model = text(|to, len| unsafe { call!(cuDeviceGetName(to, len, handle)) });
        // SAFETY: as above.
        let bus_id = text(|to, len| unsafe { call!(cuDeviceGetPCIBusId(to, len, handle)) });
        Ok(Self {
            handle,
            uuid: Uuid::from_bytes(uuid.bytes.map(|byte| byte.to_ne_bytes()[0])),
            model,
            pci_address: bus_id.and_then(|id| sysfs_address(&id)),
        })
    }

    /// One of its attributes; 0 if the driver is too old to know it.
    pub fn attribute(&self, attribute: CUdevice_attribute) -> i32 {
        let mut value = 0;
        // SAFETY: writes one int.
        let asked = unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, self.handle)) };
        asked.map_or(0, |()| value)
    }

    /// The device with this UUID, unique start of a UUID, or ordinal.
    pub fn named(name: &str) -> Result<Self, Error> {
        let (name, all) = (name.trim(), Self::all()?);
        let found: Vec<_> = match name.parse::<usize>() {
            Ok(ordinal) => all.get(ordinal).into_iter().collect(),
            Err(_) => all.iter().filter(|it| it.uuid.answers_to(name)).collect(),
        };
        if let [device] = found[..] {
            return Ok(device.clone());
        }
        let how_many = if found.is_empty() {
            "no"
        } else {
            "more than one"
        };
        let uuids: Vec<_> = all.iter().map(|device| device.uuid.to_string()).collect();
        Err(Error::Name(format!(
            "{how_many} GPU is named \"{name}\": this process sees {}",
            uuids.join(", ")
        )))
    }
}

fn text(get: impl FnOnce(*mut c_char, c_int) -> Result<(), Error>) -> Option<String> {
    let mut buffer = [0_u8; 256];
    get(buffer.as_mut_ptr().cast(), buffer.len() as c_int).ok()?;
    let text = CStr::from_bytes_until_nul(&buffer).ok()?;
    Some(text.to_string_lossy().into_owned())
}
