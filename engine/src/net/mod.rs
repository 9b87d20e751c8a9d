//! The network's control plane: it listens, dials on first use, authenticates, chooses a transport,
//! builds paths and hands them to the polling cores. It then carries letters between the two
//! control threads, replaces links that fail, and notices when the other engine is gone.
//!
//! One thread, the switchboard, owns every control connection and never blocks. Whatever can
//! block, which is name resolution and the set-up of paths, gets a short-lived thread of its own.

#![forbid(unsafe_code)]

mod backlog;
mod channel;
mod error;
mod event;
mod framed;
mod handshake;
mod key;
mod ledger;
mod listener;
mod pairing;
mod preamble;
mod setup;
mod survey;
mod switchboard;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use corelane_config::{Config, Transport};
use corelane_drivers::protocol::NewPath;
use corelane_drivers::topology::Location;
use serde::Serialize;

pub use channel::Letter;
pub use error::Error;
pub use event::{ConnectionId, EngineId, Event, Remote};
pub use key::generate_key;
pub use ledger::{ConnectionReport, Counters, PathReport, Snapshot};
pub(crate) use listener::listen_openly;
pub use survey::{Survey, survey};

use handshake::{Credentials, Hello};
use key::Secret;
use ledger::Ledger;
use listener::Listener;
use setup::Workshop;
use switchboard::{Command, Mailbox, Outlets, Switchboard};

/// What the network side needs to know about its engine.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The engine's id.
    pub id: EngineId,
    /// The folder through which one user's engines on this host find each other.
    pub runtime_folder: Option<PathBuf>,
    /// Where each polling core is; there is at least one.
    pub cores: Vec<Location>,
}

/// The running network side of an engine. Dropping it closes every connection.
pub struct Net {
    advertised: Option<String>,
    mailbox: Mailbox,
    ledger: Arc<Ledger>,
    thread: Option<JoinHandle<()>>,
}

impl Net {
    /// Binds `network.listen`, if it is set. No NIC is opened and no peer contacted.
    ///
    /// `install` hands a path, or later new links for it, to the core with the given index. It and
    /// `report` are called on the network thread, and must not block.
    pub fn start(
        config: &Config,
        identity: Identity,
        install: impl FnMut(usize, NewPath) + Send + 'static,
        report: impl FnMut(Event) + Send + 'static,
    ) -> Result<Self, Error> {
        let network = &config.network;
        let secret = network.key_file.as_deref().map(Secret::read).transpose()?;
        let bind = |listen| Listener::bind(listen, network.advertise.as_ref(), secret.is_some());
        let listener = network.listen.as_ref().map(bind).transpose()?;
        let advertised = listener.as_ref().map(|bound| {
            match (bound.advertised.rsplit_once(':'), network.advertise_port) {
                (Some((host, _)), Some(port)) => format!("{host}:{port}"),
                _ => bound.advertised.clone(),
            }
        });
        let shm = config.select.transports.allows(Transport::Shm);
        let folder = identity.runtime_folder.as_deref().filter(|_| shm);
        let hello = Hello {
            engine: identity.id,
            advertised: advertised.clone(),
            neighbourhood: folder.and_then(neighbourhood),
            peer_timeout: network.peer_timeout,
            serial: 0,
            resumes: false,
        };
        let switchboard = Switchboard::new(
            Credentials { secret, hello },
            listener.map(|bound| bound.socket),
            Workshop::new(config.clone(), identity.cores),
            Outlets {
                install: Box::new(install),
                report: Box::new(report),
            },
        )?;
        let (mailbox, ledger) = (switchboard.mailbox(), switchboard.ledger());
        let thread = thread::Builder::new()
            .name("corelane-net".into())
            .spawn(|| switchboard.run())?;
        Ok(Self {
            advertised,
            mailbox,
            ledger,
            thread: Some(thread),
        })
    }

    /// The `host:port` at which other engines reach this one, if it listens.
    pub fn advertised(&self) -> Option<&str> {
        self.advertised.as_deref()
    }

    /// Connects to the engine at `host:port`, unless that has been done. The answer is
    /// [`Event::Reached`], [`Event::SameHost`] or [`Event::Unreachable`]; overlapping calls for one
    /// address share it.
    pub fn reach(&self, address: &str) {
        self.mailbox.post(Command::Reach(address.into()));
    }

    /// Sends `message`, at most 60 KiB as JSON, to the other engine's control thread. Messages
    /// arrive once and in order, until the connection is [`Event::Lost`].
    pub fn tell(&self, connection: ConnectionId, message: &impl Serialize) {
        self.mailbox
            .post(Command::Tell(connection, Letter::new(message)));
    }

    /// Has links that fail from now on left alone, since the engine is about to close them itself.
    pub fn stop_repairs(&self) {
        self.mailbox.post(Command::StopRepairs);
    }

    /// An open connection's transport and rails as they are now, without its paths.
    pub(crate) fn connection(&self, connection: ConnectionId) -> Option<ConnectionReport> {
        self.ledger.connection(connection)
    }

    /// The connections and counters as they are now.
    pub fn snapshot(&self) -> Snapshot {
        self.ledger.snapshot(self.advertised.clone())
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        self.mailbox.post(Command::Stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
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
