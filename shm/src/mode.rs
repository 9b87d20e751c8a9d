//! Thread modes. A mode is a type, so that the compiler enforces it:
//!
//! ```compile_fail
//! fn moves_between_threads<T: Send>() {}
//! moves_between_threads::<corelane::Client<corelane::Single>>();
//! ```
//!
//! ```compile_fail
//! fn is_shared<T: Sync>() {}
//! is_shared::<corelane::Client<corelane::Serialized>>();
//! ```
//!
//! ```
//! fn moves_between_threads<T: Send>() {}
//! fn is_shared<T: Send + Sync>() {}
//! moves_between_threads::<corelane::Client<corelane::Serialized>>();
//! is_shared::<corelane::Client<corelane::Multi>>();
//! ```

#![forbid(unsafe_code)]

use std::marker::PhantomData;

use crate::ThreadLevel;

mod sealed {
    pub trait Sealed {}
}

/// Which threads may use a lane: [`Single`], [`Serialized`] or [`Multi`].
pub trait ThreadMode: sealed::Sealed + 'static {
    /// This mode as a value.
    const LEVEL: ThreadLevel;
    #[doc(hidden)]
    const SHARED: bool = matches!(Self::LEVEL, ThreadLevel::Multi);
}

/// One thread: a lane is neither `Send` nor `Sync`.
#[derive(Debug)]
pub struct Single(PhantomData<*const ()>);

/// Any thread, one at a time, at the cost of [`Single`]: a lane is `Send`.
#[derive(Debug)]
pub struct Serialized(());

/// Any threads at once: a lane is `Send` and `Sync`, and no post waits for a lock.
#[derive(Debug)]
pub struct Multi(());

macro_rules! modes {
    ($($mode:ident),*) => {$(
        impl sealed::Sealed for $mode {}
        impl ThreadMode for $mode {
            const LEVEL: ThreadLevel = ThreadLevel::$mode;
        }
    )*};
}

modes!(Single, Serialized, Multi);
