//! Whether a region allows an access. A lane asks on a direct link, and a core for its own clients
//! and for other hosts.

#![forbid(unsafe_code)]

use super::fault::{Failure, Fault};
use super::memory::Direction;
use super::piece::Piece;
use super::rights::Rights;

/// A region as its owner describes it, whatever a key claims.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// Its length in bytes.
    pub len: u64,
    /// What the one who asks may do.
    pub rights: Rights,
    /// Whether a CPU carries out its atomics.
    pub has_cpu_atomics: bool,
}

impl Direction {
    /// The right that a copy in this direction needs.
    #[inline]
    pub fn right(self) -> Rights {
        match self {
            Self::Read => Rights::READ,
            Self::Write => Rights::WRITE,
        }
    }
}

impl Terms {
    /// Checks a copy of `pieces`, at their `remote` offsets.
    #[inline]
    pub fn allow_copy(self, direction: Direction, pieces: &[Piece]) -> Result<(), Failure> {
        let fits = || pieces.iter().all(|piece| piece.fits(u64::MAX, self.len));
        self.allow(direction.right(), fits)
    }

    /// Checks an atomic that a CPU would carry out on the word at `offset`.
    #[inline]
    pub fn allow_atomic(self, offset: u64) -> Result<(), Failure> {
        self.allow_up_to(Rights::ATOMIC, offset.saturating_add(8))?;
        if !offset.is_multiple_of(8) {
            return Err(Fault::Misaligned.not_started());
        }
        self.has_cpu_atomics.then_some(()).ok_or(Failure {
            detail: "the region's atomics are a NIC's, and this peer is not reached through that NIC",
            ..Fault::Unsupported.not_started()
        })
    }

    /// Checks an access whose farthest byte ends at `reach`.
    #[inline]
    pub fn allow_up_to(self, needed: Rights, reach: u64) -> Result<(), Failure> {
        self.allow(needed, || reach <= self.len)
    }

    #[inline]
    fn allow(self, needed: Rights, fits: impl FnOnce() -> bool) -> Result<(), Failure> {
        match self.rights.contains(needed) {
            false => Err(Fault::Denied.not_started()),
            true if !fits() => Err(Fault::OutOfBounds.not_started()),
            true => Ok(()),
        }
    }
}
