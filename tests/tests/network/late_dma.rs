//! Two daemons of two cores and three clients each, whose NICs touch memory late. Clients share
//! queue pairs, so each test also watches the clients that did nothing wrong.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use corelane::{ErrorKind, Filter, Op};
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::waiting::{PATIENCE, SetOnDrop, eventually};

use crate::hosts::{Application, Node, contents, next, patterned, peer_of, whole, write_checked};

const LATE: Duration = Duration::from_micros(500);
/// Long enough for what must not happen to happen, on a quiet machine.
const A_WHILE: Duration = Duration::from_millis(100);

struct Cluster {
    near: [Application; 3],
    far: [Application; 3],
    nodes: [Node; 2],
}

impl Cluster {
    fn start() -> Self {
        let fabric = Fabric::new();
        let start = |()| Node::start(fabric.host([Nic::default()]), "[[core]]\n[[core]]");
        let nodes = [(); 2].map(start);
        let [near, far] = nodes.each_ref().map(|node| {
            node.host.nic(0).set_delay(LATE);
            let clients = ["first", "second", "third"].map(|name| node.attach(name));
            let cores = node.daemon.stat()["cores"].clone();
            assert!(cores[0]["lanes"] != 0 && cores[1]["lanes"] != 0, "{cores}");
            clients
        });
        Self { near, far, nodes }
    }

    /// Runs `test` with the first client of each host, while the others move checked data.
    fn run(mut self, test: impl FnOnce(&Application, &Application, &[Node; 2])) {
        let has_ended = AtomicBool::new(false);
        let ([near, others @ ..], [far, their_peers @ ..]) = (&mut self.near, &mut self.far);
        thread::scope(|scope| {
            for (near, far) in others.iter_mut().zip(their_peers) {
                scope.spawn(|| {
                    let (near, far) = (near, far);
                    while !has_ended.load(SeqCst) {
                        write_checked(near, far, 100_000);
                    }
                    write_checked(far, near, 100_000);
                    assert_eq!(peer_of(near, far).transport(), Some("rc_mlx5"));
                });
            }
            let _ends = SetOnDrop(&has_ended);
            test(near, far, &self.nodes);
        });
        self.nodes.iter().for_each(|node| node.assert_healthy(1));
    }
}

#[test]
fn a_stale_key_fails_only_the_operation_that_used_it() {
    Cluster::start().run(|near, far, _| {
        let (peer, from) = (peer_of(near, far), patterned(near, 1, 200_000));
        for was_leased in [false, true] {
            let [before, stale, after] = [(); 3].map(|()| far.alloc(from.len()).unwrap());
            let keys = [&before, &stale, &after].map(|region| region.key());
            if was_leased {
                near.run(Op::read(
                    &peer,
                    &near.alloc(from.len()).unwrap(),
                    &keys[1],
                    whole(&from),
                ))
                .unwrap();
            }
            stale.deregister().unwrap();
            for (context, key) in (0..).zip(&keys) {
                near.post(Op::write(&peer, &from, key, whole(&from)).context(context))
                    .unwrap();
            }
            let mut outcomes = [None; 3];
            for done in [(); 3].map(|()| next(near)) {
                outcomes[done.context as usize] = Some(done.result.map_err(|error| error.kind()));
            }
            assert_eq!(outcomes, [Ok(()), Err(ErrorKind::BadKey), Ok(())].map(Some));
            assert!(contents(&before) == contents(&from) && contents(&after) == contents(&from));
            assert!(contents(&stale) == vec![0; from.len()]);
        }
    });
}

#[test]
fn a_region_deregistered_under_a_write_never_changes_afterwards() {
    Cluster::start().run(|near, far, nodes| {
        let (peer, from) = (peer_of(near, far), patterned(near, 1, 32 << 20));
        let to = far.alloc(from.len()).unwrap();
        nodes[1].host.nic(0).set_landing_delay(A_WHILE);
        near.post(Op::write(&peer, &from, &to.key(), whole(&from)))
            .unwrap();
        let mut done = None;
        eventually("the first bytes", || {
            done = done.take().or_else(|| near.poll());
            (to.word(0).unwrap().load(SeqCst) != 0).then_some(())
        });
        to.deregister().unwrap();
        to.bytes().fill(0);
        if let Err(error) = done.unwrap_or_else(|| next(near)).result {
            assert_eq!(error.kind(), ErrorKind::BadKey);
        }
        thread::sleep(2 * A_WHILE);
        assert!(contents(&to) == vec![0; to.len()]);
    });
}

#[test]
fn a_cancelled_or_timed_out_reads_buffer_never_changes_after_its_completion() {
    Cluster::start().run(|near, far, nodes| {
        // More than a rail's largest window, since a read that is all posted succeeds.
        let (peer, from) = (peer_of(near, far), patterned(far, 1, 9 << 20));
        let (key, into) = (from.key(), near.alloc(from.len()).unwrap());
        let read = || Op::read(&peer, &into, &key, whole(&from));
        let responder = nodes[1].host.nic(0);
        for ending in [ErrorKind::Cancelled, ErrorKind::TimedOut] {
            // This leaves the keys in place, so that the next read goes straight to the NIC.
            near.run(read()).unwrap();
            assert!(contents(&into) == contents(&from));
            into.bytes().fill(0);

            responder.set_delay(Duration::MAX);
            let before = nodes[0].total("bytes_read");
            let patience = if ending == ErrorKind::TimedOut {
                5 * A_WHILE
            } else {
                PATIENCE
            };
            let id = near.post(read().timeout(patience)).unwrap();
            // On a loaded machine the deadline can pass before the NIC has been given anything.
            let early = eventually("the NIC to hold the read", || {
                let early = near.poll();
                (early.is_some() || nodes[0].total("bytes_read") > before).then_some(early)
            });
            let done = early.unwrap_or_else(|| {
                assert!(ending == ErrorKind::TimedOut || near.cancel(id));
                let while_held = near.wait(7 * A_WHILE);
                assert!(while_held.is_none(), "{while_held:?}");
                responder.set_delay(LATE);
                next(near)
            });
            responder.set_delay(LATE);
            assert_eq!(done.result.unwrap_err().kind(), ending);

            into.bytes().fill(0);
            write_checked(near, far, 1 << 20);
            assert!(contents(&into) == vec![0; into.len()], "{ending:?}");
        }
    });
}

#[test]
fn a_stalled_receiver_delays_nobody_else_and_loses_nothing() {
    let cluster = Cluster::start();
    let ([sender, neighbour, third], [stalled, far_neighbours @ ..]) =
        (&cluster.near, &cluster.far);
    let (peer, message) = (peer_of(sender, stalled), [7; 1000]);
    sender.send(&peer, 100, &message).unwrap();
    let mut sent = 1;
    // Blocked for good once a pause brings no more room.
    loop {
        let before = sent;
        while sender.try_send(&peer, 100 + sent, &message).is_ok() {
            sent += 1;
            assert!(sent < 1 << 20, "nothing holds the sender back");
        }

        if sent == before {
            break;
        }
        thread::sleep(A_WHILE);
    }

    for near in [sender, neighbour, third] {
        for far in far_neighbours {
            for tag in 10..20 {
                near.send(&peer_of(near, far), tag, &message).unwrap();
                let asked = far.recv(Filter::tag(tag)).unwrap();
                far.send(&asked.peer, tag, &asked.data).unwrap();
                assert_eq!(near.recv(Filter::tag(tag)).unwrap().data, message);
            }
            write_checked(near, far, 1 << 20);
        }
    }

    for tag in 100..100 + sent {
        let got = stalled.recv(Filter::any()).unwrap();
        assert_eq!((got.tag, &got.data[..]), (tag, &message[..]));
    }
    sender.send(&peer, 0, b"room again").unwrap();
    cluster.nodes.iter().for_each(|node| node.assert_healthy(1));
}
