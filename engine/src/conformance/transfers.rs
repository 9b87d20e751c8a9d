//! Reads, writes, page lists, notifications, atomics and flushes.

#![forbid(unsafe_code)]

use corelane::{ErrorKind, Filter, MAX_IN_PLACE, Op, Piece};

use super::memory::{LONGEST, assert_bytes, piece, sizes};
use super::pair::{Pair, Side};
use super::{Rig, pattern};

cases![
    writes_and_reads_of_every_size_touch_only_their_bytes,
    a_transfer_longer_than_every_window_arrives,
    page_lists_scatter_and_gather,
    many_small_transfers_are_in_flight_at_once,
    a_notification_follows_its_data,
    notifications_outlast_a_full_ring,
    only_reads_and_writes_take_short_notifications,
    a_flush_orders_what_comes_before_and_after,
    atomics_return_the_previous_value,
    atomics_of_several_peers_lose_no_update,
    the_owner_need_not_call,
];

fn writes_and_reads_of_every_size_touch_only_their_bytes(rig: &Rig) {
    const MARGIN: usize = 64;
    let pair = Pair::new(rig);
    let total = sizes().max().unwrap_or(0) + MARGIN;
    for (here, there) in rig.pairings() {
        let (local, remote) = (here.make(&pair.a, total), there.make(&pair.b, total));
        let (peer, key) = (&pair.to_b, remote.key());
        for len in sizes() {
            let (near, far) = (len % 7, len % 11);
            let write = Op::write(peer, &local, &key, piece(near, far, len));
            let read = Op::read(peer, &local, &key, piece(near, far, len));
            for (name, op, (source, from), (target, to)) in [
                ("write", write, (&local, near), (&remote, far)),
                ("read", read, (&remote, far), (&local, near)),
            ] {
                let bytes = pattern(len + name.len(), len);
                let mut wanted = pattern(3, len + MARGIN).to_vec();
                source.set(from, bytes);
                target.set(0, &wanted);
                pair.run(op);
                wanted[to..][..len].copy_from_slice(bytes);
                let what = format!("a {name} of {len} bytes, {here} here and {there} there");
                assert_bytes(&target.get(0, len + MARGIN), &wanted, what);
            }
        }
    }
}

fn a_transfer_longer_than_every_window_arrives(rig: &Rig) {
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let local = kind.filled(&pair.a, 1, LONGEST);
        let remote = kind.make(&pair.b, LONGEST);
        let (key, whole) = (remote.key(), piece(0, 0, LONGEST));
        pair.run(Op::write(&pair.to_b, &local, &key, whole));
        assert_bytes(&remote.all(), pattern(1, LONGEST), kind);
        remote.set(0, pattern(2, LONGEST));
        pair.run(Op::read(&pair.to_b, &local, &key, whole));
        assert_bytes(&local.all(), pattern(2, LONGEST), kind);
    }
}

/// `count` pieces, some empty, each in a page of its own and in another order on the far side.
fn scattered(count: usize, page: usize) -> Vec<Piece> {
    let one = |at: usize| {
        piece(
            at * page,
            at * 7919 % count * page,
            page - at % 5 * page / 4,
        )
    };
    (0..count).map(one).collect()
}

fn page_lists_scatter_and_gather(rig: &Rig) {
    const LEN: usize = 800_000;
    // Around the pieces of a slice, a staging slot, a frame and a record, and more than a ring holds.
    let counts = [0, 1, 32, 33, 128, 129, 256, 257, 682, 683];
    let lists = counts.map(|count| (count, 100)).into_iter();
    let lists = lists.chain([(12_000, 8), (190, 4096), (7, 100_000)]);
    let lists: Vec<_> = lists.map(|(count, page)| scattered(count, page)).collect();
    let pair = Pair::new(rig);
    for (here, there) in rig.pairings() {
        let (local, remote) = (here.make(&pair.a, LEN), there.make(&pair.b, LEN));
        for pieces in &lists {
            let (mut near, mut far) = (pattern(3, LEN).to_vec(), pattern(2, LEN).to_vec());
            for piece in pieces {
                let (from, len) = (piece.local as usize, piece.len as usize);
                let bytes = &pattern(1, LEN)[from..][..len];
                far[piece.remote as usize..][..len].copy_from_slice(bytes);
                near[from..][..len].copy_from_slice(bytes);
            }
            let what = format!("{} pieces, {here} here and {there} there", pieces.len());
            local.set(0, pattern(1, LEN));
            remote.set(0, pattern(2, LEN));
            pair.run(Op::write_pages(&pair.to_b, &local, &remote.key(), pieces));
            assert_bytes(&remote.all(), &far, format_args!("writing {what}"));
            local.set(0, pattern(3, LEN));
            pair.run(Op::read_pages(&pair.to_b, &local, &remote.key(), pieces));
            assert_bytes(&local.all(), &near, format_args!("reading {what}"));
        }
    }
}

fn many_small_transfers_are_in_flight_at_once(rig: &Rig) {
    const HALF: usize = 300 * 40;
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let local = kind.filled(&pair.a, 1, 2 * HALF);
        let remote = kind.filled(&pair.b, 2, 2 * HALF);
        let (key, mut ops, mut ids) = (remote.key(), Vec::new(), Vec::new());
        for at in (0..HALF).step_by(40) {
            let (first, second) = (piece(at, at, 40), piece(HALF + at, HALF + at, 40));
            ops.push(Op::write(&pair.to_b, &local, &key, first));
            ops.push(Op::read(&pair.to_b, &local, &key, second));
        }
        assert_eq!(pair.a.post_burst(&mut ops, &mut ids), 600);
        ids.iter().for_each(|&id| pair.a.expect(id));
        ids.into_iter()
            .for_each(|id| drop(pair.succeed(&pair.a, id)));
        let wanted = [pattern(1, HALF), &pattern(2, 2 * HALF)[HALF..]].concat();
        assert_bytes(&local.all(), &wanted, kind);
        assert_bytes(&remote.all(), &wanted, kind);
    }
}

fn a_notification_follows_its_data(rig: &Rig) {
    const LEN: usize = 700_000;
    let pair = Pair::new(rig);
    for (here, there) in rig.pairings() {
        let (local, remote) = (here.make(&pair.a, LEN), there.make(&pair.b, LEN));
        let (peer, key) = (&pair.to_b, remote.key());
        for (len, said) in [(0, 5), (8, 0), (5000, MAX_IN_PLACE), (LEN, 100)] {
            let (whole, note) = (piece(0, 0, len), pattern(said, said));
            local.set(0, pattern(len, len));
            let write = Op::write(peer, &local, &key, whole).notify(6, note);
            let write = pair.a.start(write);
            pair.expect_message(Filter::any().from(&pair.to_a), 6, note);
            assert_bytes(&remote.get(0, len), pattern(len, len), "notified data");
            pair.succeed(&pair.a, write);

            // A read's notification frees the owner's memory for other use.
            remote.set(0, pattern(len + 1, len));
            let read = Op::read(peer, &local, &key, whole).notify(7, note);
            let read = pair.a.start(read);
            pair.expect_message(Filter::any(), 7, note);
            remote.set(0, pattern(0, len));
            pair.succeed(&pair.a, read);
            assert_bytes(&local.get(0, len), pattern(len + 1, len), "a notified read");
        }
    }
    pair.expect_silence();
}

fn notifications_outlast_a_full_ring(rig: &Rig) {
    let (pair, kind) = (Pair::new(rig), &rig.regions[0]);
    let (local, remote) = (kind.filled(&pair.a, 1, 200), kind.make(&pair.b, 200));
    let write = |at: usize| {
        let (key, note) = (remote.key(), pattern(at, 4000));
        let op = Op::write(&pair.to_b, &local, &key, piece(at, at, 1));
        pair.a.start(op.notify(at as u64, note))
    };
    let writes: Vec<_> = (0..200).map(write).collect();
    for (at, id) in writes.into_iter().enumerate() {
        pair.expect_message(Filter::tag(at as u64), at as u64, pattern(at, 4000));
        assert_eq!(remote.get(at, 1), [pattern(1, 200)[at]]);
        pair.succeed(&pair.a, id);
    }
    pair.expect_silence();
}

fn only_reads_and_writes_take_short_notifications(rig: &Rig) {
    let (pair, kind) = (Pair::new(rig), &rig.regions[0]);
    let (local, remote) = (kind.filled(&pair.a, 1, 8), kind.make(&pair.b, 8));
    let (peer, key, long) = (&pair.to_b, remote.key(), pattern(0, MAX_IN_PLACE + 1));
    for op in [
        Op::write(peer, &local, &key, piece(0, 0, 8)).notify(1, long),
        Op::fetch_add(peer, &key, 0, 1).notify(1, b"x"),
        Op::send(peer, 1, b"x").notify(1, b"x"),
    ] {
        pair.refuse(op, ErrorKind::InvalidInput);
    }
    pair.expect_silence();
    assert_eq!(remote.number(0), 0);
}

fn a_flush_orders_what_comes_before_and_after(rig: &Rig) {
    const LEN: usize = 600_000;
    let pair = Pair::new(rig);
    pair.run(Op::flush(&pair.to_b));
    for kind in &rig.regions {
        let (local, remote) = (kind.filled(&pair.a, 1, LEN + 16), kind.make(&pair.b, LEN));
        let (peer, key, last) = (&pair.to_b, remote.key(), LEN - 8);
        let ids = [
            Op::write(peer, &local, &key, piece(0, 0, LEN)),
            Op::flush(peer),
            Op::write(peer, &local, &key, piece(LEN, last, 8)),
            Op::flush(peer),
            Op::fetch_add(peer, &key, last as u64, 1),
            Op::flush(peer),
            Op::read(peer, &local, &key, piece(LEN + 8, last, 8)),
            Op::flush(peer),
        ];
        let ids = ids.map(|op| pair.a.start(op));
        pair.succeed(&pair.a, ids[7]);
        let is_pending = ids.iter().any(|&id| pair.a.is_pending(id));
        assert!(!is_pending, "a flush completed before earlier work");
        assert_eq!(pair.succeed(&pair.a, ids[4]).value, local.number(LEN));
        assert_eq!(local.number(LEN + 8), local.number(LEN).wrapping_add(1));
        assert_eq!(remote.number(last), local.number(LEN + 8));
    }
}

fn atomics_return_the_previous_value(rig: &Rig) {
    const BIG: u64 = 0x0102_0304_0506_0708;
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let remote = kind.make(&pair.b, 4104);
        let (peer, key) = (&pair.to_b, remote.key());
        for at in [0, 4096] {
            for (op, before, after) in [
                (Op::fetch_add(peer, &key, at, BIG), 0, BIG),
                (Op::fetch_add(peer, &key, at, 0xff), BIG, BIG + 0xff),
                (
                    Op::compare_swap(peer, &key, at, BIG, 1),
                    BIG + 0xff,
                    BIG + 0xff,
                ),
                (
                    Op::compare_swap(peer, &key, at, BIG + 0xff, !0),
                    BIG + 0xff,
                    !0,
                ),
                (Op::fetch_add(peer, &key, at, 3), !0, 2),
            ] {
                let found = (pair.run(op).value, remote.number(at as usize));
                assert_eq!(found, (before, after), "{kind}");
            }
        }
        assert_bytes(&remote.get(8, 4088), &[0; 4088], "the other words");
    }
}

fn atomics_of_several_peers_lose_no_update(rig: &Rig) {
    let pair = Pair::new(rig);
    let c = Side::new(&rig.near, &pair.options, "c");
    let adders = [(&pair.a, pair.to_b.clone()), (&c, c.peer_for(&pair.b))];
    for kind in &rig.regions {
        let counter = kind.make(&pair.b, 8);
        let add = |number: usize| {
            let (side, peer) = &adders[number % 2];
            (side, side.start(Op::fetch_add(peer, &counter.key(), 0, 1)))
        };
        let adds: Vec<_> = (0..200).map(add).collect();
        let values = adds.iter().map(|&(side, id)| pair.succeed(side, id).value);
        let mut values: Vec<_> = values.collect();
        values.sort_unstable();
        assert_eq!(values, Vec::from_iter(0..200), "{kind}");
        assert_eq!(counter.number(0), 200);
    }
}

fn the_owner_need_not_call(rig: &Rig) {
    const LEN: usize = 300_000;
    let options = rig.options();
    let a = Side::new(&rig.near, &options, "a");
    let b = Side::new(&rig.far, &options, "b");
    let peer = a.peer_for(&b);
    for kind in &rig.regions {
        let (local, remote) = (kind.filled(&a, 1, LEN), kind.filled(&b, 2, 2 * LEN));
        let (key, counted) = (remote.key(), remote.number(LEN));
        for op in [
            Op::write(&peer, &local, &key, piece(0, 0, LEN)),
            Op::read(&peer, &local, &key, piece(0, LEN, LEN)),
            Op::fetch_add(&peer, &key, LEN as u64, 1),
            Op::flush(&peer),
        ] {
            assert_eq!(a.finish_alone(rig, a.start(op)).result, Ok(()), "{kind}");
        }
        assert_bytes(&remote.get(0, LEN), pattern(1, LEN), kind);
        assert_bytes(&local.all(), &pattern(2, 2 * LEN)[LEN..], kind);
        assert_eq!(remote.number(LEN), counted.wrapping_add(1));
    }
}
