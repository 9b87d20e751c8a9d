//! Takes a new socket to the point where each end knows who the other is.
//!
//! ```text
//! dialler ──▶ preamble, Noise message 1
//!         ◀── preamble, Noise message 2 with the listener's Hello
//!         ──▶ the dialler's Hello, as the first message of the channel
//! ```
//!
//! The Noise pattern is `NNpsk0`, with the dialler's preamble as its prologue. Anyone can replay
//! message 1, so the listener believes nothing before the dialler's `Hello`, which only the holder
//! of this connection's ephemeral key can make.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use snow::HandshakeState;
use zerocopy::IntoBytes;

use super::EngineId;
use super::channel::{Channel, Kind, Letter, TAG};
use super::error::Failure;
use super::framed::{Framed, LONGEST_FRAME, frame};
use super::key::Secret;
use super::preamble::{Preamble, Purpose};

const NOISE: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
/// An ephemeral public key and a tag.
const NOISE_OVERHEAD: usize = 32 + TAG;
const KEYS_DIFFER: &str =
    "its key is not this engine's; set network.key_file to the same key on both hosts";

/// Admits one data socket to one connection, once. It is issued over that connection's channel.
pub(super) type Ticket = [u8; 16];

/// Who an engine is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Hello {
    pub engine: EngineId,
    pub advertised: Option<String>,
    /// Equal for engines whose clients can meet over `shm`; absent where `shm` is not allowed.
    pub neighbourhood: Option<String>,
    /// How long a silence this engine bears.
    pub peer_timeout: Duration,
    /// From a dialler: its own number for the connection.
    pub serial: usize,
    /// From a dialler: whether that connection is open already, and this socket takes it over.
    pub resumes: bool,
}

/// What this engine brings to every handshake.
pub(super) struct Credentials {
    pub secret: Option<Secret>,
    pub hello: Hello,
}

impl Credentials {
    pub fn keyed(&self) -> bool {
        self.secret.is_some()
    }

    fn noise(&self, dial: &Preamble, dialling: bool) -> Result<Box<HandshakeState>, snow::Error> {
        let secret = self.secret.as_ref().map_or(&[0; 32], |secret| &secret.0);
        let builder = snow::Builder::new(NOISE.parse()?)
            .prologue(dial.as_bytes())?
            .psk(0, secret)?;
        Ok(Box::new(if dialling {
            builder.build_initiator()?
        } else {
            builder.build_responder()?
        }))
    }
}

impl From<snow::Error> for Failure {
    fn from(error: snow::Error) -> Self {
        match error {
            snow::Error::Decrypt => Self::lasting(KEYS_DIFFER),
            _ => Self::lasting(format!("the handshake is malformed ({error})")),
        }
    }
}

/// A socket, and what its handshake waits for.
pub(super) enum Handshake {
    /// A dialler waits for the listener's preamble.
    Answer(Framed, Box<HandshakeState>),
    /// A dialler waits for message 2.
    ListenersProof(Framed, Box<HandshakeState>),
    /// A listener waits for the dialler's preamble.
    Opening(Framed),
    /// A listener waits for message 1.
    DiallersProof(Framed, Box<HandshakeState>),
    /// A listener waits for the dialler's `Hello`.
    Hello(Box<Channel>),
    /// A listener waits for the ticket of a data socket.
    Ticket(Framed),
}

/// How far a handshake has come.
pub(super) enum Progress {
    Waiting(Handshake),
    /// A dialler has yet to send its `Hello`.
    Proved(Box<Channel>, Hello),
    Joining(Framed, Ticket),
}

impl Handshake {
    pub fn dial(mut framed: Framed, ours: &Credentials) -> Result<Self, Failure> {
        let preamble = Preamble::new(Purpose::Dial, ours.keyed());
        let mut noise = ours.noise(&preamble, true)?;
        framed.queue(preamble.as_bytes());
        framed.queue(&write_noise(&mut noise, &[])?);
        Ok(Self::Answer(framed, noise))
    }

    /// Goes as far as what has arrived allows.
    pub fn advance(self, ours: &Credentials) -> Result<Progress, Failure> {
        let waiting = |handshake| Ok(Progress::Waiting(handshake));
        match self {
            Self::Answer(mut framed, noise) => {
                framed.flush()?;
                let Some(preamble) = framed.receive_preamble()? else {
                    return waiting(Self::Answer(framed, noise));
                };
                check_answer(&preamble, ours)?;
                Self::ListenersProof(framed, noise).advance(ours)
            }
            Self::ListenersProof(mut framed, mut noise) => {
                let Some(message) = framed.receive(LONGEST_FRAME)? else {
                    return waiting(Self::ListenersProof(framed, noise));
                };
                let theirs = read_noise(&mut noise, &message)?.expect()?;
                let cipher = noise.into_transport_mode()?;
                Ok(Progress::Proved(
                    Box::new(Channel { framed, cipher }),
                    theirs,
                ))
            }
            Self::Opening(mut framed) => {
                let Some(preamble) = framed.receive_preamble()? else {
                    return waiting(Self::Opening(framed));
                };
                match preamble.check(ours.keyed()) {
                    Err(failure) => Err(refuse(framed, ours, failure)),
                    Ok(()) if preamble.is(Purpose::Join) => Self::Ticket(framed).advance(ours),
                    Ok(()) => {
                        Self::DiallersProof(framed, ours.noise(&preamble, false)?).advance(ours)
                    }
                }
            }
            Self::DiallersProof(mut framed, mut noise) => {
                let Some(message) = framed.receive(NOISE_OVERHEAD)? else {
                    return waiting(Self::DiallersProof(framed, noise));
                };
                if let Err(failure) = read_noise(&mut noise, &message) {
                    return Err(refuse(framed, ours, failure));
                }
                framed.queue(Preamble::new(Purpose::Answer, ours.keyed()).as_bytes());
                framed.queue(&write_noise(&mut noise, &Letter::new(&ours.hello).0)?);
                let cipher = noise.into_transport_mode()?;
                Self::Hello(Box::new(Channel { framed, cipher })).advance(ours)
            }
            Self::Hello(mut channel) => {
                channel.framed.flush()?;
                match channel.receive()? {
                    None => waiting(Self::Hello(channel)),
                    Some((Kind::Hello, theirs)) => Ok(Progress::Proved(channel, theirs.expect()?)),
                    Some(_) => Err(Failure::lasting("it did not say who it is")),
                }
            }
            Self::Ticket(mut framed) => match framed.receive(size_of::<Ticket>())? {
                None => waiting(Self::Ticket(framed)),
                Some(bytes) => match bytes.try_into() {
                    Ok(ticket) => Ok(Progress::Joining(framed, ticket)),
                    Err(_) => Err(Failure::lasting("its ticket is malformed")),
                },
            },
        }
    }
}

fn check_answer(preamble: &Preamble, ours: &Credentials) -> Result<(), Failure> {
    preamble.check(ours.keyed())?;
    if preamble.is(Purpose::Answer) {
        Ok(())
    } else if preamble.is(Purpose::Refuse) {
        Err(Failure::lasting(KEYS_DIFFER))
    } else {
        // A socket that dials a free port of its own host can be connected to itself.
        Err(Failure::passing("it only echoes what it is sent"))
    }
}

/// Lets the dialler work out why it is turned away.
fn refuse(mut framed: Framed, ours: &Credentials, failure: Failure) -> Failure {
    framed.queue(Preamble::new(Purpose::Refuse, ours.keyed()).as_bytes());
    framed.close();
    failure
}

fn write_noise(noise: &mut HandshakeState, payload: &[u8]) -> Result<Vec<u8>, Failure> {
    let mut message = vec![0; payload.len() + NOISE_OVERHEAD];
    let len = noise.write_message(payload, &mut message)?;
    Ok(frame(&message[..len]))
}

fn read_noise(noise: &mut HandshakeState, message: &[u8]) -> Result<Letter, Failure> {
    let mut payload = vec![0; message.len()];
    let len = noise.read_message(message, &mut payload)?;
    payload.truncate(len);
    Ok(Letter(payload))
}
