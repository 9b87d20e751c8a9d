//! An engine's address, `host:port[,host:port…][#id]`: where to try, and which host must answer.
//!
//! One private or loopback address leads to a different machine from each place, so only the id
//! tells a dialler that it has come to the right one. An address that a user types has none.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use blake2::{Blake2s256, Digest};

/// The most `host:port`s of one address that are published or tried.
pub(super) const MOST_ENDPOINTS: usize = 8;

/// Each `host:port` of `address`, the likeliest first.
pub(crate) fn endpoints(address: &str) -> impl Iterator<Item = &str> {
    let list = address.split_once('#').map_or(address, |(list, _)| list);
    list.split(',').take(MOST_ENDPOINTS)
}

/// The `host:port` by which logs and statistics call an engine.
pub(super) fn first_endpoint(address: &str) -> &str {
    endpoints(address).next().unwrap_or(address)
}

pub(super) fn host_id(address: &str) -> Option<&str> {
    address.split_once('#').map(|(_, id)| id)
}

/// The id of the caller's network namespace on this machine. It outlasts an engine, a change of
/// address and, where a NIC's factory address tells the machine from its clones, a reboot.
pub(super) fn this_host_id() -> String {
    let read = |path: PathBuf| fs::read_to_string(path).unwrap_or_default();
    let interfaces = fs::read_dir("/sys/class/net")
        .into_iter()
        .flatten()
        .flatten();
    // Virtual functions come and go as containers take them.
    let is_built_in = |nic: &PathBuf| {
        let is_physical = nic.join("device").exists() && !nic.join("device/physfn").exists();
        is_physical && read(nic.join("addr_assign_type")).trim() == "0"
    };
    let nics = interfaces.map(|entry| entry.path()).filter(is_built_in);
    let mut facts: Vec<_> = nics.map(|nic| read(nic.join("address"))).collect();
    facts.sort();
    if facts.is_empty() {
        facts.push(read("/proc/sys/kernel/random/boot_id".into()));
    }
    facts.extend(["/etc/machine-id", "/proc/sys/kernel/hostname"].map(|path| read(path.into())));
    let namespace = fs::metadata("/proc/thread-self/ns/net").map_or(0, |it| it.ino());
    let hash = Blake2s256::digest(format!("{facts:?}{namespace}"));
    hash[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}
