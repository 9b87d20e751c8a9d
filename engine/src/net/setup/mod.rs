//! The second half of the handshake: choosing a transport and building a connection's paths.
//!
//! Opening queues and sockets blocks, so each new connection has a thread for it. The threads at
//! the two ends run the same steps, swap what they learn, and so take the same decisions.

mod exchange;
mod rails;
mod sockets;

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use corelane_config::{Config, Transport};
use corelane_drivers::protocol::{NewPath, PathId, RailPlan, Wires};
use corelane_drivers::rc::Nics;
use corelane_drivers::rdma;
use corelane_drivers::select::{Cuda, Offer, Selection, choose, select};
use corelane_drivers::topology::Location;
use serde::{Deserialize, Serialize};

use super::ConnectionId;
use super::error::{Failure, one_line};
use super::pairing::{Pair, core_pairs};
use super::switchboard::{Command, Mailbox};
use exchange::Exchange;
pub(super) use exchange::Feed;

const MOST_CORES: usize = 256;
/// How long a look at the NICs serves new connections. Links come and go, but a crowd that dials
/// at once should not query every device each.
const SELECTION_LIFE: Duration = Duration::from_secs(1);

/// What the set-ups of one engine share.
pub(super) struct Workshop {
    pub config: Config,
    pub cores: Vec<Location>,
    nics: Nics,
    selection: Mutex<Option<(Instant, Selection)>>,
    paths_made: AtomicU64,
}

impl Workshop {
    pub fn new(config: Config, cores: Vec<Location>) -> Self {
        Self {
            nics: Nics::new(&config),
            config,
            cores,
            selection: Mutex::default(),
            paths_made: AtomicU64::default(),
        }
    }

    fn selection(&self) -> Selection {
        let mut cached = (self.selection.lock()).unwrap_or_else(PoisonError::into_inner);
        cached.take_if(|(made, _)| made.elapsed() > SELECTION_LIFE);
        let (_, selection) = cached.get_or_insert_with(|| {
            let selection = select(&self.config, &rdma::ports(), Cuda::PerClient);
            (Instant::now(), selection)
        });
        selection.clone()
    }
}

/// What the first half of the handshake found out.
pub(super) struct Meeting {
    pub connection: ConnectionId,
    /// What the other engine is called in logs.
    pub name: String,
    /// Whether this engine has the lower id.
    pub leads: bool,
    /// Where the other engine listens, if this one dialled.
    pub dialled: Option<SocketAddr>,
    pub keyed: bool,
}

impl Meeting {
    /// This engine's place in a [`Pair`].
    fn end(&self) -> usize {
        usize::from(!self.leads)
    }

    /// Puts two things in the order of a [`Pair`].
    fn order<T>(&self, ours: T, theirs: T) -> [T; 2] {
        if self.leads {
            [ours, theirs]
        } else {
            [theirs, ours]
        }
    }
}

/// A connection's paths, which both ends are ready to use.
pub(super) struct Built {
    pub transport: Transport,
    pub rails: Vec<String>,
    /// The first of them are those of cores 0, 1, 2 and so on.
    pub paths: Vec<BuiltPath>,
}

pub(super) struct BuiltPath {
    pub core: usize,
    pub id: PathId,
    pub parts: NewPath,
}

/// What one transport made: the wires and rails of each path, and the rails' names.
struct Links {
    paths: Vec<(Wires, Vec<RailPlan>)>,
    rails: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Profile {
    offer: Offer,
    cores: usize,
}

/// Starts a set-up, which ends by posting [`Command::Built`].
pub(super) fn start(
    workshop: Arc<Workshop>,
    meeting: Meeting,
    mailbox: &Mailbox,
) -> io::Result<(Feed, JoinHandle<()>)> {
    let patience = workshop.config.network.handshake_timeout;
    let (exchange, feed) = Exchange::new(meeting.connection, mailbox.clone(), patience);
    let thread = thread::Builder::new().name("corelane-setup".into());
    let thread = thread.spawn(move || {
        let set_up = SetUp {
            workshop: &workshop,
            meeting: &meeting,
            exchange: &exchange,
        };
        let built = Command::Built(meeting.connection, set_up.run());
        exchange.mailbox.post(built);
    })?;
    Ok((feed, thread))
}

#[derive(Clone, Copy)]
struct SetUp<'a> {
    workshop: &'a Workshop,
    meeting: &'a Meeting,
    exchange: &'a Exchange,
}

impl SetUp<'_> {
    fn run(self) -> Result<Built, Failure> {
        let selection = self.workshop.selection();
        let ours = Profile {
            offer: selection.offer(),
            cores: self.workshop.cores.len(),
        };
        let theirs = self.exchange.swap(&ours)?;
        if !(1..=MOST_CORES).contains(&theirs.cores) {
            return Err(Failure::lasting(format!(
                "it claims {} cores",
                theirs.cores
            )));
        }
        let cores = core_pairs(self.meeting.order(ours.cores, theirs.cores));
        let choices = choose(&ours.offer, &theirs.offer, false)
            .map_err(|nothing| self.fail_together(Failure::lasting(nothing)))?;

        let mut setback = None;
        for choice in choices {
            let links = if choice.is_rc() {
                self.rc_links(selection.verdict(choice.local), &cores)?
            } else {
                Ok(self.tcp_links(cores.len())?)
            };
            match links {
                Err(reason) => setback = Some(one_line(&reason)),
                Ok(links) => {
                    if !choice.is_rc() {
                        self.note_fallback(&selection, &theirs.offer, setback);
                    }
                    return Ok(self.assemble(choice.local, links, &cores));
                }
            }
        }
        Err(self.fail_together(Failure::lasting(format!(
            "RDMA between the engines does not work, and they do not both allow tcp: {}",
            setback.unwrap_or_default()
        ))))
    }

    /// For a failure that both ends come to. Each records its own account before either hangs up.
    fn fail_together(self, failure: Failure) -> Failure {
        let doomed = Command::Doomed(self.meeting.connection, failure.clone());
        self.exchange.mailbox.post(doomed);
        let _ = self.exchange.swap(&());
        failure
    }

    fn note_fallback(self, selection: &Selection, theirs: &Offer, setback: Option<String>) {
        if let Some(notice) = selection.tcp_fallback_notice(theirs) {
            let detail = setback.map(|why| format!(" ({why})")).unwrap_or_default();
            tracing::warn!("towards {}, {notice}{detail}", self.meeting.name);
        }
    }

    fn assemble(self, transport: Transport, links: Links, cores: &[Pair]) -> Built {
        let path = |((wires, rails), cores): (_, &Pair)| {
            let id = PathId(self.workshop.paths_made.fetch_add(1, Ordering::Relaxed));
            let (mailbox, connection) = (self.exchange.mailbox.clone(), self.meeting.connection);
            let on_end = move |end| mailbox.post(Command::Broke(connection, Failure::passing(end)));
            BuiltPath {
                core: cores[self.meeting.end()],
                id,
                parts: NewPath::new(id, wires, rails, on_end),
            }
        };
        Built {
            transport,
            rails: links.rails,
            paths: links.paths.into_iter().zip(cores).map(path).collect(),
        }
    }
}
