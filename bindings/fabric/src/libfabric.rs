//! The two functions that the provider calls in libfabric. They are looked up, so that it links to
//! no particular one, and uses the one that the program has loaded.

use std::sync::LazyLock;

use libloading::os::unix::Library;

use crate::abi::Info;

pub struct Libfabric {
    version: extern "C" fn() -> u32,
    dupinfo: extern "C" fn(Option<&Info>) -> Option<&'static mut Info>,
}

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

pub fn loaded() -> Option<&'static Libfabric> {
    // SAFETY: nothing is loaded, so no initialiser runs. The types are those of fabric.h, and the
    // reference to the library is never given up.
    static LOADED: LazyLock<Option<Libfabric>> = LazyLock::new(|| unsafe {
        let library = Library::open(Some("libfabric.so.1"), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let library = Box::leak(Box::new(library.ok()?));
        Some(Libfabric {
            version: *library.get(b"fi_version").ok()?,
            dupinfo: *library.get(b"fi_dupinfo").ok()?,
        })
    });
    LOADED.as_ref()
}

impl Libfabric {
    pub fn version(&self) -> u32 {
        (self.version)()
    }

    /// A zeroed description with all its attributes, for the application to free.
    pub fn new_info(&self) -> Option<&'static mut Info> {
        (self.dupinfo)(None)
    }
}
