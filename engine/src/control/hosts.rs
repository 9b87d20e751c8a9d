//! Which connection leads to each other host, and the dials that wait for one.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::iter;
use std::time::{Duration, Instant};

use corelane::abi::address::{Address, LaneName};
use corelane_drivers::protocol::PathId;

use super::Control;
use crate::net::{ConnectionId, Event, Remote};
use crate::plane::{Command, LaneKey};

/// How long an address is taken to be on this host before it is asked again.
const SAME_HOST: Duration = Duration::from_secs(1);
/// The most hosts being reached at once, and the most dials that wait for one of them.
const MOST_WAITING: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Hosts {
    pub connections: HashMap<ConnectionId, Remote>,
    by_host: HashMap<String, ConnectionId>,
    on_this_host: HashMap<String, Instant>,
    /// The dials that wait for each `host:port` to be reached.
    waiting: HashMap<String, Vec<(LaneKey, Address)>>,
}

impl Hosts {
    /// The hosts in the addresses of `remote`'s clients: the usual one, then up to `most` more.
    pub fn spellings(&self, remote: &Remote, most: usize) -> impl Iterator<Item = String> {
        let known = (self.by_host.iter()).filter(|(_, other)| **other == remote.connection);
        iter::once(host_of(remote)).chain(known.take(most).map(|(host, _)| host.clone()))
    }
}

/// The address that an engine publishes. One that does not listen goes by its id while connected.
fn host_of(remote: &Remote) -> String {
    let advertised = remote.advertised.clone().filter(|host| {
        let lane = LaneName {
            namespace: String::new(),
            name: "any".into(),
            lane: 0,
        };
        lane.at(Some(host)).check().is_ok()
    });
    advertised.unwrap_or_else(|| format!("engine-{}", remote.engine))
}

impl Control {
    pub(super) fn dial_remote(&mut self, lane: LaneKey, address: Address) {
        let host = address.host.clone().unwrap_or_default();
        self.hosts
            .on_this_host
            .retain(|_, since| since.elapsed() < SAME_HOST);
        if let Some(&connection) = self.hosts.by_host.get(&host) {
            return self.open_remote(lane, connection, address);
        }
        if self.hosts.on_this_host.contains_key(&host) {
            return self.dial_on_host(lane, address);
        }
        if host.starts_with("engine-") && !host.contains(':') {
            let reason =
                format!("the engine of {address} has gone, and does not listen; it must dial");
            return self.report_absence(lane, address, reason, false);
        }
        if self.hosts.waiting.len() >= MOST_WAITING {
            return self.report_absence(
                lane,
                address,
                "too many hosts are being dialled at once".into(),
                true,
            );
        }
        let waiting = self.hosts.waiting.entry(host.clone()).or_default();
        if waiting.is_empty() {
            self.net.reach(&host);
        }
        let dial = (lane, address);
        if waiting.len() < MOST_WAITING && !waiting.contains(&dial) {
            waiting.push(dial);
        }
    }

    pub(super) fn hear_network(&mut self, event: Event) {
        match event {
            Event::Connected(remote) => {
                self.hosts
                    .by_host
                    .insert(format!("engine-{}", remote.engine), remote.connection);
                self.hosts.connections.insert(remote.connection, remote);
            }
            Event::Moved {
                connection,
                transport,
            } => {
                self.hosts
                    .connections
                    .entry(connection)
                    .and_modify(|remote| remote.transport = transport);
            }
            Event::Reached {
                address,
                connection,
            } => {
                self.hosts.by_host.insert(address.clone(), connection);
                self.dial_again(&address);
            }
            Event::SameHost { address, .. } => {
                self.hosts
                    .on_this_host
                    .insert(address.clone(), Instant::now());
                self.dial_again(&address);
            }
            Event::Unreachable {
                address: host,
                reason,
                retry,
            } => {
                for (lane, address) in self.hosts.waiting.remove(&host).unwrap_or_default() {
                    self.report_absence(
                        lane,
                        address,
                        format!("cannot reach {host}: {reason}"),
                        retry,
                    );
                }
            }
            Event::Told {
                connection,
                message,
            } => self.read_letter(connection, &message),
            Event::Lost {
                connection,
                cause,
                paths,
            } => self.lose_connection(connection, &cause, paths),
        }
    }

    fn dial_again(&mut self, host: &str) {
        for (lane, address) in self.hosts.waiting.remove(host).unwrap_or_default() {
            self.dial(lane, address);
        }
    }

    fn lose_connection(
        &mut self,
        connection: ConnectionId,
        cause: &str,
        paths: Vec<(usize, PathId)>,
    ) {
        self.hosts.connections.remove(&connection);
        self.hosts.by_host.retain(|_, other| *other != connection);
        let cause = format!("cannot be reached any more: {cause}");
        self.close_routes(&cause, |route| route.is_on(connection));
        for (core, path) in paths {
            self.shared.cores[core].command(Command::ClosePath(path));
        }
    }
}
