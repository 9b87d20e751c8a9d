//! How much of their links two modelled GPU servers fill with no settings, by `corelane selftest`.
//! These are the NIC model's figures, and say nothing of hardware's speed.

use std::process::ExitCode;

use corelane_tests::daemon::Site;
use corelane_tests::model::Fabric;
use corelane_tests::server::{Server, selftest};

/// Eight links then carry 50 MB/s together, which two CPUs keep up with.
const SLOWDOWN: u32 = 8000;
const TARGET: f64 = 0.9;

/// Each row's name, selftest's name for it, and the links of 400 Gb/s that it should fill.
const ROWS: [(&str, &str, u32); 2] = [
    ("eight GPUs", "all GPUs at once, crosswise", 8),
    ("host memory", "host memory to host memory", 4),
];

fn main() -> ExitCode {
    let fabric = Fabric::new();
    let servers = [(); 2].map(|()| Server::new(&fabric, |_, nic| nic.infiniband()));
    println!("share of the links, on the NIC model");
    let mut is_met = true;
    for (name, path, links) in ROWS {
        let args = ["--path", path, "--seconds", "5", "--json"];
        let report = selftest(&servers, &Site::new(), SLOWDOWN, &args).json();
        for row in report["checks"].as_array().expect("a list") {
            let share = row["gbps"].as_f64().expect("a rate") / f64::from(400 * links);
            println!(
                "{name}, {} {share:.3}",
                row["operation"].as_str().expect("a word")
            );
            is_met &= share >= TARGET;
        }
    }
    assert_eq!(fabric.violations(), [""; 0]);
    if is_met {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}
