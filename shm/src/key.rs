//! Keys: what a client hands to a peer so that the peer can reach one of its regions.

#![forbid(unsafe_code)]

use std::fmt;
use std::ops::BitOr;

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, ErrorKind, Result};

/// What peers may do to a region. Combine rights with `|`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rights(pub(crate) u8);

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

/// A region's length, rights and unguessable id. It stops working when the region is deregistered.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub(crate) id: u128,
    pub(crate) len: u64,
    pub(crate) rights: Rights,
}

const FORMAT: u8 = 1;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Stored {
    format: u8,
    rights: u8,
    reserved: [u8; 6],
    len: U64,
    id: U128,
}

impl Key {
    /// The length of the region, in bytes.
    pub fn region_len(&self) -> u64 {
        self.len
    }

    #[doc(hidden)]
    pub fn id(&self) -> u128 {
        self.id
    }

    /// What the key's holder may do.
    pub fn rights(&self) -> Rights {
        self.rights
    }

    /// The key as bytes that any later release can read. Their number may grow between releases.
    pub fn to_bytes(&self) -> Vec<u8> {
        let stored = Stored {
            format: FORMAT,
            rights: self.rights.0,
            reserved: [0; 6],
            len: self.len.into(),
            id: self.id.into(),
        };
        stored.as_bytes().to_vec()
    }

    /// Reads what [`Key::to_bytes`] wrote, in this release or an earlier one.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let refuse = |why: String| Err(Error::new(ErrorKind::InvalidInput, why));
        match (bytes.first(), Stored::read_from_bytes(bytes)) {
            (Some(&FORMAT), Ok(stored)) => Ok(Self {
                id: stored.id.get(),
                len: stored.len.get(),
                rights: Rights::from_bits(stored.rights),
            }),
            (Some(&FORMAT) | None, _) => refuse(format!(
                "a key has {} bytes, not {}; pass all that Key::to_bytes returned",
                size_of::<Stored>(),
                bytes.len()
            )),
            (Some(format), _) => refuse(format!(
                "these bytes are not a key, or are one of format {format}; this release reads \
                 format {FORMAT}"
            )),
        }
    }
}

/// Leaves out most of the id, which is a secret.
impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Key({:04x}…, {} bytes, {:?})",
            self.id >> 112,
            self.len,
            self.rights
        )
    }
}

#[cfg(test)]
mod tests {
    use super::{Key, Rights};

    #[test]
    fn a_stored_key_of_format_1_opens() {
        let stored = [
            &[1, 5, 0, 0, 0, 0, 0, 0][..],
            &[0, 1, 0, 0, 0, 0, 0, 0],
            &[7; 16],
        ]
        .concat();
        let key = Key::from_bytes(&stored).unwrap();
        assert_eq!(
            (key.region_len(), key.rights()),
            (256, Rights::READ | Rights::ATOMIC)
        );
        assert_eq!(key.to_bytes(), stored);
    }

    #[test]
    fn short_keys_and_later_formats_are_refused() {
        assert!(
            Key::from_bytes(&[1; 31])
                .unwrap_err()
                .to_string()
                .contains("not 31")
        );
        assert!(
            Key::from_bytes(&[2; 32])
                .unwrap_err()
                .to_string()
                .contains("format 2")
        );
    }
}
