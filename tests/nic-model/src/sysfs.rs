//! Makes the sysfs tree in which libibverbs finds the host's NICs.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{FlockOperation, flock};

use crate::host::{Host, Nic};
use crate::panel;
use crate::queries::{DEVICE_ID, VENDOR_ID};
use crate::settings::GID_TABLE_LEN;
use crate::timing::PCIE_GT_PER_S;

/// Makes the tree unless another process has, and returns its root.
pub fn build(host: &Host) -> io::Result<PathBuf> {
    let settings = &host.settings;
    let mut hasher = DefaultHasher::new();
    (settings.host, &settings.nics).hash(&mut hasher);
    let name = format!("sys-{}-{:08x}", settings.host, hasher.finish() as u32);
    let root = settings.sysfs.clone();
    let root = root.unwrap_or_else(|| settings.fabric.join(&name));

    let lock = panel::open_shared(&settings.fabric.join("sysfs.lock"))?;
    flock(&lock, FlockOperation::LockExclusive)?;
    let finished = format!(".{name}");
    if !root.join(&finished).exists() {
        put(&root, "class/infiniband_verbs/abi_version", 6)?;
        for nic in &host.nics {
            add_nic(&root, nic)?;
        }
        put(&root, &finished, "")?;
    }
    Ok(root)
}

fn add_nic(root: &Path, nic: &Nic) -> io::Result<()> {
    let settings = &nic.settings;
    let pci = root.join("devices").join(&settings.pci);
    put(&pci, "vendor", format!("{VENDOR_ID:#06x}"))?;
    put(&pci, "device", format!("{DEVICE_ID:#06x}"))?;
    put(&pci, "numa_node", settings.numa)?;
    put(&pci, "max_link_width", 16)?;
    put(&pci, "current_link_width", settings.lanes.unwrap_or(16))?;
    put(
        &pci,
        "current_link_speed",
        format!("{PCIE_GT_PER_S:.1} GT/s PCIe"),
    )?;
    let modalias = format!("pci:v{VENDOR_ID:08X}d{DEVICE_ID:08X}sv000015B3sd00000000bc02sc00i00");
    put(&pci, "modalias", modalias)?;
    let driver = root.join("bus/pci/drivers").join(&settings.driver);
    fs::create_dir_all(&driver)?;
    link(&pci, "driver", &driver)?;
    let address = settings.pci.rsplit('/').next().unwrap_or_default();
    link(&root.join("bus/pci/devices"), address, &pci)?;

    let device = pci.join("infiniband").join(&settings.name);
    put(&device, "node_type", "1: CA")?;
    put(&device, "board_id", "CORELANE_MODEL")?;
    put(&device, "fw_ver", "0.0.0")?;
    put(&device, "node_guid", groups(&nic.port.guid.to_be_bytes()))?;
    link(&device, "device", &pci)?;
    link(&root.join("class/infiniband"), &settings.name, &device)?;
    add_port(&device.join("ports/1"), nic)?;
    if let Some(class) = settings.traffic_class {
        put(
            &device,
            "tc/1/traffic_class",
            format!("Global tclass={class}"),
        )?;
    }
    if settings.lag > 1 {
        // libibverbs insists on an interface that exists.
        let bond = "lo";
        for index in 0..GID_TABLE_LEN {
            put(&device, &format!("ports/1/gid_attrs/ndevs/{index}"), bond)?;
        }
        put(
            root,
            &format!("class/net/{bond}/bonding/ad_num_ports"),
            settings.lag,
        )?;
    }

    let verbs = root.join(format!("class/infiniband_verbs/uverbs{}", nic.index));
    put(&verbs, "ibdev", &settings.name)?;
    put(&verbs, "abi_version", 1)?;
    // libibverbs checks these numbers against the file it opened, which is /dev/null.
    put(&verbs, "dev", "1:3")
}

fn add_port(port: &Path, nic: &Nic) -> io::Result<()> {
    let infiniband = nic.port.is_infiniband();
    let link_layer = if infiniband { "InfiniBand" } else { "Ethernet" };
    put(port, "link_layer", link_layer)?;
    let gbps = nic.settings.nominal_mbps() as f64 / 1e3;
    put(port, "rate", format!("{gbps} Gb/sec"))?;
    for (index, pkey) in nic.settings.pkeys.iter().enumerate() {
        put(port, &format!("pkeys/{index}"), format!("{pkey:#06x}"))?;
    }
    for index in 0..GID_TABLE_LEN {
        let entry = nic.port.gids.get(index).copied().flatten();
        let gid = entry.map(|entry| entry.gid).unwrap_or_default();
        put(port, &format!("gids/{index}"), groups(&gid))?;
        // libibverbs reports a hole as ENODATA only if it can read a type for it.
        let roce_v2 = entry.is_some_and(|entry| entry.roce_v2);
        let kind = if roce_v2 { "RoCE v2" } else { "IB/RoCE v1" };
        put(port, &format!("gid_attrs/types/{index}"), kind)?;
    }
    Ok(())
}

fn groups(bytes: &[u8]) -> String {
    let group = |pair: &[u8]| format!("{:02x}{:02x}", pair[0], pair[1]);
    bytes.chunks(2).map(group).collect::<Vec<_>>().join(":")
}

fn put(folder: &Path, name: &str, value: impl std::fmt::Display) -> io::Result<()> {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap_or(folder))?;
    fs::write(path, format!("{value}\n"))
}

fn link(folder: &Path, name: &str, target: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let path = folder.join(name);
    if path.is_symlink() {
        fs::remove_file(&path)?;
    }
    symlink(target, path)
}
