//! `compare`: Corelane, the floor and its peers on the same CPUs, in interleaved rounds.
//!
//! The `plan` lists rows in groups. A round runs each `probe` of a group once, so a ratio is always
//! between figures taken seconds apart; `verdict` makes the ratios, for `report` and `plot`.

#![forbid(unsafe_code)]

mod fabric;
mod mpi;
mod peers;
mod plan;
mod plot;
mod posting;
mod probe;
mod python;
mod report;
mod ucx;
mod verdict;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::PossibleValuesParser;
use serde_json::json;

use crate::cpus::Cpus;
use crate::row::{Row, progress};
use peers::Peers;
use plan::{GROUPS, Group};
use probe::Probe;
use report::Conditions;

#[derive(Args)]
pub struct Flags {
    /// The groups of rows to run [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',',
          value_parser = PossibleValuesParser::new(GROUPS.iter().map(|group| group.name)))]
    rows: Vec<String>,
    /// How often each figure is measured
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Where bench/peers/install put the peers [default: peers, in the target folder]
    #[arg(long, value_name = "DIR")]
    peers: Option<PathBuf>,
    /// Where results.json and the plots go [default: compare, in the target folder]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Also put the table into this page, and the plots into the folder plots beside it
    #[arg(long, value_name = "FILE", conflicts_with = "rows")]
    page: Option<PathBuf>,
}

/// A group's probes, each once, with no rounds yet.
fn probes(group: &Group) -> Vec<(Probe, Vec<Option<Row>>)> {
    let mut probes: Vec<(Probe, _)> = Vec::new();
    for probe in (group.rows)().iter().flat_map(|row| row.probes()) {
        if probes.iter().all(|(known, _)| known != probe) {
            probes.push((probe.clone(), Vec::new()));
        }
    }
    probes
}

pub fn run(flags: &Flags, cpus: &Cpus, seconds: f64, as_json: bool) -> Result<()> {
    let program = env::current_exe()?;
    let target = program.ancestors().nth(2).unwrap_or(Path::new("."));
    let peers = Peers::new(flags.peers.clone().unwrap_or(target.join("peers")));
    let out = flags.out.clone().unwrap_or(target.join("compare"));
    fs::create_dir_all(&out)
        .with_context(|| format!("cannot make {}; set --out", out.display()))?;
    let mut plot_folders = vec![out.clone()];
    if let Some(page) = &flags.page {
        report::splice(page, "")?;
        plot_folders.push(page.with_file_name("plots"));
        fs::create_dir_all(&plot_folders[1])?;
    }

    let is_chosen =
        |group: &&Group| flags.rows.is_empty() || flags.rows.contains(&group.name.into());
    let mut groups: Vec<_> = GROUPS
        .iter()
        .filter(is_chosen)
        .map(|it| (it, probes(it)))
        .collect();
    let rounds = usize::from(flags.rounds);
    let rounds_of = |group: &Group| if group.varies { rounds } else { 1 };
    let steps = groups.iter().map(|it| rounds_of(it.0) * it.1.len());
    let bar = progress(steps.sum());
    let mut failures = 0;
    for round in 1..=rounds {
        if bar.is_hidden() && groups.iter().any(|it| round <= rounds_of(it.0)) {
            eprintln!("round {round} of {rounds}");
        }
        for (group, probes) in groups.iter_mut().filter(|it| round <= rounds_of(it.0)) {
            let mut order: Vec<_> = probes.iter_mut().collect();
            // So that nobody always runs first.
            if round.is_multiple_of(2) {
                order.reverse();
            }
            for (probe, rows) in order {
                let name = format!("{}: {}", group.name, probe.name());
                bar.set_message(name.clone());
                tracing::info!("{name}");
                rows.push(probe.run(&peers, cpus, seconds).unwrap_or_else(|error| {
                    bar.suspend(|| eprintln!("corelane-bench: {name}: {error:#}"));
                    failures += 1;
                    None
                }));
                bar.inc(1);
            }
        }
    }
    drop(bar);

    let (mut verdicts, mut figures, mut counts) = (Vec::new(), Vec::new(), Vec::new());
    for (group, probes) in &groups {
        let judged: Vec<_> = (group.rows)()
            .iter()
            .map(|row| row.judge(group.name, probes))
            .collect();
        for folder in &plot_folders {
            match group.name {
                "latency" => plot::latency(&folder.join("latency.svg"), probes)?,
                "sizes" => plot::bandwidth(&folder.join("bandwidth.svg"), &judged)?,
                _ => {}
            }
        }
        verdicts.extend(judged);
        for (probe, rows) in probes {
            counts.extend(rows.iter().flatten().flat_map(|row| probe.counts(row)));
            figures.push(json!({"group": group.name, "of": probe.name(), "rounds": rows}));
        }
    }
    let conditions = Conditions::here(cpus.count(), peers.versions(), rounds, seconds);
    let results = json!({
        "conditions": conditions, "rows": verdicts, "instructions": counts, "figures": figures,
    });
    fs::write(
        out.join("results.json"),
        serde_json::to_string_pretty(&results)?,
    )?;
    let table = report::markdown(&conditions, &verdicts, &counts);
    if let Some(page) = &flags.page {
        fs::write(page, report::splice(page, &table)?)?;
    }
    match as_json {
        true => verdicts
            .iter()
            .try_for_each(|it| writeln!(io::stdout(), "{}", json!(it)))?,
        false => write!(io::stdout(), "{table}")?,
    }
    if verdicts.iter().any(|it| !it.missing.is_empty()) {
        eprintln!("Some peers were not measured; `make compare` installs them.");
    }
    eprintln!(
        "Every round's figures are in {}.",
        out.join("results.json").display()
    );
    ensure!(failures == 0, "{failures} measurements failed");
    Ok(())
}
