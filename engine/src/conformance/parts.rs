//! One operation over many pairs of regions.

#![forbid(unsafe_code)]

use corelane::{ErrorKind, Filter, Key, Op, Part, Piece, Strided};

use super::memory::{Area, assert_bytes, piece};
use super::pair::{Pair, expect_received};
use super::{Rig, pattern};

cases![
    one_list_serves_every_pair_and_one_notification_follows,
    each_pair_may_have_its_own_list,
    a_bad_pair_fails_the_operation_and_sends_no_notification,
    a_cancelled_operation_ends_and_the_next_works,
];

fn keys(areas: &[Area]) -> Vec<Key> {
    areas.iter().map(|area| area.key()).collect()
}

fn with_list<'a>(locals: &'a [Area], keys: &'a [Key], pages: &'a [Piece]) -> Vec<Part<'a>> {
    let part = |(local, key): (&'a Area, _)| Part::new(local, key, pages);
    locals.iter().zip(keys).map(part).collect()
}

fn one_list_serves_every_pair_and_one_notification_follows(rig: &Rig) {
    // The lists together are longer than a ring.
    const PAGES: usize = 2500;
    const LEN: usize = PAGES * 8;
    let pages: Vec<_> = (0..PAGES)
        .map(|at| piece(at * 8, (PAGES - 1 - at) * 8, 8))
        .collect();
    let mirrored = |seed| pattern(seed, LEN).rchunks(8).collect::<Vec<_>>().concat();
    let pair = Pair::new(rig);
    for (here, there) in rig.pairings() {
        let locals: Vec<_> = (0..5).map(|seed| here.filled(&pair.a, seed, LEN)).collect();
        let remotes: Vec<_> = (0..5).map(|_| there.make(&pair.b, LEN)).collect();
        let (keys, what) = (keys(&remotes), format!("{here} here and {there} there"));
        let parts = with_list(&locals, &keys, &pages);

        let write = pair
            .a
            .start(Op::write_many(&pair.to_b, &parts).notify(7, b"written"));
        pair.expect_message(Filter::any(), 7, b"written");
        for (seed, remote) in remotes.iter().enumerate() {
            assert_bytes(&remote.all(), &mirrored(seed), &what);
            remote.set(0, pattern(10 + seed, LEN));
        }
        pair.succeed(&pair.a, write);

        pair.run(Op::read_many(&pair.to_b, &parts).notify(8, b"read"));
        for (seed, local) in locals.iter().enumerate() {
            assert_bytes(&local.all(), &mirrored(10 + seed), &what);
        }
        pair.expect_message(Filter::any(), 8, b"read");
        pair.expect_silence();
    }
}

fn each_pair_may_have_its_own_list(rig: &Rig) {
    const LEN: usize = 300_000;
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let locals = [(); 3].map(|()| kind.make(&pair.a, LEN));
        let remote = kind.filled(&pair.b, 1, LEN);
        let (key, whole) = (remote.key(), [piece(0, 0, LEN)]);
        let parts = [
            Part::new(&locals[0], &key, Strided::new(piece(0, 5, 10), 100, 10, 30)),
            Part::new(&locals[1], &key, &[] as &[Piece]),
            Part::new(&locals[2], &key, &whole),
        ];
        let read = pair.a.start(Op::read_many(&pair.to_b, &parts));
        pair.run(Op::flush(&pair.to_b));
        let thirds = pattern(1, LEN)[5..]
            .chunks(30)
            .take(100)
            .map(|it| &it[..10]);
        let gathered = [thirds.collect::<Vec<_>>().concat(), vec![0; 10]].concat();
        assert_bytes(&locals[0].get(0, 1010), &gathered, kind);
        assert_bytes(&locals[1].all(), &vec![0; LEN], kind);
        assert_bytes(&locals[2].all(), pattern(1, LEN), kind);
        pair.succeed(&pair.a, read);
    }
}

fn a_bad_pair_fails_the_operation_and_sends_no_notification(rig: &Rig) {
    let pair = Pair::new(rig);
    let kind = &rig.regions[0];
    let locals = [(); 3].map(|()| kind.make(&pair.a, 64));
    let remotes = [(); 3].map(|()| kind.make(&pair.b, 64));
    let (keys, whole) = (keys(&remotes), [piece(0, 0, 64)]);
    let mut parts = with_list(&locals, &keys, &whole);

    pair.refuse(Op::write_many(&pair.to_b, &[]), ErrorKind::InvalidInput);
    for stride in [8, u64::MAX] {
        let beyond = Part::new(
            &locals[0],
            &keys[0],
            Strided::new(piece(0, 0, 8), 9, 0, stride),
        );
        let write = pair
            .a
            .start(Op::write_many(&pair.to_b, &[parts[1], beyond]));
        let error = pair.fail(&pair.a, write, ErrorKind::OutOfBounds);
        assert!(
            error.to_string().contains("pair 1") && !error.outcome_is_unknown(),
            "{error}"
        );
    }

    remotes[1].deregister().expect("deregistering");
    // More notifications than a window holds, so each failure must give its room back.
    for _ in 0..20 {
        let write = Op::write_many(&pair.to_b, &parts).notify(1, pattern(0, 16_000));
        pair.fail(&pair.a, pair.a.start(write), ErrorKind::BadKey);
    }
    pair.expect_silence();
    parts.remove(1);
    pair.run(Op::write_many(&pair.to_b, &parts).notify(2, pattern(0, 16_000)));
    pair.expect_message(Filter::any(), 2, pattern(0, 16_000));
}

fn a_cancelled_operation_ends_and_the_next_works(rig: &Rig) {
    const LEN: usize = 200_000;
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let locals: Vec<_> = (0..6).map(|_| kind.make(&pair.a, LEN)).collect();
        let remotes: Vec<_> = (0..6).map(|seed| kind.filled(&pair.b, seed, LEN)).collect();
        let (keys, whole) = (keys(&remotes), [piece(0, 0, LEN)]);
        let parts = with_list(&locals, &keys, &whole);
        let read = pair.a.start(Op::read_many(&pair.to_b, &parts));
        pair.a.cancel(read);
        if let Err(error) = pair.finish(&pair.a, read).result {
            assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}");
        }
        let left: Vec<_> = locals.iter().map(Area::all).collect();
        let received = pair.b.start(Op::recv(Filter::tag(3), Vec::new()));
        pair.run(Op::write_many(&pair.to_b, &parts).notify(3, b"back"));
        expect_received(pair.succeed(&pair.b, received), 3, b"back");
        for ((local, remote), left) in locals.iter().zip(&remotes).zip(&left) {
            assert_bytes(&local.all(), left, "after the completion");
            assert_bytes(&remote.all(), left, kind);
        }
    }
}
