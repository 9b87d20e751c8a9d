//! The conformance suite on networks that the kernel runs: Soft-RoCE, and lossy virtual cables.

use std::time::Duration;

use corelane_engine::Engine;
use corelane_engine::conformance::{Host, Rig};
use corelane_tests::daemon::Site;
use corelane_tests::waiting::PATIENCE;
use corelane_tests::{namespaces, soft_roce};

use crate::engines::{config, remote};

#[test]
fn rc_verbs_on_a_real_stack() {
    soft_roce::on_real_stack(|devices| {
        let [near, far] = devices.map(|device| {
            let own = [
                ("select.drivers", "any"),
                ("select.nics", device),
                // In an emulated guest the CPU that spins is the one that the stack needs.
                ("engine.idle", "sleep"),
                ("network.link_timeout", "10s"),
            ];
            Engine::embedded(&config(&[&remote("rc_verbs")[..], &own].concat())).unwrap()
        });
        let rig = Rig::between(near, far, "rc_verbs");
        rig.patience(Duration::from_secs(300)).check("");
    });
}

#[test]
fn tcp_between_namespaces_with_packet_loss() {
    namespaces::inside(|network| {
        let keeper = Site::new();
        let key = keeper.make_key("key");
        let settings =
            format!("[network]\nlisten = 'eth0:7471'\nkey_file = {key:?}\npeer_timeout = '120s'");
        let hosts = [network.host(1), network.host(1)];
        let cable = hosts[1].link(0);
        cable.set_loss(0.01);
        let daemons = hosts.each_ref().map(|host| {
            let site = Site::new().config(&settings);
            site.start_with(|command| host.apply(command))
        });
        let [near, far] = daemons.each_ref().map(|it| Host::Daemon(it.socket()));
        Rig::between(near, far, "tcp").patience(PATIENCE).check("");
        assert!(
            cable.lost() >= 20,
            "only {} packets were lost",
            cable.lost()
        );
    });
}
