//! The model is strict: each mistake of a driver is named, and has the effect that it has on a NIC.

use std::process::Command;

use corelane_tests::model::{Fabric, Nic};

use crate::compile;

/// A mistake of `rule_breaker.c`, what that program then sees, and words of the model's complaint.
const MISTAKES: &[(&str, &str, &str)] = &[
    ("stale local key", "0x04", "is not registered"),
    ("stale remote key", "0x13", "is not registered"),
    ("other domain", "0x04", "another protection domain"),
    ("region forbids writes", "0x13", "does not allow"),
    ("pair forbids writes", "0x13", "queue pair does not allow"),
    ("before local start", "0x04", "out of the bounds"),
    ("past remote end", "0x13", "out of the bounds"),
    ("zero length", "0x01", "a length of 0 means 2 GiB"),
    ("skipped state", "refused", "no transition"),
    ("missing attribute", "refused", "needs attributes"),
    ("mtu too large", "refused", "above the port's MTU"),
    ("no hop limit", "refused", "hop limit of 0"),
    ("not connected", "0x02", "posted in state Init"),
    ("wrong index", "0x02", "has index 1"),
    ("wrong pair", "0x02", "names queue pair"),
    ("unknown opcode", "0x02", "opcode 0x7f"),
    ("missing segment", "0x02", "address segment is missing"),
    ("inline too long", "0x02", "runs past the last segment"),
    ("reserved control", "0x02", "bits of the control segment"),
    (
        "ring overrun",
        "local work queue catastrophic error",
        "send ring overrun",
    ),
    ("completion overrun", "CQ error", "completion queue overrun"),
    ("stray doorbell", "0x00", "starts no request"),
    (
        "stale blueflame",
        "0x00",
        "differs from the send ring at byte 16",
    ),
];

#[test]
fn each_mistake_of_a_driver_is_named_and_a_correct_one_passes() {
    let program = compile("rule_breaker.c");
    let run = |mistake: &str| {
        let host = Fabric::new().host([Nic::default().mtu(1024)]);
        let mut command = Command::new("timeout");
        command.arg("60").arg(&program).arg(mistake);
        let output = host.apply(&mut command).output().unwrap();
        assert!(output.status.success(), "{mistake}: {output:?}");
        let seen = String::from_utf8(output.stdout).unwrap();
        (seen.trim().to_owned(), host.violations())
    };
    assert_eq!(run("none"), ("0x00".into(), Vec::new()));
    for &(mistake, effect, complaint) in MISTAKES {
        let (seen, violations) = run(mistake);
        assert_eq!(seen, effect, "{mistake}: {violations:?}");
        let is_named = matches!(&violations[..], [first, ..] if first.contains(complaint));
        assert!(is_named, "{mistake}: {violations:?}");
    }
}
