//! The pure decision from `[[core]]` tables and facts to a CPU for each polling core.

#![forbid(unsafe_code)]

use std::fmt;

use corelane_config::{Core, Gpu};
use corelane_drivers::topology::{Location, sysfs_root};
use corelane_gpu::identity::{NameError, Uuid};

use super::facts::{CpuFacts, GpuFacts, GpuSite};
use super::{CpuSet, Error};

/// Where one polling core runs and why, as `corelane info` lists it.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) struct PlacedCore {
    /// The CPU that its thread is pinned to.
    pub cpu: usize,
    /// The GPU that it serves.
    pub gpu: Option<Uuid>,
    /// That GPU's PCI address.
    pub pci_address: Option<String>,
    /// Where its memory should be: its GPU's node, else its CPU's.
    pub numa_node: Option<u32>,
    /// The CPUs, allowed or not, whose clients it is near.
    pub near_cpus: CpuSet,
    /// Why this CPU.
    pub reason: String,
    /// What is less than ideal about it.
    pub warnings: Vec<String>,
}

impl PlacedCore {
    /// The place that its NICs should be near: its GPU, else its NUMA node. Reads sysfs.
    pub fn location(&self) -> Location {
        let gpu = self.pci_address.as_ref();
        gpu.map(|address| Location::of_pci_device(&sysfs_root(), address))
            .filter(|location| *location != Location::default())
            .or(self.numa_node.map(Location::of_numa_node))
            .unwrap_or_default()
    }
}

impl fmt::Display for PlacedCore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CPU {}", self.cpu)?;
        if let Some(node) = self.numa_node {
            write!(f, ", memory on NUMA node {node}")?;
        }
        write!(f, ": {}", self.reason)
    }
}

/// A core that has no CPU yet.
struct Wish<'a> {
    gpu: Option<&'a GpuSite>,
    /// Allowed, and never empty.
    candidates: CpuSet,
    reason: String,
    warnings: Vec<String>,
}

/// `gpus` is called only for a table that names a GPU.
pub(super) fn place<'a>(
    tables: &[Core],
    cpus: &CpuFacts,
    gpus: impl Fn() -> &'a GpuFacts,
    busy: &[usize],
) -> Result<Vec<PlacedCore>, Error> {
    let mut wishes = Vec::new();
    for table in tables {
        match table {
            Core::Cpu(cpu) => wishes.push(Wish::exactly(*cpu, cpus)?),
            Core::Gpu(name) => wishes.extend(wishes_for(name, gpus(), cpus)?),
            _ => wishes.push(Wish::anywhere(cpus)),
        }
    }
    if wishes.is_empty() {
        wishes.push(Wish::anywhere(cpus));
    }

    // Cores with few candidates choose first, so that one with many does not take their only CPU.
    let mut order: Vec<usize> = (0..wishes.len()).collect();
    order.sort_by_key(|&core| (wishes[core].candidates.len(), wishes[core].gpu.is_none()));
    let mut chosen = vec![0; wishes.len()];
    let mut taken = Vec::new();
    for core in order {
        chosen[core] = wishes[core].best_cpu(cpus, &taken, busy);
        taken.push(chosen[core]);
    }

    let served: Vec<&GpuSite> = wishes.iter().filter_map(|wish| wish.gpu).collect();
    let placed = wishes.into_iter().zip(&chosen).map(|(mut wish, &cpu)| {
        if wish.gpu.is_none() {
            wish.warnings.extend(far_from_every_gpu(cpu, &served));
        }
        wish.warnings.extend(sharing(cpu, &chosen, cpus));
        wish.grant(cpu, cpus)
    });
    Ok(placed.collect())
}

pub(super) fn distinct_warnings(cores: &[PlacedCore]) -> Vec<&str> {
    let mut distinct = Vec::new();
    for warning in cores.iter().flat_map(|core| &core.warnings) {
        if !distinct.contains(&warning.as_str()) {
            distinct.push(warning.as_str());
        }
    }
    distinct
}

fn wishes_for<'a>(name: &Gpu, gpus: &'a GpuFacts, cpus: &CpuFacts) -> Result<Vec<Wish<'a>>, Error> {
    let sites = match name {
        Gpu::All => gpus.sites.iter().collect(),
        _ => match gpus.identity.find(&name.to_string()) {
            Ok(gpu) => vec![gpus.site(gpu)],
            // Without CUDA the name may well be right, and one file should serve every host.
            Err(NameError::Unknown { .. }) if gpus.identity.cuda_failure.is_some() => Vec::new(),
            Err(error) => return Err(error.into()),
        },
    };
    if sites.is_empty() {
        let cause = gpus
            .identity
            .cuda_failure
            .as_deref()
            .unwrap_or("CUDA sees no GPU");
        return Ok(vec![Wish::anywhere(cpus).warn(unplaced(cause))]);
    }
    Ok(sites.into_iter().map(|gpu| Wish::near(gpu, cpus)).collect())
}

impl<'a> Wish<'a> {
    fn anywhere(cpus: &CpuFacts) -> Self {
        Self {
            gpu: None,
            candidates: cpus.allowed.clone(),
            reason: format!("chosen from the allowed CPUs {}", cpus.allowed),
            warnings: Vec::new(),
        }
    }

    fn exactly(cpu: usize, cpus: &CpuFacts) -> Result<Self, Error> {
        if !cpus.allowed.contains(cpu) {
            let allowed = cpus.allowed.clone();
            return Err(Error::CpuNotAllowed { cpu, allowed });
        }
        Ok(Self {
            gpu: None,
            candidates: CpuSet::from_iter([cpu]),
            reason: "set in the config".into(),
            warnings: Vec::new(),
        })
    }

    fn near(gpu: &'a GpuSite, cpus: &CpuFacts) -> Self {
        let (uuid, near, allowed) = (&gpu.uuid, &gpu.near_cpus, &cpus.allowed);
        let fallback = Self {
            gpu: Some(gpu),
            reason: format!("for {uuid}, chosen from the allowed CPUs {allowed}"),
            ..Self::anywhere(cpus)
        };
        let on_near_cpus = |source| Self {
            gpu: Some(gpu),
            candidates: near.intersection(allowed),
            reason: format!("near {uuid}, whose CPUs are {near} according to {source}"),
            warnings: Vec::new(),
        };
        // A warning about NVML names no GPU, so that a host with eight prints it once.
        match (&gpu.nvml_failure, near.overlaps(allowed)) {
            (None, true) => on_near_cpus("NVML"),
            (Some(cause), true) => on_near_cpus("sysfs")
                .warn(format!("{cause}; taking the CPUs near each GPU from sysfs")),
            (Some(cause), false) if near.is_empty() => fallback.warn(unplaced(cause)),
            (_, false) => fallback.warn(format!(
                "the CPUs near {uuid} are {near}, but this process may use only {allowed}; its \
                 core runs far from it"
            )),
        }
    }

    fn warn(mut self, warning: String) -> Self {
        self.warnings.push(warning);
        self
    }

    fn best_cpu(&self, cpus: &CpuFacts, taken: &[usize], busy: &[usize]) -> usize {
        let gpu_node = self.gpu.and_then(|gpu| gpu.numa_node);
        let cost = |&cpu: &usize| {
            let on_it = |cores: &[usize]| cores.iter().filter(|&&other| other == cpu).count();
            let beside_it = |other: &&usize| cpus.are_siblings(cpu, **other);
            (
                on_it(taken),
                on_it(busy),
                taken.iter().chain(busy).filter(beside_it).count(),
                gpu_node.is_some() && cpus.node_of(cpu) != gpu_node,
                // CPU 0 tends to get the interrupts and the kernel's housekeeping.
                cpu == 0,
                cpus.are_siblings(cpu, 0),
            )
        };
        let best = self.candidates.iter().min_by_key(cost);
        best.expect("a wish has a candidate")
    }

    fn grant(self, cpu: usize, cpus: &CpuFacts) -> PlacedCore {
        let cpu_node = cpus.node_of(cpu);
        let near_cpus = match (self.gpu, cpu_node) {
            (Some(gpu), _) if gpu.near_cpus.contains(cpu) => gpu.near_cpus.clone(),
            (_, Some(node)) => cpus.nodes[&node].clone(),
            (_, None) => cpus.allowed.clone(),
        };
        PlacedCore {
            cpu,
            gpu: self.gpu.map(|gpu| gpu.uuid.clone()),
            pci_address: self.gpu.and_then(|gpu| gpu.pci_address.clone()),
            numa_node: self.gpu.and_then(|gpu| gpu.numa_node).or(cpu_node),
            near_cpus,
            reason: self.reason,
            warnings: self.warnings,
        }
    }
}

fn unplaced(cause: &str) -> String {
    format!("{cause}; cores run on the allowed CPUs, which may be far from their GPUs")
}

fn far_from_every_gpu(cpu: usize, gpus: &[&GpuSite]) -> Option<String> {
    let far = |gpu: &&GpuSite| !gpu.near_cpus.is_empty() && !gpu.near_cpus.contains(cpu);
    (!gpus.is_empty() && gpus.iter().all(far))
        .then(|| format!("CPU {cpu} is far from every GPU that the config names"))
}

fn sharing(cpu: usize, chosen: &[usize], cpus: &CpuFacts) -> Option<String> {
    let cores = chosen.iter().filter(|&&other| other == cpu).count();
    if cores > 1 {
        return Some(format!(
            "{cores} polling cores share CPU {cpu} and will slow each other; allow more CPUs or \
             configure fewer cores"
        ));
    }
    let together = |other: &usize| *other == cpu || cpus.are_siblings(cpu, *other);
    let threads: CpuSet = chosen.iter().copied().filter(together).collect();
    (threads.len() > 1)
        .then(|| format!("the polling cores on CPUs {threads} share a physical core"))
}
