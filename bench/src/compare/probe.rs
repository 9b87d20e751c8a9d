//! One thing to measure: Corelane, a floor or a peer.

use anyhow::{Context, Result, ensure};

use super::peers::{NixlWay, Peers};
use super::posting;
use super::ucx::Ucx;
use crate::case::{Case, Setup, Test, Transport};
use crate::cpus::Cpus;
use crate::row::Row;
use crate::sharing::Trial;
use crate::{floor, rig};

#[derive(Clone, Debug, PartialEq)]
pub enum Probe {
    Ours(Transport, Setup, Case),
    Sharing(Trial),
    CacheLine,
    /// A copy of the bytes of one operation of this case.
    Memcpy(Case),
    Pipe,
    Ucx(Ucx),
    Iceoryx2,
    /// The instructions of a post on the NIC model, by this line of the `posting` benchmark.
    Posting(&'static str),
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
            Self::Ours(..) | Self::Sharing(_) => "Corelane".into(),
            Self::CacheLine => "cache line".into(),
            Self::Memcpy(_) => "memcpy".into(),
            Self::Pipe => "pipe".into(),
            Self::Posting(line) => (*line).into(),
            Self::Ucx(ucx) => format!("UCX {}", ucx.test),
            Self::Iceoryx2 => "iceoryx2".into(),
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
            Self::Ours(transport, setup, case) => {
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
            Self::CacheLine => Some(floor::cache_line(cpus, seconds)?),
            Self::Memcpy(case) => {
                let pages = (case.test == Test::Pages).then(|| case.pieces());
                Some(floor::memcpy(cpus, case.size, pages, seconds)?)
            }
            Self::Pipe => Some(floor::pipe(cpus, seconds)?),
            Self::Ucx(ucx) => ucx.run(peers, cpus, seconds)?,
            Self::Posting(line) => posting::count(line)?,
            Self::Iceoryx2 => peers.iceoryx2(cpus, seconds)?,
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
}
