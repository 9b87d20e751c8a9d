//! The commands that report: `config`, `info`, `stat` and `keygen`, and the logs.

use std::fs;

use corelane::{Client, Filter};
use corelane_tests::daemon::Site;
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::process::run;
use corelane_tests::waiting::eventually;
use serde_json::{Value, json};

#[test]
fn the_default_file_checks_and_changes_nothing() {
    let site = Site::new();
    let check =
        |site: &Site| run(&mut site.command(&["config", "check", "engine.toml", "--json"])).json();
    let defaults = check(&site);
    let empty = run(&mut site.command(&["config", "check", "engine.toml"]));
    assert!(empty.log.contains("engine.toml is empty"), "{empty:#?}");
    let site = site
        .clone()
        .config(&run(&mut site.command(&["config", "default"])).success());
    assert_eq!(check(&site), defaults);

    let site = site
        .config("[engine]\nidle = 'spin'")
        .env("CORELANE_ENGINE_SLICE", "1m");
    let engine = &check(&site)["engine"];
    assert_eq!([&engine["idle"], &engine["slice"]], ["spin", "1MiB"]);
}

#[test]
fn bad_usage_and_bad_settings_exit_2() {
    let site = Site::new().config("[engine]\nidel = 'spin'");
    let misspelt = "engine.toml:2: unknown key \"idel\" in [engine]; did you mean \"idle\"?";
    for (args, fragment) in [
        (&["config", "check", "engine.toml"][..], misspelt),
        (&["info", "--config", "engine.toml"], misspelt),
        (&["run", "--config", "engine.toml"], misspelt),
        (
            &["run", "--config", "absent.toml"],
            "cannot read absent.toml",
        ),
        (&["start"], "Usage"),
        (&[], "Usage"),
    ] {
        run(&mut site.command(args)).failure(2, fragment);
    }
    for (name, value, fragment) in [
        ("CORELANE_LOG", "loud", "not a level"),
        ("CORELANE_NETWORK_KEY_FILE", "absent", "corelane keygen"),
        ("CORELANE_SELECT_TRANSPORTS", "gda", "no transport is left"),
    ] {
        run(site.command(&["run"]).env(name, value)).failure(2, fragment);
    }
    assert!(
        run(&mut site.command(&["--help"]))
            .success()
            .contains("CORELANE_SOCKET")
    );
}

#[test]
fn info_gives_each_transport_a_verdict_and_labels_the_model() {
    let host = Fabric::new().host([Nic::default()]);
    let site = Site::new().config("select.transports = '^rc_verbs'");
    let info = run(host.apply(&mut site.configured(&["info", "--json"]))).json();
    let verdicts = info["transports"].as_array().unwrap().iter();
    let verdicts: Value = verdicts
        .inspect(|verdict| assert_ne!(verdict["reason"].as_str().unwrap(), ""))
        .map(|verdict| json!([verdict["name"], verdict["available"], verdict["priority"]]))
        .collect();
    assert_eq!(
        verdicts,
        json!([
            ["shm", true, 100],
            ["rc_mlx5", true, 51],
            ["gda", false, 0],
            ["rc_verbs", false, 0],
            ["tcp", true, 20]
        ])
    );
    assert_eq!(info["nics"][0]["device"], "mlx5_0");
    assert_eq!(info["cores"].as_array().unwrap().len(), 1);

    let text = run(host.apply(&mut site.configured(&["info"]))).success();
    assert!(text.contains("mlx5_0:1: NIC model, not hardware"), "{text}");
}

#[test]
fn stat_names_each_peer_s_transport() {
    let daemon = Site::new().start();
    let [a, b]: [Client; 2] = ["a", "b"].map(|name| daemon.options().name(name).attach().unwrap());
    a.send(&a.peer("b").unwrap(), 0, b"").unwrap();
    b.recv(Filter::any()).unwrap();

    // The engine hears of a direct link from its clients, who do not wait for that.
    eventually("the link to be listed", || {
        daemon.await_client("a")["lanes"][0]["peers"]
            .get(0)
            .cloned()
    });
    let stat = run(&mut daemon.command(&["stat", "--json"])).json();
    assert_eq!(
        stat["clients"][0]["lanes"][0]["peers"][0]["transport"],
        "shm"
    );
    let text = run(&mut daemon.command(&["stat"])).success();
    let has_row = |row: &[&str]| {
        text.lines()
            .any(|line| line.split_whitespace().eq(row.iter().copied()))
    };
    assert!(has_row(&["a", "0", "0", "b", "shm", "direct"]), "{text}");
}

#[test]
fn keygen_never_overwrites_a_key() {
    let site = Site::new();
    run(&mut site.command(&["keygen", "key"])).success();
    let key = fs::read(site.folder().join("key")).unwrap();
    run(&mut site.command(&["keygen", "key"])).failure(1, "never overwritten");
    assert_eq!(fs::read(site.folder().join("key")).unwrap(), key);
}

#[test]
fn logs_follow_corelane_log() {
    let log = |setting| {
        let site = Site::new()
            .env("CORELANE_LOG", setting)
            .env("CORELANE_ENGINE_IDEL", "spin");
        site.start().stop().log
    };
    assert_eq!(log("off"), "");
    let warnings = log("warn");
    assert!(
        warnings.contains("CORELANE_ENGINE_IDLE") && !warnings.contains("INFO"),
        "{warnings}"
    );

    let events: Vec<Value> = log("json")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let last = events.last().unwrap();
    assert_eq!(
        [&events[0]["level"], &last["level"], &last["message"]],
        ["warn", "info", "stopped"]
    );
}
