//! One engine with hundreds of others.

use std::process::Command;
use std::time::{Duration, Instant};

use corelane_drivers::protocol::{Chores, Rest};
use corelane_engine::net::{Counters, Event};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::core::Core;
use crate::node::{LISTEN, Node, PATIENCE};

const ENGINES: usize = 256;

fn resident_bytes() -> usize {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: usize = statm.split(' ').nth(1).unwrap().parse().unwrap();
    pages * rustix::param::page_size()
}

/// Whether this process runs only the calling test. If not, starts one that does.
fn is_alone() -> bool {
    if std::env::args().any(|argument| argument == "--exact") {
        return true;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let mut again = Command::new(std::env::current_exe().unwrap());
    let output = again
        .args([&test, "--exact", "--nocapture"])
        .output()
        .unwrap();
    let said = [output.stdout, output.stderr]
        .map(|text| String::from_utf8(text).unwrap())
        .concat();
    assert!(said.contains("ok. 1 passed"), "{said}");
    false
}

#[test]
fn an_engine_holds_256_others_which_connect_only_on_use_and_cost_little_when_idle() {
    if !is_alone() {
        return;
    }
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .unwrap();
    let chores = Chores::start().unwrap();
    let engine = || (Node::new(&[LISTEN]), Core::new(&chores));
    let (hub, mut core) = engine();
    let mut others: Vec<_> = (0..ENGINES).map(|_| engine()).collect();
    assert_eq!(hub.counters(), Counters::default());
    assert!(
        others
            .iter()
            .all(|(node, _)| node.counters() == Counters::default())
    );
    let before = resident_bytes();

    // A wave's sockets fit the hub's room for handshakes. Beyond that, it would push out a dialler
    // that a busy machine had not run for a second, and these do not dial again.
    for wave in others.chunks(64) {
        (wave.iter()).for_each(|(node, _)| node.net.reach(hub.address()));
        wave.iter().for_each(|_| _ = hub.connected());
    }
    let counters = hub.counters();
    assert_eq!((counters.handshakes, counters.refused), (ENGINES as u64, 0));

    // Far more passes through each connection than an idle one may keep.
    let deadline = Instant::now() + PATIENCE;
    for (node, other) in &mut others {
        let Event::Connected(remote) = node.event() else {
            panic!("an engine did not connect");
        };
        other.turn(node);
        for burst in 1..=16 {
            (0..8).for_each(|_| other.send(remote.paths[0], &[7; 4000]));
            while core.received.0 < 8 * burst {
                assert!(Instant::now() < deadline);
                other.turn(node);
                core.turn(&hub);
            }
        }
        core.received.0 = 0;
    }
    let others = others.iter_mut().map(|(_, core)| core);
    let mut busy: Vec<_> = others.chain([&mut core]).collect();
    while !busy.is_empty() {
        assert!(Instant::now() < deadline);
        busy.retain_mut(|core| core.network.rest(&mut core.received) != Rest::UntilWoken);
        std::thread::sleep(Duration::from_millis(100));
    }

    let each = resident_bytes().saturating_sub(before) / ENGINES;
    println!("both ends of an idle connection hold {} KiB", each >> 10);
    assert!(each <= 256 << 10);
    assert_eq!(hub.net.snapshot().connections.len(), ENGINES);
}
