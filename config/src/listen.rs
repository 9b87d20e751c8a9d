//! The syntax of `network.listen` and `network.advertise`. Names are resolved by the engine.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::InvalidValue;
use crate::error::invalid;

/// The port of a `network.listen` that names none.
const DEFAULT_PORT: u16 = 7471;

/// An address, or a name for one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    /// An IPv4 or IPv6 address.
    Ip(IpAddr),
    /// A network interface or a host name.
    Name(String),
}

impl FromStr for Host {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let text = text.trim();
        let unbracketed = text
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'));
        if let Ok(ip) = unbracketed.unwrap_or(text).parse() {
            return Ok(Self::Ip(ip));
        }
        let well_formed = text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        // The resolver would read "10.1" or "7471" as an address that nobody meant.
        if well_formed && text.contains(|c: char| c.is_ascii_alphabetic()) {
            return Ok(Self::Name(text.into()));
        }
        Err(invalid!(
            "{text:?} is not an IP address, a host name or an interface name"
        ))
    }
}

/// An IPv6 address is bracketed, so that `:port` can follow.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]"),
            Self::Ip(ip) => write!(f, "{ip}"),
            Self::Name(name) => f.write_str(name),
        }
    }
}

/// Where an engine accepts other engines: `host`, `host:port` or `host:first-last`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listen {
    /// The address to bind.
    pub host: Host,
    /// The first free one of these is taken. `0..=0` lets the kernel choose.
    pub ports: RangeInclusive<u16>,
}

impl FromStr for Listen {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let text = text.trim();
        // In "::1:7471" the last group may or may not be meant as a port.
        if text.matches(':').count() > 1 && !text.starts_with('[') && !text.contains('/') {
            return Err(invalid!(
                "put an IPv6 address in brackets, as in \"[::1]:7471\""
            ));
        }
        if let Ok(host) = text.parse() {
            return Ok(Self {
                host,
                ports: DEFAULT_PORT..=DEFAULT_PORT,
            });
        }
        match text.rsplit_once(':') {
            Some((host, ports)) if !host.is_empty() => Ok(Self {
                host: host.parse()?,
                ports: parse_ports(ports)?,
            }),
            _ => Err(invalid!(
                "{text:?} names no host; write it like \"127.0.0.1:7471\", \"eth0:7471\", or \
                 \"0.0.0.0:7471\" for every interface"
            )),
        }
    }
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, InvalidValue> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(0), Ok(0)) => Ok(0..=0),
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err(invalid!(
            "{text:?} is not a port; write 1 to 65535, a range like 7471-7480, or 0 for any"
        )),
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.ports.start())?;
        if self.ports.end() != self.ports.start() {
            write!(f, "-{}", self.ports.end())?;
        }
        Ok(())
    }
}
