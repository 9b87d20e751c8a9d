//! State that is locked only if the application asked for thread safety.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::sync::{PoisonError, RwLock};

use corelane::ThreadLevel;

use crate::abi::fi;

/// A domain's threading model.
#[derive(Clone, Copy)]
pub struct Threading {
    is_serialized: bool,
}

impl Threading {
    /// # Safety
    /// With `FI_THREAD_DOMAIN`, one thread at a time must use all that is made with the result.
    pub unsafe fn new(model: c_int) -> Self {
        let is_serialized = model == fi::THREAD_DOMAIN;
        Self { is_serialized }
    }

    pub fn level(self) -> ThreadLevel {
        match self.is_serialized {
            true => ThreadLevel::Serialized,
            false => ThreadLevel::Multi,
        }
    }
}

/// Like a lock, it must not be entered again from inside `write`, nor written from inside `read`.
pub struct Guarded<T> {
    lock: Option<RwLock<()>>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached under the lock, or by one thread at a time as `Threading` was promised.
unsafe impl<T: Send + Sync> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    pub fn new(threading: Threading, value: T) -> Self {
        Self {
            lock: (!threading.is_serialized).then(RwLock::default),
            value: value.into(),
        }
    }

    #[inline(always)]
    pub fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        let lock = self.lock.as_ref();
        let _guard = lock.map(|it| it.read().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: no other thread is in `write`, and this one does not nest the two.
        read(unsafe { &*self.value.get() })
    }

    #[inline(always)]
    pub fn write<R>(&self, write: impl FnOnce(&mut T) -> R) -> R {
        let lock = self.lock.as_ref();
        let _guard = lock.map(|it| it.write().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: no other thread is inside, and this one does not nest.
        write(unsafe { &mut *self.value.get() })
    }
}
