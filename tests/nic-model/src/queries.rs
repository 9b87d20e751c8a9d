//! What the model says about itself: the capabilities and limits of a ConnectX-6.

use crate::abi;
use crate::doorbell::REGISTER_SIZE;
use crate::fabric::QPN_INDEX_BITS;
use crate::host::Nic;
use crate::settings::GID_TABLE_LEN;
use crate::wqe::{MAX_MESSAGE, MAX_SEND_REQUEST};

pub const VENDOR_ID: u32 = 0x15b3;
pub const DEVICE_ID: u32 = 0x101b;
pub const MAX_QPS: u32 = 1 << QPN_INDEX_BITS;
pub const MAX_RING_ENTRIES: u32 = 1 << 15;
pub const MAX_SRQ_SEGMENTS: u32 = 31;
pub const MAX_CQ_ENTRIES: u32 = 1 << 22;
pub const MAX_RD_ATOMIC: u8 = 16;

/// The bytes of an `enum ibv_mtu`.
pub fn mtu_bytes(code: u8) -> Option<u32> {
    (1..=5).contains(&code).then(|| 128 << code)
}

pub fn context() -> abi::Mlx5Context {
    abi::Mlx5Context {
        qp_table_size: MAX_QPS,
        register_size: REGISTER_SIZE as u32,
        cache_line_size: 64,
        max_send_request: MAX_SEND_REQUEST as u16,
        max_receive_request: 512,
        max_send_blocks: MAX_RING_ENTRIES,
        max_receives: MAX_RING_ENTRIES,
        max_srq_receives: MAX_RING_ENTRIES,
        ports: 1,
        response_length: size_of::<abi::Mlx5Context>() as u32,
        cqe_version: 1,
        log_uar_size: 12,
        uars_per_page: 1,
        ..Default::default()
    }
}

pub fn device(nic: &Nic) -> abi::Device {
    const PORT_ACTIVE_EVENT: u32 = 1 << 10;
    const SYSTEM_GUID: u32 = 1 << 11;
    const RNR_NAK: u32 = 1 << 12;
    const ATOMIC_HCA: u32 = 1;
    abi::Device {
        node_guid: nic.port.guid.to_be_bytes(),
        system_guid: nic.port.guid.to_be_bytes(),
        max_mr_size: u64::MAX,
        page_sizes: !0xfff,
        vendor_id: 0x02c9,
        part_id: DEVICE_ID,
        max_qp: MAX_QPS,
        max_qp_wr: MAX_RING_ENTRIES,
        capabilities: PORT_ACTIVE_EVENT | SYSTEM_GUID | RNR_NAK,
        max_sge: 30,
        max_sge_rd: 30,
        max_cq: 1 << 24,
        max_cqe: MAX_CQ_ENTRIES - 1,
        max_mr: 1 << 24,
        max_pd: 1 << 23,
        max_qp_rd_atom: MAX_RD_ATOMIC.into(),
        max_res_rd_atom: MAX_QPS * u32::from(MAX_RD_ATOMIC),
        max_qp_init_rd_atom: MAX_RD_ATOMIC.into(),
        atomic_cap: ATOMIC_HCA,
        max_srq: 1 << 23,
        max_srq_wr: MAX_RING_ENTRIES - 1,
        max_srq_sge: MAX_SRQ_SEGMENTS,
        max_pkeys: nic.settings.pkeys.len() as u16,
        ack_delay: 16,
        ports: 1,
        ..Default::default()
    }
}

/// The codes of the slowest standard link that has this rate.
fn width_and_speed(mbps: u64) -> (u8, u8) {
    let ([x1, x2, x4, x8], [edr, hdr, ndr]) = ([1, 16, 2, 4], [32, 64, 128]);
    match mbps.div_ceil(1000) {
        ..=25 => (x1, edr),
        26..=50 => (x2, edr),
        51..=100 => (x4, edr),
        101..=200 => (x4, hdr),
        201..=400 => (x4, ndr),
        _ => (x8, ndr),
    }
}

pub fn port(nic: &Nic) -> abi::Port {
    const DOWN_AND_DISABLED: (u8, u8) = (1, 3);
    const ACTIVE_AND_LINK_UP: (u8, u8) = (4, 5);
    const GRH_REQUIRED: u8 = 1;
    let (state, physical_state) = match nic.is_up() {
        true => ACTIVE_AND_LINK_UP,
        false => DOWN_AND_DISABLED,
    };
    let infiniband = nic.port.is_infiniband();
    let (width, speed) = width_and_speed(nic.settings.nominal_mbps());
    abi::Port {
        max_message: MAX_MESSAGE as u32,
        gid_table_len: GID_TABLE_LEN as u32,
        pkey_table_len: nic.settings.pkeys.len() as u16,
        lid: nic.port.lid,
        sm_lid: infiniband.into(),
        state,
        max_mtu: 5,
        active_mtu: (nic.settings.mtu / 128).ilog2() as u8,
        virtual_lanes: 1,
        width,
        speed,
        physical_state,
        link_layer: if infiniband { 1 } else { 2 },
        flags: if nic.port.needs_grh { GRH_REQUIRED } else { 0 },
        ..Default::default()
    }
}
