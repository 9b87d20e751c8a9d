//! Binds `network.listen`, and decides which address other engines are told to dial.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};

use corelane_config::{Host, Listen};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::Error;

/// Room for every engine of a large job to dial at once; the kernel caps it at `somaxconn`.
const BACKLOG: i32 = 4096;

/// A non-blocking listening socket and its public address.
pub(super) struct Listener {
    pub socket: TcpListener,
    pub advertised: String,
}

/// An address of one of the host's interfaces.
struct Interface {
    name: String,
    ip: IpAddr,
    up: bool,
}

impl Listener {
    pub fn bind(listen: &Listen, advertise: Option<&Host>, keyed: bool) -> Result<Self, Error> {
        let interfaces = interfaces();
        let ips = resolve(&listen.host, &interfaces)?;
        if !keyed && !ips.iter().copied().all(is_loopback) {
            return Err(Error::KeyNeeded {
                listen: listen.to_string(),
            });
        }
        let (socket, bound) = first_free(listen, &ips).map_err(|cause| {
            let listen = listen.to_string();
            match cause.kind() {
                io::ErrorKind::AddrInUse => Error::PortInUse { listen },
                _ => Error::Listen { listen, cause },
            }
        })?;
        let host = public_host(advertise, bound.ip(), &interfaces, default_route());
        Ok(Self {
            socket,
            advertised: format!("{host}:{}", bound.port()),
        })
    }
}

/// A non-blocking listener and its public address, for a service that asks for no key.
pub(crate) fn listen_openly(listen: &Listen) -> Result<(TcpListener, String), Error> {
    Listener::bind(listen, None, true).map(|bound| (bound.socket, bound.advertised))
}

pub(super) fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

fn interfaces() -> Vec<Interface> {
    let found = if_addrs::get_if_addrs().unwrap_or_default();
    let usable = found.into_iter().filter(|found| !found.is_link_local());
    let mut interfaces: Vec<_> = usable
        .map(|found| Interface {
            ip: found.ip(),
            up: found.is_oper_up(),
            name: found.name,
        })
        .collect();
    interfaces.sort_by_key(|interface| interface.ip.is_ipv6());
    interfaces
}

/// The interface that carries the IPv4 default route.
fn default_route() -> Option<String> {
    let table = std::fs::read_to_string("/proc/net/route").ok()?;
    table.lines().find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        (fields.get(7) == Some(&"00000000")).then(|| fields[0].to_owned())
    })
}

/// The addresses that `host` stands for, IPv4 first. An interface hides a host of the same name.
fn resolve(host: &Host, interfaces: &[Interface]) -> Result<Vec<IpAddr>, Error> {
    let name = match host {
        Host::Ip(ip) => return Ok(vec![*ip]),
        Host::Name(name) => name,
    };
    let named = interfaces.iter().filter(|found| found.name == *name);
    let mut ips: Vec<_> = named.map(|found| found.ip).collect();
    if ips.is_empty() {
        let found = (name.as_str(), 0).to_socket_addrs().map_err(|cause| {
            let known = interfaces.iter().map(|i| format!("{} ({})", i.name, i.ip));
            Error::UnknownHost {
                name: name.clone(),
                cause,
                interfaces: known.collect::<Vec<_>>().join(", "),
            }
        })?;
        ips.extend(found.map(|address| address.ip()));
        ips.sort_by_key(IpAddr::is_ipv6);
    }
    Ok(ips)
}

/// Listens on the first free port of the first of `ips` that this host has.
fn first_free(listen: &Listen, ips: &[IpAddr]) -> io::Result<(TcpListener, SocketAddr)> {
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    let failed = |outcome: &io::Result<_>, kind| outcome.as_ref().is_err_and(|e| e.kind() == kind);
    for &ip in ips {
        for port in listen.ports.clone() {
            outcome = listen_on(SocketAddr::new(ip, port));
            if !failed(&outcome, io::ErrorKind::AddrInUse) {
                break;
            }
        }
        if !failed(&outcome, io::ErrorKind::AddrNotAvailable) {
            break;
        }
    }
    outcome
}

fn listen_on(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    // A restarted engine must not wait for its old connections to leave TIME_WAIT.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    let socket = TcpListener::from(socket);
    let bound = socket.local_addr()?;
    Ok((socket, bound))
}

/// The host to publish. For a wildcard, that is the address most likely to be reachable: the
/// default route's, else that of the first interface that is up, else loopback.
fn public_host(
    advertise: Option<&Host>,
    bound: IpAddr,
    interfaces: &[Interface],
    default_route: Option<String>,
) -> Host {
    let mut served = interfaces
        .iter()
        .filter(|interface| bound.is_ipv6() || interface.ip.is_ipv4());
    match advertise {
        Some(host @ Host::Name(name)) => served
            .find(|interface| interface.name == *name)
            .map_or_else(|| host.clone(), |interface| Host::Ip(interface.ip)),
        Some(host) => host.clone(),
        None if bound.is_unspecified() => {
            let best = served.min_by_key(|interface| {
                let routed = default_route.as_ref() == Some(&interface.name);
                (interface.ip.is_loopback(), !routed, !interface.up)
            });
            Host::Ip(best.map_or(bound, |interface| interface.ip))
        }
        None => Host::Ip(bound),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bind(listen: &str) -> Result<Listener, Error> {
        Listener::bind(&listen.parse().unwrap(), None, false)
    }

    #[test]
    fn an_interface_or_host_name_is_published_as_its_address_with_the_port_taken() {
        for listen in ["lo:0", "localhost:0", "127.0.0.1:0"] {
            let listener = bind(listen).unwrap();
            let port = listener.socket.local_addr().unwrap().port();
            assert_eq!(listener.advertised, format!("127.0.0.1:{port}"));
        }
    }

    #[test]
    fn a_range_skips_ports_in_use() {
        let first = bind("127.0.0.1:0").unwrap();
        let taken = first.socket.local_addr().unwrap().port();
        assert!(matches!(
            bind(&first.advertised),
            Err(Error::PortInUse { .. })
        ));
        let second = bind(&format!("127.0.0.1:{taken}-65535")).unwrap();
        assert!(second.socket.local_addr().unwrap().port() > taken);
    }

    #[test]
    fn an_address_beyond_loopback_needs_a_key() {
        for listen in ["0.0.0.0:0", "[::]:0"] {
            assert!(matches!(bind(listen), Err(Error::KeyNeeded { .. })));
        }
        // A name, which the resolver turns into the wildcard.
        let mut named: Listen = "localhost:0".parse().unwrap();
        named.host = Host::Name("0".into());
        let bound = Listener::bind(&named, None, false);
        assert!(matches!(bound, Err(Error::KeyNeeded { .. })));
    }

    #[test]
    fn the_published_host_is_one_that_others_can_dial() {
        let interfaces = [
            ("lo", "127.0.0.1", false),
            ("docker0", "172.17.0.1", false),
            ("ib0", "10.1.0.5", true),
            ("eth0", "192.0.2.5", true),
            ("eth1", "2001:db8::5", true),
        ]
        .map(|(name, ip, up)| Interface {
            name: name.into(),
            ip: ip.parse().unwrap(),
            up,
        });
        for (advertise, bound, route, expected) in [
            (None, "0.0.0.0", Some("eth0"), "192.0.2.5"),
            (None, "0.0.0.0", None, "10.1.0.5"),
            (None, "0.0.0.0", Some("eth1"), "10.1.0.5"),
            (None, "::", Some("eth1"), "[2001:db8::5]"),
            (None, "10.1.0.5", Some("eth0"), "10.1.0.5"),
            (Some("ib0"), "0.0.0.0", Some("eth0"), "10.1.0.5"),
            (Some("node7"), "0.0.0.0", Some("eth0"), "node7"),
        ] {
            let advertise = advertise.map(|text| text.parse::<Host>().unwrap());
            let (bound, route) = (bound.parse().unwrap(), route.map(String::from));
            let host = public_host(advertise.as_ref(), bound, &interfaces, route);
            assert_eq!(host.to_string(), expected);
        }
    }
}
