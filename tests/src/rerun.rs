//! Starts the running test again in other surroundings: on the NIC model, in namespaces, in a guest.

use std::ffi::OsString;
use std::process::Command;
use std::{env, thread};

/// The environment variable that tells a test's process that it is in the surroundings.
#[derive(Clone, Copy)]
pub(crate) struct Marker(pub &'static str);

impl Marker {
    pub fn is_set(self) -> bool {
        env::var_os(self.0).is_some()
    }

    /// Runs `command`, which must end in [`this_test`], and fails unless the test ran and passed.
    pub fn run(self, command: &mut Command) {
        let output = command.env(self.0, "1").output();
        let output = output.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let report = String::from_utf8_lossy(&output.stdout);
        print!("{report}");
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success(), "{}: {}", self.0, output.status);
        // The last verdict is the child's own; earlier ones are of tests that it started in turn.
        let verdict = report.rsplit_once("test result: ").unwrap_or_default().1;
        let passed = verdict.starts_with("ok. 1 passed");
        assert!(passed, "{}: the test did not pass", self.0);
    }
}

/// The command line that runs only the calling test.
pub(crate) fn this_test() -> Vec<OsString> {
    let program = env::current_exe().expect("the test's own path");
    let thread = thread::current();
    let name = thread.name().expect("the harness names a test's thread");
    let flags = [
        "--exact",
        "--include-ignored",
        "--nocapture",
        "--color=never",
    ];
    let mut line = vec![program.into(), name.into()];
    line.extend(flags.map(OsString::from));
    line
}
