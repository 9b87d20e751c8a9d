//! A result, and printing results as a table or as JSON lines.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::io::{self, Write};

use anyhow::{Result, ensure};
use corelane_config::format_size;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::tally::{Pass, Percentiles};

/// One measurement's figures. The field names are those of the JSON output.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Row {
    pub test: String,
    pub transport: String,
    /// What sets this row apart from the test's plain form.
    pub variant: String,
    pub size: usize,
    pub p50_ns: Option<f64>,
    pub p99_ns: Option<f64>,
    pub ops_per_s: f64,
    pub bytes_per_s: f64,
    pub verified: bool,
    /// The NIC was the software model, so the figures say nothing about hardware.
    pub nic_model: bool,
    /// More threads were busy than there were CPUs.
    pub oversubscribed: bool,
    pub percentiles_ns: Percentiles,
    /// The settings, and the figures that only some tests have.
    #[serde(flatten)]
    pub more: Map<String, Value>,
}

impl Row {
    /// A pass whose operations each moved `pieces` times `size` bytes.
    pub fn new(test: &str, transport: &str, size: usize, pieces: usize, pass: Pass) -> Self {
        let ops_per_s = pass.ops as f64 / pass.seconds;
        Self {
            test: test.into(),
            transport: transport.into(),
            size,
            p50_ns: pass.percentiles.at(50.0),
            p99_ns: pass.percentiles.at(99.0),
            ops_per_s,
            bytes_per_s: ops_per_s * (size * pieces) as f64,
            verified: pass.is_sound,
            percentiles_ns: pass.percentiles,
            ..Self::default()
        }
    }

    pub fn variant(self, variant: impl Into<String>) -> Self {
        let variant = variant.into();
        Self { variant, ..self }
    }

    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.more.insert(name.into(), value.into());
        self
    }

    fn cells(&self) -> [String; 9] {
        let time = |nanos: Option<f64>| nanos.map_or("-".into(), format_time);
        let notes = [
            (true, self.variant.as_str()),
            (self.oversubscribed, "oversubscribed"),
            (self.nic_model, "NIC MODEL, not a hardware speed"),
        ];
        let notes = notes.iter().filter(|it| it.0 && !it.1.is_empty());
        [
            self.test.clone(),
            self.transport.clone(),
            format_bytes(self.size),
            time(self.p50_ns),
            time(self.p99_ns),
            format_rate(self.ops_per_s),
            format_bandwidth(self.bytes_per_s),
            if self.verified { "ok" } else { "WRONG" }.into(),
            notes.map(|it| it.1).collect::<Vec<_>>().join(", "),
        ]
    }
}

/// Three significant digits, with the unit that fits. Each unit is 1,000 of the one before.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$}{}", units[unit])
}

pub fn format_time(nanos: f64) -> String {
    scaled(nanos, &[" ns", " µs", " ms", " s"])
}

pub fn format_rate(per_second: f64) -> String {
    scaled(per_second, &["/s", " k/s", " M/s", " G/s"])
}

pub fn format_bandwidth(bytes: f64) -> String {
    match bytes {
        0.0 => "-".into(),
        _ => scaled(bytes, &[" B/s", " kB/s", " MB/s", " GB/s"]),
    }
}

pub fn format_bytes(bytes: usize) -> String {
    let text = format_size(bytes);
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    format!("{number} {}", if unit.is_empty() { "B" } else { unit })
}

/// A bar on standard error, shown only on a terminal.
pub fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}");
    ProgressBar::new(steps as u64)
        .with_style(style.expect("the template is well formed"))
        .with_finish(ProgressFinish::AndClear)
}

/// Prints rows as they come, under a progress bar.
pub struct Printer {
    json: bool,
    bar: ProgressBar,
    has_heads: Cell<bool>,
}

impl Printer {
    pub fn new(json: bool, rows: usize) -> Self {
        let bar = progress(rows);
        bar.tick();
        let has_heads = Cell::new(false);
        Self {
            json,
            bar,
            has_heads,
        }
    }

    /// Starts a part of the table.
    pub fn heading(&self, text: &str) -> Result<()> {
        if !self.json {
            self.bar.suspend(|| writeln!(io::stdout(), "\n{text}"))?;
            self.has_heads.set(false);
        }
        Ok(())
    }

    /// Prints a row, and fails if its data was wrong.
    pub fn print(&self, row: &Row) -> Result<()> {
        let heads = [
            "test",
            "transport",
            "size",
            "p50",
            "p99",
            "rate",
            "bandwidth",
            "data",
            "",
        ];
        let text = match (self.json, self.has_heads.replace(true)) {
            (true, _) => serde_json::to_string(row)?,
            (false, false) => line(heads.map(String::from)) + "\n" + &line(row.cells()),
            (false, true) => line(row.cells()),
        };
        self.bar.suspend(|| writeln!(io::stdout(), "{text}"))?;
        self.bar.inc(1);
        ensure!(row.verified, "the data that arrived is not what was sent");
        Ok(())
    }
}

fn line([test, transport, size, p50, p99, rate, bytes, data, notes]: [String; 9]) -> String {
    let figures = format!("{size:>8} {p50:>9} {p99:>9} {rate:>10} {bytes:>11}");
    let line = format!("{test:<9} {transport:<9} {figures}  {data:<5} {notes}");
    line.trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits_across_units() {
        let times = [9.994, 87.25, 999.4, 999.6, 12_340.0].map(format_time);
        assert_eq!(
            times,
            ["9.99 ns", "87.2 ns", "999 ns", "1.00 µs", "12.3 µs"]
        );
        assert_eq!([0, 8, 4096].map(format_bytes), ["0 B", "8 B", "4 KiB"]);
    }
}
