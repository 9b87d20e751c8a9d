//! The tables of functions that libfabric's inline wrappers call through.

/// A function with the signature that its place in a table has in C.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Call(pub *const ());

impl Call {
    pub const UNSUPPORTED: Self = Self(unsupported as *const ());
}

/// Stands for any function: the caller owns the arguments, and reads as much of the result as it needs.
extern "C" fn unsupported() -> isize {
    -libc::ENOSYS as isize
}

tables! {
    Ops = fi_ops { close bind control ops_open }
    FabricOps = fi_ops_fabric { domain passive_ep eq_open wait_open trywait }
    DomainOps = fi_ops_domain {
        av_open cq_open endpoint scalable_ep cntr_open poll_open stx_ctx srx_ctx query_atomic
        query_collective
    }
    MrOps = fi_ops_mr { reg regv regattr }
    AvOps = fi_ops_av { insert insertsvc insertsym remove lookup straddr av_set }
    EqOps = fi_ops_eq { read readerr write sread strerror }
    CqOps = fi_ops_cq { read readfrom readerr sread sreadfrom signal strerror }
    CounterOps = fi_ops_cntr { read readerr add set wait adderr seterr }
    EndpointOps = fi_ops_ep { cancel getopt setopt tx_ctx rx_ctx rx_size_left tx_size_left }
    CmOps = fi_ops_cm { setname getname getpeer connect listen accept reject shutdown join }
    MsgOps = fi_ops_msg { recv recvv recvmsg send sendv sendmsg inject senddata injectdata }
    TaggedOps = fi_ops_tagged { recv recvv recvmsg send sendv sendmsg inject senddata injectdata }
    RmaOps = fi_ops_rma { read readv readmsg write writev writemsg inject writedata injectdata }
    AtomicOps = fi_ops_atomic {
        write writev writemsg inject readwrite readwritev readwritemsg compwrite compwritev
        compwritemsg writevalid readwritevalid compwritevalid
    }
}
