//! The comparison as text: the host it ran on, the table, and its place in a page of the docs.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use super::plan::GROUPS;
use super::verdict::{Metric, Target, Verdict};
use crate::Usage;
use crate::instructions::{self, Count};
use crate::row::format_time;

const BEGIN: &str = "<!-- begin: corelane-bench compare -->\n";
const END: &str = "<!-- end: corelane-bench compare -->";

/// What a run was made on and with.
#[derive(Serialize)]
pub struct Conditions {
    pub cpu: String,
    pub virtual_machine: bool,
    pub cpus: usize,
    pub kernel: String,
    pub optimised: bool,
    pub versions: BTreeMap<&'static str, String>,
    pub rounds: usize,
    pub seconds: f64,
}

impl Conditions {
    pub fn here(
        cpus: usize,
        mut versions: BTreeMap<&'static str, String>,
        rounds: usize,
        seconds: f64,
    ) -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let info = read("/proc/cpuinfo");
        let field = |name: &str| {
            let mut fields = info.lines().filter_map(|line| line.split_once(':'));
            Some(fields.find(|field| field.0.trim() == name)?.1.trim())
        };
        let cpu = match (field("model name"), field("cpu family"), field("model")) {
            (Some(name), Some(family), Some(model)) => {
                format!("{name} (family {family}, model {model})")
            }
            _ => std::env::consts::ARCH.into(),
        };
        versions.insert("Corelane", env!("CARGO_PKG_VERSION").into());
        let release = read("/proc/sys/kernel/osrelease");
        Self {
            cpu,
            virtual_machine: field("flags").is_some_and(|flags| flags.contains("hypervisor")),
            cpus,
            kernel: release
                .trim()
                .split(['-', '+'])
                .next()
                .unwrap_or_default()
                .into(),
            optimised: !cfg!(debug_assertions),
            versions,
            rounds,
            seconds,
        }
    }

    fn describe(&self) -> String {
        let Self {
            cpu,
            cpus,
            kernel,
            rounds,
            seconds,
            ..
        } = self;
        let kind = if self.virtual_machine {
            "virtual CPUs"
        } else {
            "CPUs"
        };
        let versions = self
            .versions
            .iter()
            .map(|(name, version)| format!("{name} {version}"));
        let versions = versions.collect::<Vec<_>>().join(", ");
        let build = if self.optimised {
            ""
        } else {
            " **Corelane was built without optimisation.**"
        };
        format!(
            "{cpus} {kind} of {cpu}, Linux {kernel}. {versions}.\nRounds: {rounds}, of {seconds} s a figure.{build}\n"
        )
    }
}

/// The conditions and a table for each section, as Markdown.
pub fn markdown(conditions: &Conditions, verdicts: &[Verdict], counts: &[Count]) -> String {
    let section = |verdict: &Verdict| {
        let group = GROUPS.iter().find(|group| group.name == verdict.group);
        group.map_or("", |group| group.section)
    };
    let mut text = conditions.describe();
    for rows in verdicts.chunk_by(|a, b| section(a) == section(b)) {
        text += &format!("\n{}\n\n{}", section(&rows[0]), table(rows));
    }
    let count = |is: fn(&&Verdict) -> bool| verdicts.iter().filter(is).count();
    let met = count(|it| it.met == Some(true));
    let targets = count(|it| it.target.or(it.bound).is_some());
    text += &format!("\n{met} of {targets} targets are met.\n");
    if !counts.is_empty() {
        text += &format!("\n{}", instructions::table(counts));
    }
    text
}

/// Its columns also line up in a terminal.
fn table(verdicts: &[Verdict]) -> String {
    let heads = [
        "work",
        "Corelane",
        "against",
        "ratio (range)",
        "target",
        "met",
    ]
    .map(String::from);
    let rows: Vec<_> = std::iter::once(heads)
        .chain(verdicts.iter().map(cells))
        .collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = [0, 1, 2, 3, 4, 5].map(|column| width(column).unwrap_or(0));
    let line = |cells: &[String; 6]| {
        let cells = cells
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("| {cell:width$} "));
        cells.collect::<String>() + "|\n"
    };
    let mut lines: Vec<_> = rows.iter().map(line).collect();
    lines.insert(1, line(&widths.map(|width| "-".repeat(width))));
    lines.concat()
}

fn cells(verdict: &Verdict) -> [String; 6] {
    let format = |value| verdict.metric.format(value);
    let mut ours = verdict
        .ours
        .map_or("not measured".into(), |it| format(it.median));
    if let Some(nanos) = verdict.ours_p50_ns {
        ours += &format!(" at {}", format_time(nanos));
    }
    if verdict.oversubscribed {
        ours += ", oversubscribed";
    }
    let best = verdict.against.as_ref().zip(verdict.theirs);
    let best = best.map(|(name, theirs)| format!("{name}: {}", format(theirs.median)));
    let missing = verdict
        .missing
        .iter()
        .map(|name| format!("{name}: not measured"));
    let digits = |value: f64| format!("{value:.*}", if value < 9.995 { 2 } else { 1 });
    let ratio = verdict.ratio.map(|it| {
        if it.min == it.max {
            return digits(it.median);
        }
        format!(
            "{} ({}–{})",
            digits(it.median),
            digits(it.min),
            digits(it.max)
        )
    });
    let describe = |target, show: &dyn Fn(f64) -> String| match target {
        Target::AtMost(bound) => format!("≤ {}", show(bound)),
        Target::AtLeast(bound) => format!("≥ {}", show(bound)),
        Target::Between(low, high) => format!("{}–{}", show(low), show(high)),
    };
    let figure = |bound: f64| match verdict.metric {
        Metric::LinkShare => format!("{:.0}%", bound * 100.0),
        _ => bound.to_string(),
    };
    let ratio_of = |bound| format!("{bound}×");
    let targets = [
        verdict.bound.map(|it| describe(it, &figure)),
        verdict.target.map(|it| describe(it, &ratio_of)),
    ];
    let targets: Vec<_> = targets.into_iter().flatten().collect();
    let met = match verdict.met {
        Some(true) => "yes",
        Some(false) => "**no**",
        None if targets.is_empty() => "",
        None => "unknown",
    };
    [
        verdict.work.clone(),
        ours,
        best.into_iter()
            .chain(missing)
            .collect::<Vec<_>>()
            .join("; "),
        ratio.unwrap_or_default(),
        targets.join(", "),
        met.into(),
    ]
}

/// The text of `page`, with `table` between its two markers.
pub fn splice(page: &Path, table: &str) -> Result<String> {
    let text = fs::read_to_string(page);
    let text = text.map_err(|cause| Usage(format!("cannot read {}: {cause}", page.display())))?;
    let parts = text
        .split_once(BEGIN)
        .and_then(|(head, rest)| Some((head, rest.split_once(END)?.1)));
    let why = || {
        Usage(format!(
            "{} needs the lines {} and {END}",
            page.display(),
            BEGIN.trim()
        ))
    };
    let (head, tail) = parts.with_context(why)?;
    Ok([head, BEGIN, table, END, tail].concat())
}
