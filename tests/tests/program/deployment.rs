//! The unit and the DaemonSet that ship start an engine as they say.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use corelane_tests::daemon::Site;
use corelane_tests::process::run;
use corelane_tests::{artifacts, skip};

const UNIT: &str = include_str!("../../../engine/packaging/corelane.service");
const CONFIG: &str = include_str!("../../../engine/packaging/engine.toml");
const DAEMON_SET: &str = include_str!("../../../engine/packaging/daemonset.yaml");

#[test]
fn the_unit_verifies_and_its_config_checks() {
    let site = Site::new().config(CONFIG);
    let settings = run(&mut site.command(&["config", "check", "engine.toml", "--json"])).json();
    let group = settings["engine"]["group"].as_str().unwrap();
    assert!(UNIT.contains(&format!("\nGroup={group}\n")));

    assert!(UNIT.contains("\nExecStartPre=-+/usr/bin/nvidia-modprobe -u"));

    if skip::is_missing("systemd-analyze") {
        skip!("systemd-analyze is not installed");
    }
    let file = site.folder().join("corelane.service");
    let program = format!("{:?}", artifacts::corelane());
    fs::write(&file, UNIT.replace("/usr/bin/corelane", &program)).unwrap();
    let verified = run(Command::new("systemd-analyze")
        .args(["verify", "--man=no"])
        .arg(file));
    // An unknown key is only a warning.
    assert!(!verified.log.contains("corelane"), "{verified:#?}");
    verified.success();
}

#[test]
fn an_engine_starts_with_the_daemon_set_s_environment() {
    const NODE_IP: &str = "127.0.0.2";
    let mut site = Site::new();
    site.make_key("network.key");
    let group = rustix::process::getegid().as_raw();
    let lines: Vec<_> = DAEMON_SET.lines().map(str::trim).collect();
    for pair in lines.windows(2) {
        if let (Some(name), Some(value)) = (
            pair[0].strip_prefix("- name: CORELANE_"),
            pair[1].strip_prefix("value: "),
        ) {
            let value = (value.trim_matches('"').replace("$(NODE_IP)", NODE_IP))
                .replace(":7471", ":0")
                .replace(":7472", ":0")
                .replace("7471", &group.to_string())
                .replace("/etc/corelane/secret/", "");
            site = site.env(format!("CORELANE_{name}"), value);
        }
    }
    let daemon = site.start();
    assert!(daemon.address().starts_with(NODE_IP));
    assert!(daemon.metrics_address().starts_with("127.0.0.1:"));
    assert!(
        lines
            .windows(3)
            .any(|it| it == ["tolerations:", "- key: nvidia.com/gpu", "operator: Exists"])
    );
    let socket = daemon.socket().metadata().unwrap();
    assert_eq!((socket.mode() & 0o777, socket.gid()), (0o660, group));
    run(&mut daemon.command(&["stat"])).success();
    let log = daemon.stop().log;
    assert!(log.starts_with('{') && !log.contains("CORELANE_"), "{log}");
}
