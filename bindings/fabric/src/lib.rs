//! The libfabric provider `corelane`, which puts Corelane under Open MPI and MPICH.
//!
//! An endpoint is a Corelane client, and its operations are that client's messages: the library
//! does the matching, the ordering and the flow control. `endpoint::packet` says what the messages
//! hold, and is the place to start.
//!
//! Every `extern "C"` function here is called only through libfabric's tables, with the arguments
//! that its manual describes. "libfabric's contract" in a safety comment means that.

mod abi;
mod atomic;
mod av;
mod counter;
mod cq;
mod domain;
mod endpoint;
mod eq;
mod failure;
mod guarded;
mod handle;
mod info;
mod libfabric;
mod memory;
mod mr;
mod name;
mod waiting;

use std::ffi::{CStr, c_void};

use abi::{Call, Provider};

/// Of the provider, of its one fabric and of its one domain.
const NAME: &CStr = c"corelane";

/// Describes the provider to the libfabric that has loaded it.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut c_void {
    let Some(libfabric) = libfabric::loaded() else {
        eprintln!("corelane: the provider needs a program that uses the shared libfabric.so.1");
        return std::ptr::null_mut();
    };
    corelane_dynamic::prepare_process();
    let number = |text: &str| text.parse().unwrap_or(0);
    let provider = Provider {
        version: libfabric::version(
            number(env!("CARGO_PKG_VERSION_MAJOR")),
            number(env!("CARGO_PKG_VERSION_MINOR")),
        ),
        // MPICH asks for the newest that libfabric has, and what each adds is optional.
        fi_version: libfabric.version(),
        context: [0; 4],
        name: NAME.as_ptr(),
        getinfo: Call(info::getinfo as *const ()),
        fabric: Call(domain::open_fabric as *const ()),
        cleanup: 0,
    };
    Box::into_raw(Box::new(provider)).cast()
}
