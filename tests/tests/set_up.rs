//! The Makefile and `.ci/setup` on hosts of each kind. Only stand-ins for apt, sudo and cargo are
//! on the `PATH`, so nothing is installed or built.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

struct Host {
    folder: TempDir,
}

struct Outcome {
    succeeded: bool,
    said: String,
    /// The command lines that reached apt-get, cargo and corelane-bench.
    ran: String,
}

impl Host {
    /// A host with Rust, and with no package manager yet.
    fn new() -> Self {
        let host = Self {
            folder: TempDir::new().unwrap(),
        };
        fs::create_dir_all(host.path("bin")).unwrap();
        fs::create_dir_all(host.path("target/release")).unwrap();
        for tool in ["awk", "bash", "dirname", "env", "make", "true"] {
            let path = std::env::var_os("PATH").unwrap();
            let mut places = std::env::split_paths(&path).map(|folder| folder.join(tool));
            let real = places.find(|place| place.exists()).expect(tool);
            symlink(real, host.path("bin").join(tool)).unwrap();
        }
        host.script(
            "target/release/corelane-bench",
            r#"echo "corelane-bench $*" >>"$RAN""#,
        );
        host.with("cargo", r#"echo "cargo $*" >>"$RAN""#)
            .with("cc", "")
            .with("id", "echo 1000")
    }

    /// A Debian host that lacks the packages which match the shell pattern `missing`.
    fn debian(missing: &str) -> Self {
        let query = format!("case $3 in {missing}) echo not-installed;; *) echo installed;; esac");
        Self::new()
            .with("dpkg-query", &query)
            .with("apt-get", r#"echo "apt-get $*" >>"$RAN""#)
    }

    fn with(self, program: &str, body: &str) -> Self {
        self.script(&format!("bin/{program}"), body);
        self
    }

    /// A child writes the file: were it open here while another test forks, it could not be run.
    fn script(&self, name: &str, body: &str) {
        let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
        let status = Command::new("sh")
            .args(["-c", write])
            .arg(self.path(name))
            .arg(body)
            .status();
        assert!(status.unwrap().success());
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn make(&self, goal: &str) -> Outcome {
        let output = Command::new(self.path("bin/make"))
            .arg(goal)
            .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))
            .env_clear()
            .env("PATH", self.path("bin"))
            .env("CARGO_TARGET_DIR", self.path("target"))
            .env("RAN", self.path("ran"))
            .output()
            .unwrap();
        Outcome {
            succeeded: output.status.success(),
            said: String::from_utf8(output.stderr).unwrap(),
            ran: fs::read_to_string(self.path("ran")).unwrap_or_default(),
        }
    }
}

const WITH_RDMA: &str = "cargo build --release -p corelane-engine -p corelane-bench -p corelane-nic-model\ncorelane-bench tour\n";
const WITHOUT_RDMA: &str = "cargo build --release --no-default-features\ncorelane-bench tour\n";

#[test]
fn a_host_that_lacks_nothing_just_builds_and_runs() {
    let outcome = Host::debian("nothing").make("run");
    assert_eq!((&*outcome.ran, &*outcome.said), (WITH_RDMA, ""));
}

#[test]
fn root_or_sudo_installs_only_what_is_missing_and_says_so() {
    for (program, body) in [("id", "echo 0"), ("sudo", r#"shift; exec "$@""#)] {
        let outcome = Host::debian("librdmacm-dev|perftest")
            .with(program, body)
            .make("run");
        assert_eq!(outcome.said, "setup: installing librdmacm-dev\n");
        let ending = format!("--no-remove librdmacm-dev\n{WITH_RDMA}");
        assert!(outcome.ran.ends_with(&ending), "{}", outcome.ran);
    }
}

#[test]
fn a_host_that_cannot_install_lists_the_packages_and_runs_without_rdma() {
    let lacking = || Host::debian("librdmacm-dev");
    for (host, why) in [
        (lacking().with("sudo", "exit 1"), "takes root"),
        (
            lacking().with("id", "echo 0").with("apt-get", "exit 100"),
            "apt-get failed",
        ),
        (Host::new(), "no apt"),
    ] {
        let outcome = host.make("run");
        assert!(outcome.succeeded, "{}", outcome.said);
        assert_eq!(outcome.ran, WITHOUT_RDMA);
        for part in [why, "librdmacm-dev", "without RDMA"] {
            assert!(
                outcome.said.contains(part),
                "{part:?} is missing from: {}",
                outcome.said
            );
        }
    }
}

#[test]
fn another_distribution_with_the_headers_builds_with_rdma() {
    let host = Host::new()
        .with("pkg-config", "")
        .with("ldconfig", "echo libclang.so.15");
    assert_eq!(host.make("run").ran, WITH_RDMA);
}

#[test]
fn tests_run_without_the_vendor_tools_but_not_without_the_headers() {
    let outcome = Host::debian("perftest").make("test");
    assert!(outcome.succeeded && outcome.ran.contains("cargo test --workspace"));
    assert!(
        outcome.said.contains("sudo apt-get install perftest"),
        "{}",
        outcome.said
    );

    let outcome = Host::debian("libibverbs-dev").make("test");
    assert!(!outcome.succeeded && outcome.ran.is_empty());
    assert!(
        outcome.said.contains("sudo apt-get install libibverbs-dev"),
        "{}",
        outcome.said
    );
}

#[test]
fn a_failing_test_fails_make() {
    assert!(
        !Host::debian("nothing")
            .with("cargo", "exit 101")
            .make("test")
            .succeeded
    );
}
