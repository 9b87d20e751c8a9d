//! The addresses of a NIC's port, and which ports can reach each other.

use std::net::{Ipv4Addr, Ipv6Addr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::packet::Loss;
use crate::settings::NicSettings;

pub type Gid = [u8; 16];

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
    pub global: u8,
    pub roce_v2: u8,
    rail: u8,
    subnet: u8,
}

impl Port {
    pub fn new(host: u8, index: u8, nic: &NicSettings) -> Self {
        let number = u16::from(host) * 8 + u16::from(index) + 1;
        let subnet = u16::from(nic.subnet);
        let entry = |kind| {
            let address = match kind {
                GidKind::V1Local | GidKind::V2Local => {
                    Ipv6Addr::new(0xfe80, 0, 0, 0, 0x0200, 0x00ff, 0xfe00, number)
                }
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
        Self {
            guid: 0x0200_00ff_fe00_0000 | u64::from(number),
            lid: if nic.infiniband { number } else { 0 },
            gids: nic.gids.iter().map(|kind| kind.map(entry)).collect(),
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
        let has_lid = !self.is_infiniband() || route.target_lid == self.lid;
        if !has_lid || (route.global != 0 && !has_gid) {
            return Err(Loss::WrongAddress);
        }
        let routed =
            roce_v2 && !is_link_local(route.source_gid) && !is_link_local(route.target_gid);
        if route.subnet != self.subnet && !routed {
            return Err(Loss::NotRoutable);
        }
        Ok(())
    }
}

impl Route {
    /// Whether replies sent on this route reach the sender of `request`.
    pub fn answers(&self, request: &Route) -> bool {
        if self.source_lid != 0 {
            return self.target_lid == request.source_lid;
        }
        self.target_gid == request.source_gid && self.roce_v2 == request.roce_v2
    }
}

fn is_link_local(gid: Gid) -> bool {
    Ipv6Addr::from(gid).is_unicast_link_local()
}

pub fn is_ipv4(gid: Gid) -> bool {
    Ipv6Addr::from(gid).to_ipv4_mapped().is_some()
}
