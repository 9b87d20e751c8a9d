//! Keys, rights, bounds and deregistration hold, also against a key whose bytes were changed.

use std::sync::Arc;

use corelane::{ErrorKind, Filter, Key, Op, Peer, Piece, Region, RegionOptions, Rights};

use super::memory::{assert_bytes, piece};
use super::pair::{Pair, Side};
use super::{Rig, pattern};

cases![
    a_key_travels_as_bytes,
    a_made_up_key_opens_nothing,
    rights_hold_whatever_the_key_claims,
    bounds_hold_whatever_the_key_claims,
    a_large_message_leaves_a_region_without_rights,
    a_bad_key_fails_only_its_own_operation,
    a_deregistered_or_dropped_region_is_out_of_reach,
    nothing_lands_after_deregistration,
    a_local_region_must_be_live_and_this_clients,
    registered_memory_goes_back_to_its_owner,
];

const LEN: usize = 100_000;

/// Where a key's bytes have its rights, length and id.
const RIGHTS: usize = 1;
const LENGTH: usize = 8;
const ID: usize = 16;

fn forge(key: Key, at: usize, bytes: &[u8]) -> Key {
    let mut stored = key.to_bytes();
    stored[at..][..bytes.len()].copy_from_slice(bytes);
    Key::from_bytes(&stored).expect("a well-formed key")
}

/// Each kind of access, short and long, with the right that it needs.
fn accesses<'a>(peer: &'a Peer, local: &'a Region, key: &'a Key) -> [(Rights, Op<'a>); 6] {
    let (short, long) = (piece(0, 0, 8), piece(0, 0, LEN));
    [
        (Rights::WRITE, Op::write(peer, local, key, short)),
        (Rights::WRITE, Op::write(peer, local, key, long)),
        (Rights::READ, Op::read(peer, local, key, short)),
        (Rights::READ, Op::read(peer, local, key, long)),
        (Rights::ATOMIC, Op::fetch_add(peer, key, 0, 1)),
        (Rights::ATOMIC, Op::compare_swap(peer, key, 0, 0, 1)),
    ]
}

fn refuse_all(pair: &Pair, local: &Region, key: &Key, kind: ErrorKind) {
    for (_, op) in accesses(&pair.to_b, local, key) {
        pair.refuse(op, kind);
    }
}

fn a_key_travels_as_bytes(rig: &Rig) {
    let (pair, kind) = (Pair::new(rig), &rig.regions[0]);
    let options = RegionOptions::new().rights(Rights::READ | Rights::WRITE);
    let (local, remote) = (
        kind.filled(&pair.b, 1, 9),
        kind.make_with(&pair.a, 9, &options),
    );
    pair.run(Op::send(&pair.to_b, 1, &remote.key().to_bytes()));
    let key = pair.until("the key", || {
        let read = |message: corelane::Message| Key::from_bytes(&message.data.to_vec());
        pair.b.try_recv(Filter::any(), read).expect("receiving")
    });
    let key = key.expect("a key");
    assert_eq!(
        (key.region_len(), key.rights()),
        (9, Rights::READ | Rights::WRITE)
    );
    let write = Op::write(&pair.to_a, &local, &key, piece(0, 0, 9));
    pair.succeed(&pair.b, pair.b.start(write));
    assert_eq!(remote.all(), pattern(1, 9));
}

fn a_made_up_key_opens_nothing(rig: &Rig) {
    let pair = Pair::new(rig);
    let c = Side::new(&rig.far, &pair.options, "c");
    for kind in &rig.regions {
        let local = kind.filled(&pair.a, 1, LEN);
        let (remote, others) = (kind.filled(&pair.b, 2, LEN), kind.filled(&c, 2, LEN));
        let real = remote.key();
        let flipped = |at: usize| forge(real, at, &[real.to_bytes()[at] ^ 1]);
        let zero = forge(real, ID, &[0; 16]);
        for key in [
            flipped(ID),
            flipped(ID + 15),
            zero,
            others.key(),
            local.key(),
        ] {
            refuse_all(&pair, &local, &key, ErrorKind::BadKey);
            let write = Op::write(&pair.to_b, &local, &key, piece(0, 0, 8));
            pair.refuse(write.notify(1, b"never"), ErrorKind::BadKey);
        }
        for (area, seed) in [(&local, 1), (&remote, 2), (&others, 2)] {
            assert_bytes(&area.all(), pattern(seed, LEN), kind);
        }
    }
    pair.expect_silence();
}

fn rights_hold_whatever_the_key_claims(rig: &Rig) {
    let pair = Pair::new(rig);
    let sets = [Rights::NONE, Rights::READ, Rights::WRITE, Rights::ATOMIC];
    for (kind, rights) in rig.regions.iter().flat_map(|k| sets.map(|r| (k, r))) {
        let remote = kind.make_with(&pair.b, LEN, &RegionOptions::new().rights(rights));
        let local = kind.make(&pair.a, LEN);
        let forged = forge(remote.key(), RIGHTS, &[7]);
        assert_eq!(forged.rights(), Rights::ALL);
        // The forged key comes again after what was allowed has opened the region.
        for key in [forged, remote.key(), forged] {
            for (needed, op) in accesses(&pair.to_b, &local, &key) {
                local.set(0, pattern(1, LEN));
                remote.set(0, &[0; LEN]);
                if rights.contains(needed) {
                    pair.run(op);
                    continue;
                }
                pair.refuse(op, ErrorKind::Denied);
                assert_bytes(&local.all(), pattern(1, LEN), kind);
                assert_bytes(&remote.all(), &[0; LEN], kind);
            }
        }
    }
}

fn bounds_hold_whatever_the_key_claims(rig: &Rig) {
    const END: u64 = LEN as u64;
    let pair = Pair::new(rig);
    let peer = &pair.to_b;
    for kind in &rig.regions {
        let (local, remote) = (
            kind.filled(&pair.a, 1, 2 * LEN),
            kind.filled(&pair.b, 2, LEN),
        );
        for key in [remote.key(), forge(remote.key(), LENGTH, &[0xff; 8])] {
            for (here, there, len) in [
                (0, END, 1),
                (0, END - 7, 8),
                (0, END + 1, 0),
                (0, 0, END + 1),
                (0, 1 << 32, 8),
                (0, u64::MAX - 8, 8),
                (0, u64::MAX, 2),
                (0, 0, u64::MAX),
                (2 * END - 7, 0, 8),
                (u64::MAX, 0, 2),
            ] {
                let bad = Piece {
                    local: here,
                    remote: there,
                    len,
                };
                for op in [
                    Op::write(peer, &local, &key, bad),
                    Op::read(peer, &local, &key, bad),
                ] {
                    pair.fail(&pair.a, pair.a.start(op), ErrorKind::OutOfBounds);
                }
            }
            for at in [END, 1 << 40, u64::MAX - 15] {
                pair.refuse(Op::fetch_add(peer, &key, at, 1), ErrorKind::OutOfBounds);
            }
            pair.refuse(Op::fetch_add(peer, &key, 4, 1), ErrorKind::Misaligned);
            pair.run(Op::write(peer, &local, &key, piece(2 * LEN, LEN, 0)));
        }
        let list = [piece(0, 0, 8), piece(8, LEN - 7, 8)];
        let key = remote.key();
        pair.refuse(
            Op::write_pages(peer, &local, &key, &list),
            ErrorKind::OutOfBounds,
        );
        assert_bytes(&local.all(), pattern(1, 2 * LEN), kind);
        assert_bytes(&remote.all(), pattern(2, LEN), kind);
    }
}

fn a_large_message_leaves_a_region_without_rights(rig: &Rig) {
    let (pair, none) = (Pair::new(rig), RegionOptions::new().rights(Rights::NONE));
    for kind in &rig.regions {
        let source = kind.make_with(&pair.a, LEN, &none);
        let target = kind.make_with(&pair.b, LEN, &none);
        source.set(0, pattern(1, LEN));
        let receive = pair.b.start(Op::recv(Filter::any(), &*target));
        pair.run(Op::send_buffer(&pair.to_b, 1, &*source));
        pair.succeed(&pair.b, receive);
        assert_bytes(&target.all(), pattern(1, LEN), kind);
        let key = forge(source.key(), RIGHTS, &[7]);
        let read = Op::read(&pair.to_a, &target, &key, piece(0, 0, LEN));
        pair.fail(&pair.b, pair.b.start(read), ErrorKind::Denied);
    }
}

fn a_bad_key_fails_only_its_own_operation(rig: &Rig) {
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let (local, remote) = (kind.filled(&pair.a, 1, LEN), kind.make(&pair.b, LEN));
        let keys = [remote.key(), forge(remote.key(), ID, &[9; 16])];
        let write = |number: usize| {
            let part = piece(number / 2 * 5000, number / 2 * 5000, 5000);
            pair.a
                .start(Op::write(&pair.to_b, &local, &keys[number % 2], part))
        };
        for ids in (0..40).map(write).collect::<Vec<_>>().chunks(2) {
            pair.succeed(&pair.a, ids[0]);
            pair.fail(&pair.a, ids[1], ErrorKind::BadKey);
        }
        assert_bytes(&remote.all(), pattern(1, LEN), kind);
    }
}

fn a_deregistered_or_dropped_region_is_out_of_reach(rig: &Rig) {
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let local = kind.make(&pair.a, LEN);
        let [used, unused, dropped] = [(); 3].map(|()| kind.make(&pair.b, LEN));
        let key = dropped.key();
        for key in [used.key(), key] {
            let ops = accesses(&pair.to_b, &local, &key);
            ops.into_iter().for_each(|(_, op)| drop(pair.run(op)));
        }
        for region in [used, unused] {
            region.set(0, pattern(2, LEN));
            assert_eq!((region.deregister(), region.deregister()), (Ok(()), Ok(())));
            refuse_all(&pair, &local, &region.key(), ErrorKind::BadKey);
            assert_bytes(&region.all(), pattern(2, LEN), kind);
        }
        drop(dropped);
        let error = pair.until("the key to die", || {
            let read = pair
                .a
                .start(Op::read(&pair.to_b, &local, &key, piece(0, 0, 8)));
            pair.finish(&pair.a, read).result.err()
        });
        assert_eq!(error.kind(), ErrorKind::BadKey, "{error}");
    }
}

fn nothing_lands_after_deregistration(rig: &Rig) {
    const LEN: usize = 1 << 20;
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let (local, remote) = (kind.filled(&pair.a, 1, LEN), kind.make(&pair.b, LEN));
        let key = remote.key();
        let write = || Op::write(&pair.to_b, &local, &key, piece(0, 0, LEN));
        pair.run(write());
        let writes = [(); 4].map(|()| pair.a.start(write()));
        assert_eq!(remote.deregister(), Ok(()), "{kind}");
        remote.set(0, pattern(2, LEN));
        for id in writes {
            let failure = pair.finish(&pair.a, id).result.err().map(|it| it.kind());
            assert!(
                matches!(failure, None | Some(ErrorKind::BadKey)),
                "{failure:?}"
            );
        }
        pair.round_trip();
        assert_bytes(&remote.all(), pattern(2, LEN), kind);
    }
}

fn a_local_region_must_be_live_and_this_clients(rig: &Rig) {
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let (dead, remote) = (kind.filled(&pair.a, 1, 8), kind.make(&pair.b, 8));
        assert_eq!(dead.deregister(), Ok(()));
        let key = remote.key();
        for local in [&dead, &remote] {
            let write = Op::write(&pair.to_b, local, &key, piece(0, 0, 8));
            pair.refuse(write, ErrorKind::InvalidInput);
        }
        assert_eq!(remote.number(0), 0);

        // A post keeps its local region alive.
        let (local, remote) = (kind.filled(&pair.a, 1, LEN), kind.make(&pair.b, LEN));
        let write = pair.a.start(Op::write(
            &pair.to_b,
            &local,
            &remote.key(),
            piece(0, 0, LEN),
        ));
        drop(local);
        pair.succeed(&pair.a, write);
        assert_bytes(&remote.all(), pattern(1, LEN), kind);
    }
}

fn registered_memory_goes_back_to_its_owner(rig: &Rig) {
    let pair = Pair::new(rig);
    let local = rig.regions[0].filled(&pair.a, 1, LEN);
    let write = |key| drop(pair.run(Op::write(&pair.to_b, &local, &key, piece(0, 0, LEN))));

    let region = pair.b.register(vec![0; LEN]).expect("registering");
    write(region.key());
    let clone = region.clone();
    let region = region.into_vec().expect_err("a region with a clone");
    drop(clone);
    assert_bytes(
        &region.into_vec().expect("the vector"),
        pattern(1, LEN),
        "a vector",
    );

    let (mut memory, alive) = (vec![0; LEN + 3], Arc::new(()));
    let (start, options) = (memory[3..].as_mut_ptr(), RegionOptions::new());
    // SAFETY: the owner holds the vector, whose bytes do not move with it.
    let region = unsafe {
        pair.b
            .register_raw(start, LEN, (memory, Arc::clone(&alive)), &options)
    };
    let region = region.expect("registering");
    write(region.key());
    assert_bytes(
        &region.bytes().view().to_vec(),
        pattern(1, LEN),
        "raw memory",
    );
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(region);
    pair.until("the owner to be dropped", || {
        (Arc::strong_count(&alive) == 1).then_some(())
    });

    for empty in [pair.b.alloc(0), pair.b.register(Vec::new())] {
        let empty = empty.expect("an empty region");
        assert!(empty.is_empty() && empty.word(0).is_none());
        pair.run(Op::write(&pair.to_b, &local, &empty.key(), piece(0, 0, 0)));
    }
}
