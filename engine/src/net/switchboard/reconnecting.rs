//! Carries an open connection over to a new control socket, when its own breaks or falls silent.
//!
//! The engine that dialled dials again, since the other may not listen, and proves the key anew.
//! Each end then says how many messages it has had, and the other repeats the rest.

use std::mem;
use std::time::Instant;

use super::connected::{Line, Stage, heartbeat_gap};
use super::{Origin, SWEEP_GAP, Stranger, Switchboard};
use crate::net::ConnectionId;
use crate::net::channel::{Channel, Kind, Letter};
use crate::net::error::Failure;
use crate::net::handshake::Hello;

/// The share of `network.peer_timeout` that a closed socket has to be replaced in. It is short
/// because the network evidently works, and the likeliest cause is a killed engine.
const GRACE_SHARE: u32 = 8;
/// The share of `network.peer_timeout` between dials that get no answer.
const REDIAL_SHARE: u32 = 16;

impl Switchboard {
    /// Notes that a connection's socket has failed.
    pub(super) fn sever(&mut self, id: ConnectionId, failure: Failure) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        if !failure.retry || !matches!(connection.stage, Stage::Open(_)) {
            return self.give_up(id, failure);
        }
        if connection.line.channel().is_some() {
            let now = Instant::now();
            let deadline = now + self.credentials.hello.peer_timeout / GRACE_SHARE;
            mem::replace(&mut connection.line, Line::Down(failure, deadline)).close(None);
            connection.next_redial = now;
            self.sweep_line(id, now);
        }
    }

    pub(super) fn sweep_line(&mut self, id: ConnectionId, now: Instant) {
        let (ours, Some(connection)) = (&self.credentials.hello, self.connections.get_mut(&id))
        else {
            return;
        };
        let in_doubt_from = match &connection.line {
            Line::Down(failure, deadline) if self.alarm.passed(*deadline, now) => {
                let failure = failure.clone();
                return self.end(id, failure);
            }
            Line::Down(..) => now,
            // TCP backs off so far that it may not notice in time that a link is back.
            _ => connection.last_heard + 2 * heartbeat_gap(ours, &connection.theirs),
        };
        let may_redial = connection.dialled && matches!(connection.stage, Stage::Open(_));
        if !may_redial || !(self.alarm).passed(in_doubt_from.max(connection.next_redial), now) {
            return;
        }
        connection.next_redial = self.alarm.set(now + ours.peer_timeout / REDIAL_SHARE);
        let (at, attempt) = (connection.at, self.new_id());
        match self.dial(attempt, at) {
            Ok(handshake) => {
                let stranger = Stranger {
                    handshake,
                    at,
                    origin: Origin::Redial(id),
                    deadline: self.alarm.set(now + self.handshake_timeout),
                };
                self.strangers.insert(attempt, stranger);
            }
            Err(failure) => self.redial_failed(id, failure),
        }
    }

    pub(super) fn redial_failed(&mut self, id: ConnectionId, failure: Failure) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        if failure.is_refusal() {
            self.end(
                id,
                Failure::passing("it closed the connection, and no longer listens"),
            );
        } else if !failure.retry {
            self.end(id, failure);
        } else if let Line::Down(..) = connection.line {
            connection.next_redial = self.alarm.set(Instant::now() + SWEEP_GAP);
        }
    }

    pub(super) fn stop_redialling(&mut self, id: ConnectionId) {
        (self.strangers).retain(|_, stranger| stranger.origin != Origin::Redial(id));
    }

    /// A dial for connection `id` has been answered by an engine with the key.
    pub(super) fn redialled(&mut self, id: ConnectionId, mut channel: Channel, theirs: &Hello) {
        if self.kept.get(&theirs.engine) != Some(&id) {
            return self.end(id, Failure::passing("another engine has taken its place"));
        }
        self.stop_redialling(id);
        self.introduce(&mut channel, id, true);
        self.take_over(id, channel);
    }

    pub(super) fn accept_redial(&mut self, channel: Channel, theirs: &Hello) {
        let is_meant = |id: &&ConnectionId| {
            let connection = &self.connections[id];
            let is_open = matches!(connection.stage, Stage::Open(_));
            is_open && !connection.dialled && connection.theirs.serial == theirs.serial
        };
        match self.kept.get(&theirs.engine).filter(is_meant) {
            Some(&id) => self.take_over(id, channel),
            None => Line::Up(channel).close(Some(&Failure::passing("the connection was given up"))),
        }
    }

    fn take_over(&mut self, id: ConnectionId, channel: Channel) {
        if let Some(connection) = self.connections.get_mut(&id) {
            mem::replace(&mut connection.line, Line::Resuming(channel)).close(None);
            connection.last_heard = Instant::now();
            self.send_receipt(id, Kind::Resume);
            self.remind(id);
        }
    }

    /// The other end has said where to carry on.
    pub(super) fn resume(&mut self, id: ConnectionId, receipt: &Letter) -> Result<(), Failure> {
        let Some(connection) = self.connections.get_mut(&id) else {
            return Ok(());
        };
        let out_of_turn = Failure::lasting("it sent Resume out of turn");
        let for_now = Line::Down(out_of_turn.clone(), Instant::now());
        let Line::Resuming(mut channel) = mem::replace(&mut connection.line, for_now) else {
            return Err(out_of_turn);
        };
        connection.backlog.confirm(receipt)?;
        for (kind, letter) in connection.backlog.kept() {
            channel.queue(*kind, letter)?;
        }
        connection.line = Line::Up(channel);
        tracing::info!("resumed the connection to {}", connection.name());
        self.ledger.pages().counters.reconnects += 1;
        self.doubt_sockets(id);
        Ok(())
    }
}
