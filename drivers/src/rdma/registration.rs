//! Registers memory with a device, and allocates buffers that are registered for their whole life.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::{ibv_access_flags, ibv_mr};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use super::device::{Device, refusal};
use super::error::{SetupError, in_units};
use super::queue::{Local, Remote};

/// What remote NICs may do to registered memory. The local NIC may always read and write it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct RemoteAccess {
    pub read: bool,
    pub write: bool,
    pub atomic: bool,
    /// Whether writes may land in any order. A completion, a read or an atomic still follows them.
    pub relaxed: bool,
}

impl RemoteAccess {
    /// For memory that only the local NIC touches.
    pub const NONE: Self = Self {
        read: false,
        write: false,
        atomic: false,
        relaxed: false,
    };
    /// Reads, writes and atomics.
    pub const ALL: Self = Self {
        read: true,
        write: true,
        atomic: true,
        relaxed: false,
    };

    pub(super) fn flags(self) -> u32 {
        let flag = |wanted: bool, flag: ibv_access_flags| if wanted { flag.0 } else { 0 };
        flag(self.read, ibv_access_flags::IBV_ACCESS_REMOTE_READ)
            | flag(self.write, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE)
            | flag(self.atomic, ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC)
            | flag(self.relaxed, ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING)
    }
}

/// Memory that a device has pinned and can address. Once this is dropped the device cannot.
pub struct Registration {
    raw: NonNull<ibv_mr>,
    address: u64,
    len: usize,
    local_key: u32,
    remote_key: u32,
    device: Arc<Device>,
}

// SAFETY: the handle is used only to deregister, which any thread may do.
unsafe impl Send for Registration {}
// SAFETY: shared access reads plain numbers.
unsafe impl Sync for Registration {}

impl Registration {
    /// Registers `len` bytes at `start`.
    ///
    /// # Safety
    /// Until the registration is dropped the memory must stay mapped, and whoever holds a key may
    /// change it at any moment, so no Rust reference may assume otherwise.
    pub unsafe fn new(
        device: &Arc<Device>,
        start: *mut u8,
        len: usize,
        access: RemoteAccess,
    ) -> Result<Self, SetupError> {
        let flags =
            |access: RemoteAccess| ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 | access.flags();
        let (verbs, domain) = (device.verbs(), device.domain());
        // SAFETY: the domain is live, and the caller answers for the memory.
        let raw = unsafe {
            match verbs.ibv_reg_mr_iova2 {
                // It came with relaxed ordering, and leaves that out where the kernel has none.
                Some(register) => register(domain, start.cast(), len, start as u64, flags(access)),
                None => (verbs.ibv_reg_mr)(
                    domain,
                    start.cast(),
                    len,
                    flags(RemoteAccess {
                        relaxed: false,
                        ..access
                    }),
                ),
            }
        };
        let raw = device.created(raw, || format!("register {}", in_units(len as u64)))?;
        Ok(Self::of(device, raw, start as u64, len))
    }

    /// Registers `len` bytes of GPU memory at `offset` of a DMA-BUF, to be named from `address` on,
    /// which must lie as far into its page as `offset` does.
    pub fn of_dma_buf(
        device: &Arc<Device>,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        address: u64,
        access: RemoteAccess,
    ) -> Result<Self, SetupError> {
        let action = format!("register {} by DMA-BUF", in_units(len as u64));
        let refused = |source| refusal(device.name(), &action, source);
        let register = device
            .verbs()
            .ibv_reg_dmabuf_mr
            .ok_or_else(|| refused(io::Error::other("that takes rdma-core 34 or later")))?;
        let flags = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 | access.flags();
        // SAFETY: the domain is live, and the kernel checks the range and keeps the buffer.
        let raw = unsafe {
            register(
                device.domain(),
                offset,
                len,
                address,
                fd.as_raw_fd(),
                flags as i32,
            )
        };
        let raw = NonNull::new(raw).ok_or_else(|| refused(io::Error::last_os_error()))?;
        Ok(Self::of(device, raw, address, len))
    }

    fn of(device: &Arc<Device>, raw: NonNull<ibv_mr>, address: u64, len: usize) -> Self {
        // SAFETY: the library has just filled the structure.
        let (local_key, remote_key) = unsafe { (raw.as_ref().lkey, raw.as_ref().rkey) };
        Self {
            raw,
            address,
            len,
            local_key,
            remote_key,
            device: device.clone(),
        }
    }

    /// A range, as a request names its local buffer. The NIC checks the bounds.
    #[inline]
    pub fn local(&self, offset: usize, len: u32) -> Local {
        debug_assert!(offset + len as usize <= self.len);
        Local {
            address: self.address + offset as u64,
            len,
            key: self.local_key,
        }
    }

    /// A position, as a remote NIC names it.
    #[inline]
    pub fn remote(&self, offset: usize) -> Remote {
        Remote {
            address: self.address + offset as u64,
            key: self.remote_key,
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the handle is ours and is not used again.
        unsafe { (self.device.verbs().ibv_dereg_mr)(self.raw.as_ptr()) };
    }
}

/// Zeroed, page-aligned memory with its registration.
pub struct Buffer {
    // Declared first, so that the NIC loses the pages before the process does.
    registration: Registration,
    pages: Pages,
}

impl Buffer {
    /// Allocates and registers `len` bytes.
    pub fn new(device: &Arc<Device>, len: usize, access: RemoteAccess) -> Result<Self, SetupError> {
        let pages = Pages::new(len)
            .map_err(|source| refusal(device.name(), "allocate buffers", source.into()))?;
        // SAFETY: the pages outlive the registration, and are reached only through raw pointers.
        let registration = unsafe { Registration::new(device, pages.start, len, access) }?;
        Ok(Self {
            registration,
            pages,
        })
    }

    /// The buffer's keys.
    #[inline]
    pub fn registration(&self) -> &Registration {
        &self.registration
    }

    /// A range of the buffer, which may be dereferenced while no NIC is at work on it.
    ///
    /// # Panics
    /// If the range is out of bounds.
    #[inline]
    pub fn bytes(&self, offset: usize, len: usize) -> *mut [u8] {
        assert!(offset <= self.pages.len && len <= self.pages.len - offset);
        ptr::slice_from_raw_parts_mut(self.pages.start.wrapping_add(offset), len)
    }
}

struct Pages {
    start: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Pages {}

impl Pages {
    fn new(len: usize) -> rustix::io::Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start = unsafe {
            mmap_anonymous(
                ptr::null_mut(),
                len,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE,
            )
        }?;
        let pages = Self {
            start: start.cast(),
            len,
        };
        // Before Linux 5.12, copy-on-write after a fork would part our pages from the NIC's.
        // SAFETY: the advice changes nothing in this process.
        unsafe { madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(pages)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours and is not used again.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}
