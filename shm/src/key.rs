//! Keys: what a client hands to a peer so that the peer can reach one of its regions.

#![forbid(unsafe_code)]

use std::fmt;

use zerocopy::little_endian::{U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Error, ErrorKind, Result, Rights};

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
            rights: self.rights.bits(),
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
