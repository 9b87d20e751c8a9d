//! The fabric and its domains, which only hold what their objects share.

use std::ffi::c_int;
use std::sync::Arc;

use crate::abi::{AtomicAttr, Context, DomainFid, FabricAttr, FabricFid, Fid, Info, fi, table};
use crate::atomic::{Atomic, Form};
use crate::counter::{self, Counter};
use crate::cq::{self, Cq};
use crate::endpoint::{self, Members};
use crate::eq::{self, Eq};
use crate::failure::{AGAIN, BAD_FLAGS, Errno, INVALID, status};
use crate::guarded::Threading;
use crate::handle::{Handle, Open, Out, array, close, publish, text};
use crate::info::Description;
use crate::mr::{self, Keys};
use crate::{NAME, av};

#[repr(C)]
pub struct Fabric {
    handle: Handle<FabricFid>,
}

#[repr(C)]
pub struct Domain {
    handle: Handle<DomainFid>,
    pub threading: Threading,
    /// The authorisation key of endpoints that have none of their own; it may be empty.
    pub auth_key: Vec<u8>,
    /// Whether `FI_HMEM` was asked for.
    pub has_gpus: bool,
    pub keys: Keys,
    pub endpoints: Members,
    _fabric: Arc<Fabric>,
}

pub unsafe extern "C" fn open_fabric(
    attr: &FabricAttr,
    out: Out<'_, Fabric>,
    context: Context,
) -> isize {
    publish(out, || {
        // SAFETY: libfabric's contract.
        if unsafe { text(attr.name) } != Some(NAME) {
            return Err(Errno(libc::ENODATA));
        }
        let handle = FabricFid {
            fid: Fid {
                fclass: fi::CLASS_FABRIC,
                context,
                ops: table!(Ops {
                    close: close::<Fabric>
                }),
            },
            ops: table!(FabricOps {
                domain: open_domain,
                eq_open: eq::open,
                trywait: try_wait
            }),
            api_version: 0,
        };
        Ok(Arc::new(Fabric {
            handle: handle.into(),
        }))
    })
}

unsafe extern "C" fn open_domain(
    fabric: Open<Fabric>,
    info: Option<&Info>,
    out: Out<'_, Domain>,
    context: Context,
) -> isize {
    publish(out, || {
        // SAFETY: libfabric's contract.
        let asked = unsafe { Description::of(Some(info.ok_or(INVALID)?)) };
        // SAFETY: that is what the application promises by choosing the model.
        let threading = unsafe { Threading::new(asked.domain.threading) };
        let handle = DomainFid {
            fid: Fid {
                fclass: fi::CLASS_DOMAIN,
                context,
                ops: table!(Ops {
                    close: close::<Domain>,
                    bind: bind
                }),
            },
            ops: table!(DomainOps {
                av_open: av::open,
                cq_open: cq::open,
                endpoint: endpoint::open,
                cntr_open: counter::open,
                query_atomic: query_atomic,
            }),
            mr: table!(MrOps {
                reg: mr::register,
                regv: mr::register_vector,
                regattr: mr::register_with
            }),
        };
        Ok(Arc::new(Domain {
            handle: handle.into(),
            threading,
            auth_key: asked.keys()[0].into(),
            has_gpus: asked.info.caps & fi::HMEM != 0,
            keys: Keys::new(threading, asked.domain.mr_mode),
            endpoints: Members::new(threading),
            _fabric: fabric.share(),
        }))
    })
}

/// An event queue may be bound, and gets nothing: every call on a domain is synchronous.
extern "C" fn bind(_: Open<Domain>, other: Open<Fid>, flags: u64) -> isize {
    status(|| {
        other.cast::<Eq>().ok_or(INVALID)?;
        (flags == 0).then_some(()).ok_or(BAD_FLAGS)
    })
}

extern "C" fn query_atomic(
    _: Open<Domain>,
    datatype: c_int,
    op: c_int,
    attr: Option<&mut AtomicAttr>,
    flags: u64,
) -> isize {
    status(|| {
        let form = match flags {
            0 => Form::Update,
            fi::FETCH_ATOMIC => Form::Fetch,
            fi::COMPARE_ATOMIC => Form::Compare,
            _ => return Err(BAD_FLAGS),
        };
        let atomic = Atomic::new(form, datatype, op)?;
        if let Some(attr) = attr {
            (attr.count, attr.size) = (atomic.most(), atomic.size());
        }
        Ok(())
    })
}

unsafe extern "C" fn try_wait(_: Open<Fabric>, objects: *const Open<Fid>, count: c_int) -> isize {
    // SAFETY: libfabric's contract.
    let objects = unsafe { array(objects, count.max(0) as usize) };
    status(|| {
        objects.iter().try_for_each(|object| {
            let may_sleep = (object.cast::<Cq>().map(|cq| cq.arm()))
                .or_else(|| object.cast::<Counter>().map(|counter| counter.arm()))
                .or_else(|| object.cast::<Eq>().map(|eq| eq.arm()));
            may_sleep.ok_or(INVALID)?.then_some(()).ok_or(AGAIN)
        })
    })
}
