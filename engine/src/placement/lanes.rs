//! The pure choice of the core that serves a new lane.

#![forbid(unsafe_code)]

use super::{CpuSet, GpuSite, PlacedCore};

/// The least loaded of the cores nearest `gpu`; with none near it, of those near `client`'s CPUs;
/// with none there either, of all.
pub(super) fn choose(
    cores: &[PlacedCore],
    loads: &[usize],
    gpu: Option<&GpuSite>,
    client: &CpuSet,
) -> usize {
    let cost = |&index: &usize| {
        let core = &cores[index];
        // A client pinned to a core's CPU would have to take turns with it.
        let same_cpu = client.iter().eq([core.cpu]);
        (nearness(core, gpu, client), loads.get(index), same_cpu)
    };
    (0..cores.len()).min_by_key(cost).unwrap_or(0)
}

/// Nearest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Nearness {
    /// Placed for this GPU, or another MIG instance of it, so its NICs are the GPU's too.
    ServesGpu,
    GpuNode,
    GpuSocket,
    Client,
    Far,
}

fn nearness(core: &PlacedCore, gpu: Option<&GpuSite>, client: &CpuSet) -> Nearness {
    if let Some(gpu) = gpu {
        let same_card = gpu.pci_address.is_some() && core.pci_address == gpu.pci_address;
        if same_card || core.gpu.as_ref() == Some(&gpu.uuid) {
            return Nearness::ServesGpu;
        }
        if gpu.near_cpus.contains(core.cpu) {
            let same_node = gpu.numa_node.is_some() && core.numa_node == gpu.numa_node;
            return if same_node {
                Nearness::GpuNode
            } else {
                Nearness::GpuSocket
            };
        }
    }
    if core.near_cpus.overlaps(client) {
        Nearness::Client
    } else {
        Nearness::Far
    }
}
