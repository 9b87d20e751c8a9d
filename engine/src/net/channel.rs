//! The control connection once both ends have proved the key: messages that are encrypted,
//! authenticated and numbered, so that none can be forged, dropped or repeated.

use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::TransportState;

use super::error::Failure;
use super::framed::{Framed, LONGEST_FRAME, frame};

/// The length of the authentication tag that ends every encrypted frame.
pub(super) const TAG: usize = 16;

/// The first byte of a message; JSON follows. Kinds and fields that a receiver does not know are
/// skipped, so a later release can add its own without a new wire version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Unknown = 0,
    /// The dialler's [`Hello`](super::handshake::Hello).
    Hello = 1,
    /// From the engine with the lower id: `true` if this is the pair's one connection.
    Keep = 2,
    /// A round of set-up, and one value that is swapped in it.
    SetUp = 3,
    /// From one control thread to the other.
    Letter = 4,
    /// How many numbered messages have arrived.
    Heartbeat = 5,
    /// The last message, with the [`Failure`] that is its cause.
    Goodbye = 6,
    /// The same count, first thing on a socket that replaces another.
    Resume = 7,
    /// To the engine with the lower id: a round's links have failed, or could not be made.
    Broken = 8,
    /// From that engine: a new round of set-up starts.
    Relink = 9,
}

impl Kind {
    fn from_byte(byte: u8) -> Self {
        use Kind::*;
        [
            Hello, Keep, SetUp, Letter, Heartbeat, Goodbye, Resume, Broken, Relink,
        ]
        .into_iter()
        .find(|&kind| kind as u8 == byte)
        .unwrap_or(Unknown)
    }

    /// Whether it belongs to the connection and not to one socket, and so is replayed if need be.
    pub fn is_numbered(self) -> bool {
        !matches!(
            self,
            Self::Hello | Self::Heartbeat | Self::Goodbye | Self::Resume
        )
    }
}

/// A value on its way from one engine to another.
#[derive(Clone, Debug)]
pub struct Letter(pub(super) Vec<u8>);

impl Letter {
    pub(super) fn new(value: &impl Serialize) -> Self {
        Self(serde_json::to_vec(value).expect("control messages have a JSON form"))
    }

    /// The value, if it is a `T`.
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_slice(&self.0)
    }

    pub(super) fn expect<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        self.parse()
            .map_err(|error| Failure::lasting(format!("it sent a malformed message: {error}")))
    }
}

pub(super) struct Channel {
    pub framed: Framed,
    pub cipher: TransportState,
}

impl Channel {
    /// Queues a message for the next flush of `framed`.
    pub fn queue(&mut self, kind: Kind, letter: &Letter) -> Result<(), Failure> {
        let plain = [&[kind as u8], letter.0.as_slice()].concat();
        let mut sealed = vec![0; plain.len() + TAG];
        self.cipher
            .write_message(&plain, &mut sealed)
            .map_err(|_| Failure::lasting("a control message is longer than 64 KiB"))?;
        self.framed.queue(&frame(&sealed));
        Ok(())
    }

    /// The next message, if it has arrived.
    pub fn receive(&mut self) -> Result<Option<(Kind, Letter)>, Failure> {
        let Some(sealed) = self.framed.receive(LONGEST_FRAME)? else {
            return Ok(None);
        };
        let mut plain = vec![0; sealed.len()];
        let Ok(len @ 1..) = self.cipher.read_message(&sealed, &mut plain) else {
            return Err(Failure::lasting(
                "its message does not belong to this connection: it was replayed or altered",
            ));
        };
        let kind = Kind::from_byte(plain[0]);
        Ok(Some((kind, Letter(plain[1..len].to_vec()))))
    }
}
