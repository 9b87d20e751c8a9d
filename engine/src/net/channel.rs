//! The control socket once both ends have proved the key: messages that are encrypted,
//! authenticated and numbered, so that none can be forged, dropped or repeated.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::TransportState;

use super::error::Failure;
use super::framed::{Framed, LONGEST_FRAME, frame};

/// The length of the authentication tag that ends every encrypted frame.
pub(super) const TAG: usize = 16;
/// The most memory that one connection's messages may take while they wait, in each direction.
pub(super) const MOST_QUEUED: usize = 64 << 20;

/// The first byte of a message; JSON follows. Kinds and fields that a receiver does not know are
/// skipped, so a later release can add its own without a new wire version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Unknown = 0,
    /// The dialler's [`Hello`](super::handshake::Hello).
    Hello = 1,
    /// How many numbered messages have arrived.
    Heartbeat = 2,
    /// The last message, with the [`Failure`] that is its cause.
    Goodbye = 3,
    /// First on a socket that replaces another: how many numbered messages precede the next.
    Resume = 4,
    /// A round of set-up, and one value that is swapped in it.
    SetUp = 5,
    /// From one control thread to the other.
    Control = 6,
    /// To the engine with the lower id: a round's links have failed, or could not be made.
    Broken = 7,
    /// From that engine: a new round of set-up starts.
    Relink = 8,
    /// To that engine: a port has come up, so there may be better links.
    PortUp = 9,
}

impl Kind {
    fn from_byte(byte: u8) -> Self {
        use Kind::*;
        let known = [
            Hello, Heartbeat, Goodbye, Resume, SetUp, Control, Broken, Relink, PortUp,
        ];
        (known.into_iter().find(|&kind| kind as u8 == byte)).unwrap_or(Unknown)
    }

    /// Whether it belongs to the connection and not to one socket, and so is replayed if need be.
    pub fn is_numbered(self) -> bool {
        !(Self::Hello as u8..=Self::Resume as u8).contains(&(self as u8))
    }
}

/// A value on its way from one engine to another.
#[derive(Debug)]
pub struct Message {
    json: Vec<u8>,
    /// The total that it counts towards until it is dropped.
    account: Option<Arc<AtomicUsize>>,
}

impl Message {
    pub(super) fn new(value: &impl Serialize) -> Self {
        serde_json::to_vec(value).expect("control messages have a JSON form")[..].into()
    }

    /// The value, if it is a `T`.
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_slice(&self.json)
    }

    pub(super) fn expect<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        self.parse()
            .map_err(|error| Failure::lasting(format!("it sent a malformed message: {error}")))
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.json
    }

    /// With an allowance for its place in a queue.
    fn footprint(&self) -> usize {
        self.json.len() + 128
    }

    /// Counts the message in `account` for as long as it lives, in whichever thread's queue.
    pub(super) fn charge(&mut self, account: &Arc<AtomicUsize>) -> Result<(), Failure> {
        self.account = Some(Arc::clone(account));
        match account.fetch_add(self.footprint(), Relaxed) {
            ..MOST_QUEUED => Ok(()),
            _ => Err(Failure::passing("64 MiB of control messages wait unread")),
        }
    }
}

impl From<&[u8]> for Message {
    fn from(json: &[u8]) -> Self {
        Self {
            json: json.into(),
            account: None,
        }
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some(account) = &self.account {
            account.fetch_sub(self.footprint(), Relaxed);
        }
    }
}

pub(super) struct Channel {
    pub framed: Framed,
    pub cipher: TransportState,
}

impl Channel {
    /// Queues a message for the next flush of `framed`.
    pub fn queue(&mut self, kind: Kind, message: &Message) -> Result<(), Failure> {
        let plain = [&[kind as u8], message.bytes()].concat();
        let mut sealed = vec![0; plain.len() + TAG];
        self.cipher
            .write_message(&plain, &mut sealed)
            .map_err(|_| Failure::lasting("a control message is longer than 64 KiB"))?;
        match self.framed.queue(&frame(&sealed)) {
            ..MOST_QUEUED => Ok(()),
            _ => Err(Failure::passing("it has stopped reading")),
        }
    }

    /// The next message, if it has arrived.
    pub fn receive(&mut self) -> Result<Option<(Kind, Message)>, Failure> {
        let Some(sealed) = self.framed.receive(LONGEST_FRAME)? else {
            return Ok(None);
        };
        let mut plain = vec![0; sealed.len()];
        match self.cipher.read_message(&sealed, &mut plain) {
            Ok(len @ 1..) => Ok(Some((Kind::from_byte(plain[0]), plain[1..len].into()))),
            _ => Err(Failure::passing(
                "its message does not belong to this connection: it was replayed or altered",
            )),
        }
    }

    /// Tells the other engine why the connection ends, if it still listens.
    pub fn say_goodbye(mut self, cause: &Failure) {
        let _ = self.queue(Kind::Goodbye, &Message::new(cause));
        self.framed.close();
    }
}
