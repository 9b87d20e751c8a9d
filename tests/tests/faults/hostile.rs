//! Clients that write garbage, or lie about lengths, keys and cursors.

use corelane::abi::control::{Attach, Reply};
use corelane::abi::fault::Fault;
use corelane::abi::record::{self, Offer, READ, WRITE};
use corelane::abi::segment::Segment;
use corelane::{Client, ErrorKind, Filter, Message, Op, Piece, RegionOptions, Rights, View};
use corelane_tests::daemon::Site;
use corelane_tests::identity::identity;
use corelane_tests::waiting::{PATIENCE, eventually};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::cast::*;
use crate::rogue::*;

fn seeded(seed: u8) -> TestRng {
    TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32])
}

fn noise(random: &mut TestRng, len: usize) -> Vec<u8> {
    (0..len.div_ceil(8))
        .flat_map(|_| random.next_u64().to_le_bytes())
        .take(len)
        .collect()
}

/// Records of any kind, with payloads of the lengths that descriptors have, and then noise over the
/// cursors, the bells and the start of both rings.
fn scribble(rings: &Rings, route: u32, random: &mut TestRng) {
    for _ in 0..random.next_u32() % 50 {
        let len = [0, 8, 16, 32, 40, 56, 80, 3000][random.next_u32() as usize % 8];
        rings.push(
            1 + (random.next_u32() % 24) as u8,
            route,
            random.next_u64() % 4,
            &noise(random, len),
        );
    }
    rings.memory.bytes().write(0, &noise(random, 2048));
    rings.push(31, route, 0, &[]);
    rings.inlet.socket().nudge();
}

#[test]
fn rights_and_bounds_hold_against_a_client_that_bypasses_the_library() {
    let local = Site::new().start();
    let [near, far] = two_hosts("");
    for (home, away) in [(&local, &local), (&near, &far)] {
        let (owner, bystander) = (client(away, "owner"), client(away, "bystander"));
        let region = |rights| {
            owner
                .alloc_with(4096, &RegionOptions::new().rights(rights))
                .unwrap()
        };
        let regions = [
            region(Rights::ALL),
            region(Rights::READ),
            region(Rights::NONE),
            region(Rights::ALL),
            bystander.alloc(4096).unwrap(),
        ];
        let [open, readable, closed, dead, others] =
            regions.each_ref().map(|region| id_of(&region.key()));
        let mut rogue = Rogue::attach(home, identity("", "rogue"));
        let route = rogue.route_to(&owner.address());
        let piece = |local, remote, len| Piece { local, remote, len };
        assert_eq!(
            rogue.copy(READ, route, [OWN, dead], piece(4000, 0, 8)),
            Ok(())
        );
        regions[3].deregister().unwrap();

        for (kind, regions, piece, fault) in [
            (WRITE, [OWN, readable], piece(0, 0, 8), Fault::Denied),
            (READ, [OWN, closed], piece(0, 0, 8), Fault::Denied),
            (WRITE, [OWN, dead], piece(0, 0, 8), Fault::BadKey),
            (WRITE, [OWN, others], piece(0, 0, 8), Fault::BadKey),
            (WRITE, [OWN, open ^ 1], piece(0, 0, 8), Fault::BadKey),
            (READ, [open, open], piece(0, 0, 8), Fault::BadKey),
            (WRITE, [OWN, open], piece(0, 4089, 8), Fault::OutOfBounds),
            (
                WRITE,
                [OWN, open],
                piece(0, u64::MAX - 3, 8),
                Fault::OutOfBounds,
            ),
            (
                WRITE,
                [OWN, open],
                piece(OWN_LEN - 7, 0, 8),
                Fault::OutOfBounds,
            ),
            (READ, [OWN, open], piece(8, 8, u64::MAX), Fault::OutOfBounds),
        ] {
            assert_eq!(
                rogue.copy(kind, route, regions, piece),
                Err(fault),
                "{piece:?}"
            );
        }
        assert_eq!(
            rogue.copy(WRITE, route + 1, [OWN, open], piece(0, 0, 8)),
            Err(Fault::PeerLost)
        );
        assert_eq!(rogue.fetch_add(route, readable, 0), Err(Fault::Denied));
        assert_eq!(rogue.fetch_add(route, open, 4), Err(Fault::Misaligned));
        assert_eq!(rogue.fetch_add(route, open, 4096), Err(Fault::OutOfBounds));
        assert!(
            regions
                .iter()
                .all(|region| region.bytes().view().to_vec() == [0; 4096])
        );

        assert_eq!(
            rogue.copy(WRITE, route, [OWN, open], piece(0, 4088, 8)),
            Ok(())
        );
        assert_eq!(
            regions[0].bytes().view().to_vec()[4087..],
            [0, 0xbd, 0xbd, 0xbd, 0xbd, 0xbd, 0xbd, 0xbd, 0xbd]
        );
    }
}

#[test]
fn the_receiver_of_a_large_message_can_read_that_once_and_nothing_else() {
    const LEN: usize = 20_000;
    let local = Site::new().start();
    let [near, far] = two_hosts("");
    for (home, away) in [(&local, &local), (&near, &far)] {
        let sender = client(away, "sender");
        let source = sender.alloc(3 * LEN).unwrap();
        source.bytes().fill(0x5e);
        source.bytes().write(LEN, &[7; LEN]);
        let mut rogue = Rogue::attach(home, identity("", "rogue"));
        let (inbox, fd) = Segment::backed("inbox", 3 * LEN).unwrap();
        rogue.caller.ask(&shared(1, 3 * LEN as u64), vec![fd]);
        let route = rogue.route_to(&sender.address());
        assert!(rogue.core.push(record::MESSAGE, route, 0, &[]));
        let peer = sender.recv(Filter::any()).unwrap().peer;
        sender
            .post(Op::send_buffer(&peer, 0, source.slice(LEN, LEN)))
            .unwrap();

        let (label, bytes) = rogue.core.take();
        let offer: Offer = View::from(&bytes).load().unwrap();
        assert_eq!(label.kind, record::OFFER);
        assert_eq!((offer.region.get(), offer.offset.get()), (1, 0));
        let pull = [offer.token.get(), 1, 0, 0].map(u64::to_le_bytes).concat();
        assert_eq!(rogue.work(record::PULL, route, &pull), Ok(()));
        sender.wait(PATIENCE).unwrap().result.unwrap();
        source.bytes().fill(0x5e);
        assert_eq!(rogue.work(record::PULL, route, &pull), Err(Fault::BadKey));
        assert!(
            inbox.bytes().view().to_vec()[..3 * LEN] == [[7; LEN], [0; LEN], [0; LEN]].concat()
        );
    }
}

#[test]
fn a_message_that_is_built_in_place_shows_nothing_that_another_peer_was_sent() {
    let daemon = Site::new().start();
    let me: Client = daemon.options().direct(false).attach().unwrap();
    let (friend, stranger) = (client(&daemon, "friend"), client(&daemon, "stranger"));
    let [to_friend, to_stranger] = ["friend", "stranger"].map(|name| me.peer(name).unwrap());
    // More than a lap of the ring, in records so short that the reader leaves their bytes.
    for _ in 0..10_000 {
        me.send(&to_friend, 0, &[0x5e; 16]).unwrap();
    }
    eventually("room", || {
        me.try_send_with(&to_stranger, 0, 1000, |_| ()).ok()
    });
    assert_eq!(stranger.recv(Filter::any()).unwrap().data, [0; 1000]);
    drop(friend);
}

#[test]
fn garbage_in_a_submission_ring_detaches_only_its_writer() {
    let daemon = Site::new().start();
    let (_target, me) = (actor(&daemon, "target", "engine"), client(&daemon, "me"));
    let target = me.peer("target").unwrap();
    let (keys, local) = (keys(&me, &target), me.alloc(WHOLE.len as usize).unwrap());
    for seed in 0..40 {
        let mut rogue = Rogue::attach(&daemon, identity("", &format!("rogue{seed}")));
        let route = rogue.route_to("target");
        scribble(&rogue.core, route, &mut seeded(seed));
        assert!(rogue.fate().contains("has detached rogue"), "seed {seed}");
        echo(&me, &target);
    }
    keys.iter()
        .for_each(|key| assert_holds(&me, &target, &local, key, 0));
}

#[test]
fn garbage_in_a_direct_ring_cuts_off_only_its_writer() {
    let daemon = Site::new().start();
    let (_friend, me) = (actor(&daemon, "friend", "direct"), client(&daemon, "me"));
    let friend = me.peer("friend").unwrap();
    for seed in 0..40 {
        let name = format!("rogue{seed}");
        let rogue = Rogue::attach(
            &daemon,
            Attach {
                allows_direct: true,
                ..identity("", &name)
            },
        );
        rogue.dial("me");
        let (Reply::Joined { side, .. }, mut fds) = rogue.caller.hear() else {
            panic!("not joined")
        };
        let rings = Rings::open(fds.remove(0), fds.remove(0), side);
        let peer = me.peer(&name).unwrap();
        me.post(Op::send_buffer(&peer, 0, vec![0; 1 << 20]))
            .unwrap();
        scribble(&rings, 0, &mut seeded(seed));
        let loss = eventually("the rogue to be cut off", || {
            me.poll().is_none().then(|| peer.loss())?
        });
        assert!(
            loss.to_string().contains("broke the protocol"),
            "seed {seed}: {loss}"
        );
        echo(&me, &friend);
    }
}

#[test]
fn a_sender_that_ignores_its_window_is_detached() {
    let daemon = Site::new().start();
    let receiver = client(&daemon, "receiver");
    let mut rogue = Rogue::attach(&daemon, identity("", "rogue"));
    let route = rogue.route_to("receiver");
    assert!(rogue.core.push(record::MESSAGE, route, 0, &[]));
    // While the receiver is in this call, nothing gives credit.
    let flood = |message: Message<'_>| {
        for tag in 0..20 {
            eventually("room", || {
                rogue
                    .core
                    .push(record::MESSAGE, route, tag, &[0; 16_000])
                    .then_some(())
            });
        }
        assert!(
            rogue
                .fate()
                .contains("sent more than its peer has room for")
        );
        message.peer.clone()
    };
    let peer = receiver.recv_with(Filter::any(), flood).unwrap();
    let (count, error) = (0..)
        .find_map(|count| Some((count, receiver.recv(Filter::any().from(&peer)).err()?)))
        .unwrap();
    assert_eq!((count, error.kind()), (16, ErrorKind::PeerLost));
}

#[test]
fn a_client_that_never_reads_its_completions_is_detached() {
    let daemon = Site::new().start();
    let rogue = Rogue::attach(&daemon, identity("", "rogue"));
    let fate = eventually("the rogue to be detached", || {
        (0..100_000)
            .take_while(|_| rogue.core.push(record::NOP, 0, 0, &[]))
            .count();
        rogue.caller.try_hear()
    });
    assert!(
        matches!(&fate.0, Reply::Refused { reason } if reason.contains("does not read")),
        "{fate:?}"
    );
    client(&daemon, "next").run(Op::nop()).unwrap();
}

#[test]
fn a_segment_that_is_short_vast_or_could_shrink_does_no_harm() {
    let daemon = Site::new().start();
    let rogue = Rogue::attach(&daemon, identity("", "rogue"));
    let unsealed = tempfile::tempfile().unwrap();
    unsealed.set_len(8192).unwrap();
    for (fd, why) in [
        (Segment::sparse("short", 4096).unwrap(), "has 4096 bytes"),
        (unsealed.into(), "not a memfd sealed"),
    ] {
        let (reply, _) = rogue.caller.ask(&shared(1, 8192), vec![fd]);
        assert!(
            matches!(&reply, Reply::Registered { refusal: Some(it), .. } if it.contains(why)),
            "{reply:?}"
        );
    }
    let vast = || vec![Segment::sparse("vast", 1 << 46).unwrap()];
    let (reply, _) = rogue.caller.ask(&shared(1, 1 << 46), vast());
    assert!(
        matches!(&reply, Reply::Registered { refusal: Some(it), .. } if it.contains("in all")),
        "{reply:?}"
    );
    // More of these than the address space holds, unless only the announced byte is mapped.
    for id in 1..10 {
        let (reply, _) = rogue.caller.ask(&shared(id, 1), vast());
        assert!(
            matches!(reply, Reply::Registered { refusal: None, .. }),
            "{reply:?}"
        );
    }
    rogue.caller.0.socket().send(b"{\"Dial\":7}", &[]).unwrap();
    assert!(rogue.fate().contains("not a request"));
}

#[test]
fn parts_that_name_another_clients_route_do_it_no_harm() {
    let daemon = Site::new().start();
    let _actor = actor(&daemon, "actor", "engine");
    let mut rogue = Rogue::attach(&daemon, identity("", "rogue"));
    let own = rogue.route_to("actor");
    let victim = client(&daemon, "victim");
    let peer = victim.peer("actor").unwrap();
    echo(&victim, &peer);
    let part =
        |operations: u64| [&OWN.to_le_bytes()[..], &[0; 16], &operations.to_le_bytes()].concat();
    for route in (own.saturating_sub(4)..own + 8).filter(|&route| route != own) {
        assert!(rogue.core.push(WRITE, route, 1, &part(0)));
        assert!(rogue.core.push(record::NOTICE, route, 1, &[0; 16_000]));
        assert_eq!(rogue.work(WRITE, route, &part(1)), Err(Fault::PeerLost));
    }
    echo(&victim, &peer);
}
