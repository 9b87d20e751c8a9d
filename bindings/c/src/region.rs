//! Regions and their keys.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use corelane::{AtomicDomain, Key, Region, RegionOptions, Rights};
use corelane_dynamic::{Failure, on_lane};

use crate::arguments::{self, CORELANE_NO_STREAM, array, c_string, given, hand_out, stream, utf8};
use crate::client::{corelane_client, enter_client};
use crate::status::{corelane_status, guarded};

/// Peers' reads.
pub const CORELANE_RIGHT_READ: u64 = 1;
/// Peers' writes.
pub const CORELANE_RIGHT_WRITE: u64 = 2;
/// Peers' fetch-adds and compare-swaps.
pub const CORELANE_RIGHT_ATOMIC: u64 = 4;

/// How a region may be used. Zero is the default of every field but `size`.
#[repr(C)]
pub struct corelane_region_options {
    /// `sizeof(corelane_region_options)`.
    pub size: usize,
    /// The `CORELANE_RIGHT_*` that a holder of the key does not get.
    pub denied: u64,
    /// The NIC that carries out atomics, such as "mlx5_0". By default the CPU does.
    pub atomic_nic: *const c_char,
    /// A `cudaStream_t`, whose work so far must end before a peer touches this GPU memory;
    /// registering does not wait. By default it is the default streams of the memory's context.
    pub stream: *mut c_void,
    /// `CORELANE_NO_STREAM`, or 0.
    pub flags: u64,
}

/// What a peer needs to reach a region. Copy or send the whole struct, or its `len` bytes, which
/// are the same in every language and release.
#[repr(C)]
pub struct corelane_key {
    /// How many of `bytes` are used.
    pub len: u8,
    /// Opaque.
    pub bytes: [u8; 63],
}

/// Registered memory.
pub struct corelane_region {
    pub(crate) region: Region,
    data: *mut c_void,
}

impl corelane_key {
    #[inline]
    pub(crate) fn open(&self) -> Result<Key, Failure> {
        let bytes = self.bytes.get(..self.len.into()).unwrap_or(&self.bytes);
        Ok(Key::from_bytes(bytes)?)
    }
}

/// # Safety
/// The header's contract.
unsafe fn read_options(options: *const corelane_region_options) -> Result<RegionOptions, Failure> {
    // SAFETY: the caller's promise.
    let options = unsafe { arguments::options(options)? };
    let (mut rights, mut denied) = (Rights::NONE, options.denied);
    for (bit, right) in [
        (CORELANE_RIGHT_READ, Rights::READ),
        (CORELANE_RIGHT_WRITE, Rights::WRITE),
        (CORELANE_RIGHT_ATOMIC, Rights::ATOMIC),
    ] {
        if denied & bit == 0 {
            rights = rights | right;
        }
        denied &= !bit;
    }
    if denied != 0 {
        let why = format!("options.denied cannot be {}", options.denied);
        return Err(Failure::invalid(why));
    }
    // SAFETY: the caller's promise.
    let domain = match unsafe { c_string(options.atomic_nic) } {
        Some(nic) => AtomicDomain::Nic(utf8(nic, "options.atomic_nic")?.into()),
        None => AtomicDomain::Cpu,
    };
    if options.flags & !u64::from(CORELANE_NO_STREAM) != 0 {
        let why = format!("options.flags cannot be {}", options.flags);
        return Err(Failure::invalid(why));
    }
    let stream = stream(options.stream, options.flags as u32)?;
    Ok(RegionOptions::new()
        .rights(rights)
        .atomic_domain(domain)
        .stream(stream))
}

/// Allocates a zeroed region of shared memory, the fastest kind. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_alloc(
    client: Option<&corelane_client>,
    len: usize,
    options: *const corelane_region_options,
    region: Option<&mut MaybeUninit<*mut corelane_region>>,
) -> corelane_status {
    let alloc = || {
        // SAFETY: the header's contract.
        let options = unsafe { read_options(options)? };
        let turn = enter_client(client)?;
        let region = on_lane!(turn, |lane| lane.client().alloc_with(len, &options))?;
        let data = region.bytes().as_ptr().cast();
        Ok(corelane_region { region, data })
    };
    guarded(|| hand_out(region, alloc))
}

/// Registers the application's own host or CUDA device memory. It must stay valid until
/// `corelane_region_free` has succeeded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_register(
    client: Option<&corelane_client>,
    data: *mut c_void,
    len: usize,
    options: *const corelane_region_options,
    region: Option<&mut MaybeUninit<*mut corelane_region>>,
) -> corelane_status {
    let register = || {
        let (start, turn) = (
            array(data.cast::<u8>(), len, "data")?,
            enter_client(client)?,
        );
        // SAFETY: the header's contract, and this function's.
        let region = unsafe {
            let options = read_options(options)?;
            on_lane!(turn, |it| it.client().register_raw(
                start,
                len,
                (),
                &options
            ))?
        };
        Ok(corelane_region { region, data })
    };
    guarded(|| hand_out(region, register))
}

/// Kills the key, stops the region's operations, waits until nothing can touch the memory, and
/// frees the handle.
/// Any thread may call it, also after `corelane_detach`. If a paused peer makes it time out, the
/// handle stays and the call can be repeated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_region_free(region: *mut corelane_region) -> corelane_status {
    guarded(|| {
        // SAFETY: a handle is a box from `hand_out`, which the caller gives up if this succeeds.
        unsafe {
            if let Some(handle) = region.as_ref() {
                handle.region.deregister()?;
                drop(Box::from_raw(region));
            }
        }
        Ok(())
    })
}

/// The region's first byte.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_region_data(region: Option<&corelane_region>) -> *mut c_void {
    region.map_or(ptr::null_mut(), |it| it.data)
}

/// The region's length in bytes.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_region_len(region: Option<&corelane_region>) -> usize {
    region.map_or(0, |it| it.region.len())
}

/// The region's key.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_region_key(
    region: Option<&corelane_region>,
    key: Option<&mut MaybeUninit<corelane_key>>,
) -> corelane_status {
    guarded(|| {
        let stored = given(region, "region")?.region.key().to_bytes();
        let (len, mut bytes) = (stored.len() as u8, [0; 63]);
        bytes[..stored.len()].copy_from_slice(&stored);
        given(key, "key")?.write(corelane_key { len, bytes });
        Ok(())
    })
}
