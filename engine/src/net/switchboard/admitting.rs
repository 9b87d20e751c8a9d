//! Incoming sockets: accepting them within bounds, and turning them away.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Interest, Registry, Token};

use super::{LISTENER, Origin, Stranger, Switchboard};
use crate::net::ConnectionId;
use crate::net::framed::Framed;
use crate::net::handshake::{Handshake, Ticket};
use crate::net::setup::Round;

/// The most incoming handshakes in progress. More wait in the kernel's backlog.
const MOST_PENDING: usize = 256;
/// How long a handshake may take over one step before a newer one can push it out.
const GRACE: Duration = Duration::from_secs(1);
/// The pause before accepting again when there is no room, or no descriptor.
const PAUSE: Duration = Duration::from_millis(50);
/// The log gets at most this many lines about incoming sockets in each `LOG_WINDOW`.
const MOST_LINES: u32 = 20;
const LOG_WINDOW: Duration = Duration::from_secs(10);

pub(super) struct Door {
    listener: Option<TcpListener>,
    /// When each incoming handshake began to wait for its next step.
    pending: BTreeMap<ConnectionId, Instant>,
    /// For each data socket that is expected, its round and its number there.
    tickets: HashMap<Ticket, (Round, usize)>,
    paused_until: Option<Instant>,
    log_window: (Instant, u32),
}

impl Door {
    pub fn new(listener: Option<std::net::TcpListener>, registry: &Registry) -> io::Result<Self> {
        let mut listener = listener.map(TcpListener::from_std);
        if let Some(listener) = &mut listener {
            registry.register(listener, LISTENER, Interest::READABLE)?;
        }
        Ok(Self {
            listener,
            pending: BTreeMap::new(),
            tickets: HashMap::new(),
            paused_until: None,
            log_window: (Instant::now(), 0),
        })
    }

    /// Notes that a handshake is no longer in progress.
    pub fn forget(&mut self, id: ConnectionId) {
        self.pending.remove(&id);
    }

    pub fn note_step(&mut self, id: ConnectionId) {
        (self.pending.entry(id)).and_modify(|since| *since = Instant::now());
    }

    /// If there is no room: the handshake that has waited longest for a step, and since when.
    fn slowest(&self) -> Option<(ConnectionId, Instant)> {
        if self.pending.len() < MOST_PENDING {
            return None;
        }
        let pending = self.pending.iter().map(|(&id, &since)| (id, since));
        pending.min_by_key(|&(_, since)| since)
    }

    pub fn revoke_tickets(&mut self, id: ConnectionId) {
        self.tickets.retain(|_, (owner, _)| owner.connection != id);
    }

    fn warn(&mut self, line: impl Display) {
        let (opened, lines) = &mut self.log_window;
        if opened.elapsed() > LOG_WINDOW {
            (*opened, *lines) = (Instant::now(), 0);
        }
        *lines = lines.saturating_add(1);
        if *lines < MOST_LINES {
            tracing::warn!("{line}");
        } else if *lines == MOST_LINES {
            tracing::warn!("{line} (further refusals are only counted for a few seconds)");
        }
    }
}

impl Switchboard {
    pub(super) fn accept(&mut self) {
        for _ in 0..MOST_PENDING {
            let slowest = self.door.slowest();
            if let Some((id, since)) = slowest {
                if since.elapsed() < GRACE {
                    break;
                }
                // Its next step may lie unread, and this engine's delay must not count against it.
                self.serve(Token(id.0));
                if self.door.slowest() != slowest {
                    continue;
                }
            }
            let Some(listener) = &self.door.listener else {
                return;
            };
            let accepted = listener.accept().and_then(|(socket, at)| {
                if let Some((id, _)) = slowest {
                    self.push_out(id);
                }
                self.greet(socket, at)
            });
            match accepted {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.door.warn(format_args!(
                        "cannot accept a connection: {error}; if descriptors have run out, raise \
                         \"ulimit -n\" or LimitNOFILE"
                    ));
                    break;
                }
            }
        }
        self.door.paused_until = Some(self.alarm.set(Instant::now() + PAUSE));
    }

    fn greet(&mut self, socket: mio::net::TcpStream, at: SocketAddr) -> io::Result<()> {
        let (id, now) = (self.new_id(), Instant::now());
        let framed = Framed::new(socket, self.poll.registry(), Token(id.0))?;
        let stranger = Stranger {
            handshake: Handshake::Opening(framed),
            at: SocketAddr::new(at.ip().to_canonical(), at.port()),
            origin: Origin::Accepted,
            deadline: self.alarm.set(now + self.handshake_timeout),
        };
        self.strangers.insert(id, stranger);
        self.door.pending.insert(id, now);
        Ok(())
    }

    fn push_out(&mut self, id: ConnectionId) {
        self.door.forget(id);
        if let Some(stranger) = self.strangers.remove(&id) {
            let reason = format!("it is the slowest of {MOST_PENDING} handshakes, and more wait");
            self.refuse(stranger.at, &reason);
        }
    }

    pub(super) fn sweep_door(&mut self, now: Instant) {
        let resume = |until: &mut Instant| self.alarm.passed(*until, now);
        if self.door.paused_until.take_if(resume).is_some() {
            self.accept();
        }
    }

    pub(super) fn expect_sockets(&mut self, round: Round, first: usize, tickets: Vec<Ticket>) {
        if self.feed(round).is_some() {
            let numbered = tickets
                .into_iter()
                .zip((first..).map(|number| (round, number)));
            self.door.tickets.extend(numbered);
        }
    }

    pub(super) fn admit_socket(&mut self, framed: Framed, ticket: Ticket, at: SocketAddr) {
        let Some((round, number)) = self.door.tickets.remove(&ticket) else {
            return self.refuse(at, "its data socket's ticket is unknown or has been used");
        };
        match framed.into_socket(self.poll.registry()) {
            Ok(socket) => drop(
                self.feed(round)
                    .map(|feed| feed.sockets.send((number, socket))),
            ),
            Err(error) => self.conclude(round, Err(error.into())),
        }
    }

    pub(super) fn refuse(&mut self, who: impl Display, reason: &str) {
        self.door.warn(format_args!("refused {who}: {reason}"));
        self.ledger.pages().counters.refused += 1;
    }
}
