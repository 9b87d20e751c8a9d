//! Incoming sockets: accepting them within bounds, and giving each to its connection.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use corelane::abi::fork::{CloseOnFork, NoFork};
use mio::Interest;
use mio::net::TcpListener;

use super::connection::Connection;
use super::{ConnectionManager, LISTENER, Origin};
use crate::net::channel::Channel;
use crate::net::error::Failure;
use crate::net::framed::Framed;
use crate::net::handshake::{Hello, Ticket};
use crate::net::setup::Round;

/// The most incoming handshakes in progress. More wait in the kernel's backlog.
const MOST_PENDING: usize = 256;
/// How long a handshake may take over one step before a newer one can push it out.
const GRACE: Duration = Duration::from_secs(1);
/// The pause before accepting again when there is no room, or no descriptor.
const PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Acceptor {
    listener: Option<CloseOnFork<TcpListener>>,
    /// When each incoming handshake began to wait for its next step.
    pub pending: BTreeMap<usize, Instant>,
    /// For each data socket that is expected, its round, its number there, and when it was announced.
    tickets: HashMap<Ticket, (Round, usize, Instant)>,
    paused_until: Option<Instant>,
}

impl Acceptor {
    /// If there is no room: the handshake that has waited longest for a step, and since when.
    fn slowest(&self) -> Option<(usize, Instant)> {
        let pending = self.pending.iter().map(|(&id, &since)| (id, since));
        let is_full = self.pending.len() >= MOST_PENDING;
        is_full.then(|| pending.min_by_key(|&(_, since)| since))?
    }
}

impl ConnectionManager {
    pub fn listen(&mut self, socket: CloseOnFork<std::net::TcpListener>) -> io::Result<()> {
        let mut listener = socket.map(TcpListener::from_std);
        (self.context.poll.registry()).register(&mut *listener, LISTENER, Interest::READABLE)?;
        self.acceptor.listener = Some(listener);
        Ok(())
    }

    pub(super) fn accept(&mut self) {
        for _ in 0..MOST_PENDING {
            let slowest = self.acceptor.slowest();
            if let Some((id, since)) = slowest {
                if self.context.clock.now - since < GRACE {
                    break;
                }
                // Its next step may lie unread, and this engine's delay must not count against it.
                self.advance(id);
                if self.acceptor.slowest() != slowest {
                    continue;
                }
            }
            match self.accept_one(slowest.map(|(id, _)| id)) {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.context.warn(format_args!(
                        "cannot accept a connection: {error}; if descriptors have run out, raise \
                         \"ulimit -n\" or LimitNOFILE"
                    ));
                    break;
                }
            }
        }
        self.acceptor.paused_until = Some(self.context.clock.after(PAUSE));
    }

    fn accept_one(&mut self, in_place_of: Option<usize>) -> io::Result<()> {
        let listener = (self.acceptor.listener.as_ref()).ok_or(io::ErrorKind::WouldBlock)?;
        let guard = NoFork::begin();
        let (socket, at) = listener.accept().map(|(socket, at)| (socket.into(), at))?;
        drop(guard);
        if let Some((id, slowest)) =
            in_place_of.and_then(|id| self.context.handshakes.remove_entry(&id))
        {
            let reason = format!("it is the slowest of {MOST_PENDING} handshakes, and more wait");
            self.finish(id, slowest, Err(Failure::passing(reason)));
        }
        let at = SocketAddr::new(at.ip().to_canonical(), at.port());
        let id = self.context.greet(socket, at, Origin::Accepted)?;
        self.acceptor.pending.insert(id, self.context.clock.now);
        Ok(())
    }

    pub(super) fn resume_accepting(&mut self) {
        let is_over = |until: &mut Instant| self.context.clock.passed(*until);
        if self.acceptor.paused_until.take_if(is_over).is_some() {
            self.accept();
        }
    }

    pub(super) fn accept_redial(&mut self, channel: Channel, theirs: &Hello, at: SocketAddr) {
        let is_meant = |(_, it): &(_, &Connection)| {
            it.is_open() && it.endpoints.is_empty() && it.theirs.serial == theirs.serial
        };
        let meant = self.connections_to(theirs.engine).find(is_meant);
        match meant.map(|(id, _)| id) {
            Some(id) => self.drive(id, |it, context| it.resume(channel, at, context)),
            None => channel.say_goodbye(&Failure::passing("the connection was given up")),
        }
    }

    /// Also forgets old tickets. Those of a round that has just ended stay, as their sockets may still
    /// come, and are no cause for a warning.
    pub(super) fn expect_sockets(&mut self, round: Round, first: usize, new: Vec<Ticket>) {
        let (now, patience) = (self.context.clock.now, self.context.handshake_timeout());
        let mut tickets = std::mem::take(&mut self.acceptor.tickets);
        tickets.extend(
            new.into_iter()
                .zip((first..).map(|number| (round, number, now))),
        );
        tickets.retain(|_, (round, _, since)| now - *since < patience || self.is_running(*round));
        self.acceptor.tickets = tickets;
    }

    pub(super) fn admit_socket(&mut self, framed: Framed, ticket: Ticket, at: SocketAddr) {
        let Some((round, number, _)) = self.acceptor.tickets.remove(&ticket) else {
            let reason = "its data socket's ticket is unknown or has been used";
            return self.context.refuse(at, reason);
        };
        // If it cannot be handed over, the round stalls and is repeated.
        let connection = self.connections.get(&round.connection);
        if let Some(feed) = connection.and_then(|it| it.feed(round.number))
            && let Ok(socket) = framed.into_socket(self.context.poll.registry())
        {
            let _ = feed.sockets.send((number, socket));
        }
    }
}
