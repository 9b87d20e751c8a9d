//! The NIC model, and the RDMA driver on it and on a real stack: its facts, both back ends' queues,
//! and the wires and rails.

mod allocation;
mod devices;
mod end;
mod foreign_peer;
mod links;
mod model_faults;
mod model_rules;
mod queues;
mod real_stack;
mod vendor_tools;

use std::process::Command;

use corelane_tests::model::{self, Host, Nic};
use tempfile::TempPath;

/// The names of the devices at a connection's two ends.
type Devices<'a> = [&'a str; 2];
const MODELLED: Devices<'_> = ["mlx5_0", "mlx5_1"];

/// Runs `test` on a host with `mlx5_0` and `mlx5_1`, and holds it to the model's rules.
fn on_two_nics(test: impl FnOnce(&Host)) {
    breaking_rules(0, test);
}

/// The same, for a test that breaks the rules `count` times on purpose.
fn breaking_rules(count: usize, test: impl FnOnce(&Host)) {
    model::inside([Nic::default(), Nic::default().mtu(1024)], |host| {
        test(host);
        assert_eq!(host.violations().len(), count, "{:?}", host.violations());
    });
}

/// Builds a C program of this folder against libibverbs and libmlx5.
fn compile(source: &str) -> TempPath {
    let program = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = program.into_temp_path();
    let built = Command::new("cc")
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rdma"))
        .args(["-Wall", source, "-libverbs", "-lmlx5", "-o"])
        .arg(&program)
        .env_remove("LD_PRELOAD")
        .status();
    assert!(built.unwrap().success());
    program
}

/// Bytes that differ with each position and each seed.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len)
        .map(|at| (seed * 131 + at * 7 + (at >> 8) + (seed >> 8)) as u8)
        .collect()
}
