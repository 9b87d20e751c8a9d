//! Connections whose other end has proved the key: their messages, their heartbeats and their end.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mio::Token;
use serde::de::IgnoredAny;

use super::relinking::Links;
use super::{SWEEP_GAP, Switchboard};
use crate::net::backlog::Backlog;
use crate::net::channel::{Channel, Kind, Letter};
use crate::net::error::{Failure, one_line};
use crate::net::handshake::Hello;
use crate::net::listener::is_loopback;
use crate::net::setup::{Feed, Round};
use crate::net::{ConnectionId, Event};

/// How many messages are read from one connection before the others get a turn.
const BURST: usize = 64;

pub(super) struct Connection {
    pub line: Line,
    pub backlog: Backlog,
    pub theirs: Hello,
    pub at: SocketAddr,
    pub dialled: bool,
    pub stage: Stage,
    /// Why it will end, where that is known beforehand.
    pub doom: Option<Failure>,
    pub last_heard: Instant,
    pub last_heartbeat: Instant,
    pub next_redial: Instant,
}

/// A connection's socket.
pub(super) enum Line {
    Up(Channel),
    /// It is new, and the other end has yet to say where to carry on.
    Resuming(Channel),
    /// It broke, for this reason. Another has until then to take over.
    Down(Failure, Instant),
}

impl Line {
    pub fn channel(&mut self) -> Option<&mut Channel> {
        match self {
            Self::Up(channel) | Self::Resuming(channel) => Some(channel),
            Self::Down(..) => None,
        }
    }

    /// With a `goodbye`, tells the other engine why, if it still listens.
    pub fn close(self, goodbye: Option<&Failure>) {
        if let Self::Up(mut channel) | Self::Resuming(mut channel) = self {
            if let Some(failure) = goodbye {
                let _ = channel.queue(Kind::Goodbye, &Letter::new(failure));
            }
            channel.framed.close();
        }
    }
}

pub(super) enum Stage {
    /// It is not yet known whether this is the connection to keep.
    Undecided,
    /// A thread builds the paths. Messages from a peer that finishes first wait here.
    SettingUp(Feed, Vec<(Kind, Letter)>),
    Open(Box<Links>),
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

    pub(super) fn swap(&mut self, round: Round, letter: &Letter) {
        if self.feed(round).is_some() {
            self.send(round.connection, Kind::SetUp, letter);
        }
    }

    /// Sends a numbered message, now or once the connection has a socket again.
    pub(super) fn send(&mut self, id: ConnectionId, kind: Kind, letter: &Letter) {
        let Some(Connection { line, backlog, .. }) = self.connections.get_mut(&id) else {
            return;
        };
        let sent = backlog.keep(kind, letter).and_then(|()| match line {
            Line::Up(channel) => channel.queue(kind, letter),
            _ => Ok(()),
        });
        match sent {
            Ok(()) => drop(self.unflushed.insert(id)),
            Err(failure) => self.give_up(id, failure),
        }
    }

    /// Sends a heartbeat or a `Resume`.
    pub(super) fn send_receipt(&mut self, id: ConnectionId, kind: Kind) {
        if let Some(Connection { line, backlog, .. }) = self.connections.get_mut(&id)
            && let Some(channel) = line.channel()
        {
            // It is far too short to be refused.
            let _ = channel.queue(kind, &backlog.receipt());
            self.unflushed.insert(id);
        }
    }

    fn channel(&mut self, id: ConnectionId) -> Option<&mut Channel> {
        self.connections.get_mut(&id)?.line.channel()
    }

    pub(super) fn flush_connections(&mut self) {
        while let Some(&id) = self.unflushed.iter().next() {
            self.unflushed.remove(&id);
            if let Some(Err(failure)) = self.channel(id).map(|channel| channel.framed.flush()) {
                // A goodbye that is waiting to be read knows the cause better.
                self.read(id);
                self.sever(id, failure);
            }
        }
    }

    /// Handles what has arrived on a connection, and has what is unsent tried again.
    pub(super) fn read(&mut self, id: ConnectionId) {
        for _ in 0..BURST {
            let Some(received) = self.channel(id).map(Channel::receive) else {
                return;
            };
            self.unflushed.insert(id);
            match received {
                Ok(None) => return,
                Ok(Some((kind, letter))) => {
                    if let Err(failure) = self.handle(id, kind, letter) {
                        return self.give_up(id, failure);
                    }
                }
                Err(failure) => return self.sever(id, failure),
            }
        }
        self.remind(id);
    }

    /// Has the connection read again if input is waiting.
    pub(super) fn remind(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.get_mut(&id)
            && let Some(channel) = connection.line.channel()
            && let Err(error) = channel.framed.remind(self.poll.registry(), Token(id.0))
        {
            self.give_up(id, error.into());
        }
    }

    fn handle(&mut self, id: ConnectionId, kind: Kind, letter: Letter) -> Result<(), Failure> {
        let Some(connection) = self.connections.get_mut(&id) else {
            return Ok(());
        };
        connection.last_heard = Instant::now();
        if kind.is_numbered() && connection.backlog.count_arrival() {
            self.send_receipt(id, Kind::Heartbeat);
        }
        self.act_on(id, kind, letter)
    }

    pub(super) fn act_on(
        &mut self,
        id: ConnectionId,
        kind: Kind,
        letter: Letter,
    ) -> Result<(), Failure> {
        let Some(connection) = self.connections.get_mut(&id) else {
            return Ok(());
        };
        let round_of = |letter: &Letter| {
            letter
                .expect::<(u32, IgnoredAny)>()
                .map(|(number, _)| number)
        };
        match (kind, &mut connection.stage) {
            (Kind::Unknown, _) => {}
            (Kind::Heartbeat, _) => connection.backlog.confirm(&letter)?,
            (Kind::Goodbye, _) => {
                let Failure { reason, retry } = letter.expect()?;
                let reason = one_line(&format!("it says: {reason}"));
                self.end(id, Failure { reason, retry });
            }
            (Kind::Keep, Stage::Undecided) => self.decide(id, letter.expect()?),
            (Kind::SetUp, Stage::SettingUp(feed, _)) if round_of(&letter)? == 0 => {
                drop(feed.letters.send(letter));
            }
            (_, Stage::SettingUp(_, early)) => early.push((kind, letter)),
            (Kind::SetUp, Stage::Open(_)) => {
                let round = Round {
                    connection: id,
                    number: round_of(&letter)?,
                };
                drop(self.feed(round).map(|feed| feed.letters.send(letter)));
            }
            (Kind::Letter, Stage::Open(_)) => {
                self.ledger.pages().counters.control_exchanges += 1;
                self.report(Event::Told {
                    connection: id,
                    message: letter,
                });
            }
            (Kind::Resume, Stage::Open(_)) => self.resume(id, &letter)?,
            (Kind::Broken, Stage::Open(links)) if links.leads => {
                let (number, cause): (u32, String) = letter.expect()?;
                let cause = one_line(&format!("at the other engine, {cause}"));
                self.note_broken(
                    Round {
                        connection: id,
                        number,
                    },
                    cause,
                );
            }
            (Kind::Relink, Stage::Open(links)) if !links.leads => self.relink(id, letter.expect()?),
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
                self.send_receipt(id, Kind::Heartbeat);
            }
            self.sweep_line(id, now);
        }
    }

    /// Ends a connection, and tells the other engine why if it still listens.
    pub(super) fn give_up(&mut self, id: ConnectionId, failure: Failure) {
        if let Some(channel) = self.channel(id) {
            let _ = channel.queue(Kind::Goodbye, &Letter::new(&failure));
        }
        self.end(id, failure);
    }

    pub(super) fn end(&mut self, id: ConnectionId, failure: Failure) {
        let Some(connection) = self.connections.remove(&id) else {
            return;
        };
        let (engine, name) = (connection.theirs.engine, connection.name());
        let failure = connection.doom.unwrap_or(failure);
        connection.line.close(None);
        self.stop_redialling(id);
        self.door.revoke_tickets(id);
        if self.kept.get(&engine) == Some(&id) {
            self.kept.remove(&engine);
        }
        if let Stage::Open(links) = connection.stage {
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
                paths: links.paths(),
            });
        } else if !connection.dialled {
            self.refuse(name, &failure.reason);
        }
        if !self.kept.contains_key(&engine) {
            self.answer(engine, Err(&failure));
        }
    }

    pub(super) fn say_goodbye(&mut self) {
        let goodbye = Failure::passing("the engine is stopping");
        for (_, connection) in self.connections.drain() {
            connection.line.close(Some(&goodbye));
        }
    }
}

/// The time between heartbeats: four fit into the shorter of the two engines' time-outs.
pub(super) fn heartbeat_gap(ours: &Hello, theirs: &Hello) -> Duration {
    (ours.peer_timeout.min(theirs.peer_timeout) / 4).max(SWEEP_GAP)
}
