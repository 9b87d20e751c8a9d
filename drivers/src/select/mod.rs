//! Which transports an engine may use, and why: a pure function from facts and settings to
//! verdicts. [`choose`] then ranks what two engines have in common.

#![forbid(unsafe_code)]

mod pair;

use corelane_config::{Config, Transport};
use serde::Serialize;

use crate::rdma::{Absence, PortFacts, PortState, choose_address};

pub use pair::{Choice, NothingInCommon, Offer, choose};

const SHM: u8 = 100;
const RDMA_ON_LISTED_DRIVER: u8 = 51;
const TCP: u8 = 20;
/// Soft-RoCE and its like are slower than the TCP stack that they run beside.
const RDMA_ON_UNLISTED_DRIVER: u8 = 19;

/// Whether a port of this rate is used beside the `fastest`. One of half its rate or less is taken
/// to be on a network for storage or management, and is used only if no faster one works.
pub fn keeps_up(rate: u64, fastest: u64) -> bool {
    rate >= fastest || rate > fastest / 2
}

/// What the asking process knows about CUDA, on which `gda` depends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cuda {
    /// The asker is the daemon, which has no context of its own.
    PerClient,
    /// The asker is an application with no active primary context.
    NoActiveContext,
    /// The asker is an application with an active primary context.
    ActiveContext,
}

/// Whether one transport may be used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The transport.
    pub name: Transport,
    /// Whether it is both allowed and present.
    pub available: bool,
    /// The higher is preferred; 0 when unavailable.
    pub priority: u8,
    /// Why, for the user.
    pub reason: String,
    /// The ports that an RDMA transport would use.
    #[serde(skip)]
    pub ports: Vec<PortFacts>,
}

impl Verdict {
    fn available(name: Transport, priority: u8, reason: String) -> Self {
        Self {
            name,
            available: true,
            priority,
            reason,
            ports: Vec::new(),
        }
    }

    fn ruled_out(name: Transport, reason: String) -> Self {
        Self {
            available: false,
            ..Self::available(name, 0, reason)
        }
    }
}

/// The verdicts of one engine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    verdicts: Vec<Verdict>,
    warnings: Vec<String>,
    has_rdma_nic: bool,
}

/// Every transport was ruled out. The message gives each one's reason.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("no transport is left to use:{0}")]
pub struct NoTransport(String);

/// Judges every transport. `ports` is what [`rdma::ports`](crate::rdma::ports) found.
pub fn select(config: &Config, ports: &Result<Vec<PortFacts>, Absence>, cuda: Cuda) -> Selection {
    let verdicts = Transport::ALL
        .iter()
        .map(|&name| judge(name, config, ports, cuda))
        .collect();
    let present: Vec<_> = ports
        .iter()
        .flatten()
        .map(|port| (&*port.device, port.port))
        .collect();
    let has_rdma_nic = !present.is_empty();
    let warnings = if has_rdma_nic {
        config.select.nics.unmatched(&present)
    } else {
        Vec::new()
    };
    Selection {
        verdicts,
        warnings,
        has_rdma_nic,
    }
}

impl Selection {
    /// One verdict for each transport, in the order of [`Transport::ALL`].
    pub fn verdicts(&self) -> &[Verdict] {
        &self.verdicts
    }

    /// The verdict on `transport`.
    pub fn verdict(&self, transport: Transport) -> &Verdict {
        let verdict = self
            .verdicts
            .iter()
            .find(|verdict| verdict.name == transport);
        verdict.expect("every transport is judged")
    }

    /// Items of `select.nics` that name no port here. They are not errors, because one file may
    /// serve unlike hosts.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Fails if an engine with these verdicts could carry nothing at all.
    pub fn check(&self) -> Result<(), NoTransport> {
        if self.verdicts.iter().any(|verdict| verdict.available) {
            return Ok(());
        }
        let lines = self
            .verdicts
            .iter()
            .map(|v| format!("\n  {}: {}", v.name, v.reason));
        Err(NoTransport(lines.collect()))
    }

    /// What to tell another engine in the handshake.
    pub fn offer(&self) -> Offer {
        Offer::new(&self.verdicts)
    }

    /// The line to log when a connection to the engine that offered `theirs` ends up on TCP, or
    /// `None` if this host has no RDMA NIC to miss.
    pub fn tcp_fallback_notice(&self, theirs: &Offer) -> Option<String> {
        self.has_rdma_nic.then(|| {
            let cause = pair::why_not_rdma(&self.offer(), theirs);
            format!("using tcp although this host has an RDMA NIC: {cause}")
        })
    }
}

fn judge(
    name: Transport,
    config: &Config,
    ports: &Result<Vec<PortFacts>, Absence>,
    cuda: Cuda,
) -> Verdict {
    let allowed = &config.select.transports;
    if !allowed.allows(name) {
        return Verdict::ruled_out(
            name,
            format!("not allowed by select.transports = \"{allowed}\""),
        );
    }
    match name {
        Transport::Shm => Verdict::available(name, SHM, "reaches peers on this host".into()),
        Transport::Tcp if config.select.require_rdma => {
            Verdict::ruled_out(name, "select.require_rdma is set".into())
        }
        Transport::Tcp => Verdict::available(name, TCP, "needs no RDMA NIC".into()),
        Transport::Gda => judge_gda(config, ports, cuda),
        _ => judge_on_ports(name, config, ports),
    }
}

/// The verdict that the host's ports alone give an RDMA transport. Ports on a listed driver hide
/// the others, so that a transfer is never spread over a fast NIC and a software one.
fn judge_on_ports(
    name: Transport,
    config: &Config,
    ports: &Result<Vec<PortFacts>, Absence>,
) -> Verdict {
    let ports = match ports {
        Ok(ports) if ports.is_empty() => {
            return Verdict::ruled_out(name, Absence::NoDevices.to_string());
        }
        Ok(ports) => ports,
        Err(absence) => return Verdict::ruled_out(name, absence.to_string()),
    };

    let drivers = &config.select.drivers;
    let (mut listed, mut unlisted, mut obstacles) = (Vec::new(), Vec::new(), Vec::new());
    for port in ports {
        match obstacle(name, config, port) {
            Some(obstacle) => obstacles.push(obstacle),
            None if drivers.matches(&port.driver) => listed.push(port.clone()),
            None => unlisted.push(port.clone()),
        }
    }

    let (priority, relation, usable) = if !listed.is_empty() {
        let passed_over = unlisted
            .iter()
            .map(|port| format!("{} does not", describe(port)));
        obstacles.splice(0..0, passed_over);
        (RDMA_ON_LISTED_DRIVER, "matches", listed)
    } else if !unlisted.is_empty() {
        (
            RDMA_ON_UNLISTED_DRIVER,
            "ranks below tcp, as it does not match",
            unlisted,
        )
    } else {
        return Verdict::ruled_out(name, obstacles.join("; "));
    };
    let names = usable.iter().map(describe).collect::<Vec<_>>().join(", ");
    let each = if usable.len() > 1 { "each of " } else { "" };
    obstacles.insert(
        0,
        format!("{each}{names} {relation} select.drivers = \"{drivers}\""),
    );
    Verdict {
        ports: usable,
        ..Verdict::available(name, priority, obstacles.join("; "))
    }
}

/// What keeps the transport `name` off `port`.
fn obstacle(name: Transport, config: &Config, port: &PortFacts) -> Option<String> {
    let nics = &config.select.nics;
    if !nics.allows(&port.device, port.port) {
        Some(format!(
            "{} is not allowed by select.nics = \"{nics}\"",
            port.name()
        ))
    } else if name != Transport::RcVerbs && !port.mlx5_direct {
        Some(format!(
            "{} is not an mlx5 NIC that libmlx5 can open",
            describe(port)
        ))
    } else if port.state != PortState::Active {
        Some(format!("{} is {}", port.name(), port.state))
    } else {
        choose_address(port, &(&config.rdma).into())
            .err()
            .map(|error| error.to_string())
    }
}

fn describe(port: &PortFacts) -> String {
    let driver = if port.driver.is_empty() {
        "unknown driver"
    } else {
        &port.driver
    };
    let model = if port.is_model { ", NIC model" } else { "" };
    format!("{} ({driver}{model})", port.name())
}

/// `gda` needs a port and a CUDA context; the reason lists whichever is missing.
fn judge_gda(config: &Config, ports: &Result<Vec<PortFacts>, Absence>, cuda: Cuda) -> Verdict {
    let needs_context = !config.gda.retain_inactive_ctx;
    let on_ports = judge_on_ports(Transport::Gda, config, ports);
    let about_cuda = match cuda {
        Cuda::PerClient if needs_context => {
            "gda is decided per client, and needs an active CUDA context there or \
             gda.retain_inactive_ctx = true"
        }
        Cuda::PerClient => "gda is decided per client",
        Cuda::NoActiveContext if needs_context => {
            "no CUDA context is active, and gda.retain_inactive_ctx is false"
        }
        Cuda::NoActiveContext | Cuda::ActiveContext => return on_ports,
    };
    let reason = match on_ports.available {
        true => about_cuda.into(),
        false => format!("{about_cuda}; {}", on_ports.reason),
    };
    Verdict::ruled_out(Transport::Gda, reason)
}
