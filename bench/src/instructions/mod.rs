//! `instructions`: what the hot paths execute, counted by callgrind, which a noisy host cannot
//! disturb. One thread plays both clients and turns inline engines, so the counts repeat.
//!
//! A counted program calls a function named `counted` for each stretch of work, and prints a line
//! `REPEAT OPERATIONS PATH` for each call. The stretches of one repeat of a path are added up.

#![forbid(unsafe_code)]

mod local;
pub mod rdma;

use std::fs;
use std::hint::black_box;
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde::Serialize;

use crate::case::Transport;
use crate::child::Child;
use crate::model::Fabric;
use crate::role::Role;
use crate::site::Site;
use crate::tally::Spread;
use crate::{Usage, rig};

/// How often each path is counted. The median leaves out set-up, and a rare timer.
const REPEATS: usize = 5;
const BURST: usize = 32;

#[derive(Serialize)]
pub struct Count {
    pub path: String,
    /// For each operation, the loop around it included.
    pub instructions: f64,
}

/// Counts every path of a transport; `None` if valgrind is not installed.
pub fn count(transport: Transport) -> Result<Option<Vec<Count>>> {
    if transport == Transport::Tcp {
        bail!(Usage(
            "most of tcp's instructions are the kernel's, which valgrind cannot count".into()
        ));
    }
    let fabric = transport.is_rdma().then(|| Fabric::new(None)).transpose()?;
    let mut overrides = rig::on_loopback(transport);
    overrides.push(("LD_BIND_NOW", "1".into()));
    overrides.extend(fabric.iter().flat_map(|fabric| fabric.host(1)));
    let site = Site::without_daemon(overrides)?;
    let counts = under_callgrind("corelane_bench::instructions::counted", |wrapper| {
        site.start_under(wrapper, &Role::Counted(transport))
    })?;
    if let (Some(fabric), Some(_)) = (fabric, &counts) {
        fabric.check(rdma::PAYLOAD)?;
    }
    Ok(counts)
}

/// Counts within `function` of the program that `start` runs behind the words that it is given.
pub fn under_callgrind(
    function: &str,
    start: impl FnOnce(&[String]) -> Result<Child>,
) -> Result<Option<Vec<Count>>> {
    if Command::new("valgrind").arg("--version").output().is_err() {
        return Ok(None);
    }
    let folder = tempfile::tempdir()?;
    let profile = folder.path().join("profile").display().to_string();
    let mut child = start(&[
        "env".into(),
        // Callgrind counts `rep movsb` once for each byte, so memcpy is kept to vector moves.
        "GLIBC_TUNABLES=glibc.cpu.x86_rep_movsb_threshold=0x7fffffff:glibc.cpu.x86_rep_stosb_threshold=0x7fffffff".into(),
        "valgrind".into(),
        "--quiet".into(),
        "--tool=callgrind".into(),
        format!("--toggle-collect={function}"),
        format!("--dump-after={function}"),
        format!("--callgrind-out-file={profile}"),
    ])?;
    let mut lines = Vec::new();
    while let Some(line) = child.next_line()? {
        lines.push(line);
    }
    let mut samples: Vec<(&str, Vec<f64>)> = Vec::new();
    for (line, dump) in lines.iter().zip(1..) {
        let (repeat, ops, path) = stretch(line).with_context(|| format!("{line:?} is no path"))?;
        let text = fs::read_to_string(format!("{profile}.{dump}"));
        let text = text.context("callgrind counted nothing; the program needs its symbols")?;
        let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
        let total = total.context("callgrind gave no total")?.parse::<f64>()?;
        let index = samples.iter().position(|it| it.0 == path);
        let index = index.unwrap_or_else(|| {
            samples.push((path, Vec::new()));
            samples.len() - 1
        });
        let repeats = &mut samples[index].1;
        repeats.resize(repeat + 1, 0.0);
        repeats[repeat] += total / ops;
    }
    let count = |(path, repeats): (&str, _)| {
        Some(Count {
            path: path.into(),
            instructions: Spread::of(repeats)?.median,
        })
    };
    Ok(Some(samples.into_iter().filter_map(count).collect()))
}

fn stretch(line: &str) -> Option<(usize, f64, &str)> {
    let mut words = line.splitn(3, ' ');
    let (repeat, ops) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
    Some((repeat, ops, words.next()?))
}

/// The counts as a Markdown table.
pub fn table(counts: &[Count]) -> String {
    let line = |path: &str, count: &str| format!("| {path:<52} | {count:>12} |\n");
    let rows = counts
        .iter()
        .map(|it| line(&it.path, &format!("{:.1}", it.instructions)));
    let head = line("one operation, of 8 bytes or a page", "instructions")
        + &line(&"-".repeat(52), "-----------:");
    head + &rows.collect::<String>()
}

/// The work of the process under callgrind.
pub fn run_paths(transport: Transport) -> Result<()> {
    match transport {
        Transport::Shm => local::run(),
        _ => rdma::run(),
    }
}

/// Counts `work` towards one repeat of a path, which has `ops` operations in all.
fn add(repeat: usize, ops: usize, path: &str, mut work: impl FnMut() -> Result<()>) -> Result<()> {
    println!("{repeat} {ops} {path}");
    counted(&mut work)
}

/// Callgrind counts within this function, on this thread, and writes a profile after each call.
#[inline(never)]
fn counted(stretch: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    black_box(stretch())
}
