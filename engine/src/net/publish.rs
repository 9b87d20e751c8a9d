//! Decides which address other engines are told to dial, and follows the host's as they change.

use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use corelane::abi::address::MAX_HOST;
use corelane_config::{Host, Listen, Network};

use super::Error;
use super::address::MOST_ENDPOINTS;
use super::connections::{Command, CommandSender};
use super::listener::{self, Interface, interfaces, is_loopback, resolve_for_others};

const CHECK_PERIOD: Duration = Duration::from_secs(1);
/// The interfaces of container and VM managers, which have the same address on every host or none
/// that other hosts can reach.
const HOST_ONLY: [&str; 10] = [
    "docker",
    "podman",
    "cni",
    "flannel",
    "cali",
    "kube-",
    "nodelocaldns",
    "virbr",
    "lxcbr",
    "lxdbr",
];

/// What is published, and why other hosts cannot use it although the settings mean them to.
#[derive(PartialEq)]
struct Publication {
    hosts: Vec<Host>,
    defect: Option<String>,
}

/// A listener's address.
pub(super) struct Publisher {
    network: Network,
    listen: Listen,
    host_id: String,
    bound: SocketAddr,
    current: Publication,
}

impl Publisher {
    pub fn new(network: &Network, listen: &Listen, bound: SocketAddr, host_id: &str) -> Self {
        let current = publication(
            listen,
            network.advertise.as_ref(),
            bound.ip(),
            &interfaces(),
        );
        (current.defect.iter()).for_each(|defect| tracing::warn!("{defect}"));
        Self {
            network: network.clone(),
            listen: listen.clone(),
            host_id: host_id.into(),
            bound,
            current,
        }
    }

    pub fn address(&self) -> String {
        let port = self.network.advertise_port.unwrap_or(self.bound.port());
        let mut endpoints: Vec<_> = (self.current.hosts.iter())
            .map(|host| format!("{host}:{port}"))
            .collect();
        loop {
            let address = format!("{}#{}", endpoints.join(","), self.host_id);
            if address.len() <= MAX_HOST || endpoints.len() == 1 {
                return address;
            }
            endpoints.pop();
        }
    }

    pub fn can_change(&self) -> bool {
        !is_loopback(self.bound.ip())
    }

    /// Runs until the sender of `stop` is dropped. Listing interfaces and resolving can block.
    pub fn follow(mut self, commands: &CommandSender, stop: &Receiver<()>) {
        while stop.recv_timeout(CHECK_PERIOD) == Err(RecvTimeoutError::Timeout) {
            let (mut listen, interfaces) = (self.listen.clone(), interfaces());
            listen.ports = self.bound.port()..=self.bound.port();
            if !is_held(self.bound.ip(), &interfaces)
                && let Ok(mut ips) = resolve_for_others(&listen.host)
                && let () = ips.retain(|&ip| !is_loopback(ip))
                && let Ok((socket, bound)) = listener::bind(&listen, &ips)
            {
                self.bound = bound;
                commands.post(Command::Listen(socket));
            }
            let advertise = self.network.advertise.as_ref();
            let latest = publication(&listen, advertise, self.bound.ip(), &interfaces);
            // An empty list means that it could not be read.
            if latest != self.current && !interfaces.is_empty() {
                self.current = latest;
                match &self.current.defect {
                    Some(defect) => tracing::warn!("{defect}"),
                    None => tracing::info!("this engine's address is now {}", self.address()),
                }
                commands.post(Command::Publish(self.address()));
            }
        }
    }
}

/// Why other hosts could not reach an engine with these settings, found without listening.
pub(crate) fn find_defect(
    listen: &Listen,
    advertise: Option<&Host>,
) -> Result<Option<String>, Error> {
    let (mut ips, interfaces) = (resolve_for_others(&listen.host)?, interfaces());
    ips.sort_by_key(|&ip| !is_held(ip, &interfaces));
    Ok((ips.first()).and_then(|&ip| publication(listen, advertise, ip, &interfaces).defect))
}

/// The likeliest `host:port` at which others reach a socket that is bound there.
pub(super) fn likeliest_endpoint(listen: &Listen, bound: SocketAddr) -> String {
    let hosts = publication(listen, None, bound.ip(), &interfaces()).hosts;
    format!("{}:{}", hosts[0], bound.port())
}

fn is_held(ip: IpAddr, interfaces: &[Interface]) -> bool {
    let ip = ip.to_canonical();
    ip.is_unspecified() || is_loopback(ip) || interfaces.iter().any(|it| it.ip == ip)
}

fn is_host_only(interface: &Interface) -> bool {
    let name = interface.name.as_str();
    let is_id = |id: &str| id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_managed = HOST_ONLY.iter().any(|prefix| name.starts_with(prefix))
        || name.strip_prefix("br-").is_some_and(is_id);
    is_loopback(interface.ip) || is_managed && !interface.has_default_route
}

/// For a wildcard, every address that may lead here from another host, the default route's first.
fn publication(
    listen: &Listen,
    advertise: Option<&Host>,
    bound: IpAddr,
    interfaces: &[Interface],
) -> Publication {
    let is_served = |it: &&Interface| bound.is_ipv6() || it.ip.is_ipv4();
    let mut served: Vec<_> = interfaces.iter().filter(is_served).collect();
    let mut cause = match &listen.host {
        Host::Name(name) if is_loopback(bound) && name != "lo" && !name.contains("localhost") => {
            Some(format!(
                "on this host {name} stands for the loopback address {bound}"
            ))
        }
        _ if !is_held(bound, interfaces) => Some(format!("this host does not have {bound}")),
        _ => None,
    };
    let hosts = match advertise {
        Some(host) => {
            let named = served
                .iter()
                .find(|it| matches!(host, Host::Name(name) if it.name == *name));
            vec![named.map_or_else(|| host.clone(), |it| Host::Ip(it.ip))]
        }
        None if bound.is_unspecified() && !served.is_empty() => {
            if served.iter().all(|it| is_host_only(it)) {
                cause = Some("this host has only loopback and container addresses".into());
                served.sort_by_key(|it| is_loopback(it.ip));
                served.truncate(1);
            } else {
                served.retain(|it| !is_host_only(it));
                served.sort_by_key(|it| (!it.is_up, !it.has_default_route));
            }
            served
                .iter()
                .take(MOST_ENDPOINTS)
                .map(|it| Host::Ip(it.ip))
                .collect()
        }
        None => vec![Host::Ip(bound)],
    };
    let defect = cause.map(|cause| {
        format!(
            "other hosts cannot reach this engine: {cause}; set network.listen to an interface or \
             an address that they can reach"
        )
    });
    Publication { hosts, defect }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_hosts_are_those_that_others_can_dial() {
        let interfaces = [
            ("lo", "127.0.0.1", true),
            ("docker0", "172.17.0.1", true),
            ("br-0123456789ab", "172.18.0.1", true),
            ("ib1", "10.2.0.5", false),
            ("br-mgmt", "10.1.0.5", true),
            ("eth0", "192.0.2.5", true),
            ("eth1", "2001:db8::5", true),
        ]
        .map(|(name, ip, is_up)| Interface {
            name: name.into(),
            ip: ip.parse().unwrap(),
            is_up,
            has_default_route: name == "eth0",
        });
        for (listen, advertise, bound, count, expected, is_sound) in [
            (
                "0.0.0.0",
                None,
                "0.0.0.0",
                7,
                "192.0.2.5 10.1.0.5 10.2.0.5",
                true,
            ),
            (
                "[::]",
                None,
                "::",
                7,
                "192.0.2.5 10.1.0.5 [2001:db8::5] 10.2.0.5",
                true,
            ),
            ("0.0.0.0", None, "0.0.0.0", 3, "172.17.0.1", false),
            ("br-mgmt", None, "10.1.0.5", 7, "10.1.0.5", true),
            ("br-mgmt", None, "10.1.0.5", 3, "10.1.0.5", false),
            ("0.0.0.0", Some("ib1"), "0.0.0.0", 7, "10.2.0.5", true),
            ("0.0.0.0", Some("node7"), "0.0.0.0", 3, "node7", true),
            ("node7", None, "127.0.1.1", 7, "127.0.1.1", false),
            ("localhost", None, "127.0.0.1", 7, "127.0.0.1", true),
        ] {
            let advertise = advertise.map(|text| text.parse::<Host>().unwrap());
            let (listen, bound) = (listen.parse().unwrap(), bound.parse().unwrap());
            let found = publication(&listen, advertise.as_ref(), bound, &interfaces[..count]);
            let hosts: Vec<_> = found.hosts.iter().map(Host::to_string).collect();
            assert_eq!(
                (&*hosts.join(" "), found.defect.is_none()),
                (expected, is_sound)
            );
        }
    }
}
