//! Gives a test a process and a runtime folder of its own, so that its engines meet no others.

use std::process::Command;

use crate::rerun::{Marker, this_test};

const ALONE: Marker = Marker("TEST_ALONE");

/// Runs `body` in a child process with a new `XDG_RUNTIME_DIR`. Call it once, as a test's whole body.
pub fn alone(body: impl FnOnce()) {
    if ALONE.is_set() {
        return body();
    }
    let (folder, line) = (tempfile::tempdir().expect("a folder"), this_test());
    let mut command = Command::new(&line[0]);
    command.args(&line[1..]).env_remove("CORELANE_SOCKET");
    ALONE.run(command.env("XDG_RUNTIME_DIR", folder.path()));
}
