//! What placement needs to know of the host, gathered from the kernel, CUDA and NVML.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use corelane_drivers::topology::{Location, sysfs_root};
use corelane_gpu::identity::{Gpu, Gpus, Uuid};

use super::{CpuSet, affinity};

#[derive(Clone, Debug)]
pub(super) struct CpuFacts {
    /// Never empty.
    pub allowed: CpuSet,
    /// For each allowed CPU, the hardware threads of its physical core.
    pub siblings: BTreeMap<usize, CpuSet>,
    pub nodes: BTreeMap<u32, CpuSet>,
    /// One more than the highest CPU number that the host can have.
    pub count: usize,
}

impl CpuFacts {
    pub fn gather() -> io::Result<Self> {
        let mut sysfs = sysfs_root();
        // A made-up tree may describe devices only.
        if !sysfs.join("devices/system/cpu").exists() {
            sysfs = PathBuf::from("/sys");
        }
        Ok(Self::read(&sysfs, affinity::allowed_cpus_of(0)?))
    }

    /// Whatever sysfs leaves out counts as unknown; sandboxes leave out a lot.
    pub fn read(sysfs: &Path, allowed: CpuSet) -> Self {
        let list = |path: &str| read_list(&sysfs.join("devices/system").join(path));
        let siblings = |cpu| list(&format!("cpu/cpu{cpu}/topology/thread_siblings_list"));
        let node = |node| (node as u32, list(&format!("node/node{node}/cpulist")));
        let highest = list("cpu/possible").iter().chain(allowed.iter()).max();
        Self {
            siblings: allowed.iter().map(|cpu| (cpu, siblings(cpu))).collect(),
            nodes: list("node/online").iter().map(node).collect(),
            count: highest.unwrap_or(0) + 1,
            allowed,
        }
    }

    pub fn node_of(&self, cpu: usize) -> Option<u32> {
        let mut nodes = self.nodes.iter();
        nodes.find_map(|(&node, cpus)| cpus.contains(cpu).then_some(node))
    }

    pub fn are_siblings(&self, cpu: usize, other: usize) -> bool {
        cpu != other
            && self
                .siblings
                .get(&cpu)
                .is_some_and(|cpus| cpus.contains(other))
    }
}

/// A GPU and where it is, as `corelane info` lists it.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) struct GpuSite {
    /// Its UUID, or a MIG instance's.
    pub uuid: Uuid,
    /// The whole GPU, if this is a MIG instance.
    pub parent: Option<Uuid>,
    /// CUDA's number for it in the engine's process.
    pub ordinal: Option<usize>,
    /// The product's name.
    pub model: Option<String>,
    /// As sysfs spells it.
    pub pci_address: Option<String>,
    /// From sysfs.
    pub numa_node: Option<u32>,
    /// The CPUs near it, allowed or not. Empty if neither NVML nor sysfs names any.
    pub near_cpus: CpuSet,
    /// Why `near_cpus` is not NVML's answer.
    pub nvml_failure: Option<String>,
}

impl GpuSite {
    pub(super) fn new(gpu: &Gpu, numa_node: Option<u32>, sysfs_cpus: CpuSet) -> Self {
        Self {
            uuid: gpu.uuid.clone(),
            parent: gpu.parent.clone(),
            ordinal: gpu.ordinal,
            model: gpu.model.clone(),
            pci_address: gpu.pci_address.clone(),
            numa_node,
            near_cpus: match &gpu.socket_cpus {
                Ok(cpus) => cpus.iter().copied().collect(),
                Err(_) => sysfs_cpus,
            },
            nvml_failure: gpu.socket_cpus.clone().err(),
        }
    }

    fn read(sysfs: &Path, gpu: &Gpu) -> Self {
        let Some(address) = &gpu.pci_address else {
            return Self::new(gpu, None, CpuSet::default());
        };
        let node = Location::of_pci_device(sysfs, address).numa_node();
        let cpus = sysfs.join(format!("bus/pci/devices/{address}/local_cpulist"));
        Self::new(gpu, node, read_list(&cpus))
    }
}

impl fmt::Display for GpuSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let details = [
            self.ordinal.map(|ordinal| format!("CUDA device {ordinal}")),
            self.model.clone(),
            self.parent
                .as_ref()
                .map(|parent| format!("part of {parent}")),
            self.pci_address
                .as_ref()
                .map(|address| format!("PCI {address}")),
            self.numa_node.map(|node| format!("NUMA node {node}")),
            (!self.near_cpus.is_empty()).then(|| format!("near CPUs {}", self.near_cpus)),
            self.nvml_failure.clone(),
        ];
        let details: Vec<String> = details.into_iter().flatten().collect();
        write!(f, "{}: {}", self.uuid, details.join(", "))
    }
}

#[derive(Clone, Debug)]
pub(super) struct GpuFacts {
    pub identity: Gpus,
    /// One for each GPU of `identity`.
    pub sites: Vec<GpuSite>,
}

impl GpuFacts {
    pub fn gather(cpus: &CpuFacts, discover: fn(usize) -> Gpus) -> Self {
        let identity = discover(cpus.count);
        let sysfs = sysfs_root();
        let sites = identity.list.iter().map(|gpu| GpuSite::read(&sysfs, gpu));
        Self {
            sites: sites.collect(),
            identity,
        }
    }

    pub fn site(&self, gpu: &Gpu) -> &GpuSite {
        let site = self.sites.iter().find(|site| site.uuid == gpu.uuid);
        site.expect("every GPU has a site")
    }
}

fn read_list(path: &Path) -> CpuSet {
    let text = fs::read_to_string(path).unwrap_or_default();
    CpuSet::parse(&text).unwrap_or_default()
}
