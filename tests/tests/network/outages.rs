//! A connection outlasts an outage shorter than two thirds of `network.peer_timeout`, however it
//! shows, and any pause of both its ends.

use std::thread::sleep;
use std::time::Duration;

use corelane_tests::daemon::{Daemon, Site};
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::namespaces::{self, Host};
use corelane_tests::process::Signal;
use corelane_tests::waiting::eventually;

use crate::addresses::{attach, exchange, shell, start};
use crate::hosts::site;

fn assert_none_lost(engines: &[Daemon]) {
    for engine in engines {
        let lost = engine.stat()["network"]["counters"]["lost"].take();
        assert_eq!(lost, 0, "{}", engine.process.log());
    }
}

/// Breaks each end in turn, in pairs of hosts side by side.
fn survives(begin: &str, end: &str) {
    corelane_tests::artifacts::corelane();
    namespaces::inside(|network| {
        let hosts: [Host; 4] = std::array::from_fn(|_| network.host(1));
        let engines = (hosts.each_ref()).map(|it| start(it, "eth0:7471", "peer_timeout = '12s'"));
        let clients = engines.each_ref().map(|it| attach(it, "one"));
        let talk = || {
            (clients.chunks(2)).for_each(|pair| exchange(&pair[0], &pair[1].address(), &pair[1]))
        };
        talk();
        let dialler_and_listener = [&hosts[0], &hosts[3]];
        dialler_and_listener
            .iter()
            .for_each(|host| shell(host, begin));
        sleep(Duration::from_secs(5));
        dialler_and_listener
            .iter()
            .for_each(|host| shell(host, end));
        talk();
        assert_none_lost(&engines);
    });
}

/// The kernel gives up on a socket long before a time-out if its own host drops the packets.
#[test]
fn an_outage_that_makes_sockets_time_out_is_survived() {
    survives(
        "echo 1 > /proc/sys/net/ipv4/tcp_retries2; tc qdisc add dev eth0 clsact; \
                  tc filter add dev eth0 egress bpf da bytecode '1,6 0 0 2'",
        "tc qdisc del dev eth0 clsact",
    );
}

/// The other end is sent resets, and then no dial gets through.
#[test]
fn an_outage_that_resets_sockets_is_survived() {
    survives(
        "ss -Kt >/dev/null 2>&1; ip route add prohibit 10.0.0.0/25",
        "ip route del prohibit 10.0.0.0/25",
    );
}

#[test]
fn a_job_that_is_suspended_for_longer_than_the_time_out_carries_on() {
    let config = "[network]\nlisten = '127.0.0.1:0'\npeer_timeout = '4s'";
    let engines = [(); 2].map(|()| Site::new().config(config).start());
    let [asker, worker] = engines.each_ref().map(|it| attach(it, "one"));
    exchange(&asker, &worker.address(), &worker);
    engines.iter().for_each(|it| it.process.pause());
    sleep(Duration::from_millis(4500));
    for engine in &engines {
        engine.process.signal(Signal::CONT);
        // It runs alone for a moment, with nothing to read.
        engine.stat();
    }
    exchange(&asker, &worker.address(), &worker);
    assert_none_lost(&engines);
}

#[test]
fn a_clean_stop_logs_no_link_failure() {
    let near = site("").start();
    for round in 0..8 {
        let (asker, far) = (attach(&near, &format!("asker{round}")), site("").start());
        let worker = attach(&far, "worker");
        exchange(&asker, &worker.address(), &worker);
        let log = far.stop().log;
        assert!(!log.contains("failed"), "{log}");
    }
    let log = near.stop().log;
    assert!(!log.contains("failed"), "{log}");
}

#[test]
fn a_port_that_misses_the_first_set_up_is_named_and_tried_again() {
    let fabric = Fabric::new();
    let hosts = [(); 2].map(|()| fabric.host([0, 1].map(|rail| Nic::default().rail(rail))));
    let start = |host: &corelane_tests::model::Host| {
        site("link_timeout = '20ms'").start_with(|command| host.apply(command))
    };
    let engines = hosts.each_ref().map(start);
    let [asker, worker] = engines.each_ref().map(|it| attach(it, "one"));
    hosts[0].nic(1).lose_replies(true);
    exchange(&asker, &worker.address(), &worker);
    hosts[0].nic(1).lose_replies(false);
    (engines[0].process).await_log("there is no rail on mlx5_1:1, its mlx5_1:1");
    eventually("the second rail", || {
        engines[0].stat()["network"]["connections"][0]["rails"]
            .get(1)
            .cloned()
    });
}
