//! Results on standard output: tables, quantities, and text that cannot steer a terminal.

#![forbid(unsafe_code)]

use std::fmt;
use std::io::{self, Write};

use serde_json::Value;

use super::{Failure, Outcome};

/// Writes `text`. A reader that has had enough, such as `head`, is no failure.
pub(super) fn print(text: &str) -> Outcome {
    offer(text).map(drop)
}

/// As [`print`], and says whether the reader is still there.
pub(super) fn offer(text: &str) -> Outcome<bool> {
    let mut stdout = io::stdout().lock();
    match stdout
        .write_all(text.as_bytes())
        .and_then(|()| stdout.flush())
    {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Failure::new(format!(
            "cannot write to standard output: {error}"
        ))),
    }
}

pub(super) fn print_json(value: &Value) -> Outcome {
    print(&format!("{value:#}\n"))
}

/// `text` with escapes in place of the characters that move the cursor or reorder a line.
pub(crate) fn plain(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            plain.extend(c.escape_default());
        } else {
            plain.push(c);
        }
    }
    plain
}

/// A string without its quotes, any other value as JSON, and a dash for none.
pub(crate) fn word(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => "-".into(),
        other => other.to_string(),
    }
}

/// The items of a JSON array; none for anything else.
pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A number of bytes to about three digits.
pub(super) fn bytes(amount: f64) -> String {
    scaled(
        amount,
        1024.0,
        &[" B", " KiB", " MiB", " GiB", " TiB", " PiB"],
    )
}

/// A rate in bytes a second, as networks are described.
pub(super) fn bits_per_second(bytes: f64) -> String {
    scaled(8.0 * bytes, 1000.0, &[" b/s", " kb/s", " Mb/s", " Gb/s"])
}

pub(super) fn nanos(amount: f64) -> String {
    scaled(amount, 1000.0, &[" ns", " us", " ms", " s"])
}

/// `amount` in the largest of `units`, each `step` times the last, that it fills.
pub(super) fn scaled(mut amount: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while amount >= step && unit + 1 < units.len() {
        (amount, unit) = (amount / step, unit + 1);
    }
    let decimals = usize::from(unit > 0 && amount < 100.0);
    format!("{amount:.decimals$}{}", units[unit])
}

/// Aligned columns under a heading, then an empty line. With no rows it shows nothing.
pub(super) struct Table<const N: usize>(Vec<[String; N]>);

impl<const N: usize> Table<N> {
    pub fn new(heading: [&str; N]) -> Self {
        Self(vec![heading.map(String::from)])
    }

    pub fn row(&mut self, cells: [String; N]) {
        self.0.push(cells.map(|cell| plain(&cell)));
    }
}

impl<const N: usize> fmt::Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.len() == 1 {
            return Ok(());
        }
        let width = |column: usize| self.0.iter().map(|row| row[column].chars().count()).max();
        let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
        for row in &self.0 {
            let mut line = String::new();
            for (cell, width) in row.iter().zip(widths) {
                line += cell;
                line += &" ".repeat(width + 2 - cell.chars().count());
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        writeln!(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_aligns_its_columns_and_escapes_its_cells() {
        let mut table = Table::new(["NAME", "SIZE"]);
        assert_eq!(table.to_string(), "");
        table.row(["é\u{1b}[H".into(), bytes(1536.0)]);
        table.row(["b".into(), bytes(1023.0)]);
        assert_eq!(
            table.to_string(),
            "NAME       SIZE\né\\u{1b}[H  1.5 KiB\nb          1023 B\n\n"
        );
    }
}
