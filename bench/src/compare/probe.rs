//! One thing to measure: Corelane, a floor or a peer.

use anyhow::{Context, Result, ensure};

use super::mpi::Mpi;
use super::peers::{NixlWay, Peers};
use super::python::Job;
use super::ucx::{self, Ucx};
use super::{fabric, posting};
use crate::case::{Case, Setup, Test, Transport};
use crate::cpus::Cpus;
use crate::instructions::{self, Count, rdma};
use crate::model::{self, Link};
use crate::row::Row;
use crate::service::{Carrier, Load};
use crate::sharing::Trial;
use crate::{floor, rig, trips};

#[derive(Clone, Debug, PartialEq)]
pub enum Probe {
    Ours(Transport, Setup, Case),
    Sharing(Trial),
    Service(Load),
    CacheLine,
    /// A copy of the bytes of one operation of this case.
    Memcpy(Case),
    Pipe,
    /// One plain socket that carries the bytes of one operation of this case.
    Socket(Case),
    /// The round trips of each work over a distant `tcp`, as fields of one row.
    Trips,
    /// What many peers cost an engine on the NIC model, as fields of one row.
    Hosts,
    /// The instructions of each path, as fields of one row.
    Instructions(Transport),
    /// The same, of UCX on the NIC model.
    UcxInstructions,
    Ucx(Ucx),
    /// UCX's 4 KiB pages on the NIC model.
    UcxPages {
        link: Link,
        read: bool,
        endpoints: usize,
    },
    Iceoryx2,
    Python(Job),
    Mpi(Mpi),
    /// The instructions of a post on the NIC model, by this line of the `posting` benchmark.
    Posting(&'static str),
    /// Two modelled GPU servers, by this line of the `fabric` benchmark.
    Fabric(&'static str),
    Nixl {
        transport: Transport,
        case: Case,
        way: NixlWay,
    },
    Mooncake {
        case: Case,
        threads: usize,
    },
}

impl Probe {
    /// Whose figure this is, and with which of its settings.
    pub fn name(&self) -> String {
        match self {
            Self::Ours(Transport::Tcp, setup, _) if !setup.encrypted => "Corelane, plain".into(),
            Self::Ours(..) | Self::Sharing(_) | Self::Trips | Self::Instructions(_) => {
                "Corelane".into()
            }
            Self::Service(load) => match load.carrier {
                Carrier::Corelane => "Corelane".into(),
                Carrier::Connections => "tokio TCP".into(),
                Carrier::Pipeline => "tokio TCP, one pipeline".into(),
            },
            Self::Hosts => "Corelane".into(),
            Self::Socket(_) => "one socket".into(),
            Self::UcxInstructions => "UCX".into(),
            Self::CacheLine => "cache line".into(),
            Self::Memcpy(_) => "memcpy".into(),
            Self::Pipe => "pipe".into(),
            Self::Python(job) => job.name.into(),
            Self::Posting(line) => (*line).into(),
            Self::Fabric(_) => "Corelane".into(),
            Self::Ucx(ucx) => format!("UCX {}", ucx.test),
            Self::UcxPages { endpoints: 1, .. } => "UCX, 1 endpoint".into(),
            Self::UcxPages { endpoints, .. } => format!("UCX, {endpoints} endpoints"),
            Self::Iceoryx2 => "iceoryx2".into(),
            Self::Mpi(mpi) => mpi.name().into(),
            Self::Nixl { way, .. } => match way {
                NixlWay::Polling => "NIXL, polling".into(),
                NixlWay::ProgressThread => "NIXL, progress thread".into(),
                NixlWay::LargeSegments => "NIXL, large segments".into(),
            },
            Self::Mooncake { threads: 1, .. } => "Mooncake, 1 thread".into(),
            Self::Mooncake { threads, .. } => format!("Mooncake, {threads} threads"),
        }
    }

    /// Measures for about `seconds`; `None` if the program that it needs is not installed.
    pub fn run(&self, peers: &Peers, cpus: &Cpus, seconds: f64) -> Result<Option<Row>> {
        let row = match self {
            Self::Ours(transport, ..) | Self::Instructions(transport)
                if transport.is_rdma() && model::library().is_err() =>
            {
                None
            }
            Self::Ours(transport, setup, case) => {
                let seconds = setup
                    .link
                    .map_or(seconds, |link| link.seconds(case.is_alone()));
                let (cases, mut row) = (
                    [Case {
                        seconds,
                        ..case.clone()
                    }],
                    None,
                );
                rig::on_this_host(*transport, setup, cpus, &cases, |it| {
                    row = Some(it);
                    Ok(())
                })?;
                Some(row.context("the client gave no result")?)
            }
            Self::Sharing(trial) => Some(trial.run(cpus, seconds)?),
            Self::Service(load) => Some(load.measure(cpus, seconds)?),
            Self::Hosts if model::library().is_err() => None,
            Self::Hosts => Some(crate::hosts::run(crate::hosts::PEERS)?),
            Self::CacheLine => Some(floor::cache_line(cpus, seconds)?),
            Self::Memcpy(case) => {
                let pages = (case.test == Test::Pages).then(|| case.pieces());
                Some(floor::memcpy(cpus, case.size, pages, seconds)?)
            }
            Self::Socket(case) => Some(floor::socket(cpus, case.size * case.pieces(), seconds)?),
            Self::Trips => Some(all_trips()?),
            Self::Instructions(transport) => instructions::count(*transport)?.map(counted),
            Self::UcxInstructions => ucx::instructions(peers)?.map(counted),
            Self::Pipe => Some(floor::pipe(cpus, seconds)?),
            Self::Ucx(ucx) => ucx.run(peers, cpus, seconds)?,
            Self::UcxPages {
                link,
                read,
                endpoints,
            } => ucx::pages(peers, *link, *read, *endpoints)?,
            Self::Posting(line) => posting::count(line)?,
            Self::Python(job) => job.run(peers, cpus, seconds)?,
            Self::Fabric(line) => fabric::share(line)?,
            Self::Iceoryx2 => peers.iceoryx2(cpus, seconds)?,
            Self::Mpi(mpi) => mpi.run(peers, cpus, seconds)?,
            Self::Nixl {
                transport,
                case,
                way,
            } => peers.nixl(*transport, case, *way, cpus, seconds)?,
            Self::Mooncake { case, threads } => peers.mooncake(case, *threads, cpus, seconds)?,
        };
        let is_wrong = row.as_ref().is_some_and(|row| !row.verified);
        let checks_data = !matches!(self, Self::Ucx(_) | Self::Mooncake { .. });
        ensure!(
            !(is_wrong && checks_data),
            "the data that arrived is not what was sent"
        );
        Ok(row)
    }

    /// The instruction counts in one of this probe's rows, for their own table.
    pub fn counts(&self, row: &Row) -> Vec<Count> {
        let prefix = match self {
            Self::Instructions(Transport::Shm) => String::new(),
            Self::Instructions(transport) => format!("`{transport}`: "),
            Self::UcxInstructions => "UCX: ".into(),
            _ => return Vec::new(),
        };
        let count = |(path, value): (&String, &serde_json::Value)| {
            Some(Count {
                path: prefix.clone() + path,
                instructions: value.as_f64()?,
            })
        };
        let is_sum = |path: &String| rdma::WORKS.contains(&path.as_str());
        let paths = row.more.iter().filter(|it| !is_sum(it.0));
        paths.filter_map(count).collect()
    }
}

fn with_fields() -> Row {
    Row {
        verified: true,
        ..Row::default()
    }
}

/// A work's two ends are also added up, under its name.
fn counted(counts: Vec<Count>) -> Row {
    let sum = |work: &'static str| {
        let find = |end| counts.iter().find(|it| it.path == format!("{work}, {end}"));
        let [initiator, target] = rdma::ENDS.map(find);
        Some((work, initiator?.instructions + target?.instructions))
    };
    let each = counts.iter().map(|it| (&*it.path, it.instructions));
    let sums: Vec<_> = rdma::WORKS.into_iter().filter_map(sum).collect();
    let all = each.chain(sums);
    all.fold(with_fields(), |row, (path, count)| row.with(path, count))
}

fn all_trips() -> Result<Row> {
    let mut all = with_fields();
    trips::run(&trips::Flags::default(), |row| {
        let work = row.more["work"].as_str().context("a row names no work")?;
        all.more
            .insert(work.into(), row.more["round_trips"].clone());
        all.verified &= row.verified;
        Ok(())
    })?;
    Ok(all)
}
