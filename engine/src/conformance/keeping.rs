//! What goes wrong with one message or one receive costs no other, and what was vouched for is kept.

#![forbid(unsafe_code)]

use corelane::{ErrorKind, Filter, Op};

use super::memory::{assert_bytes, piece};
use super::pair::{Pair, expect_error, expect_received};
use super::{Rig, pattern};

cases![
    a_message_that_is_too_long_fails_one_receive_and_can_still_be_had,
    a_withdrawn_send_fails_no_later_receive,
    a_flush_waits_for_a_large_message,
    a_flush_fails_with_a_send_that_it_waits_for,
    deregistering_ends_the_owners_own_operations,
];

const LARGE: usize = 100_000;

fn a_message_that_is_too_long_fails_one_receive_and_can_still_be_had(rig: &Rig) {
    let pair = Pair::new(rig);
    let room = pair.b.alloc(3 * 4096).expect("a region");
    for (len, is_posted_first) in [(5000, true), (5000, false), (LARGE, true), (LARGE, false)] {
        let receive = |at: usize| {
            pair.b
                .start(Op::recv(Filter::tag(1), room.slice(at * 4096, 4096)))
        };
        let early = is_posted_first.then(|| [0, 1, 2].map(receive));
        let long = pair.a.start(Op::send(&pair.to_b, 1, pattern(1, len)));
        pair.run(Op::send(&pair.to_b, 1, b"short"));
        pair.round_trip();
        let [first, second, third] = early.unwrap_or_else(|| [0, 1, 2].map(receive));
        let failed = pair.finish(&pair.b, first);
        expect_error(failed.result, ErrorKind::Truncated);
        assert_eq!((failed.len, pair.succeed(&pair.b, second).len), (len, 5));
        pair.expect_message(Filter::tag(1), 1, pattern(1, len));
        pair.succeed(&pair.a, long);
        assert!(pair.b.cancel(third));
        pair.fail(&pair.b, third, ErrorKind::Cancelled);
    }
}

fn a_withdrawn_send_fails_no_later_receive(rig: &Rig) {
    let pair = Pair::new(rig);
    let source = rig.regions[0].filled(&pair.a, 1, LARGE);
    for round in 0..4 {
        let large = pair.a.start(match round % 2 {
            0 => Op::send(&pair.to_b, 1, pattern(1, LARGE)),
            _ => Op::send_buffer(&pair.to_b, 1, &*source),
        });
        pair.run(Op::send(&pair.to_b, 1, b"first"));
        if round >= 2 {
            pair.round_trip();
        }
        assert!(pair.a.cancel(large));
        pair.fail(&pair.a, large, ErrorKind::Cancelled);
        pair.run(Op::send(&pair.to_b, 1, b"second"));
        pair.run(Op::flush(&pair.to_b));
        let receives = [(); 2].map(|()| pair.b.start(Op::recv(Filter::tag(1), Vec::new())));
        for (id, text) in receives.into_iter().zip(["first", "second"]) {
            expect_received(pair.finish(&pair.b, id), 1, text.as_bytes());
        }
    }
}

fn a_flush_waits_for_a_large_message(rig: &Rig) {
    let pair = Pair::new(rig);
    let send = pair.a.start(Op::send(&pair.to_b, 1, pattern(1, LARGE)));
    let flush = pair.a.start(Op::flush(&pair.to_b));
    (0..3).for_each(|_| pair.round_trip());
    assert!(
        pair.a.is_pending(flush),
        "the message is still with its sender"
    );
    let receive = pair.b.start(Op::recv(Filter::tag(1), Vec::new()));
    pair.succeed(&pair.a, flush);
    assert!(!pair.a.is_pending(send));
    let Pair { a, b, .. } = pair;
    drop(a);
    expect_received(b.finish_alone(rig, receive), 1, pattern(1, LARGE));
}

fn a_flush_fails_with_a_send_that_it_waits_for(rig: &Rig) {
    let pair = Pair::new(rig);
    let send = pair.a.start(Op::send(&pair.to_b, 1, pattern(1, LARGE)));
    let flush = pair.a.start(Op::flush(&pair.to_b));
    assert!(pair.a.cancel(send));
    pair.fail(&pair.a, flush, ErrorKind::Cancelled);
    pair.run(Op::flush(&pair.to_b));
}

fn deregistering_ends_the_owners_own_operations(rig: &Rig) {
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let (local, remote) = (
            kind.filled(&pair.a, 1, LARGE),
            kind.filled(&pair.b, 2, LARGE),
        );
        let receive = pair.a.start(Op::recv(Filter::tag(1), &*local));
        // Another client of this process may use the region as a buffer too.
        let borrowed = pair.b.start(Op::recv(Filter::tag(1), &*local));
        // The flush holds the read back, and itself waits for a receive that comes too late.
        let send = pair.a.start(Op::send(&pair.to_b, 2, pattern(3, LARGE)));
        let flush = pair.a.start(Op::flush(&pair.to_b));
        let read = pair.a.start(Op::read(
            &pair.to_b,
            &local,
            &remote.key(),
            piece(0, 0, LARGE),
        ));
        local.deregister().expect("deregistering");

        pair.expect_message(Filter::tag(2), 2, pattern(3, LARGE));
        pair.succeed(&pair.a, send);
        pair.succeed(&pair.a, flush);
        pair.run(Op::send(&pair.to_b, 1, b"late"));
        pair.succeed(&pair.b, pair.b.start(Op::send(&pair.to_a, 1, b"late")));
        for (side, id) in [(&pair.a, receive), (&pair.a, read), (&pair.b, borrowed)] {
            pair.fail(side, id, ErrorKind::Cancelled);
        }
        pair.refuse(Op::recv(Filter::any(), &*local), ErrorKind::InvalidInput);
        assert_bytes(&local.all(), pattern(1, LARGE), "deregistered memory");
        pair.expect_message(Filter::tag(1), 1, b"late");
        expect_received(pair.run(Op::recv(Filter::tag(1), Vec::new())), 1, b"late");
    }
}
