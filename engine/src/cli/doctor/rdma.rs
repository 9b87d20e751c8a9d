//! Checks of the RDMA devices, their ports and addresses, and their way to GPU memory.

use std::fs;
use std::path::Path;

use corelane_config::{Config, Transport};
use corelane_drivers::rdma::{Absence, GidKind, PortFacts, PortState, choose_address};
use corelane_drivers::select::{Cuda, select};
use corelane_drivers::topology::sysfs_root;
use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::{Check, Finding, Status};
use crate::placement::GpuSite;

type Ports = Result<Vec<PortFacts>, Absence>;

const GPU_DIRECT: Check = Check("gpudirect");
const RDMA: [Transport; 2] = [Transport::RcMlx5, Transport::RcVerbs];

pub(super) fn is_in_use(config: &Config, ports: &Ports) -> bool {
    let selection = select(config, ports, Cuda::PerClient);
    RDMA.iter().any(|&name| selection.verdict(name).available)
}

pub(super) fn examine(config: &Config, ports: &Ports) -> Vec<Finding> {
    let mut findings = Vec::new();
    if RDMA
        .iter()
        .any(|&name| config.select.transports.allows(name))
    {
        // Spare ports and devices that a container was not given are common, and do no harm.
        let status = if is_in_use(config, ports) {
            Status::Note
        } else {
            Status::Problem
        };
        let files = Path::new("/dev/infiniband");
        findings.extend(devices(&sysfs_root(), files, ports, status));
        let wanted = |port: &&PortFacts| config.select.nics.allows(&port.device, port.port);
        let wanted = ports.iter().flatten().filter(wanted);
        findings.extend(wanted.map(|port| judge_port(port, config, status)));
    }
    findings.extend(transports(config, ports));
    findings
}

/// Compares the devices that the kernel lists with those that libibverbs could open.
fn devices(sysfs: &Path, files: &Path, ports: &Ports, status: Status) -> Vec<Finding> {
    let check = Check("rdma devices");
    let listed = fs::read_dir(sysfs.join("class/infiniband_verbs"));
    let mut listed: Vec<_> = (listed.into_iter().flatten().flatten())
        .filter_map(|entry| {
            let name = fs::read_to_string(entry.path().join("ibdev")).ok()?;
            Some((name.trim().to_owned(), files.join(entry.file_name())))
        })
        .collect();
    listed.sort();
    if listed.is_empty() && ports.is_err() {
        return vec![
            match fs::read_dir(sysfs.join("class/infiniband")).map(Iterator::count) {
                Ok(1..) => check.fault(
                    status,
                    "the kernel has RDMA devices, and offers none to applications",
                    "run \"modprobe ib_uverbs\"",
                ),
                _ => check.ok("none; other hosts are reached over tcp"),
            },
        ];
    }
    listed.retain(|(name, _)| !ports.iter().flatten().any(|port| port.device == *name));
    let explain = |(name, file): (String, std::path::PathBuf)| {
        let (opening, file) = (
            access(&file, Access::READ_OK | Access::WRITE_OK),
            file.display(),
        );
        let (cause, remedy) = match (opening, ports) {
            (_, Err(Absence::NotBuilt)) => (
                Absence::NotBuilt.to_string(),
                "build with the cargo feature \"rdma\"".into(),
            ),
            (Err(Errno::NOENT), _) => (
                format!("{file} is missing"),
                format!(
                    "give the container the device (--device {file}, or an RDMA device plugin)"
                ),
            ),
            (Err(cause), _) => (
                format!("{file}: {cause}"),
                format!("run \"chmod 666 {file}\", as rdma-core's udev rules do"),
            ),
            (Ok(()), _) => (
                ports
                    .as_ref()
                    .err()
                    .map_or("libibverbs cannot open it".into(), Absence::to_string),
                "install libibverbs1 and ibverbs-providers; \"ibv_devinfo\" says more".into(),
            ),
        };
        check.fault(status, format!("{name} cannot be used: {cause}"), remedy)
    };
    listed.into_iter().map(explain).collect()
}

fn judge_port(port: &PortFacts, config: &Config, status: Status) -> Finding {
    let check = Check("rdma ports");
    let name = port.name() + if port.is_model { " (NIC model)" } else { "" };
    if port.state != PortState::Active {
        let remedy = match port.state {
            PortState::Initializing => "start a subnet manager, such as opensm, on the fabric",
            _ => "check its cable and \"ip link\", or leave it out of select.nics",
        };
        return check.fault(status, format!("{name} is {}", port.state), remedy);
    }
    let address = match choose_address(port, &(&config.rdma).into()) {
        Ok(address) => address,
        Err(error) => return check.failed(status, error, "check the [rdma] table"),
    };
    let (index, gid, mtu) = (address.gid.index, address.gid.gid, address.mtu);
    let uses = format!("{name} uses GID {index}, {gid}");
    let is_link_local = gid
        .to_ipv4_mapped()
        .map_or(gid.is_unicast_link_local(), |v4| v4.is_link_local());
    let remedy = match config.rdma.gid_index {
        Some(_) => "unset rdma.gid_index, or choose a RoCE v2 entry with a routable address",
        None => "give its network interface a routable IP address",
    };
    match address.gid.kind {
        GidKind::InfiniBand => check.ok(format!("{name} has LID {}, MTU {mtu}", address.lid)),
        GidKind::RoceV1 => check.note(
            format!("{uses}, which is RoCE v1 and is not routed"),
            remedy,
        ),
        GidKind::RoceV2 if is_link_local => check.note(
            format!("{uses}, which is link-local and is not routed"),
            remedy,
        ),
        GidKind::RoceV2 => check.ok(format!("{uses}, RoCE v2, MTU {mtu}")),
    }
}

fn transports(config: &Config, ports: &Ports) -> Vec<Finding> {
    let (check, selection) = (Check("transports"), select(config, ports, Cuda::PerClient));
    let remedy = "change the [select] table; \"corelane info\" gives each transport's reason";
    let mut available: Vec<_> = selection
        .verdicts()
        .iter()
        .filter(|it| it.available)
        .collect();
    available.sort_by_key(|verdict| std::cmp::Reverse(verdict.priority));
    let names: Vec<_> = available.iter().map(|it| it.name.to_string()).collect();
    let mut findings = vec![if names.is_empty() {
        check.problem("none is left to use", remedy)
    } else if config.select.require_rdma && !is_in_use(config, ports) {
        check.problem(
            "select.require_rdma is set, and no RDMA port can be used",
            remedy,
        )
    } else {
        check.ok(names.join(", "))
    }];
    let warnings = selection.warnings().iter();
    findings.extend(warnings.map(|warning| check.failed(Status::Note, warning, remedy)));
    findings
}

pub(super) fn gpu_direct(gpus: &[GpuSite], has_rdma: bool) -> Vec<Finding> {
    if gpus.is_empty() || !has_rdma {
        return vec![GPU_DIRECT.ok("not needed without both a GPU and an RDMA port")];
    }
    let has_peer_memory = sysfs_root().join("module/nvidia_peermem").exists();
    let judge = |gpu: &GpuSite| judge_gpu(&gpu.uuid.to_string(), has_peer_memory);
    gpus.iter().map(judge).collect()
}

fn judge_gpu(uuid: &str, has_peer_memory: bool) -> Finding {
    let remedy = "for DMA-BUF, use NVIDIA's open kernel modules, CUDA 11.7 and Linux 5.12 or later";
    match corelane_gpu::exports_dma_buf(uuid) {
        Ok(true) => GPU_DIRECT.ok(format!("{uuid} exports its memory by DMA-BUF")),
        Ok(false) if has_peer_memory => GPU_DIRECT.note(
            format!(
                "{uuid} has only nvidia-peermem, so a daemon stages its memory through the host's"
            ),
            format!("embed the engine; or, {remedy}"),
        ),
        Ok(false) => GPU_DIRECT.note(
            format!("NICs cannot reach {uuid}, so its memory is staged through the host's"),
            format!("{remedy}; an embedded engine can also use \"modprobe nvidia-peermem\""),
        ),
        Err(error) => GPU_DIRECT.note(
            format!("CUDA cannot be asked about {uuid}: {error}"),
            "make the driver's libcuda.so.1 available to this process",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_the_kernel_lists_and_libibverbs_does_not_is_explained() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        let finding = |ports: Ports| devices(root, root, &ports, Status::Problem).pop();
        let remedy = |absence| finding(Err(absence)).unwrap().remedy.unwrap_or_default();
        assert_eq!(remedy(Absence::NoDevices), "");

        fs::create_dir_all(root.join("class/infiniband/mlx5_0")).unwrap();
        assert!(remedy(Absence::NoDevices).contains("modprobe ib_uverbs"));

        let entry = root.join("class/infiniband_verbs/uverbs0");
        fs::create_dir_all(&entry).unwrap();
        fs::write(entry.join("ibdev"), "mlx5_0\n").unwrap();
        assert!(remedy(Absence::NoDevices).contains("--device"));
        assert!(remedy(Absence::NotBuilt).contains("feature"));

        fs::write(root.join("uverbs0"), "").unwrap();
        assert!(remedy(Absence::NoLibrary("absent".into())).contains("install libibverbs1"));
        let opened = PortFacts {
            device: "mlx5_0".into(),
            ..PortFacts::default()
        };
        assert!(finding(Ok(vec![opened])).is_none());
    }
}
