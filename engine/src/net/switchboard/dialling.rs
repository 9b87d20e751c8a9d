//! Follows an address from the request to reach it to the answer.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::thread;
use std::time::Instant;

use mio::Token;
use mio::net::TcpStream;

use super::{Command, Origin, Stranger, Switchboard};
use crate::net::error::Failure;
use crate::net::framed::Framed;
use crate::net::handshake::Handshake;
use crate::net::listener::is_loopback;
use crate::net::{ConnectionId, EngineId, Event};

/// What a request to reach an address waits for.
pub(super) enum Dial {
    /// The resolver, until a deadline.
    Resolving(Instant),
    /// A handshake with one of the host's addresses. These are the others, the next one last.
    Trying(Vec<SocketAddr>),
    /// The connection to this engine, which need not be the one that this dial made. The deadline
    /// is for there to be one.
    Joining(EngineId, Instant),
}

impl Switchboard {
    pub(super) fn reach(&mut self, address: String) {
        if self.dials.contains_key(&address) {
            return;
        }
        if let Some(&connection) = self.addresses.get(&address) {
            return self.report(Event::Reached {
                address,
                connection,
            });
        }
        if let Ok(literal) = address.parse() {
            return self.try_all(address, vec![literal]);
        }
        let (mailbox, name) = (self.mailbox(), address.clone());
        let resolver = thread::Builder::new().name("corelane-dns".into());
        let spawned = resolver.spawn(move || {
            let found = name.to_socket_addrs().map(Iterator::collect);
            mailbox.post(Command::Resolved(name, found));
        });
        match spawned {
            Ok(_) => {
                let deadline = self.alarm.set(Instant::now() + self.handshake_timeout);
                self.dials.insert(address, Dial::Resolving(deadline));
            }
            Err(error) => self.unreachable(address, error.into()),
        }
    }

    pub(super) fn resolved(&mut self, address: String, found: io::Result<Vec<SocketAddr>>) {
        if !matches!(self.dials.get(&address), Some(Dial::Resolving(_))) {
            return;
        }
        match found {
            Ok(found) => self.try_all(address, found),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                let form = "write an engine's address as host:port, like node7:7471 or [::1]:7471";
                self.unreachable(address, Failure::lasting(form));
            }
            // A name may appear later, as a pod's does when it starts.
            Err(error) => self.unreachable(address, error.into()),
        }
    }

    fn try_all(&mut self, address: String, mut candidates: Vec<SocketAddr>) {
        // With no key, this engine cannot tell who answers.
        candidates.retain(|candidate| self.credentials.keyed() || is_loopback(candidate.ip()));
        candidates.reverse();
        self.dials.insert(address.clone(), Dial::Trying(candidates));
        let if_none_is_left = Failure::lasting(
            "an address beyond loopback needs network.key_file; make a key with \"corelane keygen \
             FILE\" and copy it to every host",
        );
        self.try_next(address, if_none_is_left);
    }

    pub(super) fn attempt_failed(&mut self, address: String, failure: Failure) {
        if failure.retry {
            self.try_next(address, failure);
        } else {
            self.unreachable(address, failure);
        }
    }

    fn try_next(&mut self, address: String, mut last_failure: Failure) {
        while let Some(Dial::Trying(rest)) = self.dials.get_mut(&address)
            && let Some(at) = rest.pop()
        {
            // An address that swallows packets must leave time for the host's others.
            let patience = self.handshake_timeout / if rest.is_empty() { 1 } else { 4 };
            let id = self.new_id();
            match self.dial(id, at) {
                Ok(handshake) => {
                    let stranger = Stranger {
                        handshake,
                        at,
                        origin: Origin::Dial(address),
                        deadline: self.alarm.set(Instant::now() + patience),
                    };
                    self.strangers.insert(id, stranger);
                    return;
                }
                Err(failure) => last_failure = failure,
            }
        }
        self.unreachable(address, last_failure);
    }

    pub(super) fn dial(&mut self, id: ConnectionId, at: SocketAddr) -> Result<Handshake, Failure> {
        self.ledger.pages().counters.dials += 1;
        let framed = Framed::new(TcpStream::connect(at)?, self.poll.registry(), Token(id.0))?;
        Handshake::dial(framed, &self.credentials)
    }

    /// Notes that `address` has turned out to be `engine`.
    pub(super) fn join(&mut self, address: String, engine: EngineId) {
        let deadline = self.alarm.set(Instant::now() + self.handshake_timeout);
        self.dials.insert(address, Dial::Joining(engine, deadline));
    }

    /// Answers every dial that waits for `engine`.
    pub(super) fn answer(&mut self, engine: EngineId, outcome: Result<ConnectionId, &Failure>) {
        let joining = |dial: &Dial| matches!(dial, Dial::Joining(wanted, _) if *wanted == engine);
        let waiting: Vec<_> = self.dials.extract_if(|_, dial| joining(dial)).collect();
        for (address, _) in waiting {
            match outcome {
                Ok(connection) => {
                    self.addresses.insert(address.clone(), connection);
                    self.reach(address);
                }
                Err(failure) => self.unreachable(address, failure.clone()),
            }
        }
    }

    pub(super) fn sweep_dials(&mut self, now: Instant) {
        let mut late = Vec::new();
        for (address, dial) in &self.dials {
            let (deadline, reason) = match dial {
                Dial::Resolving(deadline) => (deadline, "the name server did not answer in time"),
                Dial::Joining(engine, deadline) if !self.kept.contains_key(engine) => (
                    deadline,
                    "it still holds an older connection to this engine",
                ),
                _ => continue,
            };
            if self.alarm.passed(*deadline, now) {
                late.push((address.clone(), reason));
            }
        }
        for (address, reason) in late {
            self.unreachable(address, Failure::passing(reason));
        }
    }

    fn unreachable(&mut self, address: String, Failure { reason, retry }: Failure) {
        self.dials.remove(&address);
        let shown = address.escape_debug();
        if retry {
            tracing::debug!("cannot reach {shown} yet: {reason}");
        } else {
            tracing::warn!("cannot reach {shown}: {reason}");
        }
        self.report(Event::Unreachable {
            address,
            reason,
            retry,
        });
    }
}
