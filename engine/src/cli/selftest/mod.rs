//! `corelane selftest`: the conformance suite on whatever this host has.

#![forbid(unsafe_code)]

mod gpu;
mod paths;
pub(super) mod peer;

use std::time::Duration;

use serde_json::{Value, json};

use super::output::{self, Table};
use super::{Failure, Outcome};
use crate::Config;
use crate::conformance::{Finding, Verdict};
use paths::Path;

/// One line of the final table.
struct Row {
    name: String,
    findings: Vec<Finding>,
}

impl Row {
    /// A row with one check, named `case`.
    fn single(name: String, case: &str, verdict: Verdict) -> Self {
        let (case, took) = (case.into(), Duration::ZERO);
        let findings = vec![Finding {
            case,
            verdict,
            took,
        }];
        Self { name, findings }
    }

    fn count(&self, result: &str) -> usize {
        let findings = self.findings.iter();
        findings
            .filter(|it| describe(&it.verdict).0 == result)
            .count()
    }
}

fn describe(verdict: &Verdict) -> (&'static str, Option<&str>) {
    match verdict {
        Verdict::Passed => ("passed", None),
        Verdict::Failed(reason) => ("failed", Some(reason)),
        Verdict::Skipped(reason) => ("skipped", Some(reason)),
    }
}

pub(super) fn run(config: &Config, path: &str, case: &str, as_json: bool) -> Outcome {
    if let Some(outcome) = gpu::assist() {
        return outcome.map_err(Failure::new);
    }
    let (chosen, others): (Vec<_>, Vec<_>) = paths::of_this_host(config)?
        .into_iter()
        .partition(|it| it.name.contains(path));
    if chosen.is_empty() {
        let names: Vec<_> = others.into_iter().map(|it| it.name).collect();
        let names = names.join("; ");
        return Err(Failure::usage(format!(
            "--path {path:?} is in none of: {names}"
        )));
    }
    let rows: Vec<_> = chosen.into_iter().map(|path| check(path, case)).collect();
    if rows.iter().any(|row| row.findings.is_empty())
        && !rows
            .iter()
            .any(|row| row.count("passed") + row.count("failed") > 0)
    {
        return Err(Failure::usage(format!(
            "--case {case:?} is in no case's name; --json lists them"
        )));
    }
    if as_json {
        output::print_json(&as_value(&rows))?;
    } else {
        output::print(&as_text(&rows))?;
    }
    match rows.iter().map(|row| row.count("failed")).sum() {
        0usize => Ok(()),
        failed => Err(Failure::new(format!("{failed} of the checks failed"))),
    }
}

fn check(Path { name, plan }: Path, case: &str) -> Row {
    let started = match plan {
        Err(reason) => return Row::single(name, "all", Verdict::Skipped(reason)),
        Ok(_) if name == gpu::PATH => {
            let findings = gpu::run(case);
            return Row { name, findings };
        }
        Ok(plan) => {
            tracing::info!("checking {name}");
            plan.start()
        }
    };
    match started {
        Ok(bench) => Row {
            name,
            findings: bench.run(case),
        },
        Err(reason) => Row::single(name, "start", Verdict::Failed(reason)),
    }
}

fn as_value(rows: &[Row]) -> Value {
    let check = |row: &Row, it: &Finding| {
        let (result, reason) = describe(&it.verdict);
        json!({
            "path": row.name,
            "case": it.case,
            "result": result,
            "reason": reason,
            "seconds": it.took.as_secs_f64(),
        })
    };
    let checks = rows
        .iter()
        .flat_map(|row| row.findings.iter().map(move |it| check(row, it)));
    json!({"version": env!("CARGO_PKG_VERSION"), "checks": checks.collect::<Vec<_>>()})
}

fn as_text(rows: &[Row]) -> String {
    let mut failures = Table::new(["PATH", "FAILED CASE", "REASON"]);
    let mut totals = Table::new(["PATH", "PASSED", "FAILED", "SKIPPED", "REASON"]);
    for row in rows {
        let mut note = String::new();
        for finding in &row.findings {
            match &finding.verdict {
                Verdict::Failed(reason) => {
                    let reason = reason.split_whitespace().collect::<Vec<_>>().join(" ");
                    failures.row([row.name.clone(), finding.case.clone(), reason]);
                }
                Verdict::Skipped(reason) => note.clone_from(reason),
                Verdict::Passed => {}
            }
        }
        let [passed, failed, skipped] =
            ["passed", "failed", "skipped"].map(|it| row.count(it).to_string());
        totals.row([row.name.clone(), passed, failed, skipped, note]);
    }
    format!("{}\n", format!("{failures}{totals}").trim_end())
}
