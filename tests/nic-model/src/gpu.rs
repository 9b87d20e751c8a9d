//! GPU memory, which the stand-in for libcuda hands over as a file whose position is the first byte.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::{env, fs};

use memmap2::{MmapOptions, MmapRaw};
use rustix::io::Errno;

pub struct GpuMemory {
    pub pages: MmapRaw,
    pub node: Option<i32>,
}

/// The `len` bytes at `offset` of a DMA-BUF.
pub fn dma_buf(fd: RawFd, offset: u64, len: usize) -> Result<GpuMemory, Errno> {
    if fd < 0 {
        return Err(Errno::BADF);
    }
    // SAFETY: the program keeps the descriptor open during its system call.
    map(unsafe { BorrowedFd::borrow_raw(fd) }, offset, len)
}

/// What the peer-memory module finds at an address of this process.
pub fn peer_memory(address: u64, len: usize) -> Option<GpuMemory> {
    type Find = unsafe extern "C" fn(u64, usize) -> c_int;
    // SAFETY: the library is held open during the call. Only the stand-in has this function, which
    // has this type and returns a descriptor of our own or -1.
    let fd = unsafe {
        let cuda = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let cuda = std::ptr::NonNull::new(cuda)?.as_ptr();
        let find: Option<Find> =
            std::mem::transmute(libc::dlsym(cuda, c"standInPeerMemory".as_ptr()));
        let fd = find.map_or(-1, |find| find(address, len));
        libc::dlclose(cuda);
        (fd >= 0).then(|| OwnedFd::from_raw_fd(fd))?
    };
    map(fd.as_fd(), 0, len).ok()
}

fn map(fd: BorrowedFd<'_>, offset: u64, len: usize) -> Result<GpuMemory, Errno> {
    let start = rustix::fs::tell(fd)?.saturating_add(offset);
    if start.saturating_add(len as u64) > rustix::fs::fstat(fd)?.st_size as u64 {
        return Err(Errno::INVAL);
    }
    let map = MmapOptions::new()
        .offset(start)
        .len(len)
        .map_raw(fd.as_raw_fd());
    Ok(GpuMemory {
        pages: map.map_err(|_| Errno::INVAL)?,
        node: node(fd),
    })
}

/// The file's name ends in its GPU's PCI address.
fn node(fd: BorrowedFd<'_>) -> Option<i32> {
    let file = fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd())).ok()?;
    let address = file.to_str()?.split_once('@')?.1.split(' ').next()?;
    let device = Path::new(&env::var_os("SYSFS_PATH")?)
        .join("bus/pci/devices")
        .join(address);
    let node = fs::read_to_string(device.join("numa_node")).ok()?;
    node.trim().parse().ok().filter(|&node| node >= 0)
}
