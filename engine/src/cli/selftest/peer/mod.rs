//! `selftest --peer`: moves checked data between each kind of memory of two hosts, compares its
//! speed with the links', and names what is likely to hold it back.

mod causes;
mod host;
mod server;
mod trial;

use std::fs;
use std::path::Path;
use std::time::Duration;

use corelane::Options;
use serde_json::json;

use crate::Config;
use crate::cli::output::{self, Table, plain};
use crate::cli::{Failure, Outcome};
use host::{Facts, Host};
use server::Request;
pub(in crate::cli) use server::serve;
use trial::{Pair, Row, Trial};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What the command line asks for.
pub(in crate::cli) struct Check<'a> {
    pub address: &'a str,
    /// Only the trials whose names contain this are run.
    pub filter: &'a str,
    /// For each direction of each trial.
    pub time: Duration,
    pub report: &'a Path,
    pub as_json: bool,
}

impl Check<'_> {
    pub fn run(&self, mut config: Config) -> Outcome {
        // A daemon may be running, and holding the port.
        (config.network.listen, config.network.advertise) = (None, None);
        let mut pair = self.join(&config).map_err(Failure::new)?;
        let remote: Facts = pair.ask(&Request::Describe).map_err(|error| {
            Failure::new(format!("no selftest answers at {}: {error}; run \"corelane selftest --serve\" there, with the same network.key_file", self.address))
        })?;
        let (trials, mut rows) = (plan(&pair.host.facts, &remote), Vec::new());
        for trial in trials.iter().filter(|it| it.name.contains(self.filter)) {
            rows.extend(pair.run(trial, &remote, self.time));
        }
        for nic in pair
            .host
            .facts
            .nics
            .iter()
            .filter(|nic| nic.path_mtu.is_some())
        {
            let port = nic.port.name();
            let trial = Trial {
                name: format!("host memory over {port} alone"),
                memories: vec![[0, 0]],
            };
            let is_used = rows
                .iter()
                .flat_map(|row| &row.rails)
                .any(|rail| rail[0] == port);
            if !is_used && !trials.is_empty() && trial.name.contains(self.filter) {
                rows.extend(self.over_one_port(config.clone(), &port, trial, &remote));
            }
        }
        let stat = pair.host.engine.stat();
        if let Err(error) = pair.ask::<()>(&Request::Finish) {
            tracing::warn!("the other host's selftest may still be waiting: {error}");
        }
        if rows.is_empty() {
            let names: Vec<_> = trials.into_iter().map(|it| it.name).collect();
            return Err(Failure::usage(format!(
                "--path {:?} is in none of: {}",
                self.filter,
                plain(&names.join("; "))
            )));
        }

        let slowdown = pair.host.facts.slowdown();
        let report = json!({
            "here": pair.host.facts,
            "there": remote,
            "nic_model_slowdown": slowdown,
            "checks": rows,
            "stat": stat,
        });
        match self.as_json {
            true => output::print_json(&report)?,
            false => output::print(&as_text(&rows, slowdown.is_some()))?,
        }
        let file = self.report.display();
        fs::write(self.report, format!("{report:#}\n")).map_err(|error| {
            Failure::new(format!(
                "cannot write {file}: {error}; choose another --report"
            ))
        })?;
        tracing::info!(
            "the report is in {file}; it holds both hosts' addresses and settings, and no key"
        );
        match rows.iter().filter(|row| row.result == "failed").count() {
            0 => Ok(()),
            failed => Err(Failure::new(format!("{failed} of the checks failed"))),
        }
    }

    fn join(&self, config: &Config) -> Result<Pair> {
        Pair::new(Host::start(config, Options::new())?, self.address)
    }

    /// Checks a port that no memory has chosen. It may well be on another network.
    fn over_one_port(
        &self,
        mut config: Config,
        port: &str,
        trial: Trial,
        remote: &Facts,
    ) -> Vec<Row> {
        config.select.require_rdma = true;
        let mut join = || -> Result<Pair> {
            config.set("select.nics", port)?;
            let mut pair = self.join(&config)?;
            pair.ask::<Facts>(&Request::Describe)?;
            Ok(pair)
        };
        match join() {
            Ok(mut pair) => pair.run(&trial, remote, self.time),
            Err(error) => vec![Row {
                name: trial.name,
                operation: "-",
                result: "skipped",
                error: Some(error.to_string()),
                ..Row::default()
            }],
        }
    }
}

/// Host memory at both ends and at each, every GPU with its like and with one half-way round the
/// other host, and then all of the GPUs at once.
fn plan(here: &Facts, there: &Facts) -> Vec<Trial> {
    if there.memories.is_empty() {
        return Vec::new();
    }
    let [ours, theirs] = [here, there].map(|facts| facts.memories.len() - 1);
    let shifted = |by: usize| -> Vec<[usize; 2]> {
        let partner = |gpu: usize| (gpu + by).checked_rem(theirs).map_or(0, |it| it + 1);
        (0..ours).map(|gpu| [gpu + 1, partner(gpu)]).collect()
    };
    let (alike, crosswise) = (shifted(0), shifted(theirs / 2));
    let mut pairs = vec![[0, 0], [0, theirs.min(1)], [ours.min(1), 0]];
    pairs.extend(alike.iter().chain(&crosswise));
    pairs.extend((ours..theirs).map(|gpu| [0, gpu + 1]));
    pairs.sort_unstable();
    pairs.dedup();
    let alone = |pair: [usize; 2]| Trial {
        name: format!(
            "{} to {}",
            here.memories[pair[0]].name, there.memories[pair[1]].name
        ),
        memories: vec![pair],
    };
    let mut trials: Vec<_> = pairs.into_iter().map(alone).collect();
    if ours.min(theirs) > 1 {
        for (name, memories) in [
            ("all GPUs at once", alike),
            ("all GPUs at once, crosswise", crosswise),
        ] {
            trials.push(Trial {
                name: name.into(),
                memories,
            });
        }
    }
    trials
}

fn as_text(rows: &[Row], is_model: bool) -> String {
    let mut table = Table::new([
        "CHECK",
        "OPERATION",
        "RESULT",
        "Gb/s",
        "LINK",
        "RAILS",
        "NOTES",
    ]);
    let mut notes: Vec<&str> = Vec::new();
    for row in rows {
        let mut said: Vec<&str> = row
            .causes
            .iter()
            .map(|it| &*it.text)
            .chain(row.error.as_deref())
            .collect();
        if row.result == "slow" && said.is_empty() {
            said.push("no cause was found; look at other load on the CPUs and the fabric, at PCIe ACS and the IOMMU, and on RoCE at rdma.traffic_class");
        }
        let mut number = |text| {
            let known = notes.iter().position(|&it| it == text);
            let index = known.unwrap_or(notes.len());
            notes.extend(known.is_none().then_some(text));
            format!("[{}]", index + 1)
        };
        let rate = |gbps: Option<f64>| gbps.map_or("-".into(), |it| format!("{it:.1}"));
        let rails = match &row.rails[..] {
            [] => "-".into(),
            [[local, remote]] => format!("{local} -> {remote}"),
            several => several.len().to_string(),
        };
        let numbers: Vec<_> = said.into_iter().map(&mut number).collect();
        table.row([
            row.name.clone(),
            row.operation.into(),
            row.result.into(),
            rate(row.gbps),
            rate(row.link_gbps),
            rails,
            numbers.join(" "),
        ]);
    }
    let notes = (1..)
        .zip(notes)
        .map(|(number, text)| format!("[{number}] {}\n", plain(text)));
    let label = if is_model {
        "These are the NIC model's speeds, in its own time, and not hardware's.\n"
    } else {
        ""
    };
    format!("{table}{}{label}", notes.collect::<String>())
}
