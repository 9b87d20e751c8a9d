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

use std::fmt;
use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

/// A thread mode as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ThreadLevel {
    /// See [`Single`].
    Single,
    /// See [`Serialized`].
    Serialized,
    /// See [`Multi`].
    Multi,
}

impl ThreadLevel {
    /// The mode for a level from `MPI_Init_thread`, numbered as Open MPI and MPICH do. A level
    /// that is not known gets `Multi`, which is always safe, and a warning.
    pub fn from_mpi(level: i32) -> Self {
        match level {
            0 | 1 => Self::Single,
            2 => Self::Serialized,
            3 => Self::Multi,
            _ => {
                tracing::warn!("{level} is not an MPI thread level; using thread mode multi");
                Self::Multi
            }
        }
    }
}

impl fmt::Display for ThreadLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Single => "single",
            Self::Serialized => "serialized",
            Self::Multi => "multi",
        })
    }
}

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

#[cfg(test)]
mod tests {
    use super::ThreadLevel::{self, *};

    #[test]
    fn mpi_levels_map_to_modes() {
        let modes = [0, 1, 2, 3, 4, -1].map(ThreadLevel::from_mpi);
        assert_eq!(modes, [Single, Single, Serialized, Multi, Multi, Multi]);
    }
}
