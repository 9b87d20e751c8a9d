//! The engine's account of itself, and asking a daemon for it.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corelane::abi::channel::{Channel, Incoming};
use corelane::abi::control::{Reply, Request};
use corelane::abi::poller::Poller;
use corelane::abi::{VERSION, folder};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::{Value, json};

use super::Control;
use super::clients::{Client, Reach, explain};
use super::regions::Registered;
use super::routes::{Life, Partner};
use crate::Error;
use crate::plane::{ClientId, LaneKey};

const PATIENCE: Duration = Duration::from_secs(10);

/// What [`Engine::stat`](crate::Engine::stat) gives, for the daemon at `socket`, or else where
/// clients would look for one.
pub fn stat(socket: Option<&Path>) -> Result<Value, Error> {
    let failed = |cause: io::Error| Error::failure(format!("cannot ask the engine: {cause}"));
    let socket = folder::connect(socket).map_err(Error::failure)?;
    let poller = Arc::new(Poller::new().map_err(failed)?);
    let channel = Channel::new(socket, &poller, 0).map_err(failed)?;
    channel.send(&Request::Hello { version: VERSION }, Vec::new());
    channel.send(&Request::Stat, Vec::new());
    let began = Instant::now();
    while let Some(left) = PATIENCE.checked_sub(began.elapsed()) {
        poller.wait(Some(left), |_| ());
        match channel.receive() {
            Incoming::Message(Reply::Stat, mut fds) if !fds.is_empty() => {
                let mut text = Vec::new();
                File::from(fds.remove(0))
                    .read_to_end(&mut text)
                    .map_err(failed)?;
                return serde_json::from_slice(&text).map_err(|cause| failed(cause.into()));
            }
            Incoming::Message(Reply::Refused { reason }, _) => return Err(Error::failure(reason)),
            Incoming::Nothing => {}
            _ => {
                return Err(Error::failure(
                    "the engine closed the connection without an answer",
                ));
            }
        }
    }
    Err(Error::failure(format!(
        "the engine did not answer within {PATIENCE:?}; is it paused?"
    )))
}

impl Control {
    pub(super) fn send_stat(&self, id: ClientId) {
        let write = || {
            let mut file = File::from(memfd_create("corelane-stat", MemfdFlags::CLOEXEC)?);
            file.write_all(self.stat().to_string().as_bytes())?;
            file.rewind().map(|()| file)
        };
        // Each unread answer would hold a descriptor.
        let Some(client) = self
            .clients
            .get(&id)
            .filter(|client| client.channel.backlog() == 0)
        else {
            return;
        };
        match write() {
            Ok(file) => client.channel.send(&Reply::Stat, vec![file.into()]),
            Err(cause) => client.tell(Reply::Refused {
                reason: explain("answer", &cause),
            }),
        }
    }

    pub(super) fn stat(&self) -> Value {
        let cores = self.shared.cores.iter().enumerate().map(|(index, core)| {
            let counters = &core.counters;
            json!({
                "cpu": self.inline_core().is_none().then(|| self.placement.cores()[index].cpu),
                "lanes": self.loads[index],
                "packets": counters.traffic.packets.get(),
                "transfers": counters.traffic.transfers.get(),
                "bytes": counters.traffic.bytes.get(),
                "bytes_copied": counters.bytes_copied.get(),
                "sleeps": counters.sleeps.get(),
                "latency": counters.latencies.to_json(),
            })
        });
        let mut peers = self.peers();
        let clients = self.clients.iter().filter_map(|(&id, client)| {
            describe(id, client, &mut peers, self.describe_kernel_queues(id))
        });
        json!({
            "engine": self.id.to_string(),
            "version": env!("CARGO_PKG_VERSION"),
            "pid": std::process::id(),
            "cores": cores.collect::<Vec<_>>(),
            "clients": clients.collect::<Vec<_>>(),
            "network": self.net.snapshot(),
        })
    }

    /// Each lane's peers: address, transport and path.
    fn peers(&self) -> HashMap<LaneKey, Vec<(String, String, &'static str)>> {
        let mut peers: HashMap<_, Vec<_>> = HashMap::new();
        for route in self.routes.all.values() {
            let Life::Open { peer, .. } = &route.life else {
                continue;
            };
            let transport = match &route.partner {
                Partner::Remote(on, _) => self
                    .remotes
                    .connections
                    .get(on)
                    .map(|it| it.transport.to_string()),
                Partner::Local(_) => None,
            };
            let transport = transport.unwrap_or_else(|| peer.transport.clone());
            peers.entry(route.lane).or_default().push((
                peer.addresses[0].to_string(),
                transport,
                "engine",
            ));
        }
        for (&client, Client { links, .. }) in &self.clients {
            for (lane, address) in links.values() {
                peers
                    .entry(LaneKey {
                        client,
                        lane: *lane,
                    })
                    .or_default()
                    .push((address.to_string(), "shm".into(), "direct"));
            }
        }
        for list in peers.values_mut() {
            list.sort();
            list.dedup();
        }
        peers
    }
}

fn describe(
    id: ClientId,
    client: &Client,
    peers: &mut HashMap<LaneKey, Vec<(String, String, &str)>>,
    kernel_queues: Vec<Value>,
) -> Option<Value> {
    let member = client.member()?;
    let lanes = client.lanes.iter().map(|(&number, lane)| {
        let peers = peers.remove(&LaneKey { client: id, lane: number }).unwrap_or_default().into_iter();
        let peers = peers.map(|(address, transport, path)| json!({"address": address, "transport": transport, "path": path}));
        json!({
            "lane": number,
            "core": lane.core,
            "packets": lane.traffic.packets.get(),
            "transfers": lane.traffic.transfers.get(),
            "bytes": lane.traffic.bytes.get(),
            "peers": peers.collect::<Vec<_>>(),
        })
    });
    Some(json!({
        "name": member.name.to_string(),
        "pid": client.pid,
        "uid": client.user.uid,
        "thread_mode": member.level,
        "foreign_memory": match member.reach {
            Reach::InProcess => "in_process",
            Reach::ProcessVm(_) => "process_vm",
            Reach::Staged => "staged",
        },
        "regions": client.regions.len(),
        "region_bytes": client.region_bytes,
        "gpu_regions": client.regions.values().filter_map(Registered::describe_gpu).collect::<Vec<_>>(),
        "kernel_queues": kernel_queues,
        "lanes": lanes.collect::<Vec<_>>(),
    }))
}
