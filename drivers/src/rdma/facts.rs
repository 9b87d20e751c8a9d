//! What is known about the host's RDMA ports, as plain data that decisions and handshakes use.

#![forbid(unsafe_code)]

use std::fmt;
use std::net::Ipv6Addr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// Why the host has no RDMA port to offer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Absence {
    /// The `rdma` cargo feature was off.
    #[error("built without RDMA")]
    NotBuilt,
    /// The loader's message about libibverbs.
    #[error("libibverbs cannot be loaded ({0}); install libibverbs1 and ibverbs-providers")]
    NoLibrary(String),
    /// The library lists no device.
    #[error("no RDMA device is present")]
    NoDevices,
    /// Devices are listed, and none can be opened.
    #[error("{0}")]
    Unusable(String),
}

/// One port of one RDMA device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortFacts {
    /// The verbs name of the device, such as `mlx5_0`.
    pub device: String,
    /// The port's number, from 1.
    pub port: u8,
    /// The kernel driver, such as `mlx5_core` or `rdma_rxe`; empty when sysfs does not say.
    pub driver: String,
    /// Whether the link carries traffic.
    pub state: PortState,
    /// InfiniBand or RoCE.
    pub link_layer: LinkLayer,
    /// The active MTU in bytes.
    pub mtu: u32,
    /// The InfiniBand local identifier; 0 on RoCE.
    pub lid: u16,
    /// The entries of the GID table that are in use.
    pub gids: Vec<GidEntry>,
    /// The P_Key table, with 0 for an unused entry. Empty on RoCE.
    pub pkeys: Vec<u16>,
    /// Whether every packet needs a global route header, as on a virtual function.
    pub needs_grh: bool,
    /// The traffic class that the administrator has set for all of the port's RoCE packets.
    pub traffic_class: Option<u8>,
    /// The rate of each link in Mb/s; 0 when sysfs does not say.
    pub mbps: u32,
    /// How many links a bond joins in this port; 0 if it is no bond.
    pub bonded_links: u8,
    /// The device's PCIe link, where sysfs describes one.
    pub pcie: Option<PcieLink>,
    /// What the device can do.
    pub limits: Limits,
    /// The device's folder under `/sys/devices`, whose ancestors are its PCIe bridges.
    pub pci_path: Option<PathBuf>,
    /// Whether libmlx5 is present and hands out this device's queues, as `rc_mlx5` needs.
    pub mlx5_direct: bool,
    /// Whether this is the NIC model and not hardware.
    pub is_model: bool,
}

impl PortFacts {
    /// The port as users write it: `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.port)
    }

    /// How many links the port has. One queue pair uses only one of them.
    pub fn links(&self) -> u8 {
        self.bonded_links.max(1)
    }

    /// The rate of all of its links together, in Mb/s.
    pub fn total_mbps(&self) -> u64 {
        u64::from(self.mbps) * u64::from(self.links())
    }
}

/// A PCIe link as it has trained.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PcieLink {
    /// Its width.
    pub lanes: u8,
    /// The width that the device is built for.
    pub max_lanes: u8,
    /// Millions of transfers a second, on each lane.
    pub mt_per_s: u32,
}

impl PcieLink {
    /// An upper bound on its rate in each direction, in Mb/s.
    pub fn mbps(self) -> u64 {
        u64::from(self.lanes) * u64::from(self.mt_per_s) * 128 / 130
    }
}

impl fmt::Display for PcieLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "PCIe x{} at {} GT/s",
            self.lanes,
            f64::from(self.mt_per_s) / 1e3
        )
    }
}

/// The logical state of a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PortState {
    /// No link.
    #[default]
    Down,
    /// The link is up, and no subnet manager has activated it yet.
    Initializing,
    /// Carries traffic.
    Active,
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Down => "down",
            Self::Initializing => "waiting for a subnet manager",
            Self::Active => "active",
        })
    }
}

/// The kind of fabric behind a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkLayer {
    /// Addressed by LID within a subnet.
    InfiniBand,
    /// RoCE, addressed by GID.
    #[default]
    Ethernet,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "RoCE",
        })
    }
}

/// One entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GidEntry {
    /// The position in the table, which differs between hosts.
    pub index: u8,
    /// The GID; an IPv4 address appears as `::ffff:a.b.c.d`.
    pub gid: Ipv6Addr,
    /// The encapsulation that the entry selects.
    pub kind: GidKind,
}

/// The encapsulation of packets sent from a GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GidKind {
    /// Native InfiniBand.
    InfiniBand,
    /// Bare Ethernet frames, which no router forwards.
    RoceV1,
    /// UDP over IP.
    RoceV2,
}

/// The limits that a device and its port report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// The longest message, read or write in bytes.
    pub max_message: u32,
    /// The most work requests in one queue.
    pub max_queue_depth: u32,
    /// The most entries in one completion queue.
    pub max_completions: u32,
    /// The most scatter entries in one work request.
    pub max_scatter: u32,
    /// The most reads and atomics that one queue pair may have outstanding.
    pub max_reads_out: u8,
    /// The most reads and atomics that one queue pair serves at once.
    pub max_reads_in: u8,
    /// The longest registration in bytes.
    pub max_registration: u64,
    /// Whether the device does 64-bit atomics.
    pub atomics: bool,
}

/// What one end of a connection tells the other about a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PairEndpoint {
    /// The queue pair's number.
    pub number: u32,
    /// The sequence number of the first packet that it sends.
    pub first_packet: u32,
    /// How many reads and atomics it serves at once.
    pub reads_in: u8,
}
