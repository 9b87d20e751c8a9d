//! What peers may do to a region, and who carries out its atomics.

#![forbid(unsafe_code)]

use std::fmt;
use std::ops::BitOr;

use serde::{Deserialize, Serialize};

/// What peers may do to a region. Combine rights with `|`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rights(u8);

impl Rights {
    /// Nothing: the region serves as a local buffer only.
    pub const NONE: Self = Self(0);
    /// Peers may read.
    pub const READ: Self = Self(1);
    /// Peers may write.
    pub const WRITE: Self = Self(2);
    /// Peers may use fetch-add and compare-swap.
    pub const ATOMIC: Self = Self(4);
    /// Read, write and atomic.
    pub const ALL: Self = Self(7);

    /// Whether every right in `other` is among these.
    #[inline]
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    #[doc(hidden)]
    pub fn bits(self) -> u8 {
        self.0
    }

    #[doc(hidden)]
    pub fn from_bits(bits: u8) -> Self {
        Self(bits & Self::ALL.0)
    }
}

impl BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Debug for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [
            (Self::READ, "read"),
            (Self::WRITE, "write"),
            (Self::ATOMIC, "atomic"),
        ];
        let held: Vec<_> = names
            .iter()
            .filter(|(right, _)| self.contains(*right))
            .map(|(_, name)| *name)
            .collect();
        f.write_str(&if held.is_empty() {
            "none".into()
        } else {
            held.join("|")
        })
    }
}

/// Who carries out the atomics on a region. A NIC's atomics are not atomic against a CPU's or
/// another NIC's, so a region has exactly one domain.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum AtomicDomain {
    /// The owner's CPUs. The owner's engine serves the atomics of remote peers.
    #[default]
    Cpu,
    /// The NIC with this name, such as `mlx5_0`. Only peers behind that NIC can use atomics.
    Nic(String),
}
