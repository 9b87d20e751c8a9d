//! The layouts of the kernel's verbs commands (`rdma/ib_user_verbs.h`), of mlx5's additions to
//! them (`rdma/mlx5-abi.h`), and of the `ioctl` form (`rdma/rdma_user_ioctl_cmds.h`).
//!
//! Commands are declared without their leading response pointer, and only as far as the last
//! field that the model reads.

use zerocopy::{FromBytes, Immutable, IntoBytes};

macro_rules! layouts {
    ($($name:ident = $size:literal { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

pub mod command {
    //! Command numbers.

    pub const QUERY_DEVICE: u32 = 1;
    pub const QUERY_PORT: u32 = 2;
    pub const ALLOC_PD: u32 = 3;
    pub const DEALLOC_PD: u32 = 4;
    pub const REG_MR: u32 = 9;
    pub const DEREG_MR: u32 = 13;
    pub const CREATE_COMP_CHANNEL: u32 = 17;
    pub const CREATE_CQ: u32 = 18;
    pub const DESTROY_CQ: u32 = 20;
    pub const CREATE_QP: u32 = 24;
    pub const QUERY_QP: u32 = 25;
    pub const MODIFY_QP: u32 = 26;
    pub const DESTROY_QP: u32 = 27;
    pub const CREATE_SRQ: u32 = 32;
    pub const DESTROY_SRQ: u32 = 35;
    pub const EXTENDED: u32 = 1 << 31;
}

pub const VERBS_IOCTL: u32 = 0xc018_1b01;
pub const OBJECT_DEVICE: u16 = 0;
pub const DEVICE_GET_CONTEXT: u16 = 3;
pub const CONTEXT_VECTORS: u16 = 0;
pub const CONTEXT_CORE_SUPPORT: u16 = 1;
pub const DRIVER_IN: u16 = 0x1000;
pub const DRIVER_OUT: u16 = 0x1001;
pub const OBJECT_ASYNC_EVENT: u16 = 16;
pub const ASYNC_EVENT_ALLOC: u16 = 0;
pub const OBJECT_MR: u16 = 7;
pub const MR_REG_DMABUF: u16 = 4;
pub const OBJECT_UAR: u16 = 0x1008;
pub const UAR_ALLOC: u16 = 0x1000;
pub const UAR_DESTROY: u16 = 0x1001;
pub const UAR_HANDLE: u16 = 0x1000;
pub const UAR_MMAP_OFFSET: u16 = 0x1002;
pub const UAR_MMAP_LENGTH: u16 = 0x1003;
pub const UAR_PAGE_ID: u16 = 0x1004;

layouts! {
    CommandHeader = 8 { command: u32, in_words: u16, out_words: u16 }
    ExtendedHeader = 16 { response: u64, driver_in_words: u16, driver_out_words: u16, reserved: u32 }
    IoctlHeader = 24 { length: u16, object: u16, method: u16, attributes: u16, rest: [u64; 2] }
    IoctlAttribute = 16 { id: u16, len: u16, flags: u16, reserved: u16, data: u64 }

    Mlx5GetContext = 12 { registers: u32, low_latency_registers: u32, flags: u32 }
    Mlx5Context = 72 {
        qp_table_size: u32, register_size: u32, static_registers: u32, cache_line_size: u32,
        max_send_request: u16, max_receive_request: u16,
        max_send_blocks: u32, max_receives: u32, max_srq_receives: u32,
        ports: u16, flow_action_flags: u16, comp_mask: u32, response_length: u32,
        cqe_version: u8, commands_with_driver_data: u8, min_inline: u8, clock_versions: u8,
        clock_offset: u64, log_uar_size: u32, uars_per_page: u32, dynamic_registers: u32,
        dump_fill_key: u32,
    }

    Device = 176 {
        firmware: u64, node_guid: [u8; 8], system_guid: [u8; 8], max_mr_size: u64, page_sizes: u64,
        vendor_id: u32, part_id: u32, hardware_version: u32, max_qp: u32, max_qp_wr: u32,
        capabilities: u32, max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32, max_mr: u32,
        max_pd: u32, max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32, max_ee_init_rd_atom: u32, atomic_cap: u32,
        limits_of_absent_features: [u32; 11], max_srq: u32, max_srq_wr: u32, max_srq_sge: u32,
        max_pkeys: u16, ack_delay: u8, ports: u8, reserved: u32,
    }
    Port = 40 {
        capabilities: u32, max_message: u32, key_violations: [u32; 2], gid_table_len: u32,
        pkey_table_len: u16, lid: u16, sm_lid: u16, state: u8, max_mtu: u8, active_mtu: u8,
        lmc: u8, virtual_lanes: u8, sm_sl: u8, subnet_timeout: u8, init_type_reply: u8,
        width: u8, speed: u8, physical_state: u8, link_layer: u8, flags: u8, reserved: u8,
    }

    RegisterMr = 32 { start: u64, len: u64, iova: u64, pd: u32, access: u32 }

    CreateCq = 24 { user_handle: u64, entries: u32, vector: u32, channel: i32, reserved: u32 }
    ExtendedCreateCq = 32 { plain: CreateCq, flags: u32, reserved: u32 }
    Mlx5CreateCq = 24 {
        ring: u64, record: u64, entry_size: u32, compression: u8, compression_format: u8,
        flags: u16,
    }

    CreateSrq = 24 { user_handle: u64, pd: u32, receives: u32, segments: u32, limit: u32 }
    Mlx5CreateSrq = 24 { ring: u64, record: u64, flags: u32, reserved: u32 }

    Capacities = 20 { send_wr: u32, recv_wr: u32, send_sge: u32, recv_sge: u32, inline: u32 }
    CreateQp = 48 {
        user_handle: u64, pd: u32, send_cq: u32, recv_cq: u32, srq: u32, capacities: Capacities,
        signal_all: u8, kind: u8, has_srq: u8, reserved: u8,
    }
    Mlx5CreateQp = 40 {
        rings: u64, record: u64, send_blocks: u32, receives: u32, receive_shift: u32, flags: u32,
        user_index: u32, doorbell_page: u32,
    }
    CreatedQp = 32 { handle: u32, qpn: u32, capacities: Capacities, reserved: u32 }

    Destination = 32 {
        gid: [u8; 16], flow_label: u32, lid: u16, reserved: u16, gid_index: u8, hop_limit: u8,
        traffic_class: u8, service_level: u8, path_bits: u8, rate: u8, global: u8, port: u8,
    }
    QpAttributes = 40 {
        qkey: u32, rq_psn: u32, sq_psn: u32, dest_qpn: u32, access: u32, pkey_index: u16,
        alt_pkey_index: u16, state: u8, current_state: u8, path_mtu: u8, migration_state: u8,
        draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port: u8,
        timeout: u8, retry_count: u8, rnr_retry: u8, alt_port: u8, alt_timeout: u8,
        signal_all: u8, reserved: u8,
    }
    ModifyQp = 112 {
        destination: Destination, alternate: Destination, handle: u32, mask: u32,
        attributes: QpAttributes,
    }
    QueriedQp = 128 {
        destination: Destination, alternate: Destination, capacities: Capacities,
        attributes: QpAttributes, reserved: u32,
    }
}
