//! What NVML knows of a GPU: its parent, its PCI address and the CPUs near it.

use std::ffi::c_ulong;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{Gpu, Uuid, sysfs_address};

const FILE: &str = "libnvidia-ml.so.1";
const AFFINITY_SCOPE_SOCKET: u32 = 1;
const WORD_BITS: usize = c_ulong::BITS as usize;

pub(super) struct Library {
    nvml: Nvml,
    mask_words: usize,
}

impl Library {
    pub fn load(cpu_count: usize) -> Result<Self, String> {
        // SAFETY: loading runs the initialisers of the system's own NVML.
        let library = unsafe { libloading::Library::new(FILE) }
            .map_err(|_| format!("{FILE} was not found"))?;
        // Dropping an `Nvml` panics without this one function; the others are reported as errors.
        // SAFETY: the symbol is only looked for, not used.
        unsafe { library.get::<*const ()>(b"nvmlShutdown") }
            .map_err(|_| "NVML lacks nvmlShutdown")?;
        Ok(Self {
            nvml: Nvml::init().map_err(explain)?,
            mask_words: cpu_count.div_ceil(WORD_BITS).max(1),
        })
    }

    /// The GPU or MIG instance that CUDA calls `uuid`.
    pub fn gpu(&self, uuid: &Uuid) -> Result<Gpu, String> {
        let failure = match self.nvml.device_by_uuid(uuid.0.as_str()) {
            Ok(device) => return Ok(self.describe(uuid.clone(), &device)),
            Err(failure) => failure,
        };
        let uuid = uuid.to_mig();
        let instance = self.nvml.device_by_uuid(uuid.0.as_str());
        let instance = instance.map_err(|_| explain(failure))?;
        let parent = instance.mig_parent_device().map_err(explain)?;
        Ok(Gpu {
            parent: parent.uuid().ok().map(Uuid),
            ..self.describe(uuid, &parent)
        })
    }

    /// Every whole GPU that answers, for a host without CUDA.
    pub fn gpus(&self) -> Vec<Gpu> {
        (0..self.nvml.device_count().unwrap_or(0))
            .filter_map(|index| self.nvml.device_by_index(index).ok())
            .filter_map(|device| Some(self.describe(Uuid(device.uuid().ok()?), &device)))
            .collect()
    }

    fn describe(&self, uuid: Uuid, device: &Device) -> Gpu {
        Gpu {
            uuid,
            parent: None,
            ordinal: None,
            model: device.name().ok(),
            pci_address: device
                .pci_info()
                .ok()
                .and_then(|pci| sysfs_address(&pci.bus_id)),
            socket_cpus: self.socket_cpus(device),
        }
    }

    fn socket_cpus(&self, device: &Device) -> Result<Vec<usize>, String> {
        let mask = device
            .cpu_affinity_within_scope(self.mask_words, AFFINITY_SCOPE_SOCKET)
            .map_err(explain)?;
        let cpus: Vec<usize> = (0..mask.len() * WORD_BITS)
            .filter(|cpu| (mask[cpu / WORD_BITS] >> (cpu % WORD_BITS)) & 1 == 1)
            .collect();
        if cpus.is_empty() {
            return Err("NVML gave an empty CPU mask".into());
        }
        Ok(cpus)
    }
}

fn explain(error: NvmlError) -> String {
    match error {
        NvmlError::NotSupported => "NVML answered NOT_SUPPORTED".into(),
        NvmlError::NotFound => "NVML does not know the UUID that CUDA gave".into(),
        other => format!("NVML failed: {other}"),
    }
}
