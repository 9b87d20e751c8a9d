//! Runs a test on a real RDMA stack: this host's own, or the kernel's Soft-RoCE in a QEMU guest.
//!
//! `.ci/guest` prepares the guest. It sees this host's files, read-only, and has no network but
//! two cables of its own: `rxe0` to `rxe1`, and `rxe2` to `rxe3`. It takes seconds to start and is
//! often emulated, on one CPU, so give one test much to check and little data to move, and let
//! nothing spin.

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use corelane_drivers::rdma::{self, PortState};

use crate::link::Link;
use crate::rerun::{Marker, this_test};
use crate::skip;

pub(crate) const IN_GUEST: Marker = Marker("TEST_IN_GUEST");
/// Ends a guest that has hung.
const SECONDS_ALLOWED: &str = "400";

/// Gives `body` the names of two devices whose first ports reach each other. A working device of
/// this host serves as both, so nothing leaves the host; with none, this is [`in_guest`].
pub fn on_real_stack(body: impl FnOnce([&str; 2])) {
    let mut ports = rdma::ports().unwrap_or_default().into_iter();
    match ports.find(|port| port.port == 1 && port.state == PortState::Active && !port.is_model) {
        Some(port) if !IN_GUEST.is_set() => body([&port.device, &port.device]),
        _ => in_guest(|_| body(["rxe0", "rxe1"])),
    }
}

/// Runs `body` in the guest, as root, with the links under `rxe0` to `rxe3`. Skips the test if the
/// guest has not been prepared.
///
/// The calling test is started again there, so call this once, as the end of its body. The guest
/// cannot build: ask [`crate::artifacts`] for each program that `body` needs before this call.
pub fn in_guest(body: impl FnOnce([Link; 4])) {
    if IN_GUEST.is_set() {
        return body([0, 1, 2, 3].map(|end| Link(format!("eth{end}"))));
    }
    let Some(guest) = prepared_guest() else {
        skip!("there is no Soft-RoCE guest; .ci/guest prepares one");
    };
    let mut script = tempfile::NamedTempFile::new_in(&guest).expect("a file beside the guest");
    script.write_all(test_script().as_bytes()).unwrap();
    IN_GUEST.run(&mut qemu(&guest, script.path()));
}

fn prepared_guest() -> Option<PathBuf> {
    let test = env::current_exe().expect("the test's own path");
    let mut places = test.ancestors().map(|folder| folder.join("guest"));
    places.find(|guest| guest.join("recipe").exists())
}

fn test_script() -> String {
    let quoted = |word: &OsStr| format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"));
    let line: Vec<_> = this_test().iter().map(|word| quoted(word)).collect();
    let folder = env::current_dir().expect("the working folder");
    format!(
        "export {}=1 TMPDIR=/run/tmp XDG_RUNTIME_DIR=/run/user PATH=/usr/sbin:/usr/bin:/sbin:/bin\n\
         cd {} && {} </dev/null\n",
        IN_GUEST.0,
        quoted(folder.as_os_str()),
        line.join(" ")
    )
}

fn qemu(guest: &Path, script: &Path) -> Command {
    let machine = match has_kvm() {
        true => "-accel kvm -cpu host -smp 2",
        // On a busy host, two emulated CPUs spend their time spinning for each other.
        false => "-accel tcg -cpu Nehalem -smp 1",
    };
    let root = "local,path=/,mount_tag=host,security_model=none,multidevs=remap,readonly=on";
    let settings =
        "console=ttyS0 loglevel=3 panic=-1 mitigations=off cryptomgr.notests no_timer_check";
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", SECONDS_ALLOWED])
        .arg(guest.join("qemu"))
        .args(machine.split(' '))
        .args("-m 2G -nodefaults -display none -serial stdio -no-reboot".split(' '))
        .args(["-virtfs", root, "-kernel", "kernel", "-initrd", "initrd"])
        .arg("-append")
        .arg(format!("{settings} script=\"{}\"", script.display()))
        .current_dir(guest)
        .stdin(Stdio::null());
    qemu
}

/// Without the CPU's help, `/dev/kvm` runs only kernels that were built for it.
fn has_kvm() -> bool {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let has_help = cpus
        .split_whitespace()
        .any(|flag| matches!(flag, "vmx" | "svm"));
    has_help
        && fs::File::options()
            .read(true)
            .write(true)
            .open("/dev/kvm")
            .is_ok()
}
