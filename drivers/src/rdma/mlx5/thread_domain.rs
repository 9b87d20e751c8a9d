//! Reserves a doorbell register for one polling core.

use std::mem::{self, offset_of};
use std::ptr::NonNull;
use std::sync::Arc;

use rdma_sys::{
    ibv_context, ibv_parent_domain_init_attr, ibv_pd, ibv_td, ibv_td_init_attr, verbs_context,
};

use super::send::RegisterHalf;
use crate::rdma::device::Device;

/// The verbs for thread and parent domains.
pub struct DomainVerbs {
    pub alloc_td:
        Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_td_init_attr) -> *mut ibv_td>,
    pub dealloc_td: Option<unsafe extern "C" fn(*mut ibv_td) -> i32>,
    pub alloc_parent_domain: Option<
        unsafe extern "C" fn(*mut ibv_context, *mut ibv_parent_domain_init_attr) -> *mut ibv_pd,
    >,
}

/// These verbs are inline in the header, and rdma-sys's copies miss the marker below on 64-bit
/// hosts.
pub fn extended_verbs(device: &Device) -> Option<DomainVerbs> {
    let context = device.context();
    // SAFETY: the marker says that the context ends a `verbs_context`. That grows at its front,
    // and its size field says how much of it exists.
    unsafe {
        if (*context).abi_compat as usize != usize::MAX {
            return None;
        }
        let extended = context
            .byte_sub(offset_of!(verbs_context, context))
            .cast::<verbs_context>();
        let needed = size_of::<verbs_context>() - offset_of!(verbs_context, alloc_parent_domain);
        ((*extended).sz >= needed).then(|| DomainVerbs {
            alloc_td: (*extended).alloc_td,
            dealloc_td: (*extended).dealloc_td,
            alloc_parent_domain: (*extended).alloc_parent_domain,
        })
    }
}

/// A view of the device's protection domain whose queue pairs all get one private register.
pub struct ThreadDomain {
    parent: NonNull<ibv_pd>,
    thread: NonNull<ibv_td>,
    free_thread: unsafe extern "C" fn(*mut ibv_td) -> i32,
    pub half: Arc<RegisterHalf>,
    device: Arc<Device>,
}

// SAFETY: the handles are used only to create and destroy objects, which any thread may do.
unsafe impl Send for ThreadDomain {}
// SAFETY: as above.
unsafe impl Sync for ThreadDomain {}

impl ThreadDomain {
    /// Returns `None` when the library is too old or the device has no register left.
    pub fn new(device: &Arc<Device>) -> Option<Self> {
        let context = device.context();
        let verbs = extended_verbs(device)?;
        let (new_thread, free_thread) = (verbs.alloc_td?, verbs.dealloc_td?);
        let new_parent = verbs.alloc_parent_domain?;
        // SAFETY: the calls get live objects.
        unsafe {
            let thread = NonNull::new(new_thread(context, &mut ibv_td_init_attr { comp_mask: 0 }))?;
            let mut wanted = ibv_parent_domain_init_attr {
                pd: device.domain(),
                td: thread.as_ptr(),
                ..mem::zeroed()
            };
            let Some(parent) = NonNull::new(new_parent(context, &mut wanted)) else {
                free_thread(thread.as_ptr());
                return None;
            };
            Some(Self {
                parent,
                thread,
                free_thread,
                half: Arc::default(),
                device: device.clone(),
            })
        }
    }

    pub fn domain(&self) -> *mut ibv_pd {
        self.parent.as_ptr()
    }
}

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        // SAFETY: each queue pair holds this domain, so all are gone.
        unsafe {
            (self.device.verbs().ibv_dealloc_pd)(self.domain());
            (self.free_thread)(self.thread.as_ptr());
        }
    }
}
