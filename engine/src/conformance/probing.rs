//! Peeking at messages, claiming and discarding them, and the wake-up when there is room to post.

#![forbid(unsafe_code)]

use corelane::{Claim, ErrorKind, Filter, Op};

use super::pair::{Pair, expect_received};
use super::{Rig, pattern};

cases![
    a_peek_leaves_the_message_and_a_claim_sets_it_aside,
    a_dropped_claim_frees_its_message,
    a_claimed_message_can_be_withdrawn,
    a_discarded_message_is_gone_and_its_send_succeeds,
    a_refused_post_is_told_of_room,
];

const SIZES: [usize; 2] = [100, 100_000];

fn claim(pair: &Pair<'_>, tag: u64) -> Claim {
    pair.until("a message to claim", || {
        pair.b.claim(Filter::tag(tag)).expect("claiming")
    })
}

fn a_peek_leaves_the_message_and_a_claim_sets_it_aside(rig: &Rig) {
    let pair = Pair::new(rig);
    let peek = || pair.b.peek(Filter::any()).expect("peeking");
    for len in SIZES {
        assert!(peek().is_none());
        let sends = [1, 2].map(|seed| {
            pair.a
                .start(Op::send(&pair.to_b, 5, pattern(seed, len + seed)))
        });
        for _ in 0..2 {
            let seen = pair.until("a message", peek);
            assert_eq!((&seen.peer, seen.tag, seen.len), (&pair.to_a, 5, len + 1));
        }
        let first = claim(&pair, 5);
        assert_eq!(first.len, len + 1);
        pair.expect_message(Filter::any(), 5, pattern(2, len + 2));

        let region = rig.regions[0].make(&pair.b, len);
        let short = pair.b.start(Op::recv_claimed(&first, &*region));
        pair.fail(&pair.b, short, ErrorKind::Truncated);
        let whole = pair.b.start(Op::recv_claimed(&first, Vec::new()));
        expect_received(pair.succeed(&pair.b, whole), 5, pattern(1, len + 1));
        let again = pair.b.start(Op::recv_claimed(&first, Vec::new()));
        pair.fail(&pair.b, again, ErrorKind::InvalidInput);
        sends
            .into_iter()
            .for_each(|id| drop(pair.succeed(&pair.a, id)));
    }
}

fn a_dropped_claim_frees_its_message(rig: &Rig) {
    let pair = Pair::new(rig);
    for len in SIZES {
        let send = pair.a.start(Op::send(&pair.to_b, 5, pattern(1, len)));
        let claimed = claim(&pair, 5);
        let receive = pair.b.start(Op::recv(Filter::tag(5), Vec::new()));
        pair.round_trip();
        assert!(pair.b.is_pending(receive));
        drop(claimed);
        expect_received(pair.succeed(&pair.b, receive), 5, pattern(1, len));
        pair.succeed(&pair.a, send);
    }
}

fn a_claimed_message_can_be_withdrawn(rig: &Rig) {
    let pair = Pair::new(rig);
    let send = pair.a.start(Op::send(&pair.to_b, 5, pattern(1, 100_000)));
    let claimed = claim(&pair, 5);
    pair.a.cancel(send);
    pair.fail(&pair.a, send, ErrorKind::Cancelled);
    pair.run(Op::send(&pair.to_b, 5, b"next"));
    let receive = pair.b.start(Op::recv_claimed(&claimed, Vec::new()));
    pair.fail(&pair.b, receive, ErrorKind::Cancelled);
    pair.expect_message(Filter::any(), 5, b"next");
}

fn a_discarded_message_is_gone_and_its_send_succeeds(rig: &Rig) {
    let pair = Pair::new(rig);
    for len in SIZES {
        let region = rig.regions[0].make(&pair.a, len);
        let early = pair.b.start(Op::discard(Filter::tag(5)));
        pair.run(Op::send(&pair.to_b, 5, pattern(1, len)));
        assert_eq!(pair.succeed(&pair.b, early).len, len);

        let send = pair.a.start(Op::send_buffer(&pair.to_b, 6, &*region));
        let late = pair.b.start(Op::discard_claimed(&claim(&pair, 6)));
        pair.succeed(&pair.b, late);
        pair.succeed(&pair.a, send);
        pair.expect_silence();
    }
}

fn a_refused_post_is_told_of_room(rig: &Rig) {
    let pair = Pair::with(rig, rig.options().depth(4));
    let receive = || pair.a.try_start(Op::recv(Filter::tag(1), Vec::new()));
    let ids = [(); 4].map(|()| receive().expect("room"));
    assert!(receive().is_err() && !pair.a.has_room(None));
    pair.a.cancel(ids[0]);
    assert!(
        !pair.a.wait_for_room(None, rig.patience),
        "the completion is still there"
    );
    pair.fail(&pair.a, ids[0], ErrorKind::Cancelled);
    assert!(pair.a.has_room(None));
    assert!(!pair.a.arm(), "an event loop would have slept");
    pair.until("a quiet lane", || pair.a.arm().then_some(()));
}
