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
    /// As [`discover`](Self::discover), in an application's process. Children that are forked after
    /// CUDA was initialised cannot use it, so until the application does that, NVML alone is asked
    /// wherever it can tell CUDA's numbering.
    pub fn discover_in_application(cpu_count: usize) -> Self {
        let visible_devices = std::env::var("CUDA_VISIBLE_DEVICES").ok();
        let by_nvml = || {
            let nvml = nvml::Library::load(cpu_count).ok()?;
            let order = std::env::var("CUDA_DEVICE_ORDER").ok();
            let instance = |uuid: &str| nvml.gpu(&Uuid(uuid.replace("MIG-", "GPU-"))).ok();
            let visible = visible_devices.as_deref();
            in_cudas_order(nvml.gpus(), order.as_deref(), visible, instance)
        };
        match cuda::awaits_init().then(by_nvml).flatten() {
            Some(list) => Self {
                list,
                cuda_failure: None,
                visible_devices,
            },
            None => Self::discover(cpu_count),
        }
    }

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

/// CUDA's list of `all`, NVML's GPUs, if that can be told without CUDA. By default CUDA puts the
/// fastest first, and equals in the order of their PCI addresses.
fn in_cudas_order(
    mut all: Vec<Gpu>,
    order: Option<&str>,
    visible_devices: Option<&str>,
    instance: impl Fn(&str) -> Option<Gpu>,
) -> Option<Vec<Gpu>> {
    all.sort_by(|one, other| one.pci_address.cmp(&other.pci_address));
    let first = all.first()?;
    let has_order = order == Some("PCI_BUS_ID") || all.iter().all(|it| it.model == first.model);
    let mut list = Vec::new();
    match visible_devices {
        None => list = has_order.then_some(all)?,
        // An entry that names no GPU ends the list.
        Some(entries) => {
            for entry in name::entries(entries) {
                let found = match entry.parse::<usize>() {
                    Ok(index) => has_order.then_some(all.get(index))?.cloned(),
                    Err(_) if entry.starts_with("MIG-") => Some(instance(entry)?),
                    Err(_) => name::by_uuid(&all, entry).ok().flatten().cloned(),
                };
                let Some(gpu) = found else { break };
                list.push(gpu);
            }
        }
    }
    for (ordinal, gpu) in list.iter_mut().enumerate() {
        gpu.ordinal = Some(ordinal);
    }
    Some(list)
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
    fn cudas_order_is_told_only_where_it_is_certain() {
        let gpu = |bus: u8, model: &str| Gpu {
            uuid: Uuid::from_bytes([bus; 16]),
            parent: None,
            ordinal: None,
            model: Some(model.into()),
            pci_address: Some(format!("0000:{bus:02x}:00.0")),
            socket_cpus: Ok(vec![0]),
        };
        for (second, order, visible, buses) in [
            ("H100", None, None, Some(vec![0xa0, 0xb0])),
            ("H100", None, Some("1,7,0"), Some(vec![0xb0])),
            ("H100", None, Some(""), Some(vec![])),
            ("T4", None, None, None),
            ("T4", None, Some("0"), None),
            (
                "T4",
                Some("PCI_BUS_ID"),
                Some("1,0"),
                Some(vec![0xb0, 0xa0]),
            ),
            ("T4", None, Some("GPU-b0,MIG-c0"), Some(vec![0xb0, 0xc0])),
        ] {
            let all = vec![gpu(0xb0, "H100"), gpu(0xa0, second)];
            let list = in_cudas_order(all, order, visible, |_| Some(gpu(0xc0, "H100")));
            let uuids = list.map(|list| Vec::from_iter(list.into_iter().map(|it| it.uuid)));
            let expected =
                buses.map(|it| Vec::from_iter(it.into_iter().map(|bus| gpu(bus, "").uuid)));
            assert_eq!(uuids, expected, "{second} {order:?} {visible:?}");
        }
    }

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
