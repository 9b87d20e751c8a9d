//! The constants: `fi::TAGGED` is `FI_TAGGED`.

use std::ffi::c_int;

constants! {
    // Capabilities, and the flags of operations, completions and bindings.
    u64 {
        MSG = 1 << 1, RMA = 1 << 2, TAGGED = 1 << 3, ATOMIC = 1 << 4,
        READ = 1 << 8, WRITE = 1 << 9, RECV = 1 << 10, SEND = 1 << 11,
        REMOTE_READ = 1 << 12, REMOTE_WRITE = 1 << 13,
        MULTI_RECV = 1 << 16, REMOTE_CQ_DATA = 1 << 17, MORE = 1 << 18, PEEK = 1 << 19,
        COMPLETION = 1 << 24, INJECT = 1 << 25,
        INJECT_COMPLETE = 1 << 26, TRANSMIT_COMPLETE = 1 << 27, DELIVERY_COMPLETE = 1 << 28,
        MATCH_COMPLETE = 1 << 31,
        HMEM_HOST_ALLOC = 1 << 45, HMEM_DEVICE_ONLY = 1 << 46, HMEM = 1 << 47,
        LOCAL_COMM = 1 << 51, REMOTE_COMM = 1 << 52, RMA_EVENT = 1 << 56, SOURCE = 1 << 57,
        DIRECTED_RECV = 1 << 59, DISCARD = 1 << 58, CLAIM = 1 << 59,
        SELECTIVE_COMPLETION = 1 << 59, SYNC_ERR = 1 << 58, SYMMETRIC = 1 << 59,
        FETCH_ATOMIC = 1 << 58, COMPARE_ATOMIC = 1 << 59,
        ADDR_UNSPEC = u64::MAX, ADDR_NOTAVAIL = u64::MAX,
    }
    u64 {
        ORDER_RAR = 1 << 0, ORDER_RAW = 1 << 1, ORDER_WAR = 1 << 3, ORDER_WAW = 1 << 4,
        ORDER_SAS = 1 << 8,
        ORDER_RMA_RAR = 1 << 32, ORDER_RMA_RAW = 1 << 33,
        ORDER_RMA_WAR = 1 << 34, ORDER_RMA_WAW = 1 << 35,
        ORDER_ATOMIC_RAR = 1 << 36, ORDER_ATOMIC_RAW = 1 << 37,
        ORDER_ATOMIC_WAR = 1 << 38, ORDER_ATOMIC_WAW = 1 << 39,
    }
    usize {
        NAME_MAX = 64,
        CLASS_FABRIC = 1, CLASS_DOMAIN = 2, CLASS_EP = 3, CLASS_AV = 11, CLASS_MR = 12,
        CLASS_EQ = 13, CLASS_CQ = 14, CLASS_CNTR = 15,
    }
    // Enumerations. In hints, 0 leaves the choice to the provider.
    c_int {
        EP_RDM = 3,
        AV_TABLE = 2,
        PROGRESS_AUTO = 1, PROGRESS_MANUAL = 2,
        THREAD_SAFE = 1, THREAD_DOMAIN = 3,
        RM_ENABLED = 2,
        MR_BASIC = 1, MR_SCALABLE = 2, MR_VIRT_ADDR = 1 << 4, MR_PROV_KEY = 1 << 6,
        MR_HMEM = 1 << 10,
        HMEM_SYSTEM = 0, HMEM_CUDA = 1,
        WAIT_NONE = 0, WAIT_UNSPEC = 1, WAIT_FD = 3, WAIT_YIELD = 5,
        CQ_FORMAT_UNSPEC = 0, CQ_FORMAT_CONTEXT = 1, CQ_FORMAT_MSG = 2, CQ_FORMAT_DATA = 3,
        CQ_FORMAT_TAGGED = 4,
        CNTR_EVENTS_COMP = 0,
        GETOPSFLAG = 2, SETOPSFLAG = 3, GETWAIT = 5, ENABLE = 6, GETWAITOBJ = 16,
        OPT_ENDPOINT = 0, OPT_MIN_MULTI_RECV = 0, OPT_FI_HMEM_P2P = 8,
        HMEM_P2P_ENABLED = 0, HMEM_P2P_PREFERRED = 2,
    }
    // The types and the operations of atomics.
    c_int {
        INT8 = 0, UINT8 = 1, INT16 = 2, UINT16 = 3, INT32 = 4, UINT32 = 5, INT64 = 6, UINT64 = 7,
        FLOAT = 8, DOUBLE = 9,
        MIN = 0, MAX = 1, SUM = 2, PROD = 3, LOR = 4, LAND = 5, BOR = 6, BAND = 7, LXOR = 8,
        BXOR = 9, ATOMIC_READ = 10, ATOMIC_WRITE = 11,
        CSWAP = 12, CSWAP_NE = 13, CSWAP_LE = 14, CSWAP_LT = 15, CSWAP_GE = 16, CSWAP_GT = 17,
        MSWAP = 18,
    }
    // The errors that are not the system's.
    c_int {
        ETOOSMALL = 257, EOPBADSTATE = 258, EAVAIL = 259, EBADFLAGS = 260, ENOCQ = 263,
        ETRUNC = 265, ENOKEY = 266, ENOAV = 267,
    }
}

// Options that came with version 1.18 and 1.21, after the headers that the test reads.
pub const OPT_CUDA_API_PERMITTED: c_int = 10;
pub const OPT_SHARED_MEMORY_PERMITTED: c_int = 11;
