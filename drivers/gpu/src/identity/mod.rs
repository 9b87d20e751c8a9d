//! Which GPUs this process can see, and where they are, found without a CUDA context.
//!
//! CUDA and NVML number GPUs differently, so only a UUID ever passes from one to the other.

mod cuda;
mod name;
mod nvml;
mod uuid;

pub(crate) use cuda::Device;
pub use name::NameError;
pub use uuid::Uuid;

/// A GPU, or a MIG instance of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// Starts with `MIG-` for an instance that NVML knows.
    pub uuid: Uuid,
    /// The whole GPU, if this is a MIG instance.
    pub parent: Option<Uuid>,
    /// CUDA's number for it in this process; `None` without CUDA.
    pub ordinal: Option<usize>,
    /// The product's name.
    pub model: Option<String>,
    /// As sysfs spells it: `0000:3b:00.0`.
    pub pci_address: Option<String>,
    /// The CPUs of its socket according to NVML, at least one; or why NVML names none.
    pub socket_cpus: Result<Vec<usize>, String>,
}

/// The GPUs that this process can see.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gpus {
    /// In CUDA's order.
    pub list: Vec<Gpu>,
    /// Why CUDA could not be asked. The list then comes from NVML, or is empty.
    pub cuda_failure: Option<String>,
    /// This process's `CUDA_VISIBLE_DEVICES`.
    pub visible_devices: Option<String>,
}

impl Gpus {
    /// Loads libcuda and NVML and asks them, which can take seconds. `cpu_count` is one more than
    /// the host's highest CPU number.
    pub fn discover(cpu_count: usize) -> Self {
        let visible_devices = std::env::var("CUDA_VISIBLE_DEVICES").ok();
        let devices = cuda::devices();
        let nvml = nvml::Library::load(cpu_count);
        let (list, cuda_failure) = match devices {
            Ok(devices) => {
                let join = |(ordinal, device)| join(ordinal, device, &nvml);
                (devices.into_iter().enumerate().map(join).collect(), None)
            }
            Err(failure) => {
                let all = nvml.map(|nvml| nvml.gpus()).unwrap_or_default();
                let list = name::visible_by_uuid(all, visible_devices.as_deref());
                (list, Some(failure.to_string()))
            }
        };
        Self {
            list,
            cuda_failure,
            visible_devices,
        }
    }
}

/// Adds what NVML knows of a device to what CUDA said.
fn join(ordinal: usize, device: cuda::Device, nvml: &Result<nvml::Library, String>) -> Gpu {
    let found = match nvml {
        Ok(nvml) => nvml.gpu(&device.uuid),
        Err(failure) => Err(failure.clone()),
    };
    let gpu = found.unwrap_or_else(|failure| Gpu {
        uuid: device.uuid,
        parent: None,
        ordinal: None,
        model: None,
        pci_address: None,
        socket_cpus: Err(failure),
    });
    Gpu {
        ordinal: Some(ordinal),
        model: device.model.or(gpu.model),
        pci_address: device.pci_address.or(gpu.pci_address),
        ..gpu
    }
}

/// Respells a bus id for sysfs. Both libraries use capitals, and NVML a domain of eight digits.
fn sysfs_address(bus_id: &str) -> Option<String> {
    let (domain, rest) = bus_id.split_once(':')?;
    let domain = u32::from_str_radix(domain, 16).ok()?;
    Some(format!("{domain:04x}:{}", rest.to_ascii_lowercase()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bus_ids_are_respelt_for_sysfs() {
        for (bus_id, address) in [
            ("0000:3B:00.0", Some("0000:3b:00.0")),
            ("00000009:C1:00.0", Some("0009:c1:00.0")),
            ("00010000:01:00.0", Some("10000:01:00.0")),
            ("", None),
        ] {
            assert_eq!(sysfs_address(bus_id).as_deref(), address);
        }
    }
}
