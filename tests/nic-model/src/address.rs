//! The addresses of a NIC's port, and which ports can reach each other.

use std::net::{Ipv4Addr, Ipv6Addr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::packet::Loss;
use crate::settings::{MAX_NICS, NicSettings};

pub type Gid = [u8; 16];

/// The bit of a P_Key that makes its holder a full member of the partition.
const FULL_MEMBER: u16 = 0x8000;

/// A RoCE version with the scope of an address.
#[derive(Clone, Copy, Hash)]
pub enum GidKind {
    V1Local,
    V2Local,
    V1Ipv4,
    V2Ipv4,
    V2Ipv6,
}

#[derive(Clone, Copy)]
pub struct GidEntry {
    pub gid: Gid,
    pub roce_v2: bool,
}

/// A port's place in the fabric.
pub struct Port {
    pub guid: u64,
    /// Zero on Ethernet.
    pub lid: u16,
    pub gids: Vec<Option<GidEntry>>,
    pub needs_grh: bool,
    flid: u16,
    rail: u8,
    subnet: u8,
}

/// The addresses that a queue pair puts on its packets.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Route {
    pub source_gid: Gid,
    pub target_gid: Gid,
    pub source_lid: u16,
    pub target_lid: u16,
    pub pkey: u16,
    reserved: [u16; 3],
    pub global: u8,
    pub roce_v2: u8,
    rail: u8,
    subnet: u8,
}

impl Port {
    pub fn new(host: u8, index: u8, nic: &NicSettings) -> Self {
        let number = u16::from(host) * MAX_NICS as u16 + u16::from(index) + 1;
        let (subnet, guid) = (u16::from(nic.subnet), factory_guid(number));
        let with_prefix =
            |prefix: u64| Ipv6Addr::from_bits(u128::from(prefix) << 64 | u128::from(guid));
        let in_subnet =
            |flid: u16| with_prefix(0xfec0 << 48 | u64::from(flid) << 16 | u64::from(subnet));
        let entry = |kind| {
            let address = match kind {
                GidKind::V1Local if nic.infiniband && subnet != 0 => in_subnet(0),
                GidKind::V1Local | GidKind::V2Local => with_prefix(0xfe80 << 48),
                GidKind::V1Ipv4 | GidKind::V2Ipv4 => {
                    Ipv4Addr::new(10, nic.subnet, host, index + 1).to_ipv6_mapped()
                }
                GidKind::V2Ipv6 => Ipv6Addr::new(0x2001, 0xdb8, 0, subnet, 0, 0, 0, number),
            };
            GidEntry {
                gid: address.octets(),
                roce_v2: !matches!(kind, GidKind::V1Local | GidKind::V1Ipv4),
            }
        };
        let routable = (nic.infiniband && nic.flid != 0).then(|| {
            Some(GidEntry {
                gid: in_subnet(nic.flid).octets(),
                roce_v2: false,
            })
        });
        Self {
            guid,
            lid: if nic.infiniband { number } else { 0 },
            gids: nic
                .gids
                .iter()
                .map(|kind| kind.map(entry))
                .chain(routable)
                .collect(),
            needs_grh: nic.is_virtual || !nic.infiniband,
            flid: nic.flid,
            rail: nic.rail,
            subnet: nic.subnet,
        }
    }

    pub fn is_infiniband(&self) -> bool {
        self.lid != 0
    }

    /// A route from this port, with a global header if `gids` holds a source and a target.
    pub fn route(&self, target_lid: u16, gids: Option<(GidEntry, Gid)>) -> Route {
        Route {
            source_gid: gids.map(|(source, _)| source.gid).unwrap_or_default(),
            target_gid: gids.map(|(_, target)| target).unwrap_or_default(),
            source_lid: self.lid,
            target_lid,
            global: gids.is_some().into(),
            roce_v2: gids.is_some_and(|(source, _)| source.roce_v2).into(),
            rail: self.rail,
            subnet: self.subnet,
            ..Route::default()
        }
    }

    /// Whether a packet on `route` arrives at this port.
    pub fn receives(&self, route: &Route) -> Result<(), Loss> {
        if route.rail != self.rail || (route.source_lid != 0) != self.is_infiniband() {
            return Err(Loss::OtherRail);
        }
        let roce_v2 = route.roce_v2 != 0;
        let mut gids = self.gids.iter().flatten();
        let has_gid = gids.any(|own| own.gid == route.target_gid && own.roce_v2 == roce_v2);
        // A router takes a packet for another subnet by the FLID, and finds the port by the GID.
        let by_flid =
            route.subnet != self.subnet && self.flid != 0 && route.target_lid == self.flid;
        let has_lid = !self.is_infiniband() || route.target_lid == self.lid || by_flid;
        if !has_lid || ((route.global != 0 || self.needs_grh || by_flid) && !has_gid) {
            return Err(Loss::WrongAddress);
        }
        let routed =
            roce_v2 && !is_link_local(route.source_gid) && !is_link_local(route.target_gid);
        if route.subnet != self.subnet && !routed && !by_flid {
            return Err(Loss::NotRoutable);
        }
        Ok(())
    }
}

impl Route {
    /// Whether replies sent on this route reach the sender of `request`.
    pub fn answers(&self, request: &Route) -> bool {
        if self.source_lid != 0 && self.subnet == request.subnet {
            return self.target_lid == request.source_lid;
        }
        self.target_gid == request.source_gid && self.roce_v2 == request.roce_v2
    }

    /// Two limited members of a partition cannot talk to each other.
    pub fn shares_partition(&self, other: &Route) -> bool {
        (self.pkey ^ other.pkey) & !FULL_MEMBER == 0 && (self.pkey | other.pkey) & FULL_MEMBER != 0
    }
}

/// As in a real host, the NICs come from several batches, and a GUID says nothing of a NIC's place.
fn factory_guid(number: u16) -> u64 {
    const VENDOR_BLOCKS: [u64; 3] = [0xa0_88c2, 0x94_6dae, 0x58_a2e1];
    // An odd factor gives each number a serial of its own.
    let serial = u64::from(number) * 0x9e_3779 % (1 << 24);
    VENDOR_BLOCKS[(serial >> 12) as usize % 3] << 40 | 0x03 << 32 | serial
}

fn is_link_local(gid: Gid) -> bool {
    Ipv6Addr::from(gid).is_unicast_link_local()
}

pub fn is_ipv4(gid: Gid) -> bool {
    Ipv6Addr::from(gid).to_ipv4_mapped().is_some()
}
