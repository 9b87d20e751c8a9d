//! Finds the host's addresses, and listens on the one that a setting names.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs};

use corelane::abi::fork::CloseOnFork;
use corelane_config::{Host, Listen};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::Error;
use super::publish::likeliest_endpoint;

/// Room for every engine of a large job to dial at once; the kernel caps it at `somaxconn`.
const BACKLOG: i32 = 4096;

/// A non-blocking listening socket, and where it is bound.
type Bound = (CloseOnFork<TcpListener>, SocketAddr);

/// An address of one of the host's interfaces.
pub(super) struct Interface {
    pub name: String,
    pub ip: IpAddr,
    pub is_up: bool,
    pub has_default_route: bool,
}

pub(super) fn listen_for_engines(listen: &Listen, keyed: bool) -> Result<Bound, Error> {
    let ips = resolve_for_others(&listen.host)?;
    if !keyed && !ips.iter().copied().all(is_loopback) {
        let listen = listen.to_string();
        return Err(Error::KeyNeeded { listen });
    }
    bind(listen, &ips)
}

/// A non-blocking listener and its public address, for a service that asks for no key.
pub(crate) fn listen_openly(listen: &Listen) -> Result<(CloseOnFork<TcpListener>, String), Error> {
    let (socket, bound) = bind(listen, &resolve(&listen.host)?)?;
    Ok((socket, likeliest_endpoint(listen, bound)))
}

pub(super) fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

/// IPv4 addresses come first.
pub(super) fn interfaces() -> Vec<Interface> {
    let routed = default_route();
    let found = if_addrs::get_if_addrs().unwrap_or_default();
    let usable = found.into_iter().filter(|found| !found.is_link_local());
    let mut interfaces: Vec<_> = usable
        .map(|found| Interface {
            ip: found.ip(),
            is_up: found.is_oper_up(),
            has_default_route: routed.as_ref() == Some(&found.name),
            name: found.name,
        })
        .collect();
    interfaces.sort_by_key(|interface| interface.ip.is_ipv6());
    interfaces
}

/// The interface that carries the IPv4 default route.
fn default_route() -> Option<String> {
    let table = std::fs::read_to_string("/proc/thread-self/net/route").ok()?;
    table.lines().find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        (fields.get(7) == Some(&"00000000")).then(|| fields[0].to_owned())
    })
}

/// As [`resolve`], with loopback last: a hosts file often maps the host's own name there too.
pub(super) fn resolve_for_others(host: &Host) -> Result<Vec<IpAddr>, Error> {
    let mut ips = resolve(host)?;
    ips.sort_by_key(|&ip| is_loopback(ip));
    Ok(ips)
}

/// The addresses that `host` stands for, IPv4 first. An interface hides a host of the same name.
fn resolve(host: &Host) -> Result<Vec<IpAddr>, Error> {
    let name = match host {
        Host::Ip(ip) => return Ok(vec![*ip]),
        Host::Name(name) => name,
    };
    let interfaces = interfaces();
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
pub(super) fn bind(listen: &Listen, ips: &[IpAddr]) -> Result<Bound, Error> {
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
    let listen = listen.to_string();
    outcome.map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => Error::PortInUse { listen },
        _ => Error::Listen { listen, cause },
    })
}

fn listen_on(address: SocketAddr) -> io::Result<Bound> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let open = || Ok(rustix::net::socket_with(family, SocketType::STREAM, flags, None)?.into());
    let socket = CloseOnFork::<TcpListener>::open(open)?;
    // A restarted engine must not wait for its old connections to leave TIME_WAIT.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    let bound = socket.local_addr()?;
    Ok((socket, bound))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bind(listen: &str) -> Result<Bound, Error> {
        listen_for_engines(&listen.parse().unwrap(), false)
    }

    #[test]
    fn an_interface_or_host_name_is_published_as_its_address_with_the_port_taken() {
        for listen in ["lo:0", "localhost:0", "127.0.0.1:0"] {
            let (socket, published) = listen_openly(&listen.parse().unwrap()).unwrap();
            let port = socket.local_addr().unwrap().port();
            assert_eq!(published, format!("127.0.0.1:{port}"));
        }
    }

    #[test]
    fn a_range_skips_ports_in_use() {
        let (_first, taken) = bind("127.0.0.1:0").unwrap();
        assert!(matches!(
            bind(&taken.to_string()),
            Err(Error::PortInUse { .. })
        ));
        assert!(bind(&format!("{taken}-65535")).unwrap().1.port() > taken.port());
    }

    #[test]
    fn an_address_beyond_loopback_needs_a_key() {
        for listen in ["0.0.0.0:0", "[::]:0"] {
            assert!(matches!(bind(listen), Err(Error::KeyNeeded { .. })));
        }
        // A name, which the resolver turns into the wildcard.
        let mut named: Listen = "localhost:0".parse().unwrap();
        named.host = Host::Name("0".into());
        let bound = listen_for_engines(&named, false);
        assert!(matches!(bound, Err(Error::KeyNeeded { .. })));
    }
}
