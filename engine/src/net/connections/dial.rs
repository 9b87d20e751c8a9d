//! Follows an address from the request to reach it to the answer.
//!
//! Its endpoints race, each starting a little after the one before, so that one which swallows
//! packets does not hold up the others.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::{Command, ConnectionManager, Origin};
use crate::net::address::{MOST_ENDPOINTS, endpoints, host_id};
use crate::net::channel::Channel;
use crate::net::error::Failure;
use crate::net::handshake::Hello;
use crate::net::listener::is_loopback;
use crate::net::{ConnectionId, EngineId, Event};

/// The head start of an endpoint over the next, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);
const MOST_RESOLVERS: usize = 64;

pub(super) struct Dial {
    /// Empty until the resolver has answered.
    endpoints: Vec<SocketAddr>,
    started: usize,
    next_start: Instant,
    failures: Vec<(SocketAddr, Failure)>,
    /// Who has answered. The connection to it need not be the one that this dial made.
    engine: Option<EngineId>,
    deadline: Instant,
}

impl ConnectionManager {
    pub(super) fn reach(&mut self, address: String) {
        if self.dials.contains_key(&address) {
            return;
        }
        let timeout = self.context.handshake_timeout();
        let dial = Dial {
            endpoints: Vec::new(),
            started: 0,
            next_start: self.context.clock.now,
            failures: Vec::new(),
            engine: None,
            deadline: self.context.clock.after(timeout),
        };
        self.dials.insert(address.clone(), dial);
        if let Ok(literals) = endpoints(&address).map(str::parse).collect() {
            return self.on_resolved(address, Ok(literals));
        }
        if Arc::strong_count(&self.resolvers) > MOST_RESOLVERS {
            return self.give_up(address, Failure::passing("many names are being looked up"));
        }
        let (commands, name) = (self.context.commands.clone(), address.clone());
        let place = Arc::clone(&self.resolvers);
        let resolver = thread::Builder::new().name("corelane-dns".into());
        let spawned = resolver.spawn(move || {
            let found: io::Result<Vec<_>> = endpoints(&name).map(str::to_socket_addrs).collect();
            let found = found.map(|lists| lists.into_iter().flatten().collect());
            drop(place);
            commands.post(Command::Resolved(name, found));
        });
        if let Err(error) = spawned {
            self.give_up(address, error.into());
        }
    }

    pub(super) fn on_resolved(&mut self, address: String, found: io::Result<Vec<SocketAddr>>) {
        let Some(dial) = self
            .dials
            .get_mut(&address)
            .filter(|it| it.endpoints.is_empty())
        else {
            return;
        };
        let failure = match found {
            Ok(found) => {
                // With no key, this engine cannot tell who answers.
                let keyed = self.context.credentials.keyed();
                let allowed = found.into_iter().filter(|it| keyed || is_loopback(it.ip()));
                dial.endpoints = allowed.take(MOST_ENDPOINTS).collect();
                if !dial.endpoints.is_empty() {
                    return self.try_next(address);
                }
                Failure::lasting(
                    "an address beyond loopback needs network.key_file; make a key with \
                     \"corelane keygen FILE\" and copy it to every host",
                )
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Failure::lasting(
                "write an engine's address as host:port, like node7:7471 or [::1]:7471",
            ),
            // A name may appear later, as a pod's does when it starts.
            Err(error) => error.into(),
        };
        self.give_up(address, failure);
    }

    fn try_next(&mut self, address: String) {
        if let Some(dial) = self.dials.get_mut(&address)
            && let Some(&at) = dial.endpoints.get(dial.started)
        {
            dial.started += 1;
            dial.next_start = self.context.clock.after(HEAD_START);
            if let Err(error) = self.context.dial(at, Origin::Dial(address.clone())) {
                self.on_failed_attempt(address, at, error.into());
            }
        }
    }

    pub(super) fn on_failed_attempt(&mut self, address: String, at: SocketAddr, failure: Failure) {
        let Some(dial) = self.dials.get_mut(&address) else {
            return;
        };
        // Only with a host's id may the wrong machine have answered.
        if !failure.retry && host_id(&address).is_none() {
            return self.give_up(address, failure);
        }
        dial.failures.push((at, failure));
        if dial.failures.len() == dial.endpoints.len() {
            return self.expire(address);
        }
        // The engine may not be up yet, and an endpoint that is silent must not delay the next try.
        let patience = self.context.handshake_timeout() / 4;
        dial.deadline = dial.deadline.min(self.context.clock.after(patience));
        self.try_next(address);
    }

    /// An engine with the key has answered at one of the endpoints of `address`.
    pub(super) fn on_answer(
        &mut self,
        address: String,
        id: ConnectionId,
        mut channel: Channel,
        theirs: Hello,
        at: SocketAddr,
    ) {
        let found = theirs.published.as_deref().and_then(host_id);
        if host_id(&address).is_some_and(|wanted| Some(wanted) != found) {
            let reason = "another host answers there than the one that published the address; on \
                          that one, set network.listen or network.advertise to an address that \
                          this host can reach";
            return self.on_failed_attempt(address, at, Failure::lasting(reason));
        }
        self.context.cancel(&Origin::Dial(address.clone()));
        let (ours, engine) = (self.context.credentials.hello(), theirs.engine);
        let neighbours = ours.neighbourhood.is_some() && ours.neighbourhood == theirs.neighbourhood;
        if neighbours || engine == ours.engine {
            self.dials.remove(&address);
            return (self.context.report)(Event::SameHost { address, engine });
        }
        let timeout = self.context.handshake_timeout();
        if let Some(dial) = self.dials.get_mut(&address) {
            (dial.engine, dial.deadline) = (Some(engine), self.context.clock.after(timeout));
            let way = (at, dial.endpoints.clone());
            self.context.introduce(&mut channel, id, false);
            self.meet(id, channel, theirs, way);
        }
    }

    /// Answers the dials that wait for `engine`, if its connection is open or its last has failed.
    pub(super) fn answer_dials(&mut self, engine: EngineId, failure: Option<Failure>) {
        let best = self
            .connections_to(engine)
            .max_by_key(|(_, it)| it.is_open());
        let outcome = match (best, failure) {
            (Some((id, connection)), _) if connection.is_open() => Ok(id),
            (None, Some(failure)) => Err(failure),
            _ => return,
        };
        let waiting: Vec<_> = self
            .dials
            .extract_if(|_, it| it.engine == Some(engine))
            .collect();
        for (address, _) in waiting {
            match outcome.clone() {
                Ok(connection) => (self.context.report)(Event::Reached {
                    address,
                    connection,
                }),
                Err(failure) => self.give_up(address, failure),
            }
        }
    }

    pub(super) fn sweep_dials(&mut self) {
        for address in self.dials.keys().cloned().collect::<Vec<_>>() {
            let dial = &self.dials[&address];
            // A set-up has deadlines of its own.
            let is_setting_up = (dial.engine).is_some_and(|it| self.connections_to(it).count() > 0);
            let has_more = dial.engine.is_none() && dial.started < dial.endpoints.len();
            if self.context.clock.passed(dial.deadline) && !is_setting_up {
                self.expire(address);
            } else if has_more && self.context.clock.passed(dial.next_start) {
                self.try_next(address);
            }
        }
    }

    /// Ends a dial with what became of each of its endpoints.
    fn expire(&mut self, address: String) {
        let dial = &self.dials[&address];
        let outcome = |at: &SocketAddr| {
            let failed = dial.failures.iter().find(|(failed, _)| failed == at);
            failed.map_or_else(|| self.handshake_expiry(), |(_, failure)| failure.clone())
        };
        let failure = match &dial.endpoints[..] {
            [] => Failure::passing("the name server did not answer in time"),
            _ if dial.engine.is_some() => {
                Failure::passing("it still holds an older connection to this engine")
            }
            [only] => outcome(only),
            all => {
                let lines = all
                    .iter()
                    .map(|at| format!("at {at}, {}", outcome(at).reason));
                Failure {
                    retry: all.iter().any(|at| outcome(at).retry),
                    ..Failure::passing(lines.collect::<Vec<_>>().join("; "))
                }
            }
        };
        self.give_up(address, failure);
    }

    fn give_up(&mut self, address: String, Failure { reason, retry, .. }: Failure) {
        self.dials.remove(&address);
        self.context.cancel(&Origin::Dial(address.clone()));
        let shown = address.escape_debug();
        if retry {
            tracing::debug!("cannot reach {shown} yet: {reason}");
        } else {
            tracing::warn!("cannot reach {shown}: {reason}");
        }
        (self.context.report)(Event::Unreachable {
            address,
            reason,
            retry,
        });
    }
}
