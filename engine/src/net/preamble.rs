//! The first 32 bytes in each direction of every connection. Their layout is the one part of the
//! protocol that no version may change: it is how engines that share nothing else name each other.

use zerocopy::byteorder::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::error::{Failure, one_line};

/// The version of everything that engines say to each other, on the data path too.
const WIRE_VERSION: u16 = 2;
const MAGIC: [u8; 8] = *b"CORELANE";

/// What the sender of a preamble means by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A dialler starts a handshake.
    Dial = 1,
    /// A dialler adds a data socket to a connection; a ticket follows.
    Join = 2,
    /// The listener goes on with the handshake.
    Answer = 3,
    /// The listener does not, for a reason that the two preambles show, or else because the keys
    /// differ.
    Refuse = 4,
}

#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Preamble {
    magic: [u8; 8],
    version: U16,
    /// The sender's release as text, padded with zeros.
    release: [u8; 20],
    purpose: u8,
    keyed: u8,
}

const _: () = assert!(size_of::<Preamble>() == 32);

impl Preamble {
    pub fn new(purpose: Purpose, keyed: bool) -> Self {
        let mut release = [0; 20];
        for (to, from) in release.iter_mut().zip(env!("CARGO_PKG_VERSION").bytes()) {
            *to = from;
        }
        Self {
            magic: MAGIC,
            version: WIRE_VERSION.into(),
            release,
            purpose: purpose as u8,
            keyed: keyed.into(),
        }
    }

    /// Parses what has arrived so far, which another protocol gives away with its first bytes.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, Failure> {
        if bytes.iter().zip(MAGIC).any(|(&got, wanted)| got != wanted) {
            return Err(Failure::lasting("it is not a Corelane engine"));
        }
        Ok(Self::read_from_bytes(bytes).ok())
    }

    pub fn is(&self, purpose: Purpose) -> bool {
        self.purpose == purpose as u8
    }

    /// Whether this engine, with a key or without, can talk to the sender.
    pub fn check(&self, keyed: bool) -> Result<(), Failure> {
        if self.version != WIRE_VERSION {
            let release = String::from_utf8_lossy(&self.release);
            return Err(Failure::lasting(format!(
                "it is Corelane {} with wire version {}, and this engine is Corelane {} with wire \
                 version {WIRE_VERSION}; run the same release on both hosts",
                one_line(&release).trim_end(),
                self.version,
                env!("CARGO_PKG_VERSION"),
            )));
        }
        let difference = match (self.keyed != 0, keyed) {
            (true, false) => "it has a key and this engine has none",
            (false, true) => "this engine has a key and it has none",
            _ => return Ok(()),
        };
        Err(Failure::lasting(format!(
            "{difference}; set network.key_file to the same key on both hosts"
        )))
    }
}
