//! The provider's objects as C holds them: counted references, which begin with libfabric's handle.

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char};
use std::ops::Deref;
use std::sync::Arc;

use crate::abi::Fid;
use crate::failure::{Errno, INVALID, Result, status};

/// The first field of an object. Once it is published, it is libfabric's and the application's.
#[repr(transparent)]
pub struct Handle<F>(UnsafeCell<F>);

// SAFETY: the provider never looks at it again.
unsafe impl<F> Send for Handle<F> {}
// SAFETY: as above.
unsafe impl<F> Sync for Handle<F> {}

impl<F> From<F> for Handle<F> {
    fn from(handle: F) -> Self {
        Self(handle.into())
    }
}

/// An object that the application has opened and not closed. Only C makes these, as arguments.
#[repr(transparent)]
pub struct Open<T>(*const T);

impl<T> Deref for Open<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: by libfabric's contract it came from `publish`, and is still open.
        unsafe { &*self.0 }
    }
}

impl<T> Open<T> {
    /// A reference, which keeps the object from being closed.
    pub fn share(&self) -> Arc<T> {
        // SAFETY: `publish` gave the application a count, which it still has.
        unsafe {
            Arc::increment_strong_count(self.0);
            Arc::from_raw(self.0)
        }
    }

    /// The application's own reference, for a close.
    pub fn take(self) -> Arc<T> {
        // SAFETY: by libfabric's contract the handle is not used after its close.
        unsafe { Arc::from_raw(self.0) }
    }
}

impl Open<Fid> {
    /// The object, if it is of the class that `T` has.
    pub fn cast<T: Class>(&self) -> Option<Open<T>> {
        (self.fclass == T::CLASS).then(|| Open(self.0.cast()))
    }
}

/// An object that other calls name by its bare handle.
pub trait Class {
    const CLASS: usize;
}

/// Where an opening call puts its object.
pub type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<*const T>>;

pub fn publish<T>(out: Out<'_, T>, open: impl FnOnce() -> Result<Arc<T>>) -> isize {
    status(|| {
        out.ok_or(INVALID)?.write(Arc::into_raw(open()?));
        Ok(())
    })
}

/// Closes an object, unless another still uses it.
pub extern "C" fn close<T>(object: Open<T>) -> isize {
    status(|| match Arc::strong_count(&object.share()) {
        2 => {
            object.take();
            Ok(())
        }
        _ => Err(Errno(libc::EBUSY)),
    })
}

/// # Safety
/// Unless it is null, `start` must point to `len` items that outlive the result.
#[inline(always)]
pub unsafe fn array<'a, T>(start: *const T, len: usize) -> &'a [T] {
    match start.is_null() {
        true => &[],
        // SAFETY: the caller's promise.
        false => unsafe { std::slice::from_raw_parts(start, len) },
    }
}

/// # Safety
/// Unless it is null, `start` must be a C string that outlives the result.
pub unsafe fn text<'a>(start: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) })
}

/// Copies as much of `text` as fits in `room`, always with its closing zero, and says how many
/// bytes that was.
///
/// # Safety
/// Unless it is null, `into` must have `room` writable bytes.
pub unsafe fn copy_text(text: &[u8], into: *mut c_char, room: usize) -> usize {
    if into.is_null() || room == 0 {
        return 0;
    }
    let len = text.len().min(room - 1);
    // SAFETY: the caller's promise; `len` is less than `room`.
    unsafe {
        into.copy_from(text.as_ptr().cast(), len);
        into.add(len).write(0);
    }
    len + 1
}
