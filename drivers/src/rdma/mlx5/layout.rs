//! The layouts that an mlx5 NIC and libmlx5 share with us. A test holds them against `mlx5dv.h`.

use std::ffi::c_void;

use rdma_sys::{ibv_cq, ibv_qp, ibv_srq};
use zerocopy::big_endian::{U16, U32, U64};

/// A send queue is made of blocks, and a request of segments.
pub const BLOCK: usize = 64;
pub const SEGMENT: usize = 16;

pub const OPCODE_WRITE: u8 = 0x08;
pub const OPCODE_WRITE_IMMEDIATE: u8 = 0x09;
pub const OPCODE_SEND: u8 = 0x0a;
pub const OPCODE_SEND_IMMEDIATE: u8 = 0x0b;
pub const OPCODE_READ: u8 = 0x10;
pub const OPCODE_COMPARE_SWAP: u8 = 0x11;
pub const OPCODE_FETCH_ADD: u8 = 0x12;

/// In [`Control::flags`]: write a completion for this request.
pub const WANT_COMPLETION: u8 = 0x08;
/// In a length: the bytes follow in the request itself.
pub const INLINE: u32 = 0x8000_0000;
/// As a key: a receive's scatter list ends here.
pub const END_OF_LIST: u32 = 0x100;

/// Words of a queue pair's doorbell record.
pub const RECORD_RECEIVE: usize = 0;
pub const RECORD_SEND: usize = 1;
/// Words of a completion queue's doorbell record.
pub const RECORD_CONSUMED: usize = 0;
pub const RECORD_ARM: usize = 1;
/// Where in its doorbell page a completion queue is armed.
pub const ARM_REGISTER: usize = 0x20;

pub const ENTRY_DONE: u8 = 0;
pub const ENTRY_WRITTEN: u8 = 1;
pub const ENTRY_RECEIVED: u8 = 2;
pub const ENTRY_RECEIVED_IMMEDIATE: u8 = 3;
pub const ENTRY_FAILED: u8 = 13;
pub const ENTRY_RECEIVE_FAILED: u8 = 14;
pub const ENTRY_INVALID: u8 = 15;

pub const SYNDROME_LENGTH: u8 = 0x01;
pub const SYNDROME_LOCAL_OPERATION: u8 = 0x02;
pub const SYNDROME_LOCAL_PROTECTION: u8 = 0x04;
pub const SYNDROME_FLUSHED: u8 = 0x05;
pub const SYNDROME_BAD_RESPONSE: u8 = 0x10;
pub const SYNDROME_LOCAL_ACCESS: u8 = 0x11;
pub const SYNDROME_INVALID_REQUEST: u8 = 0x12;
pub const SYNDROME_REMOTE_ACCESS: u8 = 0x13;
pub const SYNDROME_REMOTE_OPERATION: u8 = 0x14;
pub const SYNDROME_RETRIES_SPENT: u8 = 0x15;
pub const SYNDROME_NOT_READY: u8 = 0x16;
pub const SYNDROME_ABORTED: u8 = 0x22;

pub const OBJECT_PAIR: u64 = 1 << 0;
pub const OBJECT_COMPLETIONS: u64 = 1 << 1;
pub const OBJECT_RECEIVES: u64 = 1 << 2;
pub const OPTIONS_HAVE_FLAGS: u64 = 1 << 0;
pub const NO_SCATTER_TO_ENTRY: u32 = 1 << 3;
pub const OPTIONS_HAVE_ENTRY_SIZE: u64 = 1 << 2;
pub const COMPLETIONS_HAVE_DOMAIN: u32 = 1 << 1;
pub const DOMAIN_HAS_ALLOCATOR: u32 = 1 << 0;
pub const DOMAIN_HAS_CONTEXT: u32 = 1 << 1;

/// The first segment of every request.
#[repr(C)]
pub struct Control {
    /// `index << 8 | opcode`.
    pub index_opcode: U32,
    /// `queue pair << 8 | segments`.
    pub pair_segments: U32,
    pub reserved: [u8; 3],
    pub flags: u8,
    pub immediate: U32,
}

#[repr(C)]
pub struct RemoteSegment {
    pub address: U64,
    pub key: U32,
    pub reserved: U32,
}

#[repr(C)]
pub struct AtomicSegment {
    pub swap_or_add: U64,
    pub compare: U64,
}

#[repr(C)]
pub struct DataSegment {
    /// Zero means 2 GiB.
    pub len: U32,
    pub key: U32,
    pub address: U64,
}

/// An entry of a shared receive queue.
#[repr(C)]
pub struct SharedEntry {
    pub reserved: [u8; 2],
    /// The index of the entry that the NIC takes after this one.
    pub next: U16,
    pub reserved_2: [u8; 12],
    pub buffer: DataSegment,
}

/// A completion. The NIC writes it, last byte last.
#[repr(C)]
pub struct Entry {
    pub unused: [u8; 36],
    pub immediate: U32,
    pub unused_2: [u8; 4],
    pub len: U32,
    pub unused_3: [u8; 7],
    /// Valid in a failed entry.
    pub syndrome: u8,
    /// The low 24 bits are the queue pair.
    pub pair: U32,
    /// The index of the request's first block, or of the shared receive.
    pub index: U16,
    pub signature: u8,
    /// `kind << 4 | owner`; the owner bit flips with each lap of the ring.
    pub kind_owner: u8,
}

const _: () = {
    assert!(size_of::<Control>() == SEGMENT && size_of::<RemoteSegment>() == SEGMENT);
    assert!(size_of::<AtomicSegment>() == SEGMENT && size_of::<DataSegment>() == SEGMENT);
    assert!(size_of::<Entry>() == 64);
};

/// One ring of a queue pair, as libmlx5 describes it.
#[repr(C)]
pub struct DirectRing {
    pub start: *mut u8,
    pub count: u32,
    pub stride: u32,
}

/// `mlx5dv_qp`.
#[repr(C)]
pub struct DirectPair {
    pub record: *mut u32,
    pub send: DirectRing,
    pub receive: DirectRing,
    pub register: *mut u8,
    pub blueflame_size: u32,
    pub mask: u64,
    pub optional: [u64; 4],
}

/// `mlx5dv_cq`.
#[repr(C)]
pub struct DirectCompletions {
    pub start: *mut u8,
    pub record: *mut u32,
    pub count: u32,
    pub stride: u32,
    pub page: *mut u8,
    pub number: u32,
    pub mask: u64,
}

/// `mlx5dv_srq`.
#[repr(C)]
pub struct DirectReceives {
    pub start: *mut u8,
    pub record: *mut u32,
    pub stride: u32,
    pub head: u32,
    pub tail: u32,
    pub mask: u64,
    pub optional: u32,
}

/// `mlx5dv_obj`.
#[repr(C)]
pub struct DirectObjects {
    pub pair: *mut ibv_qp,
    pub pair_out: *mut DirectPair,
    pub completions: *mut ibv_cq,
    pub completions_out: *mut DirectCompletions,
    pub receives: *mut ibv_srq,
    pub receives_out: *mut DirectReceives,
    pub others: [*mut c_void; 8],
}

/// `mlx5dv_qp_init_attr`.
#[repr(C)]
pub struct DirectQueuePairOptions {
    pub mask: u64,
    pub flags: u32,
    pub optional: [u64; 3],
}

/// `mlx5dv_cq_init_attr`.
#[repr(C)]
pub struct DirectCompletionOptions {
    pub mask: u64,
    pub compression: u8,
    pub flags: u32,
    pub entry_size: u16,
}

#[cfg(test)]
mod tests {
    use std::fmt::Write as _;
    use std::io::Write as _;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;

    macro_rules! layout {
        ($checks:ident, $ours:ty, $theirs:literal, $($($field:ident).+ = $member:literal),+) => {
            $checks.push((format!("sizeof(struct {})", $theirs), size_of::<$ours>() as u64));
            $($checks.push((format!("offsetof(struct {}, {})", $theirs, $member), offset_of!($ours, $($field).+) as u64));)+
        };
    }

    macro_rules! constants {
        ($checks:ident, $($ours:ident = $theirs:literal),+) => { $($checks.push(($theirs.to_string(), $ours as u64));)+ };
    }

    #[test]
    fn layouts_and_constants_match_the_vendor_header() {
        let mut checks = Vec::new();
        layout!(
            checks,
            Control,
            "mlx5_wqe_ctrl_seg",
            index_opcode = "opmod_idx_opcode",
            pair_segments = "qpn_ds",
            flags = "fm_ce_se",
            immediate = "imm"
        );
        layout!(
            checks,
            RemoteSegment,
            "mlx5_wqe_raddr_seg",
            address = "raddr",
            key = "rkey"
        );
        layout!(
            checks,
            AtomicSegment,
            "mlx5_wqe_atomic_seg",
            swap_or_add = "swap_add",
            compare = "compare"
        );
        layout!(
            checks,
            DataSegment,
            "mlx5_wqe_data_seg",
            len = "byte_count",
            key = "lkey",
            address = "addr"
        );
        layout!(
            checks,
            Entry,
            "mlx5_cqe64",
            immediate = "imm_inval_pkey",
            len = "byte_cnt",
            pair = "sop_drop_qpn",
            index = "wqe_counter",
            kind_owner = "op_own"
        );
        layout!(
            checks,
            Entry,
            "mlx5_err_cqe",
            syndrome = "syndrome",
            pair = "s_wqe_opcode_qpn",
            index = "wqe_counter"
        );
        layout!(
            checks,
            DirectPair,
            "mlx5dv_qp",
            record = "dbrec",
            send.start = "sq.buf",
            send.count = "sq.wqe_cnt",
            send.stride = "sq.stride",
            receive.start = "rq.buf",
            receive.count = "rq.wqe_cnt",
            receive.stride = "rq.stride",
            register = "bf.reg",
            blueflame_size = "bf.size",
            mask = "comp_mask"
        );
        layout!(
            checks,
            DirectCompletions,
            "mlx5dv_cq",
            start = "buf",
            record = "dbrec",
            count = "cqe_cnt",
            stride = "cqe_size",
            page = "cq_uar",
            number = "cqn",
            mask = "comp_mask"
        );
        layout!(
            checks,
            DirectObjects,
            "mlx5dv_obj",
            pair = "qp.in",
            pair_out = "qp.out",
            completions = "cq.in",
            completions_out = "cq.out",
            receives = "srq.in",
            receives_out = "srq.out"
        );
        layout!(
            checks,
            DirectReceives,
            "mlx5dv_srq",
            start = "buf",
            record = "dbrec",
            stride = "stride",
            head = "head",
            tail = "tail",
            mask = "comp_mask"
        );
        checks.extend(
            [
                (
                    "offsetof(struct mlx5_wqe_srq_next_seg, next_wqe_index)",
                    offset_of!(SharedEntry, next),
                ),
                (
                    "sizeof(struct mlx5_wqe_srq_next_seg)",
                    offset_of!(SharedEntry, buffer),
                ),
            ]
            .map(|(theirs, ours)| (theirs.into(), ours as u64)),
        );
        layout!(
            checks,
            DirectQueuePairOptions,
            "mlx5dv_qp_init_attr",
            mask = "comp_mask",
            flags = "create_flags"
        );
        layout!(
            checks,
            DirectCompletionOptions,
            "mlx5dv_cq_init_attr",
            mask = "comp_mask",
            entry_size = "cqe_size"
        );
        constants!(
            checks,
            OPTIONS_HAVE_ENTRY_SIZE = "MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE",
            COMPLETIONS_HAVE_DOMAIN = "IBV_CQ_INIT_ATTR_MASK_PD",
            DOMAIN_HAS_ALLOCATOR = "IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS",
            DOMAIN_HAS_CONTEXT = "IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT",
            BLOCK = "MLX5_SEND_WQE_BB",
            OPCODE_WRITE = "MLX5_OPCODE_RDMA_WRITE",
            OPCODE_WRITE_IMMEDIATE = "MLX5_OPCODE_RDMA_WRITE_IMM",
            OPCODE_SEND = "MLX5_OPCODE_SEND",
            OPCODE_SEND_IMMEDIATE = "MLX5_OPCODE_SEND_IMM",
            OPCODE_READ = "MLX5_OPCODE_RDMA_READ",
            OPCODE_COMPARE_SWAP = "MLX5_OPCODE_ATOMIC_CS",
            OPCODE_FETCH_ADD = "MLX5_OPCODE_ATOMIC_FA",
            WANT_COMPLETION = "MLX5_WQE_CTRL_CQ_UPDATE",
            INLINE = "MLX5_INLINE_SEG",
            END_OF_LIST = "MLX5_INVALID_LKEY",
            RECORD_RECEIVE = "MLX5_RCV_DBR",
            RECORD_SEND = "MLX5_SND_DBR",
            ARM_REGISTER = "MLX5_CQ_DOORBELL",
            ENTRY_DONE = "MLX5_CQE_REQ",
            ENTRY_WRITTEN = "MLX5_CQE_RESP_WR_IMM",
            ENTRY_RECEIVED = "MLX5_CQE_RESP_SEND",
            ENTRY_RECEIVED_IMMEDIATE = "MLX5_CQE_RESP_SEND_IMM",
            ENTRY_FAILED = "MLX5_CQE_REQ_ERR",
            ENTRY_RECEIVE_FAILED = "MLX5_CQE_RESP_ERR",
            ENTRY_INVALID = "MLX5_CQE_INVALID",
            SYNDROME_LENGTH = "MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR",
            SYNDROME_LOCAL_OPERATION = "MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR",
            SYNDROME_LOCAL_PROTECTION = "MLX5_CQE_SYNDROME_LOCAL_PROT_ERR",
            SYNDROME_FLUSHED = "MLX5_CQE_SYNDROME_WR_FLUSH_ERR",
            SYNDROME_BAD_RESPONSE = "MLX5_CQE_SYNDROME_BAD_RESP_ERR",
            SYNDROME_LOCAL_ACCESS = "MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR",
            SYNDROME_INVALID_REQUEST = "MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR",
            SYNDROME_REMOTE_ACCESS = "MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR",
            SYNDROME_REMOTE_OPERATION = "MLX5_CQE_SYNDROME_REMOTE_OP_ERR",
            SYNDROME_RETRIES_SPENT = "MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR",
            SYNDROME_NOT_READY = "MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR",
            SYNDROME_ABORTED = "MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR",
            OBJECT_PAIR = "MLX5DV_OBJ_QP",
            OBJECT_RECEIVES = "MLX5DV_OBJ_SRQ",
            OBJECT_COMPLETIONS = "MLX5DV_OBJ_CQ",
            OPTIONS_HAVE_FLAGS = "MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS",
            NO_SCATTER_TO_ENTRY = "MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE"
        );

        let mut source = String::from("#include <stddef.h>\n#include <infiniband/mlx5dv.h>\n");
        for (theirs, ours) in checks {
            // Newer libraries append members that they touch only on request.
            let relation = if theirs.starts_with("sizeof(struct mlx5dv_") {
                ">="
            } else {
                "=="
            };
            writeln!(
                source,
                "_Static_assert({theirs} {relation} {ours}u, \"{theirs} is {ours} in Rust\");"
            )
            .unwrap();
        }
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-x", "c", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        compiler
            .stdin
            .take()
            .unwrap()
            .write_all(source.as_bytes())
            .unwrap();
        let output = compiler.wait_with_output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}
