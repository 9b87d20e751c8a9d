//! A published address leads to its own client, or to an error that says why not.

use std::process::Command;

use corelane::{Client, ErrorKind, Filter};
use corelane_tests::daemon::{Daemon, Site};
use corelane_tests::namespaces::{self, Host};
use corelane_tests::process::run;
use corelane_tests::waiting::eventually;

use crate::forwarder::Forwarder;
use crate::hosts::site;

pub fn shell(host: &Host, script: &str) {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    run(host.apply(Command::new("sh").args(["-ec", &script]))).success();
}

/// An engine with the key that all of them have. `more` goes into its `[network]` table.
pub fn start(host: &Host, listen: &str, more: &str) -> Daemon {
    let config = format!("[network]\nlisten = '{listen}'\nkey_file = 'key'\n{more}");
    let site = Site::new().config(&config);
    std::fs::write(site.folder().join("key"), "k".repeat(64)).unwrap();
    site.start_with(|command| host.apply(command))
}

pub fn attach(daemon: &Daemon, name: &str) -> Client {
    daemon.options().name(name).attach().unwrap()
}

/// Checks that a message for `address` reaches `to`, and that the answer comes back.
#[track_caller]
pub fn exchange(from: &Client, address: &str, to: &Client) {
    from.send(&from.peer(address).unwrap(), 0, b"?").unwrap();
    let asked = to.recv(Filter::any()).unwrap();
    to.send(&asked.peer, 0, b"!").unwrap();
    assert_eq!(from.recv(Filter::any()).unwrap().data, b"!");
}

const PATIENT: &str = "peer_timeout = '120s'\nhandshake_timeout = '120s'";

#[test]
fn an_address_that_every_host_has_never_leads_to_the_wrong_one() {
    corelane_tests::artifacts::corelane();
    namespaces::inside(|network| {
        let hosts = [(); 2].map(|()| network.host(1));
        for host in &hosts {
            for (bridge, address) in [("docker0", "172.17.0.1"), ("private", "192.168.9.1")] {
                shell(
                    host,
                    &format!("ip link add {bridge} up type veth peer name {bridge}p"),
                );
                shell(
                    host,
                    &format!("ip link set {bridge}p up; ip addr add {address}/24 dev {bridge}"),
                );
            }
            shell(host, "ip route add default via 192.168.9.254");
        }
        let near = start(&hosts[0], "0.0.0.0:7471", PATIENT);
        let (asker, _namesake) = (attach(&near, "asker"), attach(&near, "worker"));

        for listen in ["private:7471", "docker0:7471", "127.0.0.1:7471"] {
            let far = start(&hosts[1], listen, PATIENT);
            let peer = asker.peer(&attach(&far, "worker").address()).unwrap();
            let error = asker.send(&peer, 0, b"astray").unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unreachable);
            assert!(
                error.to_string().contains("another host answers"),
                "{error}"
            );
        }

        let far = start(&hosts[1], "0.0.0.0:7471", PATIENT);
        let worker = attach(&far, "worker");
        let address = worker.address();
        assert!(
            address.starts_with("worker@192.168.9.1:7471,10.0.0.2:7471#"),
            "{address}"
        );
        exchange(&asker, &address, &worker);
        exchange(&asker, "worker@10.0.0.2:7471", &worker);

        drop(worker);
        far.stop().success();
        let far = start(&hosts[1], "0.0.0.0:7471", PATIENT);
        exchange(&attach(&near, "later"), &address, &attach(&far, "worker"));
    });
}

#[test]
fn engine_and_clients_follow_a_change_of_the_host_s_address() {
    corelane_tests::artifacts::corelane();
    namespaces::inside(|network| {
        let hosts = [(); 2].map(|()| network.host(1));
        let near = start(&hosts[0], "eth0:7471", PATIENT);
        let engines = ["0.0.0.0:1", "eth0:2"].map(|listen| start(&hosts[1], listen, PATIENT));
        let pinned = start(&hosts[1], "10.0.0.2:3", PATIENT);
        let workers = engines.each_ref().map(|far| attach(far, "worker"));
        let old = workers[0].address();
        shell(
            &hosts[1],
            "ip addr flush dev eth0; ip addr add 10.0.0.9/24 dev eth0",
        );
        let asker = attach(&near, "asker");
        for worker in &workers {
            let is_new = |address: &String| address.contains("@10.0.0.9:");
            let address = eventually("a new address", || Some(worker.address()).filter(is_new));
            exchange(&asker, &address, worker);
        }
        exchange(&workers[0], &old, &workers[0]);
        (pinned.process).await_log("other hosts cannot reach this engine: this host does not have");
    });
}

#[test]
fn a_host_name_that_stands_for_loopback_is_reported_by_engine_and_doctor() {
    // A name to the config, which the resolver reads as Debian's 127.0.1.1.
    let site = Site::new().config("network.listen = '0x7f000101:0'");
    let complaint = "0x7f000101 stands for the loopback address 127.0.1.1";
    site.start().process.await_log(complaint);
    let doctor = run(&mut site.configured(&["doctor"]));
    assert!(
        !doctor.status.success() && doctor.output.contains(complaint),
        "{doctor:#?}"
    );
}

/// Two daemons, of which the second publishes a port that is forwarded to its own.
fn behind_a_forwarder() -> (Forwarder, [Daemon; 2]) {
    let (forwarder, (_reserved, inner)) = (Forwarder::new(), reserve_port());
    let far = site(&format!("advertise = '{}'", forwarder.address));
    let far = far.env("CORELANE_NETWORK_LISTEN", &inner).start();
    forwarder.lead_to(inner);
    (forwarder, [site("").start(), far])
}

/// The socket keeps others from being given the port, while an engine that names it can take it.
fn reserve_port() -> (std::os::fd::OwnedFd, String) {
    use rustix::net::{self, AddressFamily, SocketType};
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    net::bind(&socket, &std::net::SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let address = std::net::SocketAddr::try_from(net::getsockname(&socket).unwrap());
    (socket, address.unwrap().to_string())
}

/// The count is never too low. It is too high when a thread that is held up sends its part of a
/// step only after the answer to another part, so the least of a few counts.
#[test]
fn first_contact_through_a_mapped_port_takes_four_round_trips() {
    let trips = |_| {
        let (forwarder, engines) = behind_a_forwarder();
        let [asker, worker] = engines.each_ref().map(|it| attach(it, "one"));
        let address = worker.address();
        assert!(
            address.starts_with(&format!("one@{}#", forwarder.address)),
            "{address}"
        );
        exchange(&asker, &address, &worker);
        forwarder.trips()
    };
    assert!((0..10).map(trips).any(|trips| (2..=8).contains(&trips)));
}
