//! Takes a connection from the proof of the key to paths on the cores.
//!
//! Two engines may find themselves with several: both dialled at once, or one was dialled under two
//! names. The engine with the lower id keeps the first that it sees, and says so on each.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use super::Switchboard;
use super::connected::{Connection, Stage, heartbeat_gap};
use crate::net::channel::{Channel, Kind, Letter};
use crate::net::error::Failure;
use crate::net::handshake::Hello;
use crate::net::setup::{self, Built, Meeting};
use crate::net::{ConnectionId, ConnectionReport, Event, Remote};

impl Switchboard {
    pub(super) fn meet(
        &mut self,
        id: ConnectionId,
        channel: Channel,
        theirs: Hello,
        at: SocketAddr,
        dialled: Option<String>,
    ) {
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
            channel,
            theirs,
            at,
            dialled: dialled.is_some(),
            stage: Stage::Undecided,
            doom: None,
            last_heard: now,
            last_heartbeat: now,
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

    pub(super) fn decide(&mut self, id: ConnectionId, keep: bool) {
        let Some(connection) = self.connections.get(&id) else {
            return;
        };
        let engine = connection.theirs.engine;
        let other = self.kept.get(&engine).copied();
        if !keep {
            if let Some(connection) = self.connections.remove(&id) {
                connection.channel.framed.close();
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
        if let Err(failure) = self.start_set_up(id) {
            self.give_up(id, failure);
        }
    }

    fn start_set_up(&mut self, id: ConnectionId) -> Result<(), Failure> {
        let Some(connection) = self.connections.get_mut(&id) else {
            return Ok(());
        };
        let meeting = Meeting {
            connection: id,
            name: connection.name(),
            leads: self.credentials.hello.engine < connection.theirs.engine,
            dialled: connection.dialled.then_some(connection.at),
            keyed: self.credentials.keyed(),
        };
        let (feed, thread) = setup::start(Arc::clone(&self.workshop), meeting, &self.mailbox)?;
        connection.stage = Stage::SettingUp(feed, Vec::new());
        self.set_ups.push(thread);
        Ok(())
    }

    pub(super) fn deliver_socket(&mut self, id: ConnectionId, number: usize, socket: TcpStream) {
        if let Some(Stage::SettingUp(feed, _)) = self.connections.get(&id).map(|c| &c.stage) {
            let _ = feed.sockets.send((number, socket));
        }
    }

    pub(super) fn doom(&mut self, id: ConnectionId, failure: Failure) {
        if let Some(connection) = self.connections.get_mut(&id) {
            connection.doom = Some(failure);
        }
    }

    pub(super) fn open(&mut self, id: ConnectionId, built: Built) {
        self.set_ups.retain(|thread| !thread.is_finished());
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        let ids: Vec<_> = built
            .paths
            .iter()
            .map(|path| (path.core, path.id))
            .collect();
        let before = std::mem::replace(&mut connection.stage, Stage::Open(ids.clone()));
        let (engine, name) = (connection.theirs.engine, connection.name());
        tracing::info!("connected to {name} over {}", built.transport);
        let remote = Remote {
            connection: id,
            engine,
            transport: built.transport,
            advertised: connection.dialable(),
            paths: (ids.iter().take(self.workshop.cores.len()))
                .map(|&(_, path)| path)
                .collect(),
        };
        let report = ConnectionReport {
            engine: engine.to_string(),
            address: name,
            transport: built.transport,
            rails: built.rails,
            paths: Vec::new(),
        };
        let mut counters = Vec::new();
        for path in built.paths {
            counters.push((path.core, path.parts.counters()));
            (self.outlets.install)(path.core, path.parts);
        }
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
            early.into_iter().for_each(|letter| self.told(id, letter));
        }
    }
}
