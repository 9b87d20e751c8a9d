//! Kernels' queues with the shipped programs: daemons that are killed, `stat`, the benchmark and the
//! self-test.

use std::process::Command;

use corelane::{Rights, Serialized};
use corelane_gpu::QueueKind::{CommandRing, Gda, GdaRungByCore};
use corelane_tests::artifacts;
use corelane_tests::daemon::Site;
use corelane_tests::gpus::{Gpu, StandIns};
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::process::{Signal, run};
use serde_json::{Value, json};

use crate::failures::{put_and_flush, wait_through};
use crate::on_host::{self, status};
use crate::world::{contents, isolated, open, options, region};

#[test]
fn a_killed_daemon_at_either_end_reaches_the_kernel_of_each_kind_of_queue() {
    isolated(|| {
        for (victim, expected) in [(0, status::TRANSPORT), (1, status::PEER_LOST)] {
            let sites = ["mlx5_0", "mlx5_1"].map(|nic| {
                Site::new().config(&format!(
                    "[network]\nlisten = '127.0.0.1:0'\npeer_timeout = '60s'\nlink_timeout = '20s'\n\
                     [select]\ntransports = 'rc_mlx5,gda'\nnics = '{nic}'"
                ))
            });
            let daemons = sites.each_ref().map(Site::start);
            let attach = |site: &Site| site.options().attach::<Serialized>().unwrap();
            let [near, far] = &sites.each_ref().map(attach);
            let (source, target) = (region(near, 8, Rights::NONE), region(far, 16, Rights::ALL));
            let regions = options()
                .sole_adder(true)
                .local(&source)
                .remote(target.key());
            let queues = [Gda, GdaRungByCore, CommandRing]
                .map(|kind| open(regions.clone().kind(kind), near, far).unwrap());
            assert_eq!(queues.each_ref().map(put_and_flush), [status::OK; 3]);
            assert_eq!(contents(&target)[..8], 3u64.to_ne_bytes());
            let listed = ["gda", "gda_rung_by_core", "command_ring"]
                .map(|kind| json!({"peer": far.address(), "kind": kind}));
            assert_eq!(
                daemons[0].stat()["clients"][0]["kernel_queues"],
                json!(listed)
            );

            let kept = far.register(vec![0; 16]).unwrap();
            let fallback = open(
                options().sole_adder(true).local(&source).remote(kept.key()),
                near,
                far,
            )
            .unwrap();
            assert!(fallback.reason().unwrap().contains("only shared regions"));
            assert_eq!(
                (fallback.kind(), put_and_flush(&fallback)),
                (CommandRing, status::OK)
            );

            daemons[victim].process.signal(Signal::KILL);
            assert_eq!(
                queues.each_ref().map(|queue| wait_through(queue, || ())),
                [expected; 3]
            );
        }
    });
}

fn bench(arguments: &str) -> Command {
    let mut command = Command::new(artifacts::corelane_bench());
    command.args(["kernel", "--warps", "1", "--seconds", "0.01", "--json"]);
    command
        .args(arguments.split(' '))
        .env("STAND_IN_KERNELS", on_host::build());
    command
}

#[test]
fn the_benchmark_runs_a_kernel_or_says_that_there_is_no_gpu() {
    let (stand_ins, fabric) = (StandIns::new([Gpu::new(0)]), Fabric::new());
    let host = fabric.host([Nic::default()]).sysfs(stand_ins.sysfs());
    for (arguments, transport) in [
        ("--size 256", "shm"),
        ("--size 8 --transport rc_mlx5", "gda"),
    ] {
        let row = run(host.apply(stand_ins.apply(&mut bench(arguments)))).json();
        let expected = [json!(transport), json!(true), json!(transport == "gda")];
        assert_eq!(
            ["transport", "verified", "nic_model"].map(|key| row[key].clone()),
            expected
        );
        assert!(
            row["variant"].as_str().unwrap().contains("Stand-in GPU"),
            "{row}"
        );
    }
    assert_eq!(
        [stand_ins.violations(), fabric.violations()].concat(),
        [""; 0]
    );
    let stand_ins = stand_ins.without_cuda();
    run(stand_ins.apply(&mut bench("--size 12"))).failure(2, "multiple of 8");
    run(stand_ins.apply(&mut bench("--size 8"))).failure(1, "needs a GPU");
}

#[test]
fn the_selftest_runs_kernels_on_each_kind_of_queue_or_says_that_there_is_no_gpu() {
    let (fabric, site) = (Fabric::new(), Site::new());
    let check = |stand_ins: StandIns, path: &str| {
        let host = fabric.host([Nic::default()]).sysfs(stand_ins.sysfs());
        let mut command = site.command(&["selftest", "--json", "--path", path]);
        command.env("STAND_IN_KERNELS", on_host::build());
        let report = run(host.apply(stand_ins.apply(&mut command))).json();
        assert_eq!(
            [stand_ins.violations(), fabric.violations()].concat(),
            [""; 0]
        );
        let line = |it: &Value| {
            format!("{} {} {}", it["case"], it["result"], it["reason"]).replace('"', "")
        };
        report["checks"]
            .as_array()
            .unwrap()
            .iter()
            .map(line)
            .collect::<Vec<_>>()
    };
    let gpu = || StandIns::new([Gpu::new(0)]);
    let lines = check(gpu().lacking("io_memory"), "kernels, rc_mlx5");
    assert_eq!(lines[0], "kernels::command_ring passed null");
    assert!(
        lines[1].starts_with("kernels::gda_rung_by_the_kernel skipped")
            && lines[1].contains("doorbell page")
    );
    assert_eq!(lines[2], "kernels::gda_rung_by_a_core passed null");
    assert_eq!(
        check(gpu().without_cuda(), "kernels"),
        ["all skipped libcuda.so.1 was not found"]
    );
}
