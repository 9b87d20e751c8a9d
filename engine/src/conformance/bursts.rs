//! Bursts of short reads and writes, each of which is an operation of its own however they travel.

#![forbid(unsafe_code)]

use corelane::{ErrorKind, Op, OpId};

use super::memory::{assert_bytes, piece};
use super::pair::{Pair, Side};
use super::{Rig, pattern};

cases![
    each_operation_of_a_burst_has_its_own_result,
    cancelling_one_of_a_burst_stops_no_other,
];

const COUNT: usize = 150;

fn post_all(side: &Side, mut ops: Vec<Op<'_>>) -> Vec<OpId> {
    let mut ids = Vec::new();
    side.post_burst(&mut ops, &mut ids);
    assert!(ops.is_empty(), "the lane has room for the burst");
    ids.iter().for_each(|&id| side.expect(id));
    ids
}

fn each_operation_of_a_burst_has_its_own_result(rig: &Rig) {
    const LEN: usize = COUNT * 16;
    const BAD: usize = 20;
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let (local, remote) = (kind.filled(&pair.a, 1, LEN), kind.make(&pair.b, LEN));
        let key = remote.key();
        let write = |at: usize| {
            let place = if at == BAD { LEN } else { at * 16 };
            Op::write(&pair.to_b, &local, &key, piece(at * 16, place, 8)).context(at as u64)
        };
        let mut wanted = vec![0; LEN];
        for (at, id) in post_all(&pair.a, (0..COUNT).map(write).collect())
            .into_iter()
            .enumerate()
        {
            let completion = pair.finish(&pair.a, id);
            let failure = completion.result.err().map(|error| error.kind());
            assert_eq!(
                (completion.context, failure),
                (at as u64, (at == BAD).then_some(ErrorKind::OutOfBounds))
            );
            if at != BAD {
                wanted[at * 16..][..8].copy_from_slice(&pattern(1, LEN)[at * 16..][..8]);
            }
        }
        assert_bytes(&remote.all(), &wanted, kind);
    }
}

fn cancelling_one_of_a_burst_stops_no_other(rig: &Rig) {
    const PAGE: usize = 4096;
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let local = kind.make(&pair.a, COUNT * PAGE);
        let remote = kind.filled(&pair.b, 1, COUNT * PAGE);
        let key = remote.key();
        let read =
            |at: usize| Op::read(&pair.to_b, &local, &key, piece(at * PAGE, at * PAGE, PAGE));
        let ids = post_all(&pair.a, (0..COUNT).map(read).collect());
        let is_cancelled = |at: usize| at.is_multiple_of(64) || at == COUNT - 1;
        for at in (0..COUNT).filter(|&at| is_cancelled(at)) {
            pair.a.cancel(ids[at]);
        }
        pair.run(Op::flush(&pair.to_b));
        for (at, id) in ids.into_iter().enumerate() {
            match pair.a.take(id).expect("the flush has waited for it").result {
                Ok(()) => assert_bytes(
                    &local.get(at * PAGE, PAGE),
                    &pattern(1, COUNT * PAGE)[at * PAGE..][..PAGE],
                    kind,
                ),
                Err(error) => assert!(
                    is_cancelled(at) && error.kind() == ErrorKind::Cancelled,
                    "{at}: {error}"
                ),
            }
        }
    }
}
