//! Loads libibverbs and libmlx5 at run time, so that one binary starts with or without them.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::LazyLock;

use libloading::Library;
use rdma_sys::{
    ibv_async_event, ibv_comp_channel, ibv_context, ibv_cq, ibv_cq_ex, ibv_cq_init_attr_ex,
    ibv_device, ibv_device_attr, ibv_gid, ibv_gid_entry, ibv_mr, ibv_pd, ibv_port_attr, ibv_qp,
    ibv_qp_attr, ibv_qp_init_attr, ibv_qp_init_attr_ex, ibv_srq, ibv_srq_init_attr,
};

use super::facts::Absence;
use super::mlx5::layout::{DirectCompletionOptions, DirectObjects, DirectQueuePairOptions};

/// Declares a table of a library's functions, and the code that fills it.
macro_rules! entry_points {
    ($(#[$doc:meta])* $table:ident from $file:literal {
        $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*
    } optional {
        $(fn $newer:ident($($newer_argument:ty),*) -> $newer_result:ty;)*
    }) => {
        $(#[$doc])*
        pub(super) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*
            _library: Library,
        }

        impl $table {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the library's initialisers have no preconditions, each type is the one in
                // its header, and the table keeps the library loaded.
                unsafe {
                    let library = Library::new($file)?;
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        $($newer: library.get(stringify!($newer).as_bytes()).ok().map(|symbol| *symbol),)*
                        _library: library,
                    })
                }
            }
        }
    };
}

entry_points! {
    /// The functions of libibverbs that are not inline in its header.
    Libibverbs from "libibverbs.so.1" {
        fn ibv_fork_init() -> c_int;
        fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(*mut ibv_context) -> c_int;
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
        fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    } optional {
        fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    }
}

entry_points! {
    /// The functions of libmlx5 that hand out a queue's memory.
    Libmlx5 from "libmlx5.so.1" {
        fn mlx5dv_is_supported(*mut ibv_device) -> bool;
        fn mlx5dv_create_cq(*mut ibv_context, *mut ibv_cq_init_attr_ex, *mut DirectCompletionOptions) -> *mut ibv_cq_ex;
        fn mlx5dv_create_qp(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut DirectQueuePairOptions) -> *mut ibv_qp;
        fn mlx5dv_init_obj(*mut DirectObjects, u64) -> c_int;
    } optional {}
}

pub(super) fn libibverbs() -> Result<&'static Libibverbs, Absence> {
    static LOADED: LazyLock<Result<Libibverbs, Absence>> = LazyLock::new(|| {
        let verbs = Libibverbs::load().map_err(|error| Absence::NoLibrary(error.to_string()))?;
        // Before Linux 5.12, copy-on-write after a fork parts a process from the pages that its
        // NIC has. This keeps them out of the child there, and does nothing on later kernels.
        // SAFETY: it has no preconditions.
        if unsafe { (verbs.ibv_fork_init)() } != 0 {
            tracing::warn!(
                "ibv_fork_init failed, so on this kernel a fork can corrupt registered memory; set RDMAV_FORK_SAFE=1"
            );
        }
        Ok(verbs)
    });
    LOADED.as_ref().map_err(Clone::clone)
}

pub(super) fn libmlx5() -> Option<&'static Libmlx5> {
    static LOADED: LazyLock<Option<Libmlx5>> = LazyLock::new(|| Libmlx5::load().ok());
    LOADED.as_ref()
}
