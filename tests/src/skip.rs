//! Skipping a test that this host cannot run, visibly.

use std::io::Write;
use std::process::Command;

/// Prints `skipped: <reason> (<test>)` and returns from the test. Takes `format!`'s arguments.
#[macro_export]
macro_rules! skip {
    ($($reason:tt)+) => {{
        $crate::skip::announce(&format!($($reason)+));
        return;
    }};
}

/// Prints the line of [`skip!`] without returning, for a test that skips only a part of itself.
pub fn announce(reason: &str) {
    let thread = std::thread::current();
    let line = format!("skipped: {reason} ({})\n", thread.name().unwrap_or("test"));
    // The harness captures `eprintln!`, but not the stream itself.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Whether this host lacks `program`.
pub fn is_missing(program: &str) -> bool {
    Command::new(program).arg("--help").output().is_err()
}
