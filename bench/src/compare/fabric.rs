//! Reading the `fabric` benchmark, which runs two modelled GPU servers. It needs the stand-in for
//! CUDA, so it lives with the tests, and cargo builds it.

use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result};

use crate::row::Row;

/// Its lines, and what each measures.
pub const LINES: [(&str, &str); 4] = [
    (
        "eight GPUs, write",
        "8 links, 8 GPUs writing to the other socket's",
    ),
    (
        "eight GPUs, read",
        "8 links, 8 GPUs reading from the other socket's",
    ),
    (
        "host memory, write",
        "its socket's 4 links, one write of host memory",
    ),
    (
        "host memory, read",
        "its socket's 4 links, one read of host memory",
    ),
];

/// Its output, of one run. `None` outside a checkout.
fn output() -> Option<&'static str> {
    static OUTPUT: OnceLock<Option<String>> = OnceLock::new();
    let run = || {
        (Path::new("tests/benches/fabric.rs").exists() && cfg!(feature = "rdma")).then_some(())?;
        let arguments = "bench --quiet --package corelane-tests --bench fabric".split(' ');
        // It also fails when a target is missed, so its status says nothing here.
        let output = Command::new("cargo").args(arguments).output().ok()?;
        Some(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
    };
    OUTPUT.get_or_init(run).as_deref()
}

/// The share of the links on the line that starts with `name`.
pub fn share(name: &str) -> Result<Option<Row>> {
    let Some(output) = output() else {
        return Ok(None);
    };
    let share = output
        .lines()
        .find_map(|line| line.strip_prefix(name)?.trim().parse::<f64>().ok());
    let share = share.with_context(|| format!("the fabric benchmark printed:\n{output}"))?;
    let row = Row {
        test: "fabric".into(),
        verified: true,
        nic_model: true,
        ..Row::default()
    };
    Ok(Some(row.with("link_share", share)))
}
