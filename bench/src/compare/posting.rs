//! Reading the `posting` benchmark, which counts the instructions of the mlx5 driver. It needs the
//! NIC model and the driver's insides, so it lives with the tests, and cargo builds it.

use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result};

use crate::row::Row;

/// Its output, of one run, as the counts repeat. `None` outside a checkout, or without the tools.
fn output() -> Option<&'static str> {
    static OUTPUT: OnceLock<Option<String>> = OnceLock::new();
    let run = || {
        let tests = Path::new("tests/benches/posting");
        let has_valgrind = Command::new("valgrind").arg("--version").output().is_ok();
        (tests.exists() && has_valgrind && cfg!(feature = "rdma")).then_some(())?;
        let arguments = [
            "bench",
            "--quiet",
            "--package",
            "corelane-tests",
            "--bench",
            "posting",
        ];
        // It also fails when the target is missed, so its status says nothing here.
        let output = Command::new("cargo").args(arguments).output().ok()?;
        Some(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
    };
    OUTPUT.get_or_init(run).as_deref()
}

/// The count on the line that starts with `name`.
pub fn count(name: &str) -> Result<Option<Row>> {
    let Some(output) = output() else {
        return Ok(None);
    };
    let count = output
        .lines()
        .find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok());
    let count = count.with_context(|| format!("the posting benchmark printed:\n{output}"))?;
    let row = Row {
        test: "posting".into(),
        size: 8,
        verified: true,
        nic_model: true,
        ..Row::default()
    };
    Ok(Some(row.with("instructions", count)))
}
