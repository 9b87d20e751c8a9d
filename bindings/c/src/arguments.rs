//! Checks what C passes: pointers, strings, arrays, time-outs and structs that can grow.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;
use std::{ptr, slice};

use corelane::{Stream, View};
use corelane_dynamic::Failure;

/// As a time-out: none. Other values above `INT64_MAX` are refused, as negative.
pub const CORELANE_FOREVER: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// In the `flags` of an operation or a region: wait for no CUDA stream.
pub const CORELANE_NO_STREAM: u32 = 2;

/// No release's struct is longer, so a greater `size` was never set.
const LONGEST_STRUCT: usize = 4096;

/// Where a function puts a result.
pub(crate) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

#[cold]
fn null(name: &str) -> Failure {
    Failure::invalid(format!("{name} is null"))
}

#[inline(always)]
pub(crate) fn given<T>(argument: Option<T>, name: &str) -> Result<T, Failure> {
    argument.ok_or_else(|| null(name))
}

/// Makes a handle with `make`, and leaves null in `out` if that fails.
pub(crate) fn hand_out<T>(
    out: Out<'_, *mut T>,
    make: impl FnOnce() -> Result<T, Failure>,
) -> Result<(), Failure> {
    let out = given(out, "the place for the handle")?.write(ptr::null_mut());
    *out = Box::into_raw(Box::new(make()?));
    Ok(())
}

#[inline(always)]
pub(crate) fn duration(nanoseconds: u64) -> Result<Duration, Failure> {
    match nanoseconds {
        CORELANE_FOREVER => Ok(Duration::MAX),
        _ if nanoseconds > i64::MAX as u64 => Err(negative(nanoseconds)),
        _ => Ok(Duration::from_nanos(nanoseconds)),
    }
}

/// Such a time-out is what C makes of a deadline that has passed, or of a NaN.
#[cold]
fn negative(nanoseconds: u64) -> Failure {
    Failure::invalid(format!(
        "timeout_ns cannot be negative, as {} is; CORELANE_FOREVER means none",
        nanoseconds as i64
    ))
}

#[inline(always)]
pub(crate) fn stream(handle: *mut c_void, flags: u32) -> Result<Stream, Failure> {
    match (handle.addr(), flags & CORELANE_NO_STREAM != 0) {
        (0, false) => Ok(Stream::Default),
        (0, true) => Ok(Stream::Unordered),
        (_, false) => Ok(Stream::Cuda(handle.expose_provenance())),
        (_, true) => Err(Failure::invalid(
            "a stream is named, and flags has CORELANE_NO_STREAM",
        )),
    }
}

/// # Safety
/// `text` is null or ends with a NUL.
pub(crate) unsafe fn c_string<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

pub(crate) fn utf8<'a>(text: &'a CStr, name: &str) -> Result<&'a str, Failure> {
    let refuse = |_| Failure::invalid(format!("{name} is not UTF-8"));
    text.to_str().map_err(refuse)
}

/// The start of `len` items, which may be null only if there are none.
#[inline(always)]
pub(crate) fn array<T>(start: *const T, len: usize, name: &str) -> Result<*mut T, Failure> {
    match len {
        0 => Ok(ptr::dangling_mut()),
        _ if start.is_null() => Err(null(name)),
        _ if len > isize::MAX as usize / size_of::<T>() => Err(too_long(name, len)),
        _ => Ok(start.cast_mut()),
    }
}

/// # Safety
/// `start` is null, or has `len` bytes that stay readable while the view is used.
#[inline(always)]
pub(crate) unsafe fn view<'a>(
    start: *const c_void,
    len: usize,
    name: &str,
) -> Result<View<'a>, Failure> {
    let start = array(start.cast::<u8>(), len, name)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { View::from_raw(start, len) })
}

#[cold]
fn too_long(name: &str, len: usize) -> Failure {
    Failure::invalid(format!("{name} cannot have a length of {len}"))
}

/// Copies a struct that starts with its own size. What an older caller lacks is zero, and what a
/// newer one adds must be.
///
/// # Safety
/// `source` is aligned and has as many bytes as it says. Any bits make a `T`.
#[inline(always)]
pub(crate) unsafe fn grown<T>(source: *const T, name: &str) -> Result<T, Failure> {
    // SAFETY: the caller's promise.
    unsafe {
        let size = *given(source.cast::<usize>().as_ref(), name)?;
        if size == size_of::<T>() {
            return Ok(source.read());
        }
        if !(size_of::<usize>()..=LONGEST_STRUCT).contains(&size) || size % align_of::<T>() != 0 {
            let why = format!("{name}.size is {size}; set it to the struct's sizeof");
            return Err(Failure::invalid(why));
        }
        let (bytes, known) = (source.cast::<u8>(), size.min(size_of::<T>()));
        let unknown = slice::from_raw_parts(bytes.add(known), size - known);
        if unknown.iter().any(|&byte| byte != 0) {
            let why = format!("{name} sets a field of a later release; upgrade libcorelane");
            return Err(Failure::invalid(why));
        }
        let mut copy = MaybeUninit::<T>::zeroed();
        bytes.copy_to_nonoverlapping(copy.as_mut_ptr().cast(), known);
        Ok(copy.assume_init())
    }
}

/// As [`grown`], where null means all zero.
///
/// # Safety
/// As for [`grown`].
pub(crate) unsafe fn options<T>(source: *const T) -> Result<T, Failure> {
    // SAFETY: the caller's promise.
    unsafe {
        match source.is_null() {
            true => Ok(std::mem::zeroed()),
            false => grown(source, "options"),
        }
    }
}
