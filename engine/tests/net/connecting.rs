//! Engines that should meet do so, once.

use std::collections::HashSet;
use std::io::Write;
use std::net::TcpListener;

use corelane_config::Transport;
use corelane_engine::net::{Counters, Event};

use crate::node::{LISTEN, Node, unused_address};

#[test]
fn an_engine_with_no_listener_dials_and_is_answered_in_order() {
    let (dialler, listener) = (Node::new(&[]), Node::new(&[LISTEN]));
    assert_eq!(dialler.net.advertised(), None);
    assert_eq!(listener.counters(), Counters::default());

    let (out, back) = dialler.connect(&listener, listener.address());
    assert_eq!((out.engine, back.engine), (listener.id, dialler.id));
    assert_eq!(
        (out.transport, back.transport),
        (Transport::Tcp, Transport::Tcp)
    );
    // More than the sockets hold, in messages from tiny to the largest.
    let letters = || (0..120).map(|n| format!("{n}{}", "x".repeat(n * 512)));
    for letter in letters() {
        dialler.net.tell(out.connection, &letter);
        listener.net.tell(back.connection, &letter);
    }
    for letter in letters() {
        assert!(listener.told() == letter && dialler.told() == letter);
    }
    let counters = dialler.counters();
    assert_eq!((counters.dials, counters.handshakes), (1, 1));
    assert_eq!(counters.control_exchanges, 240);
}

#[test]
fn a_burst_of_letters_arrives_whole() {
    let (dialler, listener) = (Node::new(&[]), Node::new(&[LISTEN]));
    let (out, _) = dialler.connect(&listener, listener.address());
    (0..3000).for_each(|n| dialler.net.tell(out.connection, &n.to_string()));
    (0..3000).for_each(|n| assert_eq!(listener.told(), n.to_string()));
}

#[test]
fn every_core_at_both_ends_gets_a_path() {
    let (few, many) = (Node::with(&[], 2, None), Node::with(&[LISTEN], 3, None));
    let (out, back) = few.connect(&many, many.address());
    for (node, remote, cores) in [(&few, out, [0, 1, 0]), (&many, back, [0, 1, 2])] {
        let installed: Vec<_> = node.installed.try_iter().map(|(core, _)| core).collect();
        assert_eq!(installed, cores);
        let distinct: HashSet<_> = remote.paths.iter().collect();
        assert_eq!(distinct.len(), cores.iter().max().unwrap() + 1);
    }
}

#[test]
fn engines_that_dial_each_other_at_once_make_one_connection() {
    let mut crossed = 0;
    for _ in 0..40 {
        let nodes = [Node::new(&[LISTEN]), Node::new(&[LISTEN])];
        nodes[0].net.reach(nodes[1].address());
        nodes[1].net.reach(nodes[0].address());
        for node in &nodes {
            assert_eq!(node.connected().connection, node.reached());
        }
        for node in &nodes {
            let counters = node.counters();
            assert_eq!((counters.handshakes, counters.refused), (1, 0));
        }
        crossed += u32::from(nodes.iter().all(|node| node.counters().dials == 1));
    }
    assert!(crossed > 0, "the dials never crossed");
}

#[test]
fn an_engine_dialled_under_several_names_gets_one_connection() {
    for id in 0..16 {
        let (dialler, listener) = (Node::with_id(&[], id), Node::with_id(&[LISTEN], id ^ 1));
        let port = listener.address().rsplit_once(':').unwrap().1;
        dialler.net.reach(&format!("localhost:{port}"));
        dialler.net.reach(listener.address());
        let connection = dialler.connected().connection;
        assert_eq!([dialler.reached(), dialler.reached()], [connection; 2]);
        dialler.net.reach(&format!("127.1:{port}"));
        assert_eq!(dialler.reached(), connection);

        dialler.net.tell(connection, &"once");
        listener.connected();
        assert_eq!(listener.told(), "once");
        assert_eq!(listener.counters().handshakes, 1);
    }
}

#[test]
fn the_published_address_of_a_connected_engine_is_known_to_lead_to_it() {
    let (first, second) = (Node::new(&[LISTEN]), Node::new(&[LISTEN]));
    let (_, back) = first.connect(&second, second.address());
    assert_eq!(
        back.addresses,
        [&first.net.published().unwrap(), first.address()]
    );
}

#[test]
fn the_endpoints_of_an_address_race_and_only_its_own_host_may_answer() {
    let (dialler, listener) = (Node::new(&[]), Node::new(&[LISTEN]));
    let (mute, absent) = (TcpListener::bind("127.0.0.1:0").unwrap(), unused_address());
    let (reason, retry) = dialler.fail_to_reach(&format!("{}#another", listener.address()));
    assert!(
        !retry && reason.contains("another host answers"),
        "{reason}"
    );
    assert!(listener.counters() == Counters::default());

    let (silent, published) = (
        mute.local_addr().unwrap(),
        listener.net.published().unwrap(),
    );
    dialler.connect(&listener, &format!("{silent},{},{published}", absent.1));
    assert_eq!(dialler.counters().dials, 4);
}

#[test]
fn ipv6_works() {
    if let Err(error) = TcpListener::bind("[::1]:0") {
        // The harness captures `eprintln!`, but not the stream itself.
        let line = format!("skipped: this host has no IPv6 loopback: {error} (ipv6_works)\n");
        return std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    let listener = Node::new(&[("network.listen", "[::1]:0")]);
    assert!(listener.address().starts_with("[::1]:"));
    Node::new(&[]).connect(&listener, listener.address());
}

#[test]
fn engines_that_share_a_runtime_folder_and_allow_shm_make_no_connection() {
    let [here, elsewhere] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let listener = Node::with(&[LISTEN], 1, Some(here.path()));
    for dialler in [&Node::with(&[], 1, Some(here.path())), &listener] {
        dialler.net.reach(listener.address());
        assert!(matches!(dialler.event(), Event::SameHost { engine, .. } if engine == listener.id));
    }
    assert_eq!(listener.counters().handshakes, 0);

    let no_shm = Node::with(&[("select.transports", "tcp")], 1, Some(here.path()));
    no_shm.connect(&listener, listener.address());
    Node::with(&[], 1, Some(elsewhere.path())).connect(&listener, listener.address());
}

#[test]
fn an_engine_that_is_not_up_is_worth_retrying_and_a_malformed_address_is_not() {
    let (dialler, absent) = (Node::new(&[]), unused_address());
    let (reason, retry) = dialler.fail_to_reach(&absent.1);
    assert!(retry && reason.contains("nothing listens"), "{reason}");
    let late = Node::new(&[("network.listen", &absent.1)]);
    dialler.connect(&late, &absent.1);

    for malformed in ["localhost", "localhost:port", "127.0.0.1:70000", ""] {
        let (reason, retry) = dialler.fail_to_reach(malformed);
        assert!(!retry && reason.contains("host:port"), "{reason}");
    }
}
