//! The thread mode that a client names when it attaches.

#![forbid(unsafe_code)]

use std::fmt;

use serde::{Deserialize, Serialize};

/// A thread mode as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ThreadLevel {
    /// One thread.
    Single,
    /// Any thread, one at a time.
    Serialized,
    /// Any threads at once.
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

#[cfg(test)]
mod tests {
    use super::ThreadLevel::{self, *};

    #[test]
    fn mpi_levels_map_to_modes() {
        let modes = [0, 1, 2, 3, 4, -1].map(ThreadLevel::from_mpi);
        assert_eq!(modes, [Single, Single, Serialized, Multi, Multi, Multi]);
    }
}
