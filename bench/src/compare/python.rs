//! The rows that run in Python: a KV cache in many regions, and a model's weights beside gloo.

use std::collections::HashMap;
use std::fs;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::peers::{PATIENCE, Peers};
use super::probe::Probe;
use super::verdict::Target::{AtLeast, AtMost};
use super::verdict::{Comparison, Metric};
use crate::case::Transport::{self, RcMlx5, Shm, Tcp};
use crate::child::Child;
use crate::cpus::Cpus;
use crate::model::{self, Fabric, Link};
use crate::rig;
use crate::row::Row;
use crate::site::Site;

/// Slow enough for two CPUs to play 17 hosts.
const LINK: Link = Link {
    gbps: 400,
    rtt_us: 4,
    slowdown: 8000,
};

/// One run of `python_work.py`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Job {
    pub name: &'static str,
    kind: &'static str,
    transport: Transport,
    /// The processes beside the first.
    others: u8,
}

fn job(name: &'static str, kind: &'static str, transport: Transport, others: u8) -> Probe {
    Probe::Python(Job {
        name,
        kind,
        transport,
        others,
    })
}

pub fn layers() -> Vec<Comparison> {
    let row = |transport| {
        let work = format!("`{transport}`, a request's 6 KiB pages read from 60 regions");
        Comparison::new(
            work,
            Metric::Bandwidth,
            job("Corelane", "layers", transport, 1),
        )
        .against([job("one region", "slab", transport, 1)])
        .target(AtLeast(0.9))
    };
    vec![row(Shm), row(Tcp)]
}

pub fn weights() -> Vec<Comparison> {
    let gloo = [
        job("gloo, by tensor", "gloo", Tcp, 3),
        job("gloo, in buckets", "gloo-buckets", Tcp, 3),
    ];
    let row = |transport, target| {
        let work = format!("`{transport}`, SmolLM2-135M's 272 tensors to three workers");
        Comparison::new(
            work,
            Metric::Bandwidth,
            job("Corelane", "weights", transport, 3),
        )
        .against(gloo.clone())
        .target(AtLeast(target))
    };
    vec![row(Shm, 3.0), row(Tcp, 1.5)]
}

pub fn chain() -> Vec<Comparison> {
    let work = "4 µs: the model's wall time for 64 MiB of tensors to 16 workers";
    let row = Comparison::new(work, Metric::P50, job("Corelane", "chain", RcMlx5, 16));
    vec![
        row.against([job("one worker", "chain", RcMlx5, 1)])
            .target(AtMost(2.0)),
    ]
}

impl Job {
    /// `None` if `bench/peers/install` has not provided PyTorch and our package.
    pub fn run(self, peers: &Peers, cpus: &Cpus, seconds: f64) -> Result<Option<Row>> {
        let is_modelled = self.transport.is_rdma();
        let found = peers
            .installed("torch/bin/python")
            .zip(peers.installed("package"));
        let Some((python, package)) = found.filter(|_| !is_modelled || model::library().is_ok())
        else {
            return Ok(None);
        };
        let site = Site::without_daemon(Vec::new())?;
        let fabric = is_modelled.then(|| Fabric::new(Some(LINK))).transpose()?;
        let host = |rank: u8| {
            let mut variables = HashMap::new();
            variables.extend(
                (self.transport != Shm)
                    .then(|| rig::on_loopback(self.transport))
                    .into_iter()
                    .flatten(),
            );
            variables.extend(fabric.iter().flat_map(|it| it.host(rank + 1)));
            variables
        };
        let hosts: Vec<HashMap<_, _>> = (0..=self.others).map(host).collect();
        let work = json!({
            "kind": self.kind, "hosts": hosts, "seconds": seconds, "folder": site.folder(),
            "cpus": (0..cpus.count()).map(|index| cpus.at(index)).collect::<Vec<_>>(),
        });
        let script = site.folder().join("python_work.py");
        fs::write(&script, include_str!("../../peers/python_work.py"))?;
        let mut command = Command::new(python);
        command
            .arg(script)
            .arg(work.to_string())
            .envs(&hosts[0])
            .env("PYTHONPATH", package)
            .env("OPENBLAS_NUM_THREADS", "1")
            .env("XDG_RUNTIME_DIR", site.folder())
            .env_remove("CORELANE_SOCKET");
        let mut child = Child::start(self.name, &mut command)?.with_patience(PATIENCE);
        let size = child.after("bytes: ")?.parse()?;
        let pass = serde_json::from_str(&child.line()?)?;
        while child.next_line()?.is_some() {}
        fabric.map_or(Ok(()), |it| it.check(size as u64))?;
        Ok(Some(Row {
            nic_model: is_modelled,
            oversubscribed: !is_modelled && usize::from(self.others) >= cpus.count(),
            ..Row::new(self.name, &self.transport.to_string(), size, 1, pass)
        }))
    }
}
