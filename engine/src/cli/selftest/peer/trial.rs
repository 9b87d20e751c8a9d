//! Times writes and reads between some of this host's memories and some of the other's.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use corelane::{Filter, Key, Op, Peer, Piece, Region};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Result;
use super::causes::{Cause, End};
use super::host::{self, CHUNK, Facts, Host};
use super::server::{LARGEST_REGION, NAME, Request};
use crate::cli::output::{items, word};

/// Below this share of its links, a transfer is slow.
const FAIR_SHARE: f64 = 0.85;
/// So that a link has work while a completion is on its way.
const IN_FLIGHT: usize = 3;

/// Transfers that run at the same time, each between a memory here and one there.
pub struct Trial {
    pub name: String,
    pub memories: Vec<[usize; 2]>,
}

/// What one direction of a trial came to.
#[derive(Default, Serialize)]
pub struct Row {
    pub name: String,
    pub operation: &'static str,
    /// `passed`, `slow`, `failed` or `skipped`.
    pub result: &'static str,
    pub error: Option<String>,
    pub gbps: Option<f64>,
    pub link_gbps: Option<f64>,
    /// The local and the remote port of each rail that carried data.
    pub rails: Vec<[String; 2]>,
    pub causes: Vec<Cause>,
}

/// This host, joined to the other's server.
pub struct Pair {
    peer: Peer,
    pub host: Host,
    /// Tells an answer from a late one to an earlier request, and one trial's data from another's.
    serial: u64,
}

impl Pair {
    pub fn new(host: Host, address: &str) -> Result<Self> {
        let peer = host.client.peer(&format!("{NAME}@{address}"))?;
        Ok(Self {
            peer,
            host,
            serial: 0,
        })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.serial += 1;
        let (client, peer) = (&self.host.client, &self.peer);
        client.send(peer, self.serial, json!(request).to_string().as_bytes())?;
        let answer = client.recv(Filter::tag(self.serial).from(peer))?;
        let answer: std::result::Result<T, String> = serde_json::from_slice(&answer.data)?;
        Ok(answer.map_err(|error| format!("on the other host, {error}"))?)
    }

    /// The rows for the writes and the reads, up to one that fails.
    pub fn run(&mut self, trial: &Trial, remote: &Facts, time: Duration) -> Vec<Row> {
        tracing::info!("checking {}", trial.name);
        let mut rows = Vec::new();
        if let Err(error) = self.try_to_run(trial, remote, time, &mut rows) {
            rows.push(Row {
                name: trial.name.clone(),
                operation: if rows.is_empty() { "write" } else { "read" },
                result: "failed",
                error: Some(error.to_string()),
                ..Row::default()
            });
        }
        rows
    }

    fn try_to_run(
        &mut self,
        trial: &Trial,
        remote: &Facts,
        time: Duration,
        rows: &mut Vec<Row>,
    ) -> Result<()> {
        // Larger than the caches, unless the link is too slow to move that in a moment.
        let is_quick = self.host.facts.slowdown().is_none() && self.peer.transport() != Some("tcp");
        let len = if is_quick { LARGEST_REGION } else { CHUNK };
        let memories = trial.memories.iter().map(|pair| pair[1]).collect();
        let keys: Vec<Vec<u8>> = self.ask(&Request::Allocate { memories, len })?;
        if keys.len() != trial.memories.len() {
            return Err("the other host sent too few or too many keys".into());
        }
        let (mut flows, seed) = (Vec::new(), self.serial as usize * 16);
        for (pair, key) in trial.memories.iter().zip(keys) {
            let region = self.host.allocate(pair[0], len)?;
            host::fill(&region, seed + flows.len())?;
            flows.push((region, Key::from_bytes(&key)?));
        }

        let writes = self.measure(trial, remote, &flows, true, time)?;
        self.host.client.run(Op::flush(&self.peer))?;
        self.ask::<()>(&Request::Verify { seed })?;
        rows.push(writes);

        flows
            .iter()
            .try_for_each(|(region, _)| host::clear(region))?;
        let reads = self.measure(trial, remote, &flows, false, time)?;
        flows
            .iter()
            .zip(seed..)
            .try_for_each(|((region, _), seed)| host::verify(region, seed))?;
        rows.push(reads);
        Ok(())
    }

    fn measure(
        &self,
        trial: &Trial,
        remote: &Facts,
        flows: &[(Region, Key)],
        writes: bool,
        time: Duration,
    ) -> Result<Row> {
        let (client, len) = (&self.host.client, flows[0].0.len() as u64);
        let op = |flow: usize, len| {
            let ((region, key), piece) = (
                &flows[flow],
                Piece {
                    len,
                    ..Piece::default()
                },
            );
            let op = if writes { Op::write } else { Op::read };
            op(&self.peer, region, key, piece).context(flow as u64)
        };
        // This registers the memory, and leaves half of it for the timed work to prove itself on.
        (0..flows.len()).try_for_each(|flow| client.run(op(flow, len / 2)).map(drop))?;

        let (before, began) = (self.carried(), Instant::now());
        let (mut moved, mut pending, mut failure) = (0, 0, None);
        let mut to_post: Vec<_> = (0..flows.len() * IN_FLIGHT)
            .map(|n| n % flows.len())
            .collect();
        while pending + to_post.len() > 0 {
            for flow in to_post.drain(..) {
                match client.post(op(flow, len)) {
                    Ok(_) => pending += 1,
                    Err(error) => failure = Some(error.to_string()),
                }
            }
            // Each operation has a deadline, so each completes.
            let Some(done) = client.wait(Duration::from_secs(1)) else {
                continue;
            };
            pending -= 1;
            moved += len;
            failure = failure.or(done.result.err().map(|error| error.to_string()));
            if began.elapsed() < time && failure.is_none() {
                to_post.push(done.context as usize);
            }
        }
        let seconds = began.elapsed().as_secs_f64() / self.host.facts.slowdown().unwrap_or(1.0);
        if let Some(error) = failure {
            return Err(error.into());
        }
        let mut rails = self.carried();
        rails.retain(|rail, bytes| *bytes > before.get(rail).copied().unwrap_or(0));
        let row = Row {
            name: trial.name.clone(),
            operation: if writes { "write" } else { "read" },
            gbps: Some(moved as f64 * 8e-9 / seconds),
            rails: rails.into_keys().collect(),
            ..Row::default()
        };
        Ok(self.judge(row, trial, remote))
    }

    /// The bytes that each rail has carried so far.
    fn carried(&self) -> BTreeMap<[String; 2], u64> {
        let (stat, mut totals) = (self.host.engine.stat(), BTreeMap::new());
        let paths = items(&stat["network"]["connections"])
            .iter()
            .flat_map(|it| items(&it["paths"]));
        for rail in paths.flat_map(|path| items(&path["rails"])) {
            let counts = ["bytes_written", "bytes_read"].map(|key| &rail[key]);
            let total = totals
                .entry(["name", "remote"].map(|key| word(&rail[key])))
                .or_default();
            *total += counts.into_iter().filter_map(Value::as_u64).sum::<u64>();
        }
        totals
    }

    fn judge(&self, row: Row, trial: &Trial, remote: &Facts) -> Row {
        let ends =
            [(0, "here", &self.host.facts), (1, "there", remote)].map(|(end, side, facts)| End {
                side,
                facts,
                memories: trial
                    .memories
                    .iter()
                    .map(|pair| &facts.memories[pair[end]])
                    .collect(),
                ports: row
                    .rails
                    .iter()
                    .map(|rail| &*rail[end])
                    .collect::<BTreeSet<_>>(),
            });
        let link = ends
            .iter()
            .map(End::link_mbps)
            .min()
            .filter(|&mbps| mbps > 0);
        let link_gbps = link.map(|mbps| mbps as f64 / 1e3);
        let causes = if self.peer.transport() == Some("tcp") {
            let text =
                "the hosts are joined by tcp; \"corelane doctor HOST:PORT\" says why not by RDMA"
                    .into();
            let has_nic = ends.iter().any(|end| !end.facts.nics.is_empty());
            has_nic
                .then_some(Cause { kind: "tcp", text })
                .into_iter()
                .collect()
        } else if row.rails.is_empty() {
            let mut causes: Vec<_> = ends.iter().flat_map(End::staging).collect();
            if causes.is_empty() {
                let text = "the polling cores staged the data; one of the two logs says why no NIC could register it".into();
                causes.push(Cause {
                    kind: "staging",
                    text,
                });
            }
            causes
        } else {
            ends.iter().flat_map(End::hindrances).collect()
        };
        let is_slow = link_gbps
            .zip(row.gbps)
            .is_some_and(|(link, gbps)| gbps < FAIR_SHARE * link);
        Row {
            result: if is_slow { "slow" } else { "passed" },
            link_gbps,
            causes,
            ..row
        }
    }
}
