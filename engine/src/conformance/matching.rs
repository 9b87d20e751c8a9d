//! Which receive a message meets, and in what order.

#![forbid(unsafe_code)]

use corelane::{ErrorKind, Filter, Op};

use super::pair::{Pair, Side, expect_error, expect_received};
use super::{Rig, pattern};

cases![
    tags_and_masks_choose_messages,
    messages_match_in_posting_order_whatever_their_sizes,
    earlier_receives_match_first,
    a_posted_receive_goes_before_a_read_in_place,
    a_receive_from_one_peer_passes_over_others,
    a_send_in_place_does_not_overtake_a_posted_one,
    another_lanes_peer_is_refused,
];

fn tags_and_masks_choose_messages(rig: &Rig) {
    let pair = Pair::new(rig);
    let tags = [0, u64::MAX, 0xa1, 0xb1, 0xa2, 1 << 63];
    let choices = [
        (Filter::tag(1 << 63), 1 << 63),
        (Filter::masked(0xbf, 0xf0), 0xb1),
        (Filter::masked(0x0a2, 0x0f), 0xa2),
        (Filter::masked(1 << 63, 1 << 63), u64::MAX),
        (Filter::tag(0xa1).from(&pair.to_a), 0xa1),
        (Filter::any(), 0),
    ];
    let send = |tag: u64| drop(pair.run(Op::send(&pair.to_b, tag, &tag.to_le_bytes())));
    tags.into_iter().for_each(send);
    pair.round_trip();
    for (filter, tag) in choices {
        pair.expect_message(filter, tag, &tag.to_le_bytes());
    }
    let posted = choices.map(|(filter, tag)| (pair.b.start(Op::recv(filter, Vec::new())), tag));
    [0xb1, 1 << 63, u64::MAX, 0xa2, 0xa1, 0]
        .into_iter()
        .for_each(send);
    for (id, tag) in posted {
        expect_received(pair.finish(&pair.b, id), tag, &tag.to_le_bytes());
    }
}

fn messages_match_in_posting_order_whatever_their_sizes(rig: &Rig) {
    let pair = Pair::new(rig);
    let bytes = |number: usize| pattern(number, [200_000, 0, 17_000, 8, 16_000][number % 5]);
    for posted_first in [0, 15, 30] {
        let receive = |_| pair.b.start(Op::recv(Filter::tag(9), Vec::new()));
        let mut receives: Vec<_> = (0..posted_first).map(receive).collect();
        let send = |number| pair.a.start(Op::send(&pair.to_b, 9, bytes(number)));
        let sends: Vec<_> = (0..30).map(send).collect();
        pair.round_trip();
        receives.extend((posted_first..30).map(receive));
        for (number, (send, receive)) in sends.into_iter().zip(receives).enumerate() {
            expect_received(pair.finish(&pair.b, receive), 9, bytes(number));
            pair.succeed(&pair.a, send);
        }
    }
}

fn earlier_receives_match_first(rig: &Rig) {
    let pair = Pair::new(rig);
    let exact = Filter::tag(5).from(&pair.to_a);
    let filters = [exact, Filter::any(), Filter::tag(5), exact];
    let receives = filters.map(|filter| pair.b.start(Op::recv(filter, Vec::new())));
    for (number, receive) in receives.into_iter().enumerate() {
        pair.run(Op::send(&pair.to_b, 5, pattern(number, 8)));
        expect_received(pair.finish(&pair.b, receive), 5, pattern(number, 8));
    }
}

fn a_posted_receive_goes_before_a_read_in_place(rig: &Rig) {
    let pair = Pair::new(rig);
    let receive = pair.b.start(Op::recv(Filter::any(), Vec::new()));
    let sends = [1, 2].map(|tag| pair.a.start(Op::send(&pair.to_b, tag, b"x")));
    let read = pair.until("a message", || {
        let tag = pair.b.try_recv(Filter::any(), |message| message.tag);
        tag.expect("receiving")
    });
    assert_eq!(read, 2);
    expect_received(pair.finish(&pair.b, receive), 1, b"x");
    sends
        .into_iter()
        .for_each(|id| drop(pair.succeed(&pair.a, id)));
}

fn a_receive_from_one_peer_passes_over_others(rig: &Rig) {
    let pair = Pair::new(rig);
    let c = Side::new(&rig.near, &pair.options, "c");
    let to_c = pair.b.peer_for(&c);
    let from_c = Op::recv(Filter::any().from(&to_c), Vec::new());
    let from_c = pair.b.start(from_c);
    pair.run(Op::send(&pair.to_b, 1, b"from a"));
    pair.round_trip();
    assert!(pair.b.is_pending(from_c));
    pair.succeed(&c, c.start(Op::send(&c.peer_for(&pair.b), 1, b"from c")));
    let received = pair.finish(&pair.b, from_c);
    assert_eq!(received.peer.as_ref(), Some(&to_c));
    assert_ne!(to_c, pair.to_a);
    expect_received(received, 1, b"from c");
    let in_place = pair.b.try_recv(Filter::any().from(&to_c), |_| ());
    assert_eq!(in_place, Ok(None));
    pair.expect_message(Filter::any().from(&pair.to_a), 1, b"from a");
}

fn a_send_in_place_does_not_overtake_a_posted_one(rig: &Rig) {
    let pair = Pair::new(rig);
    // More than a ring holds, so that the last ones wait while a short message would fit.
    let send = |number| {
        pair.a
            .start(Op::send(&pair.to_b, 1, pattern(number, 16_000)))
    };
    let sends: Vec<_> = (0..30).map(send).collect();
    pair.until("room", || pair.a.try_send(&pair.to_b, 2, b"last").ok());
    for (number, id) in sends.into_iter().enumerate() {
        pair.expect_message(Filter::any(), 1, pattern(number, 16_000));
        pair.succeed(&pair.a, id);
    }
    pair.expect_message(Filter::any(), 2, b"last");
}

fn another_lanes_peer_is_refused(rig: &Rig) {
    let pair = Pair::new(rig);
    let (others, invalid) = (&pair.to_a, ErrorKind::InvalidInput);
    expect_error(pair.a.try_send(others, 1, b"x"), invalid);
    expect_error(pair.a.try_recv(Filter::any().from(others), |_| ()), invalid);
    pair.refuse(Op::send(others, 1, b"x"), invalid);
    pair.refuse(Op::recv(Filter::any().from(others), Vec::new()), invalid);
    pair.refuse(Op::flush(others), invalid);
    pair.expect_silence();
}
