//! What holds on every kind of link.

use std::sync::Arc;

use corelane_drivers::transport::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::pair::*;

const BOTH: [bool; 2] = [false, true];

#[test]
fn packets_arrive_once_and_in_order_past_the_wrap() {
    for link in LINKS {
        let mut pair = Pair::new(link);
        let payload = |word: u64| pattern(word, [0, 1, 8, 997, MAX_PAYLOAD][word as usize % 5]);
        for word in 0..300 {
            pair.send(word, &payload(word));
            if word % 7 == 0 {
                pair.turn();
            }
        }
        assert_eq!(pair.run(Work::Flush), Ok(0));
        let expected = (0..300).map(|word| Delivered {
            to: ROUTE,
            kind: word as u8,
            word,
            payload: payload(word),
            watched: vec![],
        });
        assert!(pair.b.clients.delivered.drain(..).eq(expected), "{link:?}");
        assert_eq!(pair.b.stats().packets_received, 300);
    }
}

#[test]
fn copies_of_every_size_move_exactly_their_bytes() {
    let around = |size: usize| [size - 1, size, size + 1];
    let sizes = [1, 4 * KIB, 64 * KIB, 256 * KIB]
        .into_iter()
        .flat_map(around)
        .chain([5 * MIB]);
    for link in LINKS {
        let mut pair = Pair::new(link);
        for (size, staged) in sizes
            .clone()
            .flat_map(|size| (0..4).map(move |staged| (size, staged)))
        {
            let data = pattern(size as u64, size + 2);
            let [source, back] = [&data, &vec![0; size + 2]]
                .map(|contents| pair.a.region_with(contents, staged & 1 != 0, |_| ()));
            let target = pair
                .b
                .region_with(&vec![0; size + 2], staged & 2 != 0, |_| ());
            let pieces = vec![Piece {
                local: 1,
                remote: 1,
                len: size as u64,
            }];
            let expected = [&[0], &data[1..=size], &[0]].concat();
            assert_eq!(
                pair.run(copy(Direction::Write, &source, target.id(), pieces.clone())),
                Ok(0)
            );
            assert!(
                target.contents() == expected,
                "write of {size} on {link:?}, staged {staged}"
            );
            assert_eq!(
                pair.run(copy(Direction::Read, &back, target.id(), pieces)),
                Ok(0)
            );
            assert!(
                back.contents() == expected,
                "read of {size} on {link:?}, staged {staged}"
            );
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn page_lists_land_before_their_notification(
        link in proptest::sample::select(&LINKS[..]),
        staged: [bool; 2],
        lens in proptest::collection::vec(prop_oneof![2 => Just(0), 8 => 1..64usize, 4 => Just(4096), 1 => 0..20_000usize], 0..700),
    ) {
        let len = lens.iter().sum::<usize>() + lens.len();
        let (data, mut expected, mut pieces) = (pattern(3, len), vec![0; len], Vec::new());
        let (mut local, mut remote) = (0, len);
        for len in lens {
            remote -= len + 1;
            expected[remote..remote + len].copy_from_slice(&data[local..local + len]);
            pieces.push(Piece { local: local as u64, remote: remote as u64, len: len as u64 });
            local += len;
        }
        let mut pair = Pair::new(link);
        let [source, back] = [&data, &vec![0; len]].map(|bytes| pair.a.region_with(bytes, staged[0], |_| ()));
        let target = pair.b.region_with(&vec![0; len], staged[1], |_| ());
        pair.b.clients.watched = Some(target.clone());
        let work = notifying(copy(Direction::Write, &source, target.id(), pieces.clone()), 5);
        prop_assert_eq!(pair.run(work), Ok(0));
        prop_assert_eq!(pair.run(copy(Direction::Read, &back, target.id(), pieces)), Ok(0));
        prop_assert!(back.contents()[..local] == data[..local]);
        let notification = Delivered { to: ROUTE, kind: 9, word: 5, payload: b"done".to_vec(), watched: expected };
        prop_assert!(pair.b.clients.delivered == [notification]);
    }
}

#[test]
fn atomics_return_the_previous_value() {
    for (link, staged) in LINKS
        .into_iter()
        .flat_map(|link| BOTH.map(|staged| (link, staged)))
    {
        let mut pair = Pair::new(link);
        let word = pair.b.region_with(&[0; 16], staged, |_| ());
        let adds: Vec<_> = (0..1500)
            .map(|_| pair.start(atomic(&word, 8, Atomic::FetchAdd(2))))
            .collect();
        let mut seen: Vec<_> = adds
            .into_iter()
            .map(|token| pair.finish(token).unwrap())
            .collect();
        seen.sort_unstable();
        assert!(seen.into_iter().eq((0..3000).step_by(2)));
        let swap = |expected| atomic(&word, 8, Atomic::CompareSwap { expected, new: 77 });
        assert_eq!(pair.run(swap(1)), Ok(3000));
        assert_eq!(pair.run(swap(3000)), Ok(3000));
        assert_eq!(word.contents(), [0u64, 77].map(u64::to_ne_bytes).concat());
        assert_eq!(
            failure(pair.run(atomic(&word, 4, Atomic::FetchAdd(1)))).0,
            Fault::Misaligned
        );
        let beyond = pair.run(atomic(&word, u64::MAX - 7, Atomic::FetchAdd(1)));
        assert_eq!(failure(beyond), (Fault::OutOfBounds, false));
    }
}

#[test]
fn bad_access_fails_alone_unstarted_and_unannounced() {
    for (link, len) in LINKS.into_iter().flat_map(|link| [(link, 8), (link, MIB)]) {
        let mut pair = Pair::new(link);
        let source = pair.a.region(&pattern(1, len));
        let [good, short, sealed] = [len, len - 1, len].map(|len| pair.b.region(&vec![0; len]));
        pair.b.clients.regions.get_mut(&sealed.id()).unwrap().1 = Rights::NONE;
        let overflowing = vec![Piece {
            local: 0,
            remote: u64::MAX - 3,
            len: len as u64,
        }];
        let mut bad = vec![(
            pair.start(atomic(&sealed, 0, Atomic::FetchAdd(1))),
            Fault::Denied,
        )];
        for direction in [Direction::Write, Direction::Read] {
            for (id, pieces, fault) in [
                (RegionId(1), whole(len), Fault::BadKey),
                (RegionId(1), vec![], Fault::BadKey),
                (short.id(), whole(len), Fault::OutOfBounds),
                (short.id(), overflowing.clone(), Fault::OutOfBounds),
                (sealed.id(), whole(len), Fault::Denied),
            ] {
                bad.push((
                    pair.start(notifying(copy(direction, &source, id, pieces), 1)),
                    fault,
                ));
            }
        }
        assert_eq!(pair.run(write(&source, &good, len)), Ok(0));
        for (token, fault) in bad {
            assert_eq!(failure(pair.finish(token)), (fault, false), "{link:?}");
        }
        assert_eq!(pair.run(Work::Flush), Ok(0));
        assert!(good.contents() == pattern(1, len) && source.contents() == pattern(1, len));
        assert!(short.contents() == vec![0; len - 1] && sealed.contents() == vec![0; len]);
        assert_eq!(pair.b.clients.delivered, []);
    }
}

#[test]
fn cancelled_read_leaves_its_buffer_alone_after_completion() {
    for (link, staged) in LINKS
        .into_iter()
        .flat_map(|link| BOTH.map(|staged| (link, staged)))
    {
        let mut pair = Pair::new(link);
        let buffer = pair.a.region_with(&vec![0; 16 * MIB], staged, |_| ());
        let source = pair.b.region(&pattern(1, 16 * MIB));
        let token = pair.start(read(&buffer, &source, 16 * MIB));
        pair.run_until(|_| buffer.bytes().view().load::<u8>() != Some(0));
        pair.cancel(token);
        assert_eq!(failure(pair.finish(token)), (Fault::Cancelled, true));
        let at_completion = buffer.contents();
        assert_eq!(at_completion.last(), Some(&0));
        assert_eq!(pair.run(Work::Flush), Ok(0));
        pair.settle();
        assert!(buffer.contents() == at_completion, "{link:?}");
    }
}

#[test]
fn cancelled_read_waits_for_no_silent_engine() {
    // The second capacity cuts a slice short.
    for (len, capacity, far_turns) in [(8, MIB, 0), (MIB, MIB, 0), (MIB, 64 * KIB, 1)] {
        let mut pair = Pair::new(Link::Pipes(capacity));
        let (buffer, source) = (
            pair.a.region(&vec![0; len]),
            pair.b.region(&pattern(1, len)),
        );
        let token = pair.start(read(&buffer, &source, len));
        pair.a.turn();
        (0..far_turns).for_each(|_| _ = pair.b.turn());
        pair.a.turn();
        pair.cancel(token);
        pair.a.turn();
        let outcome = pair.a.clients.outcomes[&token];
        assert_eq!(failure(outcome), (Fault::Cancelled, far_turns > 0));
        let at_completion = buffer.contents();
        pair.settle();
        assert!(buffer.contents() == at_completion);
        assert_eq!(pair.run(read(&buffer, &source, len)), Ok(0));
    }
}

#[test]
fn cancel_before_the_first_slice_means_not_started() {
    for link in LINKS {
        let mut pair = Pair::new(link);
        let (source, target) = (
            pair.a.region(&pattern(1, MIB)),
            pair.b.region(&vec![0; MIB]),
        );
        for work in [
            notifying(write(&source, &target, MIB), 1),
            write(&source, &target, 8),
            Work::Flush,
        ] {
            let token = pair.start(work);
            pair.cancel(token);
            assert_eq!(failure(pair.finish(token)), (Fault::Cancelled, false));
        }
        assert_eq!(pair.run(Work::Flush), Ok(0));
        assert!(target.contents() == vec![0; MIB] && pair.b.clients.delivered.is_empty());
    }
}

#[test]
fn paused_owner_delays_nobody_else_and_waits_on_it_can_end() {
    for link in [Link::Tcp, Link::Rails] {
        let mut pair = Pair::new(link);
        let local = pair.a.region(&pattern(1, 8 * MIB));
        let paused = pair.b.region_with(&vec![0; 8 * MIB], true, |_| ());
        let live = pair.b.region(&vec![0; 8 * MIB]);
        pair.b.is_paused = true;
        let stuck = [
            pair.start(read(&local, &paused, 8)),
            pair.start(atomic(&paused, 0, Atomic::FetchAdd(1))),
            pair.start(write(&local, &paused, 8 * MIB)),
        ];
        pair.run_until(|pair| pair.b.stats().requests_served >= 18);
        let other = pair.start_on(1, write(&local, &live, 8 * MIB));
        pair.send(1, b"hello");
        assert_eq!(pair.finish(other), Ok(0));
        assert_eq!(pair.run(Work::Flush), Ok(0));
        assert!(!stuck.iter().any(|&token| pair.is_complete(token)));
        stuck.iter().for_each(|&token| pair.cancel(token));
        let failures = stuck.map(|token| failure(pair.finish(token)));
        assert_eq!(
            failures,
            [false, true, true].map(|started| (Fault::Cancelled, started))
        );
    }
}

#[test]
fn read_does_not_complete_while_its_owner_may_still_write_the_buffer() {
    let mut pair = Pair::new(Link::Pipes(MIB));
    let buffer = pair.a.region_with(&[0; 64], true, |_| ());
    let source = pair.b.region(&pattern(1, 64));
    pair.a.is_paused = true;
    let token = pair.start(read(&buffer, &source, 64));
    pair.settle();
    pair.cancel(token);
    pair.settle();
    pair.a.network().close(PATH, Fault::PeerLost);
    pair.settle();
    assert!(!pair.is_complete(token));
    pair.a.is_paused = false;
    assert_eq!(failure(pair.finish(token)), (Fault::PeerLost, true));
}

#[test]
fn small_work_passes_a_stalled_bulk_wire() {
    let mut pair = Pair::new(Link::Pipes(64 * KIB));
    let (local, remote) = (
        pair.a.region(&pattern(1, MIB)),
        pair.b.region(&vec![0; MIB]),
    );
    pair.pipes[1].stall(true);
    let bulk = pair.start(notifying(write(&local, &remote, MIB), 2));
    pair.send(1, b"first");
    assert_eq!(pair.run(write(&local, &remote, 4 * KIB)), Ok(0));
    pair.settle();
    assert!(!pair.is_complete(bulk) && pair.b.clients.delivered.len() == 1);
    pair.pipes[1].stall(false);
    assert_eq!(pair.finish(bulk), Ok(0));
}

#[test]
fn short_transfer_of_another_flow_overtakes_a_long_one() {
    for link in [Link::Pipes(64 * KIB), Link::Rails] {
        let mut pair = Pair::new(link);
        let (local, remote) = (
            pair.a.region(&pattern(1, 16 * MIB)),
            pair.b.region(&vec![0; 16 * MIB]),
        );
        for flow in [0, 1] {
            let leased = pair.start_on(flow, write(&local, &remote, 1));
            assert_eq!(pair.finish(leased), Ok(0));
        }
        let long = pair.start(write(&local, &remote, 16 * MIB));
        pair.turn();
        let short = pair.start_on(1, write(&local, &remote, 256 * KIB));
        assert_eq!(pair.finish(short), Ok(0));
        assert_eq!(remote.contents()[3 * MIB], 0, "{link:?}");
        assert_eq!(pair.finish(long), Ok(0));
    }
}

#[test]
fn saturating_flows_share_a_path_by_their_weights() {
    for link in [Link::Tcp, Link::Rails] {
        for work in [write, read] {
            let mut pair = Pair::new(link);
            let (local, remote) = (
                pair.a.region(&pattern(1, MIB)),
                pair.b.region(&vec![0; MIB]),
            );
            for flow in [0, 1] {
                let leased = pair.start_on(flow, work(&local, &remote, 1));
                assert_eq!(pair.finish(leased), Ok(0));
            }
            // One slice finishes at a time, as on a NIC.
            (pair.tracks.iter()).for_each(|track| track.conditions().pace = Some(1));
            let [heavy, light] = [(0, 3), (1, 1)].map(|(flow, weight)| {
                [(); 200].map(|()| pair.start_weighted(flow, weight, work(&local, &remote, MIB)))
            });
            assert_eq!(pair.finish(heavy[179]), Ok(0));
            let share = light.iter().filter(|&&it| pair.is_complete(it)).count();
            assert!((54..=66).contains(&share), "{share} on {link:?}");
        }
    }
}

#[test]
fn closed_connection_fails_pending_work_and_frees_regions() {
    let mut pair = Pair::new(Link::Tcp);
    let local = pair.a.region(&pattern(1, 8 * MIB));
    let remote = pair.b.region_with(&vec![0; 8 * MIB], true, |_| ());
    pair.b.is_paused = true;
    let [posted, queued] = [0, 1].map(|_| pair.start(write(&local, &remote, 8 * MIB)));
    pair.run_until(|pair| pair.b.stats().requests_served > 0);
    pair.b.network().close(PATH, Fault::PeerLost);
    pair.run_until(|pair| pair.a.interruption().is_some());
    pair.a.network().close(PATH, Fault::PeerLost);
    assert_eq!(failure(pair.finish(posted)), (Fault::PeerLost, true));
    assert_eq!(failure(pair.finish(queued)), (Fault::PeerLost, false));
    assert_eq!(failure(pair.run(Work::Flush)), (Fault::PeerLost, false));
    pair.a.deregister(&local);
    pair.b.deregister(&remote);
    assert_eq!(
        [&local, &remote].map(|owned| Arc::strong_count(&owned.region)),
        [1, 1]
    );
}

#[test]
fn closing_a_route_stops_only_its_transfers() {
    for link in LINKS {
        let mut pair = Pair::new(link);
        let (local, remote) = (
            pair.a.region(&pattern(1, 8 * MIB)),
            pair.b.region(&vec![0; 8 * MIB]),
        );
        let [closed, open] =
            [0, 1].map(|flow| pair.start_on(flow, write(&local, &remote, 8 * MIB)));
        pair.run_until(|_| remote.bytes().view().load::<u8>() != Some(0));
        pair.a.network().close_route(PATH, ROUTE);
        assert_eq!(failure(pair.finish(closed)).0, Fault::PeerLost);
        assert_eq!(pair.finish(open), Ok(0));
    }
}

#[test]
fn drain_ends_once_packets_have_arrived() {
    let mut pair = Pair::new(Link::Pipes(MIB));
    pair.pipes[0].stall(true);
    pair.send(1, b"last words");
    for _ in 0..3 {
        assert!(!pair.a.network().drain());
        pair.settle();
    }
    pair.pipes[0].stall(false);
    pair.run_until(|pair| pair.a.network().drain());
    assert_eq!(pair.b.clients.delivered.len(), 1);
}
