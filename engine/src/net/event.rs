//! What the network thread reports to the control thread.

use std::hash::{BuildHasher, RandomState};
use std::{fmt, process, time::SystemTime};

use corelane_config::Transport;
use corelane_drivers::protocol::PathId;
use serde::{Deserialize, Serialize};

use super::Message;

/// One run of one engine. It is no secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EngineId(pub u64);

impl EngineId {
    /// An id for an engine that is starting.
    pub fn random() -> Self {
        // A forked child inherits the hasher's keys, so the process and the time go in too.
        Self(RandomState::new().hash_one((process::id(), SystemTime::now())))
    }
}

impl fmt::Display for EngineId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// One connection to another engine. Ids are not reused, so nothing meant for a lost connection can
/// reach a later one to the same engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(super) usize);

/// A connected engine.
#[derive(Clone, Debug)]
pub struct Remote {
    /// The connection to it.
    pub connection: ConnectionId,
    /// Its id.
    pub engine: EngineId,
    /// The transport that this end uses.
    pub transport: Transport,
    /// Addresses that are known to lead to it, starting with the one that it publishes.
    pub addresses: Vec<String>,
    /// For each local core, the path on which that core sends to it.
    pub paths: Vec<PathId>,
}

/// News from the network thread.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Event {
    /// A connection is ready, whichever end dialled, and its paths have been handed to the cores.
    /// It is the first event about that connection.
    Connected(Remote),
    /// This engine has a new address.
    Published(String),
    /// `address` is the engine behind `connection`.
    Reached {
        address: String,
        connection: ConnectionId,
    },
    /// `address` is this very engine, or one whose clients this engine's can meet over `shm`.
    SameHost { address: String, engine: EngineId },
    /// `address` cannot be used. `retry` says whether that may change with no change of settings.
    Unreachable {
        address: String,
        reason: String,
        retry: bool,
    },
    /// The other engine's control thread sent `message`.
    Told {
        connection: ConnectionId,
        message: Message,
    },
    /// The connection's paths have been given new links, on `transport`. Their work carries on.
    Moved {
        connection: ConnectionId,
        transport: Transport,
    },
    /// The connection is over, and each of `paths` must be closed on the core given with it.
    Lost {
        connection: ConnectionId,
        cause: String,
        paths: Vec<(usize, PathId)>,
    },
}
