//! The C library functions that the model replaces. Each passes on any call that is not about a
//! modelled device, without locking or allocating.
//!
//! `open` and `ioctl` are variadic in C; on x86-64 and aarch64 Linux their third argument arrives
//! like a fixed one.

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU8};
use std::{mem, ptr, slice};

use rustix::io::Errno;

use crate::host::Nic;
use crate::{commands, runtime};

/// What each descriptor is: `OTHER`, `CHANNEL`, or a NIC's index plus `FIRST_NIC`. The size is the
/// kernel's usual ceiling, and untouched pages cost nothing.
static DESCRIPTORS: [AtomicU8; 1 << 20] = [const { AtomicU8::new(OTHER) }; 1 << 20];
const OTHER: u8 = 0;
const CHANNEL: u8 = 1;
const FIRST_NIC: u8 = 2;

const DEVICE_PREFIX: &[u8] = b"/dev/infiniband/uverbs";
/// Stands in for a device file, because libibverbs insists on a character device.
const DEVICE_FILE: &CStr = c"/dev/null";

/// Calls the definition of a function that this library hides.
macro_rules! next {
    ($name:literal as $type:ty, $($argument:expr),*) => {{
        static FOUND: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
        // SAFETY: the type is the C library's for this name, and our caller vouches for the
        // arguments as it would to the C library.
        unsafe {
            if FOUND.load(Relaxed).is_null() {
                FOUND.store(libc::dlsym(libc::RTLD_NEXT, $name.as_ptr()), Relaxed);
            }
            mem::transmute::<*mut c_void, $type>(FOUND.load(Relaxed))($($argument),*)
        }
    }};
}

fn descriptor(fd: RawFd) -> Option<&'static AtomicU8> {
    DESCRIPTORS.get(usize::try_from(fd).ok()?)
}

fn watch(fd: RawFd, kind: u8) -> Result<(), Errno> {
    let Some(descriptor) = descriptor(fd) else {
        // SAFETY: the descriptor was just opened, and nobody has been told of it.
        unsafe { close(fd) };
        return Err(Errno::MFILE);
    };
    descriptor.store(kind, SeqCst);
    Ok(())
}

/// Arranges for the model to hear when the program closes a completion channel.
pub fn watch_channel(fd: RawFd) -> Result<(), Errno> {
    watch(fd, CHANNEL)
}

fn nic_of(fd: RawFd) -> Option<&'static Nic> {
    let index = descriptor(fd)?.load(SeqCst).checked_sub(FIRST_NIC)?;
    runtime::host()?.nics.get(usize::from(index))
}

/// # Safety
/// `path` is null or a C string.
unsafe fn nic_at(path: *const c_char) -> Option<&'static Nic> {
    // SAFETY: by the caller's promise.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?;
    let number = str::from_utf8(path.to_bytes().strip_prefix(DEVICE_PREFIX)?).ok()?;
    runtime::host()?.nics.get(number.parse::<usize>().ok()?)
}

fn fail<T: From<i8>>(errno: Errno) -> T {
    // SAFETY: the location is this thread's `errno`.
    unsafe { *libc::__errno_location() = errno.raw_os_error() };
    T::from(-1)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: `stat` takes a C string.
    let path = unsafe { nic_at(path) }.map_or(path, |_| DEVICE_FILE.as_ptr());
    // SAFETY: the arguments are the caller's.
    unsafe { libc::fstatat(libc::AT_FDCWD, path, status, 0) }
}

/// What a program built for a C library before 2.33 calls in place of `stat`.
#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat(
    _version: c_int,
    path: *const c_char,
    status: *mut libc::stat,
) -> c_int {
    // SAFETY: the arguments are the caller's, and 64-bit Linux has one layout of the status.
    unsafe { stat(path, status) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    type Access = unsafe extern "C" fn(*const c_char, c_int) -> c_int;
    // SAFETY: `access` takes a C string.
    let path = unsafe { nic_at(path) }.map_or(path, |_| DEVICE_FILE.as_ptr());
    next!(c"access" as Access, path, mode)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: libc::mode_t) -> c_int {
    type Open = unsafe extern "C" fn(*const c_char, c_int, ...) -> c_int;
    // SAFETY: `open` takes a C string.
    let nic = unsafe { nic_at(path) };
    let path = nic.map_or(path, |_| DEVICE_FILE.as_ptr());
    let fd = next!(c"open" as Open, path, flags, mode);
    match nic {
        Some(nic) if fd >= 0 => watch(fd, FIRST_NIC + nic.index as u8).map_or_else(fail, |()| fd),
        _ => fd,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close(fd: c_int) -> c_int {
    if let Some(descriptor) = descriptor(fd)
        && descriptor.load(SeqCst) != OTHER
    {
        descriptor.store(OTHER, SeqCst);
        runtime::if_started(|model| model.close(fd));
    }
    next!(c"close" as unsafe extern "C" fn(c_int) -> c_int, fd)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: c_int, bytes: *const c_void, len: usize) -> isize {
    type Write = unsafe extern "C" fn(c_int, *const c_void, usize) -> isize;
    let Some(nic) = nic_of(fd) else {
        return next!(c"write" as Write, fd, bytes, len);
    };
    // SAFETY: `write` takes `len` readable bytes. They are copied, since the reply may share them.
    let command = unsafe { slice::from_raw_parts(bytes.cast::<u8>(), len) }.to_vec();
    commands::write(fd, nic, &command).map_or_else(fail, |()| len as isize)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int {
    type Ioctl = unsafe extern "C" fn(c_int, c_ulong, ...) -> c_int;
    let Some(nic) = nic_of(fd) else {
        return next!(c"ioctl" as Ioctl, fd, request, argument);
    };
    commands::ioctl(fd, nic, request as u32, argument as u64).map_or_else(fail, |()| 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    address: *mut c_void,
    len: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: libc::off_t,
) -> *mut c_void {
    let fd = match nic_of(fd).map_or(Ok(fd), |nic| commands::page_file(fd, nic)) {
        Ok(fd) => fd,
        Err(errno) => return fail::<isize>(errno) as *mut c_void,
    };
    // SAFETY: the arguments are the caller's. `dlsym` is avoided because allocators call `mmap`.
    unsafe { libc::mmap64(address, len, protection, flags, fd, offset) }
}

/// Without RDMA netlink, libibverbs looks for devices in the sysfs tree.
#[unsafe(no_mangle)]
unsafe extern "C" fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int {
    type Socket = unsafe extern "C" fn(c_int, c_int, c_int) -> c_int;
    if family == libc::AF_NETLINK && protocol == libc::NETLINK_RDMA {
        return fail(Errno::PROTONOSUPPORT);
    }
    next!(c"socket" as Socket, family, kind, protocol)
}
