//! `corelane-bench` across hosts, under mpirun, and on the NIC model. Nothing here depends on speed.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::{self, Command};

use corelane_tests::daemon::Site;
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::process::{Process, run};
use corelane_tests::waiting::eventually;
use corelane_tests::{artifacts, namespaces, skip};
use serde_json::Value;

const KEY_FILE: &str = "CORELANE_NETWORK_KEY_FILE";

fn bench(arguments: &str) -> Command {
    let mut command = Command::new(artifacts::corelane_bench());
    command.args(arguments.split_whitespace());
    command.args(["--json", "--seconds", "0.02"]);
    command
}

fn checked_rows(command: &mut Command, transport: &str) -> Vec<Value> {
    let output = run(command).success();
    let rows = output.lines().map(|it| serde_json::from_str(it).expect(it));
    let rows: Vec<Value> = rows.collect();
    assert!(!rows.is_empty());
    for row in &rows {
        assert_eq!(row["transport"], transport, "{row}");
        assert_eq!(row["verified"], true, "{row}");
    }
    rows
}

#[test]
fn a_server_answers_one_client_after_another_from_a_second_host() {
    namespaces::inside(|network| {
        let (near, far, site) = (network.host(1), network.host(1), Site::new());
        let (key, address) = (site.make_key("key"), format!("{}:7473", far.address(0)));
        let mut server = bench(&format!("server --listen {address}"));
        run(far.apply(&mut server)).failure(2, "key_file");
        let server = Process::capturing(server.env(KEY_FILE, &key));
        eventually("the server", || server.output().find(&address));

        for test in ["latency", "rate --engine daemon", "read"] {
            let mut client = bench(&format!("{test} --size 8,70000 --server {address}"));
            let rows = checked_rows(near.apply(client.env(KEY_FILE, &key)), "tcp");
            // A wait in the stream would need a clock that both hosts share.
            assert_eq!(rows[0]["p50_ns"].is_null(), test.starts_with("rate"));
        }
    });
}

#[test]
fn eight_ranks_under_mpirun_exchange_checked_data_between_four_hosts() {
    if skip::is_missing("mpirun.openmpi") {
        skip!("Open MPI's mpirun is not installed");
    }
    namespaces::inside(|network| {
        let hosts = [(); 4].map(|()| (network.host(1), Site::new()));
        let exchange = bench(&format!(
            "alltoall --size 8,70000 --root {}",
            hosts[0].0.address(0)
        ));
        let open = || File::open("/proc/thread-self/ns/net").unwrap();
        let namespaces = hosts.each_ref().map(|(host, _)| host.enter(open));

        let mut mpirun = Command::new("mpirun.openmpi");
        mpirun.args([
            "--allow-run-as-root",
            "--oversubscribe",
            "--bind-to",
            "none",
        ]);
        mpirun.env(KEY_FILE, hosts[0].1.make_key("key"));
        for (number, ((_, site), namespace)) in hosts.iter().zip(&namespaces).enumerate() {
            mpirun
                .args((number > 0).then_some(":"))
                .args(["-n", "2", "nsenter"]);
            mpirun.arg(format!(
                "--net=/proc/{}/fd/{}",
                process::id(),
                namespace.as_raw_fd()
            ));
            mpirun.args([
                "env",
                &format!("XDG_RUNTIME_DIR={}", site.folder().display()),
            ]);
            mpirun.arg(exchange.get_program()).args(exchange.get_args());
        }
        let rows = checked_rows(&mut mpirun, "shm+tcp");
        assert_eq!((rows.len(), &rows[0]["ranks"]), (2, &8.into()));
    });
}

#[test]
fn figures_from_the_nic_model_are_labelled() {
    let host = Fabric::new().host([Nic::default()]);
    for (test, transport) in [
        ("latency", "rc_mlx5"),
        ("write --engine daemon", "rc_verbs"),
    ] {
        let mut command = bench(&format!("{test} --size 8,70000 --transport {transport}"));
        let rows = checked_rows(host.apply(&mut command), transport);
        assert!(rows.iter().all(|row| row["nic_model"] == true));
    }
    let mut table = Command::new(artifacts::corelane_bench());
    table.args(["atomic", "--transport", "rc_mlx5", "--seconds", "0.02"]);
    assert!(run(host.apply(&mut table)).success().contains("NIC MODEL"));
    assert_eq!(host.violations(), [""; 0]);
}

#[test]
fn nothing_is_faster_than_the_timed_models_link() {
    let prepared = |arguments| {
        // The program looks for the library beside itself.
        artifacts::nic_model();
        let mut command = bench(arguments);
        command.args(["--nic-model", "--gbps", "100", "--rtt-us", "10"]);
        checked_rows(&mut command, "rc_mlx5").remove(0)
    };
    let stream = prepared("pages --size 4KiB --pages 256 --read");
    let share = stream["link_share"].as_f64().unwrap();
    assert!(0.0 < share && share <= 1.0, "{stream}");
    let alone = prepared("write --size 64KiB --window 1");
    // Times are kept to three digits.
    assert!(alone["round_trips"].as_f64().unwrap() >= 0.99, "{alone}");
}
