//! What `stat`, `top` and `doctor` say of a throttled cable, and of a lossy one.

use corelane_tests::daemon::{Daemon, Site};
use corelane_tests::link::Link;
use corelane_tests::namespaces;
use corelane_tests::process::run;
use corelane_tests::waiting::eventually;

use crate::hosts::{Application, write_checked};

/// Has `spoil` change the receiver's cable, and writes until the sender's doctor has a line with `cause`.
fn diagnose(spoil: fn(&Link), cause: &str, check: fn(&Daemon, &str)) {
    namespaces::inside(|network| {
        let (keeper, hosts) = (Site::new(), [network.host(1), network.host(1)]);
        let key = keeper.make_key("key");
        let settings =
            format!("[network]\nlisten = 'eth0:7471'\nkey_file = {key:?}\npeer_timeout = '120s'");
        let start = |host: &namespaces::Host| {
            Site::new()
                .config(&settings)
                .start_with(|it| host.apply(it))
        };
        let [near, far] = hosts.each_ref().map(start);
        let [from, to]: [Application; 2] = [&near, &far].map(|it| it.options().attach().unwrap());
        let finding = || {
            let report = run(&mut near.command(&["doctor"])).output;
            report
                .lines()
                .find(|line| line.contains(cause))
                .map(String::from)
        };
        write_checked(&from, &to, 4096);
        assert_eq!(finding(), None);
        spoil(&hosts[1].link(0));
        let finding = eventually(cause, || {
            write_checked(&from, &to, 1 << 20);
            finding()
        });
        assert!(finding.contains(far.address()), "{finding}");
        check(&near, &finding);
    });
}

#[test]
fn a_throttled_link_is_called_slow_and_has_percentiles() {
    diagnose(
        |cable| cable.set_rate("20mbit"),
        "slow link",
        |near, finding| {
            assert!(finding.contains(" Mb/s when it is busy"), "{finding}");
            let health = &near.stat()["network"]["connections"][0]["health"];
            let rate = 8.0 * health["achieved_bytes_per_s"].as_f64().unwrap();
            assert!(rate < 25e6, "{health}");
            assert!(
                health["round_trip_ns"].as_u64() > Some(0)
                    && health["window_bytes"].as_u64() > Some(0)
            );
            let top = run(&mut near.command(&["top", "--count", "1", "--interval", "0"])).success();
            assert!(top.contains("s)  ("), "{top}");
        },
    );
}

#[test]
fn a_link_that_drops_packets_is_called_lossy() {
    diagnose(
        |cable| cable.set_loss(0.05),
        "lossy link",
        |_, finding| {
            assert!(finding.contains("had to be sent again"), "{finding}");
        },
    );
}
