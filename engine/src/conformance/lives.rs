//! Clients and lanes come and go: names, late peers, lost peers and their successors.

#![forbid(unsafe_code)]

use corelane::{Client, ErrorKind, Filter, Op, Serialized, Single};

use super::memory::piece;
use super::pair::{Pair, Side, expect_error, expect_received, until};
use super::{Rig, pattern};

cases![
    a_name_is_unique_in_its_namespace,
    work_waits_for_a_peer_that_appears_later,
    both_sides_may_dial_at_once,
    a_sender_can_be_answered_without_its_address,
    each_lane_has_its_own_address_and_shares_the_regions,
    a_peer_that_leaves_fails_what_waits_for_it,
    last_messages_outlive_their_sender,
    a_successor_has_the_name_but_not_the_keys,
];

/// For paths within a host: an engine that is set to reach only other hosts has no such thing.
pub(super) const LOCAL_CASES: &[super::Case] =
    &[("a_lane_can_send_to_itself", a_lane_can_send_to_itself)];

fn a_name_is_unique_in_its_namespace(rig: &Rig) {
    let (pair, neighbours) = (Pair::new(rig), Pair::new(rig));
    assert_eq!((pair.b.name(), pair.b.is_attached()), ("b", true));
    let attach = |name| rig.far.attach::<Single>(&pair.options.clone().name(name));
    expect_error(attach("b"), ErrorKind::Refused);
    expect_error(attach("a b"), ErrorKind::InvalidInput);
    expect_error(pair.a.peer("b/x"), ErrorKind::InvalidInput);
    pair.run(Op::send(&pair.to_b, 1, b"ours"));
    pair.expect_message(Filter::any(), 1, b"ours");
    neighbours.expect_silence();
    let nameless = [(); 2].map(|()| rig.far.attach::<Single>(&pair.options).expect("attaching"));
    assert_ne!(nameless[0].name(), nameless[1].name());
}

fn work_waits_for_a_peer_that_appears_later(rig: &Rig) {
    let pair = Pair::new(rig);
    let late = pair.a.peer(&pair.b.address().replacen(":b", ":late", 1));
    let late = late.expect("an address");
    let sends = [8, 50_000, 9].map(|len| (len, pair.a.start(Op::send(&late, 1, pattern(1, len)))));
    pair.round_trip();
    let c = Side::new(&rig.far, &pair.options, "late");
    for (len, send) in sends {
        let receive = c.start(Op::recv(Filter::any(), Vec::new()));
        expect_received(pair.finish(&c, receive), 1, pattern(1, len));
        pair.succeed(&pair.a, send);
    }
}

fn both_sides_may_dial_at_once(rig: &Rig) {
    for _ in 0..4 {
        let options = rig.options();
        let a = Side::new(&rig.near, &options, "a");
        let b = Side::new(&rig.far, &options, "b");
        let sides = [(&a, a.peer_for(&b)), (&b, b.peer_for(&a))];
        let mut receives = Vec::new();
        for (tag, (side, peer)) in (0..3).flat_map(|tag| sides.iter().map(move |it| (tag, it))) {
            side.start(Op::send(peer, tag, b"hello"));
            let receive = side.start(Op::recv(Filter::any().from(peer), Vec::new()));
            receives.push((side, receive, tag));
        }
        for (side, receive, tag) in receives {
            let received = until(rig, "a message", || {
                a.turn();
                b.turn();
                side.take(receive)
            });
            expect_received(received, tag, b"hello");
        }
    }
}

fn a_sender_can_be_answered_without_its_address(rig: &Rig) {
    let pair = Pair::new(rig);
    let c = Side::new(&rig.near, &pair.options, "c");
    let receive = pair.b.start(Op::recv(Filter::any(), Vec::new()));
    pair.succeed(&c, c.start(Op::send(&c.peer_for(&pair.b), 1, b"who?")));
    let sender = pair.succeed(&pair.b, receive).peer.expect("a sender");
    assert_eq!(pair.b.peer(sender.address()).as_ref(), Ok(&sender));
    assert_eq!(pair.b.try_send(&sender, 2, b"you"), Ok(()));
    let answer = c.start(Op::recv(Filter::any(), Vec::new()));
    expect_received(pair.finish(&c, answer), 2, b"you");
}

fn each_lane_has_its_own_address_and_shares_the_regions(rig: &Rig) {
    let (pair, kind) = (Pair::new(rig), &rig.regions[0]);
    let (local, remote) = (kind.filled(&pair.a, 1, 8), kind.make(&pair.b, 8));
    let [near, far] =
        [&pair.a, &pair.b].map(|side| side.open_lane::<Serialized>().expect("a lane"));
    assert_ne!(far.address(), pair.b.address());
    let (peer, key) = (near.peer(&far.address()).expect("an address"), remote.key());
    let write = Op::write(&peer, &local, &key, piece(0, 0, 8));
    near.run(write.notify(1, b"lane")).expect("a write");
    let received = far.recv(Filter::any()).expect("a notification");
    assert_eq!((received.data, remote.all()), (b"lane".into(), local.all()));
    drop(far);
    expect_error(near.recv(Filter::any().from(&peer)), ErrorKind::PeerLost);
    pair.expect_silence();
    pair.run(Op::write(&pair.to_b, &local, &key, piece(0, 0, 8)));
}

fn a_lane_can_send_to_itself(rig: &Rig) {
    let pair = Pair::new(rig);
    let itself = pair.a.peer_for(&pair.a);
    for len in [8, 300_000] {
        let receive = pair
            .a
            .start(Op::recv(Filter::any().from(&itself), Vec::new()));
        pair.run(Op::send(&itself, 1, pattern(1, len)));
        expect_received(pair.finish(&pair.a, receive), 1, pattern(1, len));
    }
    for kind in &rig.regions {
        let (source, target) = (kind.filled(&pair.a, 1, 99), kind.make(&pair.a, 99));
        pair.run(Op::write(&itself, &source, &target.key(), piece(0, 0, 99)));
        assert_eq!(target.all(), source.all());
    }
}

fn a_peer_that_leaves_fails_what_waits_for_it(rig: &Rig) {
    let pair = Pair::new(rig);
    let waiting = [
        Op::recv(Filter::tag(1).from(&pair.to_b), Vec::new()),
        Op::send(&pair.to_b, 1, pattern(1, 100_000)),
    ];
    let waiting = waiting.map(|op| pair.a.start(op));
    let from_any = pair.a.start(Op::recv(Filter::tag(1), Vec::new()));
    pair.round_trip();
    let Pair { a, b, to_b, .. } = pair;
    drop(b);
    let lost = ErrorKind::PeerLost;
    for id in waiting {
        expect_error(a.finish_alone(rig, id).result, lost);
    }
    assert_eq!(to_b.loss().map(|loss| loss.kind()), Some(lost));
    expect_error(a.try_send(&to_b, 1, b"x"), lost);
    expect_error(a.try_recv(Filter::any().from(&to_b), |_| ()), lost);
    expect_error(a.finish_alone(rig, a.start(Op::flush(&to_b))).result, lost);
    assert!(a.is_pending(from_any));
}

fn last_messages_outlive_their_sender(rig: &Rig) {
    let Pair {
        a, b, to_a, to_b, ..
    } = Pair::new(rig);
    for number in 0..100 {
        assert_eq!(a.try_send(&to_b, 1, pattern(number, 1000)), Ok(()));
    }
    a.start(Op::send(&to_b, 2, pattern(2, 100_000)));
    drop(a);
    until(rig, "the loss", || {
        b.turn();
        to_a.loss().map(drop)
    });
    for number in 0..100 {
        let received = b.recv(Filter::any().from(&to_a)).expect("a last message");
        assert_eq!(received.data, pattern(number, 1000));
    }
    // The large one is gone, and must not ask for a larger buffer for ever.
    expect_error(b.recv_into(Filter::any(), &mut [0; 8]), ErrorKind::PeerLost);
    assert_eq!(b.try_recv(Filter::any(), |_| ()), Ok(None));
    expect_error(b.recv(Filter::any().from(&to_a)), ErrorKind::PeerLost);
}

fn a_successor_has_the_name_but_not_the_keys(rig: &Rig) {
    let (pair, kind) = (Pair::new(rig), &rig.regions[0]);
    let (local, old) = (kind.filled(&pair.a, 1, 8), kind.make(&pair.b, 8));
    let (key, address) = (old.key(), pair.b.address());
    pair.run(Op::read(&pair.to_b, &local, &key, piece(0, 0, 4)));
    let Pair {
        a,
        b,
        to_b,
        options,
        ..
    } = pair;
    drop(b);
    let b: Client = rig
        .far
        .attach(&options.name("b"))
        .expect("the name is free at once");
    let new = kind.make(&b, 8);
    expect_error(a.recv(Filter::any().from(&to_b)), ErrorKind::PeerLost);
    let successor = a.peer(&address).expect("an address");
    assert_ne!(successor, to_b);
    let write = |peer, key| a.run(Op::write(peer, &local, &key, piece(0, 0, 8)));
    expect_error(write(&successor, key), ErrorKind::BadKey);
    expect_error(write(&to_b, new.key()), ErrorKind::PeerLost);
    assert_eq!((old.number(0), new.number(0)), (0, 0));
    write(&successor, new.key()).expect("a write");
    assert_eq!(new.all(), local.all());
}
