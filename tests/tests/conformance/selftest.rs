//! `corelane selftest`, on a few cases; `paths` runs them all.

use std::time::Duration;

use corelane_tests::daemon::Site;
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::process::run;

const FEW: [&str; 3] = ["selftest", "--case", "atomics_return"];

#[test]
fn checks_each_transport_and_nic_and_says_what_it_skips() {
    let site = Site::new().config("[select]\ntransports = '^rc_verbs'");
    let host = Fabric::new().host([Nic::default(), Nic::default()]);
    let mut command = site.configured(&FEW);
    let table = run(host.apply(&mut command).env("CUDA_VISIBLE_DEVICES", "")).success();
    let rows: Vec<_> = table
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    for wanted in [
        "PATH PASSED FAILED SKIPPED REASON",
        "shm direct 1 0 0",
        "shm through the engine 1 0 0",
        "rc_mlx5 on mlx5_0:1 (NIC model) 1 0 0",
        "rc_mlx5 on mlx5_1:1 (NIC model) 1 0 0",
        "rc_verbs 0 0 1 ",
        "tcp 1 0 0",
        "gpu memory 0 0 1 ",
    ] {
        assert!(
            rows.iter().any(|row| row.starts_with(wanted)),
            "no {wanted:?} in\n{table}"
        );
    }
    assert!((0..2).all(|nic| host.nic(nic).counters().work_requests > 0));
}

#[test]
fn a_nic_that_moves_nothing_fails_it() {
    let host = Fabric::new().host([Nic::default()]);
    host.nic(0).set_delay(Duration::MAX);
    let site = Site::new();
    let mut command = site.command(&FEW);
    let ended = run(host.apply(
        command
            .args(["--path", "rc_mlx5", "--json"])
            .env("CUDA_VISIBLE_DEVICES", ""),
    ));
    ended.failure(1, "1 of the checks failed");
    let report: serde_json::Value = serde_json::from_str(&ended.output).unwrap();
    assert_eq!(report["checks"][0]["result"], "failed");
    assert!(
        report["checks"][0]["reason"]
            .as_str()
            .unwrap()
            .contains("RDMA"),
        "{report}"
    );
}

#[test]
fn a_filter_that_matches_nothing_is_bad_usage() {
    let site = Site::new();
    run(&mut site.command(&["selftest", "--path", "pigeon"])).failure(2, "shm direct");
    run(&mut site.command(&["selftest", "--path", "tcp", "--case", "pigeon"])).failure(2, "--case");
}
