//! Full rings, full stores and full lanes hold a sender back, and lose nothing.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use corelane::{Buffer, ErrorKind, Filter, Op};

use super::memory::{assert_bytes, piece};
use super::pair::{Pair, Side, expect_received, unless_blocked, until};
use super::{Rig, pattern};

cases![
    a_receiver_that_never_calls_holds_only_its_sender_back,
    a_full_store_fails_the_receive_that_it_blocks,
    posted_sends_to_a_stalled_peer_leave_room_for_others,
    a_full_lane_refuses_posts_and_returns_their_buffers,
    a_burst_stops_at_the_first_post_that_would_block,
];

const LEN: usize = 4000;

/// Sends numbered messages to `b` until there has been no room for a while, and says how many.
fn flood(pair: &Pair) -> usize {
    let (mut sent, mut last) = (0, Instant::now());
    until(pair.rig, "the sender to be held back", || {
        let send = |number| pair.a.try_send(&pair.to_b, 1, pattern(number, LEN));
        while unless_blocked(send(sent)).is_some() {
            (sent, last) = (sent + 1, Instant::now());
            assert!(sent * LEN < 8 << 20, "the sender is never held back");
        }
        (last.elapsed() > Duration::from_millis(30)).then_some(sent)
    })
}

fn drain(pair: &Pair, count: usize) {
    for number in 0..count {
        pair.expect_message(Filter::tag(1), 1, pattern(number, LEN));
    }
}

fn a_receiver_that_never_calls_holds_only_its_sender_back(rig: &Rig) {
    let pair = Pair::new(rig);
    let sent = flood(&pair);
    let c = Side::new(&rig.far, &pair.options, "c");
    let to_c = pair.a.peer_for(&c);
    for len in [8, 16_000, 600_000] {
        let send = pair.a.start(Op::send(&to_c, 2, pattern(2, len)));
        let receive = c.start(Op::recv(Filter::any(), Vec::new()));
        let received = until(rig, "a message to another peer", || {
            pair.a.turn();
            c.turn();
            c.take(receive)
        });
        expect_received(received, 2, pattern(2, len));
        assert_eq!(pair.a.finish_alone(rig, send).result, Ok(()));
    }
    drain(&pair, sent);
    pair.expect_silence();
}

fn a_full_store_fails_the_receive_that_it_blocks(rig: &Rig) {
    let pair = Pair::new(rig);
    let large = Op::send(&pair.to_b, 3, pattern(3, 400_000));
    let large = pair.a.start(large);
    let blocked = pair.b.start(Op::recv(Filter::tag(2), Vec::new()));
    let mut sent = 0;
    pair.until("a report of the full store", || {
        let send = |number| pair.a.try_send(&pair.to_b, 1, pattern(number, LEN));
        while unless_blocked(send(sent)).is_some() {
            sent += 1;
            assert!(sent * LEN < 8 << 20, "the store has no bound");
        }
        (!pair.b.is_pending(blocked)).then_some(())
    });
    pair.fail(&pair.b, blocked, ErrorKind::StoreFull);

    // What is not a message has room of its own.
    let (local, remote) = (pair.a.alloc(LEN), pair.b.alloc(LEN));
    let (local, remote) = (local.expect("a region"), remote.expect("a region"));
    local.bytes().write(0, pattern(5, LEN));
    pair.run(Op::write(
        &pair.to_b,
        &local,
        &remote.key(),
        piece(0, 0, LEN),
    ));
    assert_bytes(&remote.bytes().view().to_vec(), pattern(5, LEN), "a write");
    pair.expect_message(Filter::tag(3), 3, pattern(3, 400_000));
    pair.succeed(&pair.a, large);

    drain(&pair, sent);
    pair.expect_silence();
}

fn posted_sends_to_a_stalled_peer_leave_room_for_others(rig: &Rig) {
    let pair = Pair::new(rig);
    let mut sent = flood(&pair);
    let mut sends = Vec::new();
    let send = |number| Op::send(&pair.to_b, 1, pattern(number, LEN));
    while let Ok(id) = pair.a.try_start(send(sent)) {
        sends.push(id);
        sent += 1;
    }
    let nop = pair.a.start(Op::nop());
    assert_eq!(pair.a.finish_alone(rig, nop).result, Ok(()));
    drain(&pair, sent);
    sends
        .into_iter()
        .for_each(|id| drop(pair.succeed(&pair.a, id)));
}

fn a_full_lane_refuses_posts_and_returns_their_buffers(rig: &Rig) {
    let pair = Pair::with(rig, rig.options().depth(4));
    let receives = [0, 1, 2, 3].map(|tag| pair.b.start(Op::recv(Filter::tag(tag), Vec::new())));
    let refused = pair.b.try_start(Op::recv(Filter::any(), vec![7; 3]));
    let returned = refused.expect_err("a fifth post").buffer;
    assert_eq!(returned.and_then(Buffer::into_vec), Some(vec![7; 3]));
    for (tag, receive) in (0..).zip(receives) {
        pair.run(Op::send(&pair.to_b, tag, b"x"));
        expect_received(pair.finish(&pair.b, receive), tag, b"x");
        pair.succeed(&pair.b, pair.b.start(Op::nop()));
    }
}

fn a_burst_stops_at_the_first_post_that_would_block(rig: &Rig) {
    let pair = Pair::with(rig, rig.options().depth(8));
    let op = |number: u64| match number % 2 {
        0 => Op::send(&pair.to_b, number, b"burst").context(number),
        _ => Op::nop().context(number),
    };
    let (mut ops, mut ids): (Vec<_>, _) = ((0..20).map(op).collect(), Vec::new());
    for (first, count) in [(0, 8), (8, 8), (16, 4)] {
        assert_eq!(pair.a.post_burst(&mut ops, &mut ids), count);
        assert_eq!(pair.a.post_burst(&mut ops, &mut ids), 0);
        assert_eq!((ids.len(), ops.len()), (first + count, 20 - first - count));
        ids[first..].iter().for_each(|&id| pair.a.expect(id));
        for (number, &id) in ids.iter().enumerate().skip(first) {
            assert_eq!(pair.succeed(&pair.a, id).context, number as u64);
        }
    }
    for tag in (0..20).step_by(2) {
        pair.expect_message(Filter::any(), tag, b"burst");
    }
}
