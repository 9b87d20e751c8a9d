//! Takes a connection from the proof of the key to paths on the cores.
//!
//! Two engines may find themselves with several: both dialled at once, or one was dialled under two
//! names. The engine with the lower id keeps the first that it sees, and says so on each.

use std::net::SocketAddr;
use std::time::Instant;

use corelane_drivers::protocol::{NewPath, PathId};

use super::Switchboard;
use super::connected::{Connection, Line, Stage, heartbeat_gap};
use super::relinking::Links;
use crate::net::backlog::Backlog;
use crate::net::channel::{Channel, Kind, Letter};
use crate::net::error::Failure;
use crate::net::handshake::Hello;
use crate::net::setup::{Built, Round};
use crate::net::{ConnectionId, ConnectionReport, Event, Remote};

impl Switchboard {
    pub(super) fn meet(
        &mut self,
        id: ConnectionId,
        mut channel: Channel,
        theirs: Hello,
        at: SocketAddr,
        dialled: Option<String>,
    ) {
        if dialled.is_some() {
            self.introduce(&mut channel, id, false);
        }
        let (ours, engine) = (&self.credentials.hello, theirs.engine);
        let neighbours = ours.neighbourhood.is_some() && ours.neighbourhood == theirs.neighbourhood;
        if neighbours || engine == ours.engine {
            channel.framed.close();
            if let Some(address) = dialled {
                self.dials.remove(&address);
                self.report(Event::SameHost { address, engine });
            }
            return;
        }
        let (decides, now) = (ours.engine < engine, Instant::now());
        self.alarm.set(now + heartbeat_gap(ours, &theirs));
        let connection = Connection {
            line: Line::Up(channel),
            backlog: Backlog::default(),
            theirs,
            at,
            dialled: dialled.is_some(),
            stage: Stage::Undecided,
            doom: None,
            last_heard: now,
            last_heartbeat: now,
            next_redial: now,
        };
        self.connections.insert(id, connection);
        if let Some(address) = dialled {
            self.join(address, engine);
        }
        let kept = self.kept.get(&engine).copied();
        if decides {
            self.send(id, Kind::Keep, &Letter::new(&kept.is_none()));
            self.decide(id, kept.is_none());
        }
        self.read(id);
    }

    /// Sends a dialler's `Hello`.
    pub(super) fn introduce(&self, channel: &mut Channel, id: ConnectionId, resumes: bool) {
        let hello = Hello {
            serial: id.0,
            resumes,
            ..self.credentials.hello.clone()
        };
        // It is far too short to be refused.
        let _ = channel.queue(Kind::Hello, &Letter::new(&hello));
    }

    pub(super) fn decide(&mut self, id: ConnectionId, keep: bool) {
        let Some(connection) = self.connections.get(&id) else {
            return;
        };
        let engine = connection.theirs.engine;
        let other = self.kept.get(&engine).copied();
        if !keep {
            if let Some(connection) = self.connections.remove(&id) {
                connection.line.close(None);
            }
            let is_open = |other: &_| matches!(self.connections[other].stage, Stage::Open(_));
            if let Some(open) = other.filter(is_open) {
                self.answer(engine, Ok(open));
            }
            return;
        }
        self.kept.insert(engine, id);
        if let Some(old) = other {
            self.end(
                old,
                Failure::passing("it gave up the connection and made a new one"),
            );
        }
        let first = Round {
            connection: id,
            number: 0,
        };
        match self.start_round(first, None) {
            Ok(feed) => {
                if let Some(connection) = self.connections.get_mut(&id) {
                    connection.stage = Stage::SettingUp(feed, Vec::new());
                }
            }
            Err(failure) => self.give_up(id, failure),
        }
    }

    pub(super) fn doom(&mut self, id: ConnectionId, failure: Failure) {
        if let Some(connection) = self.connections.get_mut(&id)
            && matches!(connection.stage, Stage::SettingUp(..))
        {
            connection.doom = Some(failure);
        }
    }

    pub(super) fn open(&mut self, id: ConnectionId, built: Built) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        let (mut paths, mut counters) = (Vec::new(), Vec::new());
        for (core, (wires, rails)) in built.paths {
            self.paths_made += 1;
            let on_end = self.mailbox.on_end(Round {
                connection: id,
                number: 0,
            });
            let path = NewPath::new(PathId(self.paths_made), wires, rails, on_end);
            paths.push((core, path.id(), path.counters()));
            counters.push((core, path.counters()));
            (self.outlets.install)(core, path);
        }
        let (engine, name) = (connection.theirs.engine, connection.name());
        tracing::info!("connected to {name} over {}", built.transport);
        let remote = Remote {
            connection: id,
            engine,
            transport: built.transport,
            advertised: connection.dialable(),
            paths: (paths.iter().take(self.workshop.cores.len()))
                .map(|&(_, path, _)| path)
                .collect(),
        };
        let leads = self.credentials.hello.engine < engine;
        let links = Links::new(paths, built.transport, built.rank, leads);
        let before = std::mem::replace(&mut connection.stage, Stage::Open(Box::new(links)));
        let report = ConnectionReport {
            engine: engine.to_string(),
            address: name,
            transport: built.transport,
            rails: built.rails,
            encrypted: built.encrypted,
            paths: Vec::new(),
        };
        let mut pages = self.ledger.pages();
        pages.counters.handshakes += 1;
        pages.open.insert(id, (report, counters));
        drop(pages);
        if let Some(address) = remote.advertised.clone() {
            self.addresses.entry(address).or_insert(id);
        }
        self.report(Event::Connected(remote));
        self.answer(engine, Ok(id));
        if let Stage::SettingUp(_, early) = before {
            for (kind, letter) in early {
                if let Err(failure) = self.act_on(id, kind, letter) {
                    return self.give_up(id, failure);
                }
            }
        }
    }
}
