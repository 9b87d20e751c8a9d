//! The shipped programs on a host with GPUs.

use std::process::Command;

use corelane::{Client, Filter, Single};
use corelane_engine::Engine;
use corelane_gpu::{Buffer, Context};
use corelane_tests::artifacts;
use corelane_tests::daemon::Site;
use corelane_tests::gpus::{self, Gpu, StandIns};
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::process::{Process, run};
use corelane_tests::waiting::PATIENCE;
use serde_json::Value;

use crate::two_gpus;

/// One of a ring of ranks, each of which names a GPU and uses host memory only.
fn be_rank(rank: usize) {
    corelane_gpu::enable();
    let options = corelane::Options::new()
        .name(format!("rank{rank}"))
        .gpu((rank % 2).to_string());
    let client: Client = options.timeout(PATIENCE).attach().unwrap();
    let mut bytes = vec![0; 64];
    // SAFETY: the vector's bytes do not move with it.
    let _region =
        unsafe { client.register_raw(bytes.as_mut_ptr(), 64, bytes, &Default::default()) }.unwrap();
    client
        .send(
            &client.peer(&format!("rank{}", (rank + 1) % 8)).unwrap(),
            0,
            b"",
        )
        .unwrap();
    client.recv(Filter::any()).unwrap();
}

#[test]
fn eight_processes_start_attach_and_run_info_with_no_context() {
    if let Some(rank) = gpus::role() {
        return be_rank(rank.parse().unwrap());
    }
    let (stand_ins, fabric) = (two_gpus(), Fabric::new());
    let host = fabric.host([Nic::default()]).sysfs(stand_ins.sysfs());
    let site = Site::new().config("[[core]]\ngpu = '1'");
    let _daemon = site.start_with(|command| host.apply(stand_ins.apply(command)));
    let start = |command: &mut Command| Process::capturing(host.apply(stand_ins.apply(command)));
    let rank = |rank: usize| {
        let client = start(site.apply(&mut gpus::this_test(&rank.to_string())));
        (client, start(&mut site.configured(&["info", "--json"])))
    };
    for (client, info) in (0..8).map(rank).collect::<Vec<_>>() {
        assert!(client.finish().success().contains("1 passed"));
        let info = info.finish().json();
        let gda = info["transports"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == "gda");
        assert!(
            gda.unwrap()["reason"]
                .as_str()
                .unwrap()
                .contains("decided per client")
        );
    }
    assert_eq!(stand_ins.count("cuInit"), 9, "the daemon and each info");
    assert_eq!(stand_ins.count("cuPointerGetAttributes"), 8);
    assert!(!stand_ins.context_was_requested());
}

#[test]
fn an_embedded_engine_finds_a_named_gpu_without_initialising_cuda() {
    // As on a real host whose GPUs are alike, CUDA's order is that of the PCI addresses.
    let alike = || StandIns::new([Gpu::new(1), Gpu::new(0)]);
    crate::on(alike, || {
        let engine = Engine::embedded(&"[[core]]\ngpu = '0'".parse().unwrap()).unwrap();
        let attach = |gpu| engine.attach::<Single>(&corelane::Options::new().gpu(gpu));
        let _client = attach("1").unwrap();
        let refusal = attach("2").unwrap_err().to_string();
        let seen = format!("{} (0), {} (1)", Gpu::new(1).uuid(), Gpu::new(0).uuid());
        assert!(refusal.contains(&seen), "{refusal}");
        assert_eq!(gpus::count("cuInit"), 0);
    });
}

#[test]
fn stat_lists_gpu_regions() {
    if let Some(program) = gpus::role() {
        let client = corelane::attach("holder").unwrap();
        let context = Context::create(Some("1")).unwrap();
        let region = Buffer::region(&context, &client, 4096, &Default::default()).unwrap();
        let stat = run(Command::new(program).arg("stat")).success();
        let row = stat
            .lines()
            .find(|line| line.contains(region.gpu().unwrap()))
            .expect(&stat);
        return assert!(
            row.starts_with("holder") && row.ends_with("none yet"),
            "{row}"
        );
    }
    let (stand_ins, daemon) = (two_gpus(), Site::new().start());
    let mut command = gpus::this_test(artifacts::corelane().to_str().unwrap());
    gpus::pass(stand_ins.apply(daemon.apply(&mut command)));
}

#[test]
fn selftest_checks_the_gpus() {
    let results = |stand_ins: StandIns, case| {
        let site = Site::new().config("select.transports = 'shm'");
        let mut command = site.configured(&["selftest", "--json", "--path", "gpu", "--case", case]);
        let report = run(stand_ins.apply(&mut command)).json();
        assert_eq!(stand_ins.violations(), [""; 0]);
        let checks = report["checks"].as_array().unwrap().iter();
        checks
            .map(|check| check["result"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let placed = || StandIns::new([0, 1].map(|number| Gpu::new(number).cpus(&[0])));
    assert_eq!(results(placed(), "gpu::"), ["passed"; 3]);
    assert_eq!(results(placed(), "atomics_return"), ["passed"; 3]);
    assert_eq!(
        results(two_gpus().lacking("ipc"), "gpu::"),
        ["skipped", "passed", "skipped"]
    );
}

fn bench(arguments: &str) -> Command {
    let mut command = Command::new(artifacts::corelane_bench());
    command
        .args(arguments.split(' '))
        .args(["--memory", "gpu", "--seconds", "0.05", "--json"]);
    command
}

#[test]
fn the_benchmark_moves_gpu_memory_and_names_the_gpu() {
    let stand_ins = two_gpus();
    for arguments in [
        "pages --size 4096 --pages 100",
        "read --size 70000 --transport tcp",
        "atomic",
    ] {
        let row: Value = run(stand_ins.apply(&mut bench(arguments))).json();
        assert_eq!(row["verified"], true, "{row}");
        assert!(row.to_string().contains("Stand-in GPU memory"), "{row}");
    }
    assert!(stand_ins.count("cuIpcOpenMemHandle_v2") > 0);
    assert_eq!(stand_ins.violations(), [""; 0]);
    run(&mut bench("rate")).failure(2, "--memory gpu is for");
    run(two_gpus()
        .without_cuda()
        .apply(&mut bench("write --size 8")))
    .failure(1, "needs a GPU");
}
