//! Connections whose other end has proved the key: their messages, their heartbeats and their end.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use corelane_drivers::protocol::PathId;
use mio::Token;

use super::{SWEEP_GAP, Switchboard};
use crate::net::channel::{Channel, Kind, Letter};
use crate::net::error::{Failure, one_line};
use crate::net::handshake::Hello;
use crate::net::listener::is_loopback;
use crate::net::setup::Feed;
use crate::net::{ConnectionId, Event};

/// How many messages are read from one connection before the others get a turn.
const BURST: usize = 64;

pub(super) struct Connection {
    pub channel: Channel,
    pub theirs: Hello,
    pub at: SocketAddr,
    pub dialled: bool,
    pub stage: Stage,
    /// Why it will end, where that is known beforehand.
    pub doom: Option<Failure>,
    pub last_heard: Instant,
    pub last_heartbeat: Instant,
}

pub(super) enum Stage {
    /// It is not yet known whether this is the connection to keep.
    Undecided,
    /// A thread builds the paths. Letters from a peer that finishes first wait here.
    SettingUp(Feed, Vec<Letter>),
    /// These paths are on these cores.
    Open(Vec<(usize, PathId)>),
}

impl Connection {
    /// What the other engine is called in logs and statistics.
    pub fn name(&self) -> String {
        let advertised = self.theirs.advertised.as_deref();
        advertised.map_or_else(|| self.at.to_string(), one_line)
    }

    /// The other engine's published address, if dialling it from here would lead to that engine.
    pub fn dialable(&self) -> Option<String> {
        let address = self.theirs.advertised.clone()?;
        let local = address.starts_with("localhost:")
            || address
                .parse()
                .is_ok_and(|a: SocketAddr| is_loopback(a.ip()));
        (!local || is_loopback(self.at.ip())).then_some(address)
    }
}

impl Switchboard {
    pub(super) fn tell(&mut self, id: ConnectionId, letter: &Letter) {
        if self.connections.contains_key(&id) {
            self.ledger.pages().counters.control_exchanges += 1;
            self.send(id, Kind::Letter, letter);
        }
    }

    pub(super) fn told(&mut self, connection: ConnectionId, message: Letter) {
        self.ledger.pages().counters.control_exchanges += 1;
        self.report(Event::Told {
            connection,
            message,
        });
    }

    pub(super) fn swap(&mut self, id: ConnectionId, letter: &Letter) {
        self.send(id, Kind::SetUp, letter);
    }

    pub(super) fn send(&mut self, id: ConnectionId, kind: Kind, letter: &Letter) {
        if let Some(connection) = self.connections.get_mut(&id) {
            match connection.channel.queue(kind, letter) {
                Ok(()) => drop(self.unflushed.insert(id)),
                Err(failure) => self.give_up(id, failure),
            }
        }
    }

    pub(super) fn flush_connections(&mut self) {
        while let Some(&id) = self.unflushed.iter().next() {
            self.unflushed.remove(&id);
            if let Some(connection) = self.connections.get_mut(&id)
                && let Err(failure) = connection.channel.framed.flush()
            {
                // A goodbye that is waiting to be read knows the cause better.
                self.read(id);
                self.end(id, failure);
            }
        }
    }

    /// Handles what has arrived on a connection, and has what is unsent tried again.
    pub(super) fn read(&mut self, id: ConnectionId) {
        for _ in 0..BURST {
            let Some(connection) = self.connections.get_mut(&id) else {
                return;
            };
            self.unflushed.insert(id);
            let handled = match connection.channel.receive() {
                Ok(None) => return,
                Ok(Some((kind, letter))) => self.handle(id, kind, letter),
                Err(failure) => Err(failure),
            };
            if let Err(failure) = handled {
                return self.give_up(id, failure);
            }
        }
        if let Some(connection) = self.connections.get_mut(&id)
            && let Err(error) =
                (connection.channel.framed).remind(self.poll.registry(), Token(id.0))
        {
            self.give_up(id, error.into());
        }
    }

    fn handle(&mut self, id: ConnectionId, kind: Kind, letter: Letter) -> Result<(), Failure> {
        let Some(connection) = self.connections.get_mut(&id) else {
            return Ok(());
        };
        connection.last_heard = Instant::now();
        match (kind, &mut connection.stage) {
            (Kind::Heartbeat, _) => {}
            (Kind::Keep, Stage::Undecided) => self.decide(id, letter.expect()?),
            (Kind::SetUp, Stage::SettingUp(feed, _)) => drop(feed.letters.send(letter)),
            (Kind::Letter, Stage::SettingUp(_, early)) => early.push(letter),
            (Kind::Letter, Stage::Open(_)) => self.told(id, letter),
            (Kind::Goodbye, _) => {
                let Failure { reason, retry } = letter.expect()?;
                let reason = one_line(&format!("it says: {reason}"));
                self.end(id, Failure { reason, retry });
            }
            _ => return Err(Failure::lasting(format!("it sent {kind:?} out of turn"))),
        }
        Ok(())
    }

    pub(super) fn sweep_connections(&mut self, now: Instant) {
        let ours = self.credentials.hello.clone();
        for id in self.connections.keys().copied().collect::<Vec<_>>() {
            let overdue =
                |connection: &Connection| connection.last_heard + ours.peer_timeout <= now;
            // It may be this thread that was held up, with the heartbeats waiting unread.
            if self.connections.get(&id).is_some_and(overdue) {
                self.read(id);
            }
            let Some(connection) = self.connections.get_mut(&id) else {
                continue;
            };
            if (self.alarm).passed(connection.last_heard + ours.peer_timeout, now) {
                let limit = corelane_config::format_duration(ours.peer_timeout);
                let reason = format!("no sign of life for {limit} (network.peer_timeout)");
                self.give_up(id, Failure::passing(reason));
                continue;
            }
            // Sending early lets all connections fall into step and share their wake-ups.
            let gap = heartbeat_gap(&ours, &connection.theirs);
            let due = connection.last_heartbeat + gap / 2 <= now;
            if due {
                connection.last_heartbeat = now;
            }
            self.alarm.set(connection.last_heartbeat + gap);
            if due {
                self.send(id, Kind::Heartbeat, &Letter(Vec::new()));
            }
        }
    }

    /// Ends a connection, and tells the other engine why if it still listens.
    pub(super) fn give_up(&mut self, id: ConnectionId, failure: Failure) {
        if let Some(connection) = self.connections.get_mut(&id) {
            let _ = (connection.channel).queue(Kind::Goodbye, &Letter::new(&failure));
        }
        self.end(id, failure);
    }

    pub(super) fn end(&mut self, id: ConnectionId, failure: Failure) {
        let Some(connection) = self.connections.remove(&id) else {
            return;
        };
        let (engine, name) = (connection.theirs.engine, connection.name());
        let failure = connection.doom.unwrap_or(failure);
        connection.channel.framed.close();
        if self.kept.get(&engine) == Some(&id) {
            self.kept.remove(&engine);
        }
        if let Stage::Open(paths) = connection.stage {
            self.addresses.retain(|_, connection| *connection != id);
            let mut pages = self.ledger.pages();
            pages.open.remove(&id);
            pages.counters.lost += 1;
            drop(pages);
            let cause = format!("lost the engine at {name}: {}", failure.reason);
            tracing::info!("{cause}");
            self.report(Event::Lost {
                connection: id,
                cause,
                paths,
            });
        } else {
            self.set_ups.retain(|thread| !thread.is_finished());
            self.door.revoke_tickets(id);
            if !connection.dialled {
                self.refuse(name, &failure.reason);
            }
        }
        if !self.kept.contains_key(&engine) {
            self.answer(engine, Err(&failure));
        }
    }

    pub(super) fn say_goodbye(&mut self) {
        let goodbye = Letter::new(&Failure::passing("the engine is stopping"));
        for (_, mut connection) in self.connections.drain() {
            let _ = connection.channel.queue(Kind::Goodbye, &goodbye);
            connection.channel.framed.close();
        }
    }
}

/// The time between heartbeats: four fit into the shorter of the two engines' time-outs.
pub(super) fn heartbeat_gap(ours: &Hello, theirs: &Hello) -> Duration {
    (ours.peer_timeout.min(theirs.peer_timeout) / 4).max(SWEEP_GAP)
}
