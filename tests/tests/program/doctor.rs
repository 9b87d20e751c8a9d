//! `corelane doctor` finds what is wrong with modelled hosts, and says how to mend it.

use std::process::Command;

use corelane_tests::daemon::Site;
use corelane_tests::gpus::{Gpu, StandIns};
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::process::run;
use serde_json::Value;

use crate::LISTEN;

/// The findings as `status check: detail -> remedy`, once they are seen to fit the exit status.
pub struct Findings(Vec<String>);

impl Findings {
    pub fn of(command: &mut Command) -> Self {
        let ended = run(command.arg("--json"));
        let report: Value = serde_json::from_str(&ended.output).expect(&ended.log);
        let line = |finding: &Value| {
            let [status, check, detail, remedy] = ["status", "check", "detail", "remedy"]
                .map(|key| finding[key].as_str().unwrap_or_default());
            assert_eq!(status == "ok", remedy.is_empty(), "{finding}");
            format!("{status} {check}: {detail} -> {remedy}")
        };
        let lines: Vec<_> = report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(line)
            .collect();
        let has_problem = lines.iter().any(|line| line.starts_with("problem"));
        assert_eq!(ended.status.code(), Some(has_problem.into()), "{ended:#?}");
        Self(lines)
    }

    #[track_caller]
    pub fn has(&self, start: &str, fragment: &str) -> &Self {
        let fits = |line: &String| line.starts_with(start) && line.contains(fragment);
        assert!(self.0.iter().any(fits), "{:#?}", self.0);
        self
    }
}

#[test]
fn a_host_that_needs_no_rdma_is_healthy_with_or_without_an_engine() {
    let site = Site::new().config("select.transports = 'shm,tcp'");
    let text = run(&mut site.configured(&["doctor"])).success();
    assert!(
        text.contains("-> start one with \"corelane run\""),
        "{text}"
    );
    let daemon = site.start();
    Findings::of(&mut site.configured(&["doctor"]))
        .has("ok engine", &format!("pid {}", daemon.process.id()))
        .has("ok transports", "shm, tcp");
}

#[test]
fn settings_that_this_host_cannot_meet_are_problems() {
    let config = "network.key_file = 'absent'\nselect.require_rdma = true\nselect.nics = 'absent'\n[[core]]\ncpu = 4000";
    Findings::of(&mut Site::new().config(config).configured(&["doctor"]))
        .has("problem cpus", "widen the set")
        .has("problem transports", "select.require_rdma")
        .has("problem network", "corelane keygen");
}

#[test]
fn each_port_s_state_and_gid_table_are_judged() {
    let host = Fabric::new().host([
        Nic::default(),
        Nic::default().gids(&["v1-local", "v2-local"]),
        Nic::default().gids(&["hole"]),
        Nic::default(),
    ]);
    host.nic(3).set_port_up(false);
    let examine = |site: Site| Findings::of(host.apply(&mut site.configured(&["doctor"])));
    examine(Site::new())
        .has("ok rdma ports: mlx5_0:1 (NIC model)", "RoCE v2")
        .has("note rdma ports: mlx5_1:1", "link-local")
        .has(
            "note rdma ports: mlx5_2:1",
            "-> give its network interface an IP address",
        )
        .has("note rdma ports: mlx5_3:1", "cable");
    examine(Site::new().config("select.nics = 'mlx5_3'")).has("problem rdma ports", "is down");
}

#[test]
fn gpudirect_is_judged_without_a_cuda_context() {
    let gpus = || StandIns::new([Gpu::new(0)]);
    for (gpus, start, fragment) in [
        (gpus(), "ok gpudirect", "DMA-BUF"),
        (
            gpus().lacking("dma_buf"),
            "note gpudirect",
            "open kernel modules",
        ),
    ] {
        let host = Fabric::new().host([Nic::default()]).sysfs(gpus.sysfs());
        let site = Site::new();
        Findings::of(gpus.apply(host.apply(&mut site.command(&["doctor"])))).has(start, fragment);
        assert!(!gpus.context_was_requested());
    }
}

#[test]
fn peers_are_tried_with_a_real_handshake() {
    let fabric = Fabric::new();
    let [here, there] = [(); 2].map(|()| fabric.host([Nic::default()]));
    let good = Site::new()
        .config(LISTEN)
        .start_with(|command| there.apply(command));
    let keyed = Site::new().config(&format!("{LISTEN}network.key_file = 'key'"));
    keyed.make_key("key");
    let keyed = keyed.start();

    let site = Site::new();
    let client = format!("sink@{}", good.address());
    Findings::of(here.apply(&mut site.command(&["doctor", &client, keyed.address()])))
        .has(
            &format!("ok peer: {}", good.address()),
            "rc_mlx5, mlx5_0:1 -> mlx5_0:1",
        )
        .has(
            &format!("problem peer: {}", keyed.address()),
            "-> set network.key_file",
        );
    assert_eq!(fabric.violations(), [""; 0]);
    run(&mut site.command(&["doctor", "127.0.0.1:0"])).failure(2, "name one port");
}
