//! The README's examples, run as they stand there.

use std::fs;
use std::process::Command;

use corelane_tests::artifacts;
use corelane_tests::daemon::Site;
use corelane_tests::process::{Process, run};

fn block(language: &str) -> &'static str {
    let (_, rest) = include_str!("../../../README.md")
        .split_once(&format!("```{language}\n"))
        .unwrap();
    rest.split_once("```").unwrap().0
}

#[test]
fn the_ping_pong_program_runs() {
    assert!(include_str!("../../src/bin/ping-pong.rs").ends_with(block("rust")));
    let daemon = Site::new().start();
    let start = |name| {
        Process::spawn(
            daemon
                .apply(&mut Command::new(env!("CARGO_BIN_EXE_ping-pong")))
                .arg(name),
        )
    };
    for end in ["ping", "pong"].map(start) {
        end.finish().success();
    }
}

#[test]
fn the_commands_copy_a_file() {
    let (site, data) = (Site::new(), "some data\n".repeat(100_000));
    fs::write(site.folder().join("data.bin"), &data).unwrap();
    let mut script = "set -e; trap 'kill $(jobs -p)' EXIT\n".to_owned();
    for line in block("console").lines() {
        script += &format!("{}\n", line.trim_start_matches("$ "));
        if line.contains("corelane run") {
            // Where a user would wait for the engine's "ready".
            script += "until corelane stat >/dev/null; do sleep 0.05; done\n";
        }
    }
    script += "wait $!\n";
    let path = format!(
        "{}:/usr/bin:/bin",
        artifacts::corelane().parent().unwrap().display()
    );
    run(site
        .apply(&mut Command::new("bash"))
        .args(["-c", &script])
        .env("PATH", path))
    .success();
    assert!(fs::read_to_string(site.folder().join("copy.bin")).unwrap() == data);
}

#[test]
fn the_async_service_prints_what_its_page_says() {
    let page = include_str!("../../../docs/async.md");
    let block = |fence| {
        page.split(fence)
            .nth(1)
            .unwrap()
            .split("```")
            .next()
            .unwrap()
    };
    assert!(include_str!("../../src/bin/service.rs").ends_with(block("```rust\n")));
    let site = Site::new();
    let printed = run(site.apply(&mut Command::new(env!("CARGO_BIN_EXE_service"))));
    assert_eq!(printed.success(), block("```text\n"));
}
