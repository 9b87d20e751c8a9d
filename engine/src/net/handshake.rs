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
//!
//! Each side is a future with no waker: the network thread polls it when its socket has an event.

use std::future::poll_fn;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use snow::HandshakeState;
use zerocopy::IntoBytes;

use super::EngineId;
use super::channel::{Channel, Kind, Message, TAG};
use super::error::Failure;
use super::framed::{Framed, LONGEST_FRAME, frame};
use super::key::Secret;
use super::owner::OTHER_USER;
use super::preamble::{Preamble, Purpose};
use super::statistics::Statistics;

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
    /// Its address, if it listens.
    pub published: Option<String>,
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
    pub engine: EngineId,
    pub host_id: String,
    pub runtime_folder: Option<PathBuf>,
    pub peer_timeout: Duration,
    /// Holds the published address, which can change.
    pub statistics: Arc<Statistics>,
}

impl Credentials {
    pub fn keyed(&self) -> bool {
        self.secret.is_some()
    }

    pub fn hello(&self) -> Hello {
        Hello {
            engine: self.engine,
            published: self.statistics.lock().published.clone(),
            neighbourhood: self.runtime_folder.as_deref().and_then(neighbourhood),
            peer_timeout: self.peer_timeout,
            serial: 0,
            resumes: false,
        }
    }

    fn noise<'a>(&'a self, dial: &'a Preamble) -> Result<snow::Builder<'a>, snow::Error> {
        let secret = self.secret.as_ref().map_or(&[0; 32], |secret| &secret.0);
        let builder = snow::Builder::new(NOISE.parse()?);
        builder.prologue(dial.as_bytes())?.psk(0, secret)
    }

    /// Whether this engine may talk to the sender of `preamble`.
    fn check(&self, preamble: &Preamble, framed: &Framed) -> Result<(), Failure> {
        preamble.check(self.keyed())?;
        if preamble.is(Purpose::Refuse) {
            let reason = if self.keyed() {
                KEYS_DIFFER
            } else {
                OTHER_USER
            };
            Err(Failure::lasting(reason))
        } else if self.keyed() || preamble.is(Purpose::Join) {
            Ok(())
        } else {
            framed.check_same_user()
        }
    }
}

/// Names a runtime folder so that only engines of one user, under one running kernel, that see the
/// very same folder agree, whatever it is called in their containers.
fn neighbourhood(folder: &Path) -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let folder = folder.metadata().ok()?;
    let user = rustix::process::geteuid().as_raw();
    let (device, inode) = (folder.dev(), folder.ino());
    Some(format!("{}/{user}/{device}/{inode}", boot.trim()))
}

impl From<snow::Error> for Failure {
    fn from(error: snow::Error) -> Self {
        match error {
            snow::Error::Decrypt => Self::lasting(KEYS_DIFFER),
            _ => Self::lasting(format!("the handshake is malformed ({error})")),
        }
    }
}

/// What a socket has turned out to be.
pub(super) enum Proved {
    /// A dialler has yet to send its `Hello`.
    Control(Box<Channel>, Hello),
    Data(Framed, Ticket),
}

async fn until<T>(mut read: impl FnMut() -> Result<Option<T>, Failure>) -> Result<T, Failure> {
    poll_fn(|_| read().transpose().map_or(Poll::Pending, Poll::Ready)).await
}

pub(super) async fn dial(mut framed: Framed, ours: Arc<Credentials>) -> Result<Proved, Failure> {
    let preamble = Preamble::new(Purpose::Dial, ours.keyed());
    let mut noise = ours.noise(&preamble)?.build_initiator()?;
    framed.queue(preamble.as_bytes());
    framed.queue(&write_noise(&mut noise, &[])?);
    let answer = until(|| framed.flush().and_then(|()| framed.receive_preamble())).await?;
    ours.check(&answer, &framed)?;
    if !answer.is(Purpose::Answer) {
        // A socket that dials a free port of its own host can be connected to itself.
        return Err(Failure::passing("it only echoes what it is sent"));
    }
    let proof = until(|| framed.receive(LONGEST_FRAME)).await?;
    let theirs = read_noise(&mut noise, &proof)?.expect()?;
    let cipher = noise.into_transport_mode()?;
    Ok(Proved::Control(
        Box::new(Channel { framed, cipher }),
        theirs,
    ))
}

/// Calls `on_step` whenever the dialler has completed a step.
pub(super) async fn accept(
    mut framed: Framed,
    ours: Arc<Credentials>,
    on_step: impl Fn(),
) -> Result<Proved, Failure> {
    // Lets the dialler work out why it is turned away.
    let refuse = |mut framed: Framed, failure: Failure| {
        if !failure.retry {
            framed.queue(Preamble::new(Purpose::Refuse, ours.keyed()).as_bytes());
        }
        framed.close();
        Err(failure)
    };
    let preamble = until(|| framed.receive_preamble()).await?;
    if let Err(failure) = ours.check(&preamble, &framed) {
        return refuse(framed, failure);
    }
    on_step();
    if preamble.is(Purpose::Join) {
        let ticket = until(|| framed.receive(size_of::<Ticket>())).await?;
        let malformed = |_| Failure::lasting("its ticket is malformed");
        return Ok(Proved::Data(framed, ticket.try_into().map_err(malformed)?));
    }

    let proof = until(|| framed.receive(NOISE_OVERHEAD)).await?;
    let mut noise = ours.noise(&preamble)?.build_responder()?;
    if let Err(failure) = read_noise(&mut noise, &proof) {
        return refuse(framed, failure);
    }
    on_step();
    framed.queue(Preamble::new(Purpose::Answer, ours.keyed()).as_bytes());
    framed.queue(&write_noise(
        &mut noise,
        Message::new(&ours.hello()).bytes(),
    )?);
    let cipher = noise.into_transport_mode()?;
    let mut channel = Box::new(Channel { framed, cipher });
    match until(|| channel.framed.flush().and_then(|()| channel.receive())).await {
        Ok((Kind::Hello, theirs)) => Ok(Proved::Control(channel, theirs.expect()?)),
        Ok(_) => Err(Failure::lasting("it did not say who it is")),
        Err(failure) if failure.io.is_none() => Err(Failure::lasting(failure.reason)),
        Err(failure) => Err(failure),
    }
}

fn write_noise(noise: &mut HandshakeState, payload: &[u8]) -> Result<Vec<u8>, Failure> {
    let mut message = vec![0; payload.len() + NOISE_OVERHEAD];
    let len = noise.write_message(payload, &mut message)?;
    Ok(frame(&message[..len]))
}

fn read_noise(noise: &mut HandshakeState, message: &[u8]) -> Result<Message, Failure> {
    let mut payload = vec![0; message.len()];
    let len = noise.read_message(message, &mut payload)?;
    Ok(payload[..len].into())
}
