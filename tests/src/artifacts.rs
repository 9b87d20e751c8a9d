//! Paths of the workspace's programs and shared libraries, built on demand for the running test.
//!
//! Cargo builds neither for a test of another package, so the first use in each process asks it
//! to. The result is linked into a folder that only this module writes: another `cargo build`
//! with other features replaces `target/debug/corelane`, but not the file a test is running.
//!
//! `make test` builds them all beforehand and sets `CORELANE_TEST_PREBUILT`, since a build of one
//! package has other features than the workspace's and would compile its dependencies again.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

/// The `corelane` program.
pub fn corelane() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| build("corelane-engine", &["--bin", "corelane"], "corelane"))
}

/// The `corelane-bench` program.
pub fn corelane_bench() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    let name = "corelane-bench";
    PATH.get_or_init(|| build(name, &["--bin", name], name))
}

/// The NIC model's shared library.
pub fn nic_model() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| build_library("corelane-nic-model"))
}

/// The stand-in for libcuda.
pub fn stand_in_cuda() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| build_library("corelane-stand-in-cuda"))
}

/// The stand-in for libnvidia-ml.
pub fn stand_in_nvml() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| build_library("corelane-stand-in-nvml"))
}

/// The shared C library. The static one lies beside it.
pub fn c_library() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| {
        build("corelane-c", &["--lib"], "libcorelane_c.a");
        build_library("corelane-c")
    })
}

/// The libfabric provider.
pub fn fabric_provider() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| build_library("corelane-fabric"))
}

/// The Python package's native module.
pub fn python_module() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| build_library("corelane-python"))
}

fn build_library(package: &str) -> PathBuf {
    let file = format!("lib{}.so", package.replace('-', "_"));
    build(package, &["--lib"], &file)
}

fn build(package: &str, target: &[&str], file: &str) -> PathBuf {
    let test = env::current_exe().expect("the test's own path");
    let profile_dir = test
        .ancestors()
        .nth(2)
        .expect("a test runs from <target>/<profile>/deps");
    let folder = profile_dir.join("under-test");
    let kept = folder.join(file);
    if crate::soft_roce::IN_GUEST.is_set() {
        return kept;
    }
    if env::var_os("CORELANE_TEST_PREBUILT").is_none() {
        let output = cargo_build(profile_dir)
            .args(["--package", package])
            .args(target)
            .output()
            .expect("cargo starts");
        assert!(
            output.status.success(),
            "cannot build {file}:\n{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }

    let staged = folder.join(format!(".{file}.{}", std::process::id()));
    fs::create_dir_all(&folder)
        .and_then(|()| fs::hard_link(profile_dir.join(file), &staged))
        .and_then(|()| fs::rename(&staged, &kept))
        .unwrap_or_else(|error| panic!("cannot link {}: {error}", kept.display()));
    // Renaming one link of a file onto another leaves both.
    let _ = fs::remove_file(&staged);
    kept
}

/// A `cargo build` whose output goes to `profile_dir`.
fn cargo_build(profile_dir: &Path) -> Command {
    let name = |dir: &Path| dir.file_name().unwrap_or_default().display().to_string();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(env!("CARGO_MANIFEST_DIR"));
    // Selecting this package too gives dependencies the features they were just built with.
    cargo.args(["build", "--quiet", "--package", env!("CARGO_PKG_NAME")]);
    match name(profile_dir).as_str() {
        "debug" => cargo.args(["--profile", "dev"]),
        profile => cargo.args(["--profile", profile]),
    };
    let mut target_dir = profile_dir.parent().expect("a target folder");
    if name(target_dir).contains("-unknown-linux-") {
        cargo.arg("--target").arg(name(target_dir));
        target_dir = target_dir.parent().expect("a target folder");
    }
    cargo.arg("--target-dir").arg(target_dir);

    // Build scripts that watch the variables cargo set for this test would run again.
    for (key, _) in env::vars_os() {
        let text = key.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&key);
        }
    }
    cargo.env_remove("LD_PRELOAD");
    cargo
}
