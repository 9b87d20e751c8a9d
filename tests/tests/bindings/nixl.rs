//! The NIXL plugin, loaded by NIXL's own wheel. `make test-nixl` provides what these need.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::{env, fs};

use corelane_tests::daemon::Site;
use corelane_tests::gpus::{Gpu, StandIns};
use corelane_tests::namespaces::{self, Host};
use corelane_tests::process::{Process, Signal, run};
use corelane_tests::{artifacts, skip};

use crate::python::tools;
use crate::{guide, scratch, source, with_no_settings};

macro_rules! need_nixl {
    () => {
        if env::var_os("NIXL_INCLUDE_DIR").is_none() {
            skip!("NIXL_INCLUDE_DIR is not set; see docs/nixl.md");
        }
    };
}

fn plugins() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = scratch("nixl-plugins");
        if !namespaces::is_inside() {
            let library = artifacts::c_library().with_extension("a");
            let mut build = Command::new(source("bindings/nixl/build"));
            build.args([&library, &folder]).env("CXXFLAGS", "-Werror");
            // With no deadline, like the other builds: a loaded machine can take minutes.
            assert!(build.status().unwrap().success());
        }
        folder
    })
}

fn python(site: &Site, backend: &str) -> Command {
    let mut python = with_no_settings(site, tools().join("python"));
    python.env("OPENBLAS_NUM_THREADS", "1");
    match backend {
        "UCX" => python.env_remove("NIXL_PLUGIN_DIR"),
        _ => python.env("NIXL_PLUGIN_DIR", plugins()),
    };
    python
}

/// Runs two agents of the example at each place, and gives what they all printed.
fn exchange(backend: &str, places: &[(&Site, &Host)]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let ranks = 2 * places.len();
    let start = |rank: usize| {
        let (site, host) = places[rank / 2];
        let mut python = python(site, backend);
        python.arg(source("bindings/nixl/examples/exchange.py"));
        python.args([backend, &rank.to_string(), &ranks.to_string()]);
        Process::capturing(host.apply(python.arg(folder.path())))
    };
    let agents: Vec<_> = (0..ranks).map(start).collect();
    agents.into_iter().map(|it| it.finish().success()).collect()
}

#[track_caller]
fn assert_as_on_ucx(places: &[(&Site, &Host)]) {
    let expected = exchange("UCX", places);
    assert_eq!(expected.matches("one page").count(), 2 * places.len());
    assert_eq!(exchange("CORELANE", places), expected);
}

#[test]
fn one_script_gives_the_same_as_on_ucx_on_one_host() {
    need_nixl!();
    plugins();
    namespaces::inside(|network| assert_as_on_ucx(&[(&Site::new(), &network.host(1))]));
}

#[test]
fn one_script_gives_the_same_as_on_ucx_across_two_hosts() {
    need_nixl!();
    plugins();
    namespaces::inside(|network| {
        let keeper = Site::new();
        let key = keeper.make_key("key");
        let site = || {
            let site = Site::new().env("CORELANE_NETWORK_KEY_FILE", &key);
            site.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "eth0")
        };
        assert_as_on_ucx(&[(&site(), &network.host(1)), (&site(), &network.host(1))]);
    });
}

fn case(site: &Site, class: &str) -> Command {
    let mut python = python(site, "CORELANE");
    python
        .arg(source("tests/tests/bindings/plugin.py"))
        .arg(class);
    python
}

#[test]
fn transfers_end_well_or_badly_as_nixl_expects() {
    need_nixl!();
    run(&mut case(&Site::new(), "Transfers")).success();
}

#[test]
fn deregistering_outwaits_a_paused_engine() {
    need_nixl!();
    let daemon = Site::new().start();
    let mut agent = case(&daemon, "deregister_when_told");
    let agent = agent.env("CORELANE_SOCKET", daemon.socket());
    let mut agent = Process::capturing(agent.stdin(Stdio::piped()));
    agent.await_log("registered");
    daemon.process.pause();
    drop(agent.stdin());
    agent.await_log("still waiting to deregister");
    assert!(!agent.log().contains("freed"));
    daemon.process.signal(Signal::CONT);
    agent.await_log("freed");
    agent.finish().success();
}

#[test]
fn vram_is_read_and_written() {
    need_nixl!();
    let (site, gpus) = (Site::new(), StandIns::new([Gpu::new(0)]));
    run(gpus.apply(&mut case(&site, "Vram"))).success();
    assert_eq!(gpus.violations(), [""; 0]);
}

#[test]
fn a_missing_key_says_how_to_make_one() {
    need_nixl!();
    let ended = run(&mut case(&Site::new(), "MissingKey"));
    assert_eq!(
        ended.log.matches("corelane keygen").count(),
        3,
        "{ended:#?}"
    );
    ended.success();
}

#[test]
fn the_daemon_is_used_when_its_socket_is_set() {
    need_nixl!();
    let site = Site::new();
    fs::write(
        site.folder().join("guide.py"),
        guide::snippets("nixl.md", "python").concat(),
    )
    .unwrap();
    let guide = || {
        let mut python = python(&site, "CORELANE");
        run(python.arg("guide.py").env("CORELANE_SOCKET", site.socket()))
    };
    guide().failure(1, "no engine is running");
    let _daemon = site.start();
    guide().success();
}
