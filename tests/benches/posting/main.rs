//! Counts the instructions that post and complete an 8-byte write in bursts of 16: `rc_mlx5`
//! against libmlx5's `ibv_wr_*` calls, by callgrind, on the NIC model.
//!
//! Both sides take each burst from an array, ring one doorbell, ask for a completion with the last
//! request, and poll once, after it has come. Only functions named `measured_*` are counted, so the
//! model's thread and the wait for it are left out.

mod ours;

use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs};

use corelane_tests::model::{Fabric, Nic};

const BURST: usize = 16;
const BURSTS: usize = 256;
/// The most that we may take, as a share of libmlx5's instructions.
const TARGET: f64 = 0.5;

fn main() -> ExitCode {
    if env::args().nth(1).is_some_and(|role| role == "ours") {
        ours::run();
        return ExitCode::SUCCESS;
    }
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (ours, theirs) = (env::current_exe().unwrap(), folder.path().join("libmlx5"));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/posting/libmlx5.c");
    let flags = ["-O3", "-Wall", source, "-libverbs", "-o"];
    let built = Command::new("cc").args(flags).arg(&theirs).status();
    assert!(built.expect("a C compiler").success());

    let ours = count(&ours, "ours", folder.path());
    let [pointer, inline] = ["pointer", "inline"].map(|way| count(&theirs, way, folder.path()));
    let ratio = ours / pointer.min(inline);
    println!("instructions for each 8-byte write in bursts of {BURST}, on the NIC model");
    println!("rc_mlx5              {ours:6.1}");
    println!("libmlx5, by pointer  {pointer:6.1}");
    println!("libmlx5, inline      {inline:6.1}");
    println!("ratio to the better  {ratio:6.2}  (target: at most {TARGET})");
    ExitCode::from(u8::from(ratio > TARGET))
}

/// Runs one side, checks that the NIC saw the agreed work, and returns the instructions a write.
fn count(program: &Path, role: &str, folder: &Path) -> f64 {
    let host = Fabric::new().host([Nic::default()]);
    let profile = folder.join("profile");
    let mut valgrind = Command::new("valgrind");
    host.apply(&mut valgrind)
        .args(["--tool=callgrind", "--toggle-collect=*measured_*"])
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .arg(program)
        .args([role, &BURSTS.to_string()])
        // Else the first call of each function would count the loader's search for it.
        .env("LD_BIND_NOW", "1");
    let output = valgrind.output().expect("valgrind is installed");
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{log}");

    let seen = host.nic(0).counters();
    let seen = [seen.work_requests, seen.doorbells, seen.completions];
    assert_eq!(seen.map(|it| it as usize), [BURSTS * BURST, BURSTS, BURSTS]);
    assert_eq!(host.violations(), [""; 0]);

    let profile = fs::read_to_string(profile).unwrap();
    let total = profile
        .lines()
        .find_map(|line| line.strip_prefix("totals: "));
    let total: f64 = total.expect("callgrind's total").parse().unwrap();
    assert!(total > 0.0, "callgrind found no measured function");
    total / (BURSTS * BURST) as f64
}
