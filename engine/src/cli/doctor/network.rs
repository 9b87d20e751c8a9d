//! Checks of the key, and of other engines by a real handshake with each.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver};
use std::time::Instant;

use corelane_config::{Config, Listen};
use corelane_drivers::topology::Location;

use super::{Check, Finding, Status};
use crate::net::{EngineId, Event, Identity, Net, find_defect};

const PEER: Check = Check("peer");
const IF_UNREACHABLE: &str = "check the address, the route and firewalls, and that the engine there \
                              runs with network.listen set";

pub(super) fn examine(config: &Config, peers: &[String]) -> Vec<Finding> {
    let check = Check("network");
    // The engine may be running, and holding the port.
    let mut dialler = config.clone();
    dialler.network.listen = None;
    let identity = Identity {
        id: EngineId::random(),
        runtime_folder: None,
        cores: vec![Location::default()],
    };
    // A path that is dropped looks like a broken link, so the paths are kept to the end.
    let ((install, _paths), (report, events)) = (mpsc::channel(), mpsc::channel());
    let install = move |_, path| drop(install.send(path));
    let net = match Net::start(&dialler, identity, install, move |event| {
        drop(report.send(event))
    }) {
        Ok(net) => net,
        Err(error) => {
            return vec![check.failed(Status::Problem, error, "check the [network] table")];
        }
    };
    let mut findings = vec![
        check.ok(match (&config.network.listen, &config.network.key_file) {
            (Some(listen), Some(_)) => format!("listens on {listen}, with a key"),
            (Some(listen), None) => format!("listens on {listen}, with no key"),
            (None, Some(_)) => "has a key, and does not listen".into(),
            (None, None) => {
                "this host only; set network.listen and network.key_file for others".into()
            }
        }),
    ];
    if let Some(listen) = &config.network.listen {
        let defect = find_defect(listen, config.network.advertise.as_ref());
        let defect = defect.unwrap_or_else(|error| Some(error.to_string()));
        let otherwise = "check network.listen";
        findings.extend(defect.map(|defect| check.failed(Status::Problem, defect, otherwise)));
    }
    findings.extend(reach(&net, &events, config, peers));
    findings
}

/// Reads `HOST`, `HOST:PORT` or a client's address.
pub(in crate::cli) fn engine_address(text: &str) -> Result<String, String> {
    let host = text.rsplit('@').next().unwrap_or(text);
    if host.contains('#') {
        return Ok(host.into());
    }
    let address = host.parse::<Listen>().map_err(|error| error.to_string())?;
    match (*address.ports.start(), *address.ports.end()) {
        (first @ 1.., last) if first == last => Ok(address.to_string()),
        _ => Err("name one port, from 1 to 65535".into()),
    }
}

fn reach(net: &Net, events: &Receiver<Event>, config: &Config, peers: &[String]) -> Vec<Finding> {
    peers.iter().for_each(|peer| net.reach(peer));
    // The network thread has deadlines of its own, whose reasons are better.
    let (began, patience) = (
        Instant::now(),
        config.network.handshake_timeout.saturating_mul(3),
    );
    let (mut engines, mut findings) = (HashMap::new(), HashMap::new());
    while peers.iter().any(|peer| !findings.contains_key(peer))
        && let Ok(event) = events.recv_timeout(patience.saturating_sub(began.elapsed()))
    {
        match event {
            Event::Connected(remote) => {
                engines.insert(remote.connection, remote);
            }
            Event::Reached {
                address,
                connection,
            } => {
                let remote = &engines[&connection];
                let mut reports = net.snapshot().connections.into_iter();
                let report = reports.find(|report| report.engine == remote.engine.to_string());
                let rails = report.map(|report| report.rails).unwrap_or_default();
                let rails: String = rails.iter().map(|rail| format!(", {rail}")).collect();
                let finding = PEER.ok(format!(
                    "{address} answers over {}{rails}",
                    remote.transport
                ));
                findings.insert(address, finding);
            }
            Event::Unreachable {
                address, reason, ..
            } => {
                let reason = format!("{address}: {reason}");
                findings.insert(
                    address,
                    PEER.failed(Status::Problem, reason, IF_UNREACHABLE),
                );
            }
            _ => {}
        }
    }
    let silent = |peer| PEER.problem(format!("{peer} does not answer"), IF_UNREACHABLE);
    let finding = |peer| findings.get(peer).cloned().unwrap_or_else(|| silent(peer));
    peers.iter().map(finding).collect()
}
