//! Chooses how a port is addressed, and the path between two ports, from facts alone.

#![forbid(unsafe_code)]

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use super::facts::{GidEntry, GidKind, LinkLayer, PortFacts};

/// DSCP 26 with ECN: the class that RoCE fabrics commonly make lossless, and UCX's default.
const LOSSLESS_CLASS: u8 = 106;
/// The bit of a P_Key that makes its holder a full member of the partition.
const FULL_MEMBER: u16 = 0x8000;
const DEFAULT_PKEY: u16 = 0xffff;

/// The user's overrides of automatic addressing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddressOptions {
    /// Use this entry of the GID table.
    pub gid_index: Option<u8>,
    /// The IP traffic class (DSCP and ECN) on RoCE, or the global route's on InfiniBand.
    pub traffic_class: Option<u8>,
    /// The InfiniBand service level, or the VLAN priority on RoCE v1. RoCE v2 takes its priority
    /// from the traffic class.
    pub service_level: Option<u8>,
    /// Use no MTU above this many bytes.
    pub mtu: Option<u32>,
    /// The InfiniBand partition.
    pub pkey: Option<u16>,
}

impl From<&corelane_config::Rdma> for AddressOptions {
    fn from(settings: &corelane_config::Rdma) -> Self {
        let corelane_config::Rdma {
            gid_index,
            traffic_class,
            service_level,
            mtu,
            pkey,
            ..
        } = *settings;
        Self {
            gid_index,
            traffic_class,
            service_level,
            mtu,
            pkey,
        }
    }
}

/// How a remote engine reaches a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortAddress {
    /// The chosen entry of the GID table.
    pub gid: GidEntry,
    /// The InfiniBand local identifier; 0 on RoCE.
    pub lid: u16,
    /// The largest MTU that the port will use, in bytes.
    pub mtu: u32,
    /// The chosen entry of the P_Key table.
    pub pkey: u16,
    /// Its position in the table.
    pub pkey_index: u16,
    /// Whether packets to and from the port need a global route header.
    pub needs_grh: bool,
    /// The class of the port's own packets that have one.
    pub traffic_class: u8,
}

impl PortAddress {
    /// The part of the address that names its subnet, as far as that can be told. The rest is a
    /// host's number, or a GUID from the factory.
    pub fn subnet(&self) -> u128 {
        let gid = self.gid.gid;
        match gid.to_ipv4_mapped() {
            Some(_) => gid.to_bits() >> 8 << 8,
            None => (gid.to_bits() >> 64 << 64) ^ (u128::from(flid(&self.gid)) << 80),
        }
    }
}

/// The settings of a queue pair's path to a remote port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathSettings {
    /// The MTU in bytes, which both ends compute alike.
    pub mtu: u32,
    /// The remote LID, or its FLID in another subnet; 0 on RoCE.
    pub remote_lid: u16,
    /// The local entry of the P_Key table.
    pub pkey_index: u16,
    /// The service level.
    pub service_level: u8,
    /// Present where packets carry a global route header.
    pub global: Option<GlobalRoute>,
}

/// The part of a path that routers read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GlobalRoute {
    /// The local entry of the GID table.
    pub local_index: u8,
    /// The remote GID.
    pub remote: Ipv6Addr,
    /// The traffic class.
    pub traffic_class: u8,
}

/// How many times a RoCE connection looks for its next hop. The kernel gives each lookup a second,
/// which is also ARP's pause between requests, so one lost packet can fail it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookups {
    /// For when a quick verdict matters more than a wrong one.
    One,
    /// Outlasts a lost packet.
    Two,
}

/// Why a port has no address, or two ports no path.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum AddressError {
    #[error("{port} has no GID; give its network interface an IP address")]
    NoGid { port: String },
    #[error(
        "{port} has no GID at index {index}; it has {present:?}, and chooses one by itself when gid_index is unset"
    )]
    NoSuchGid {
        port: String,
        index: u8,
        present: Vec<u8>,
    },
    #[error(
        "the local port uses {local} and the remote one {remote}; set gid_index so that both use the same kind"
    )]
    Mismatch {
        local: &'static str,
        remote: &'static str,
    },
    #[error("{port} is in no partition{}; its P_Keys are {present:04x?}, so check the subnet manager and rdma.pkey", wanted.map(|key| format!(" {key:#06x}")).unwrap_or_default())]
    NoPartition {
        port: String,
        wanted: Option<u16>,
        present: Vec<u16>,
    },
    #[error(
        "the local port has the P_Key {local:#06x} and the remote one {remote:#06x}; set rdma.pkey to a partition that both are in, one of them as a full member"
    )]
    OtherPartition { local: u16, remote: u16 },
    #[error("an MTU of {0} bytes is below RDMA's least, 256")]
    MtuTooSmall(u32),
}

/// Picks the GID, partition and MTU that `port` offers to remote engines.
pub fn choose_address(
    port: &PortFacts,
    options: &AddressOptions,
) -> Result<PortAddress, AddressError> {
    let mut used = port.gids.iter().filter(|entry| !entry.gid.is_unspecified());
    let gid = match options.gid_index {
        Some(index) => used
            .clone()
            .find(|entry| entry.index == index)
            .ok_or_else(|| AddressError::NoSuchGid {
                port: port.name(),
                index,
                present: used.by_ref().map(|entry| entry.index).collect(),
            })?,
        None => used
            .min_by_key(|entry| (drawbacks(entry), entry.index))
            .ok_or_else(|| AddressError::NoGid { port: port.name() })?,
    };
    let (pkey_index, pkey) = choose_pkey(port, options)?;
    let usual_class = match gid.kind {
        GidKind::RoceV2 => port.traffic_class.unwrap_or(LOSSLESS_CLASS),
        _ => 0,
    };
    Ok(PortAddress {
        gid: *gid,
        pkey,
        pkey_index,
        needs_grh: port.needs_grh,
        traffic_class: options.traffic_class.unwrap_or(usual_class),
        lid: if port.link_layer == LinkLayer::InfiniBand {
            port.lid
        } else {
            0
        },
        mtu: valid_mtu(port.mtu.min(options.mtu.unwrap_or(u32::MAX)))?,
    })
}

/// A tenant's port is often only a limited member of the partition at index 0, in which it can
/// reach the subnet manager and no other tenant.
fn choose_pkey(port: &PortFacts, options: &AddressOptions) -> Result<(u16, u16), AddressError> {
    if port.pkeys.is_empty() {
        return Ok((0, DEFAULT_PKEY));
    }
    let partition = |key: u16| key & !FULL_MEMBER;
    let entries = (0..).zip(port.pkeys.iter().copied());
    entries
        .filter(|&(_, key)| {
            partition(key) != 0 && options.pkey.is_none_or(|it| it == partition(key))
        })
        .min_by_key(|&(index, key)| (key & FULL_MEMBER == 0, index))
        .ok_or_else(|| AddressError::NoPartition {
            port: port.name(),
            wanted: options.pkey,
            present: port.pkeys.clone(),
        })
}

/// The LID by which routers take an InfiniBand packet to this GID from another subnet; 0 if there
/// is none. It lies in a site-local prefix, between 22 zero bits and the subnet's number.
fn flid(entry: &GidEntry) -> u16 {
    match (entry.kind, entry.gid.segments()) {
        (GidKind::InfiniBand, [0xfe80 | 0xfec0, 0, flid, ..]) => flid,
        _ => 0,
    }
}

/// Works out the path from `local` to `remote`, or why there can be none.
pub fn choose_path(
    local: &PortAddress,
    remote: &PortAddress,
    options: &AddressOptions,
) -> Result<PathSettings, AddressError> {
    let (ours, theirs) = (family(&local.gid), family(&remote.gid));
    if ours != theirs {
        return Err(AddressError::Mismatch {
            local: ours,
            remote: theirs,
        });
    }
    if (local.pkey ^ remote.pkey) & !FULL_MEMBER != 0
        || (local.pkey | remote.pkey) & FULL_MEMBER == 0
    {
        return Err(AddressError::OtherPartition {
            local: local.pkey,
            remote: remote.pkey,
        });
    }
    let is_near = local.subnet() == remote.subnet();
    let by_lid = local.gid.kind == GidKind::InfiniBand
        && remote.lid != 0
        && is_near
        && !local.needs_grh
        && !remote.needs_grh;
    let level = options.service_level.unwrap_or(0);
    Ok(PathSettings {
        mtu: valid_mtu(local.mtu.min(remote.mtu))?,
        remote_lid: match flid(&remote.gid) {
            flid @ 1.. if !is_near => flid,
            _ => remote.lid,
        },
        pkey_index: local.pkey_index,
        service_level: match local.gid.kind {
            GidKind::InfiniBand => level & 0xf,
            GidKind::RoceV1 => level & 0x7,
            GidKind::RoceV2 => 0,
        },
        global: (!by_lid).then_some(GlobalRoute {
            local_index: local.gid.index,
            remote: remote.gid.gid,
            traffic_class: options.traffic_class.unwrap_or(local.traffic_class),
        }),
    })
}

/// What counts against an entry, the gravest first. IPv4 wins a tie because a fabric that has both
/// families nearly always routes that one.
fn drawbacks(entry: &GidEntry) -> (bool, bool, bool) {
    if entry.kind == GidKind::InfiniBand {
        return (false, flid(entry) == 0, false);
    }
    let v4 = entry.gid.to_ipv4_mapped();
    let link_local = v4.map_or(entry.gid.is_unicast_link_local(), |v4| v4.is_link_local());
    (entry.kind == GidKind::RoceV1, link_local, v4.is_none())
}

/// Two GIDs can exchange packets only within one family.
fn family(entry: &GidEntry) -> &'static str {
    match (entry.kind, entry.gid.to_ipv4_mapped()) {
        (GidKind::InfiniBand, _) => "InfiniBand",
        (GidKind::RoceV1, _) => "RoCE v1",
        (GidKind::RoceV2, Some(_)) => "RoCE v2 over IPv4",
        (GidKind::RoceV2, None) => "RoCE v2 over IPv6",
    }
}

fn valid_mtu(bytes: u32) -> Result<u32, AddressError> {
    if bytes < 256 {
        return Err(AddressError::MtuTooSmall(bytes));
    }
    Ok(1 << bytes.min(4096).ilog2())
}

#[cfg(test)]
mod tests {
    use super::GidKind::{InfiniBand, RoceV1, RoceV2};
    use super::*;

    fn port(mtu: u32, table: &[(u8, &str, GidKind)]) -> PortFacts {
        let gids: Vec<_> = table
            .iter()
            .map(|&(index, gid, kind)| GidEntry {
                index,
                gid: gid.parse().unwrap(),
                kind,
            })
            .collect();
        let native = gids.iter().any(|entry| entry.kind == InfiniBand);
        let link_layer = if native {
            LinkLayer::InfiniBand
        } else {
            LinkLayer::Ethernet
        };
        PortFacts {
            device: "mlx5_0".into(),
            port: 1,
            mtu,
            lid: 7,
            gids,
            link_layer,
            ..PortFacts::default()
        }
    }

    fn address(mtu: u32, gid: &str, kind: GidKind) -> PortAddress {
        choose_address(&port(mtu, &[(3, gid, kind)]), &AddressOptions::default()).unwrap()
    }

    const MIXED: [(u8, &str, GidKind); 7] = [
        (0, "fe80::1", RoceV1),
        (1, "fe80::1", RoceV2),
        (2, "::", RoceV2),
        (3, "::ffff:169.254.0.9", RoceV2),
        (4, "::ffff:10.0.0.1", RoceV1),
        (5, "fd00::1", RoceV2),
        (9, "::ffff:10.0.0.1", RoceV2),
    ];

    #[test]
    fn the_most_routable_entry_is_chosen() {
        for (entries, best) in [(7, 9), (6, 5), (5, 3), (3, 1), (1, 0)] {
            let chosen = choose_address(&port(1024, &MIXED[..entries]), &AddressOptions::default());
            assert_eq!(chosen.unwrap().gid.index, best, "among the first {entries}");
        }
    }

    #[test]
    fn an_override_is_obeyed_or_refused_with_the_alternatives() {
        let pick = |index| {
            choose_address(
                &port(1024, &MIXED),
                &AddressOptions {
                    gid_index: Some(index),
                    ..Default::default()
                },
            )
        };
        assert_eq!(pick(4).unwrap().gid.kind, RoceV1);
        let message = pick(2).unwrap_err().to_string();
        assert!(
            message.contains("mlx5_0:1 has no GID at index 2; it has [0, 1, 3, 4, 5, 9]"),
            "{message}"
        );
    }

    #[test]
    fn both_ends_use_the_smaller_mtu() {
        let options = AddressOptions {
            mtu: Some(3000),
            ..Default::default()
        };
        let capped = choose_address(&port(4096, &MIXED), &options).unwrap();
        assert_eq!(capped.mtu, 2048);
        let small = address(1024, "::ffff:10.0.0.2", RoceV2);
        assert_eq!(choose_path(&capped, &small, &options).unwrap().mtu, 1024);
        assert_eq!(
            choose_path(&small, &capped, &AddressOptions::default())
                .unwrap()
                .mtu,
            1024
        );
        let absurd = PortAddress { mtu: 0, ..small };
        assert_eq!(
            choose_path(&capped, &absurd, &options),
            Err(AddressError::MtuTooSmall(0))
        );
    }

    #[test]
    fn priorities_apply_where_they_have_a_meaning() {
        let options = AddressOptions {
            traffic_class: Some(106),
            service_level: Some(3),
            ..Default::default()
        };
        let path = |local, remote, kind| {
            choose_path(
                &address(1024, local, kind),
                &address(1024, remote, kind),
                &options,
            )
            .unwrap()
        };
        let roce = path("fd00::1", "fd00::2", RoceV2);
        assert_eq!(
            (
                roce.service_level,
                roce.remote_lid,
                roce.global.unwrap().traffic_class
            ),
            (0, 0, 106)
        );
        let subnet = path("fe80::1", "fe80::2", InfiniBand);
        assert_eq!(
            (subnet.service_level, subnet.remote_lid, subnet.global),
            (3, 7, None)
        );
        assert!(
            path("fec0:0:0:1::1", "fec0:0:0:2::2", InfiniBand)
                .global
                .is_some()
        );
    }

    #[test]
    fn different_families_have_no_path() {
        let v4 = address(1024, "::ffff:10.0.0.1", RoceV2);
        for other in [
            address(1024, "fd00::1", RoceV2),
            address(1024, "fe80::1", RoceV1),
            address(1024, "fe80::1", InfiniBand),
        ] {
            assert!(matches!(
                choose_path(&v4, &other, &AddressOptions::default()),
                Err(AddressError::Mismatch { .. })
            ));
        }
    }
}
