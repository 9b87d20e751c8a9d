//! The network's control plane: it listens, dials on first use, authenticates, chooses a transport,
//! builds paths and hands them to the polling cores. It then carries messages between the two
//! control threads, replaces links that fail, and notices when the other engine is gone.
//!
//! One thread, the connection manager, owns every control socket and never blocks. Whatever can
//! block, which is name resolution, listing interfaces and the set-up of paths, has another.

#![forbid(unsafe_code)]

mod address;
mod channel;
mod connections;
mod error;
mod event;
mod framed;
mod handshake;
mod health;
mod key;
mod listener;
mod owner;
mod preamble;
mod publish;
mod setup;
mod statistics;
mod survey;

use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use corelane_config::{Config, Transport};
use corelane_drivers::protocol::NewPath;
use corelane_drivers::topology::Location;
use serde::Serialize;

pub(crate) use address::endpoints;
pub use channel::Message;
pub use error::Error;
pub use event::{ConnectionId, EngineId, Event, Remote};
pub use health::Health;
pub use key::generate_key;
pub(crate) use listener::listen_openly;
pub(crate) use publish::find_defect;
pub use statistics::{ConnectionReport, Counters, PathReport, Snapshot};
pub use survey::{Survey, survey};

use connections::{Command, CommandSender, ConnectionManager};
use handshake::Credentials;
use key::Secret;
use publish::Publisher;
use setup::Resources;
use statistics::Statistics;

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
    port: Option<u16>,
    commands: CommandSender,
    statistics: Arc<Statistics>,
    thread: Option<JoinHandle<()>>,
    /// Dropping it ends the thread that follows the host's addresses.
    _following: mpsc::Sender<()>,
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
        let (keyed, host_id) = (secret.is_some(), address::this_host_id());
        let statistics = Arc::<Statistics>::default();
        let shm = config.select.transports.allows(Transport::Shm);
        let credentials = Credentials {
            secret,
            engine: identity.id,
            host_id: host_id.clone(),
            runtime_folder: identity.runtime_folder.filter(|_| shm),
            peer_timeout: network.peer_timeout,
            statistics: Arc::clone(&statistics),
        };
        let resources = Resources::new(config.clone(), identity.cores);
        let (mut manager, commands) =
            ConnectionManager::new(credentials, resources, install, report)?;
        let (following, stop) = mpsc::channel();
        let spawn = |name: &str| thread::Builder::new().name(name.into());
        let mut port = None;
        if let Some(listen) = &network.listen {
            let (socket, bound) = listener::listen_for_engines(listen, keyed)?;
            manager.listen(socket)?;
            port = Some(bound.port());
            let publisher = Publisher::new(network, listen, bound, &host_id);
            statistics.lock().published = Some(publisher.address());
            if publisher.can_change() {
                let commands = commands.clone();
                spawn("corelane-addrs").spawn(move || publisher.follow(&commands, &stop))?;
            }
        }
        Ok(Self {
            advertised: statistics.snapshot().listening,
            port,
            thread: Some(spawn("corelane-net").spawn(|| manager.run())?),
            commands,
            statistics,
            _following: following,
        })
    }

    /// The likeliest `host:port` at which other engines reach this one, as of its start.
    pub fn advertised(&self) -> Option<&str> {
        self.advertised.as_deref()
    }

    /// The port that it listens on.
    pub fn port(&self) -> Option<u16> {
        self.port
    }

    /// What follows the `@` in the addresses of this engine's clients, if it listens. A change is
    /// reported as [`Event::Published`].
    pub fn published(&self) -> Option<String> {
        self.statistics.lock().published.clone()
    }

    /// Dials `host:port` or a published address, and connects unless that engine is connected.
    /// The answer is
    /// [`Event::Reached`], [`Event::SameHost`] or [`Event::Unreachable`]; overlapping calls for one
    /// address share it.
    pub fn reach(&self, address: &str) {
        self.commands.post(Command::Reach(address.into()));
    }

    /// Sends `message`, at most 60 KiB as JSON, to the other engine's control thread. Messages
    /// arrive once and in order, until the connection is [`Event::Lost`].
    pub fn tell(&self, connection: ConnectionId, message: &impl Serialize) {
        self.commands
            .post(Command::Tell(connection, Message::new(message)));
    }

    /// Has links that fail from now on left alone, since the engine is about to close them itself.
    pub fn stop_repairs(&self) {
        self.commands.post(Command::StopRepairs);
    }

    /// An open connection's transport and rails as they are now, without its paths.
    pub(crate) fn connection(&self, connection: ConnectionId) -> Option<ConnectionReport> {
        self.statistics.connection(connection)
    }

    /// The connections and counters as they are now.
    pub fn snapshot(&self) -> Snapshot {
        self.statistics.snapshot()
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        self.commands.post(Command::Stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
