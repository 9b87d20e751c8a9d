//! The handles, attributes and arguments.

use std::ffi::{c_char, c_int, c_void};

use libc::iovec;

use super::tables::*;

/// The application's own value for an object or an operation: a pointer that is only given back.
pub type Context = usize;

structures! {
    Provider = fi_provider {
        version: u32, fi_version: u32, context: [usize; 4], name: *const c_char,
        getinfo: Call, fabric: Call, cleanup: usize,
    }

    Fid = fid { fclass: usize, context: Context, ops: &'static Ops }
    FabricFid = fid_fabric { fid: Fid, ops: &'static FabricOps, api_version: u32 }
    DomainFid = fid_domain { fid: Fid, ops: &'static DomainOps, mr: &'static MrOps }
    AvFid = fid_av { fid: Fid, ops: &'static AvOps }
    MrFid = fid_mr { fid: Fid, mem_desc: *const c_void, key: u64 }
    EqFid = fid_eq { fid: Fid, ops: &'static EqOps }
    CqFid = fid_cq { fid: Fid, ops: &'static CqOps }
    CounterFid = fid_cntr { fid: Fid, ops: &'static CounterOps }
    EndpointFid = fid_ep {
        fid: Fid, ops: &'static EndpointOps, cm: &'static CmOps, msg: &'static MsgOps,
        rma: &'static RmaOps, tagged: &'static TaggedOps, atomic: &'static AtomicOps,
        collective: usize,
    }

    Info = fi_info {
        next: *mut Info, caps: u64, mode: u64, addr_format: u32,
        src_addrlen: usize, dest_addrlen: usize, src_addr: *mut u8, dest_addr: *mut u8,
        handle: usize, tx_attr: *mut TxAttr, rx_attr: *mut RxAttr, ep_attr: *mut EndpointAttr,
        domain_attr: *mut DomainAttr, fabric_attr: *mut FabricAttr,
    }
    TxAttr = fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        inject_size: usize, size: usize, iov_limit: usize, rma_iov_limit: usize,
    }
    RxAttr = fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize, iov_limit: usize,
    }
    EndpointAttr = fi_ep_attr {
        r#type: c_int, protocol: u32, protocol_version: u32,
        max_msg_size: usize, msg_prefix_size: usize,
        max_order_raw_size: usize, max_order_war_size: usize, max_order_waw_size: usize,
        mem_tag_format: u64, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        auth_key_size: usize, auth_key: *mut u8,
    }
    DomainAttr = fi_domain_attr {
        domain: usize, name: *mut c_char, threading: c_int,
        control_progress: c_int, data_progress: c_int, resource_mgmt: c_int, av_type: c_int,
        mr_mode: c_int, mr_key_size: usize, cq_data_size: usize, cq_cnt: usize, ep_cnt: usize,
        tx_ctx_cnt: usize, rx_ctx_cnt: usize, max_ep_tx_ctx: usize, max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize, max_ep_srx_ctx: usize, cntr_cnt: usize, mr_iov_limit: usize,
        caps: u64, mode: u64, auth_key: *mut u8, auth_key_size: usize,
        max_err_data: usize, mr_cnt: usize,
    }
    FabricAttr = fi_fabric_attr { fabric: usize, name: *mut c_char }

    AvAttr = fi_av_attr {
        r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize,
        name: *const c_char, map_addr: usize, flags: u64,
    }
    MrAttr = fi_mr_attr {
        mr_iov: *const iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64,
        context: Context, auth_key_size: usize, auth_key: *const u8, iface: c_int,
    }
    EqAttr = fi_eq_attr { size: usize, flags: u64, wait_obj: c_int }
    CqAttr = fi_cq_attr { size: usize, flags: u64, format: c_int, wait_obj: c_int }
    CounterAttr = fi_cntr_attr { events: c_int, wait_obj: c_int, wait_set: usize, flags: u64 }
    AtomicAttr = fi_atomic_attr { count: usize, size: usize }

    Entry = fi_cq_tagged_entry {
        op_context: Context, flags: u64, len: usize, buf: usize, data: u64, tag: u64,
    }
    ErrorEntry = fi_cq_err_entry {
        op_context: Context, flags: u64, len: usize, buf: usize, data: u64, tag: u64,
        olen: usize, err: c_int, prov_errno: c_int, err_data: *mut c_char, err_data_size: usize,
    }

    Msg = fi_msg {
        msg_iov: *const iovec, desc: *const *const c_void, iov_count: usize, addr: u64,
        context: Context, data: u64,
    }
    TaggedMsg = fi_msg_tagged {
        msg_iov: *const iovec, desc: *const *const c_void, iov_count: usize, addr: u64,
        tag: u64, ignore: u64, context: Context, data: u64,
    }
    RmaIov = fi_rma_iov { addr: u64, len: usize, key: u64 }
    RmaMsg = fi_msg_rma {
        msg_iov: *const iovec, desc: *const *const c_void, iov_count: usize, addr: u64,
        rma_iov: *const RmaIov, rma_iov_count: usize, context: Context, data: u64,
    }
    Ioc = fi_ioc { addr: *mut c_void, count: usize }
    RmaIoc = fi_rma_ioc { addr: u64, count: usize, key: u64 }
    AtomicMsg = fi_msg_atomic {
        msg_iov: *const Ioc, desc: *const *const c_void, iov_count: usize, addr: u64,
        rma_iov: *const RmaIoc, rma_iov_count: usize, datatype: c_int, op: c_int,
        context: Context, data: u64,
    }
}
