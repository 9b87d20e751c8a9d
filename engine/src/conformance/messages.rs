//! Messages arrive whole, at every size, by every call, from and into every kind of buffer.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use corelane::{Buffer, ErrorKind, Filter, MAX_IN_PLACE, Op};

use super::memory::{LONGEST, assert_bytes, sizes};
use super::pair::{Pair, expect_error, expect_received, unless_blocked, until};
use super::{Rig, pattern};

cases![
    every_size_reaches_a_posted_receive,
    every_size_waits_for_a_later_receive,
    every_kind_of_region_sends_to_every_kind,
    regions_and_plain_buffers_mix,
    a_post_copies_what_it_borrows,
    a_message_that_does_not_fit_stays,
    messages_are_built_and_read_in_place,
    long_messages_are_refused_in_place,
    a_panic_while_building_a_message_sends_nothing,
    bursts_wrap_the_rings,
    a_burst_of_like_messages_is_received_in_any_mix_of_calls,
    large_messages_cross_in_both_directions,
];

const FEW_SIZES: [usize; 6] = [0, 1, 100, MAX_IN_PLACE, MAX_IN_PLACE + 1, 300_001];

fn every_size_reaches_a_posted_receive(rig: &Rig) {
    let pair = Pair::new(rig);
    for len in sizes().chain([LONGEST]) {
        let (tag, bytes) = (!(len as u64), pattern(len, len));
        let receive = Op::recv(Filter::any(), vec![1; 20]).context(tag / 2);
        let receive = pair.b.start(receive);
        let sent = pair.run(Op::send(&pair.to_b, tag, bytes).context(tag / 3));
        let received = pair.succeed(&pair.b, receive);
        assert_eq!((sent.context, received.context), (tag / 3, tag / 2));
        assert_eq!(received.peer.as_ref(), Some(&pair.to_a));
        expect_received(received, tag, bytes);
    }
}

fn every_size_waits_for_a_later_receive(rig: &Rig) {
    let pair = Pair::new(rig);
    let send = |len| {
        let op = Op::send_buffer(&pair.to_b, len as u64, pattern(len, len).to_vec());
        (len, pair.a.start(op))
    };
    let sends: Vec<_> = sizes().map(send).collect();
    pair.round_trip();
    for (len, id) in sends.into_iter().rev() {
        pair.expect_message(Filter::tag(len as u64), len as u64, pattern(len, len));
        let returned = pair.succeed(&pair.a, id).buffer.and_then(Buffer::into_vec);
        assert_bytes(&returned.expect("the vector"), pattern(len, len), "sent");
    }
}

fn every_kind_of_region_sends_to_every_kind(rig: &Rig) {
    const LEN: usize = 301_000;
    let pair = Pair::new(rig);
    for (from, into) in rig.pairings() {
        let (source, target) = (from.filled(&pair.a, 1, LEN), into.make(&pair.b, LEN));
        for len in FEW_SIZES {
            target.set(0, pattern(2, LEN));
            let receive = Op::recv(Filter::any(), target.slice(13, len + 5));
            let receive = pair.b.start(receive);
            let sent = pair.run(Op::send_buffer(&pair.to_b, 7, source.slice(3, len)));
            let received = pair.succeed(&pair.b, receive);
            assert_eq!((received.tag, received.len), (7, len));
            assert!(sent.buffer.is_some() && received.buffer.is_some());
            let mut wanted = pattern(2, LEN).to_vec();
            wanted[13..][..len].copy_from_slice(&pattern(1, LEN)[3..][..len]);
            let what = format!("{len} bytes from {from} to {into}");
            assert_bytes(&target.all(), &wanted, what);
        }
    }
}

fn regions_and_plain_buffers_mix(rig: &Rig) {
    let pair = Pair::new(rig);
    for (kind, len) in rig.regions.iter().flat_map(|k| FEW_SIZES.map(|n| (k, n))) {
        let bytes = pattern(len, len);
        let source = kind.filled(&pair.a, len, len + 1);
        let send = Op::send_buffer(&pair.to_b, 1, source.slice(0, len));
        let send = pair.a.start(send);
        pair.expect_message(Filter::any(), 1, bytes);
        pair.succeed(&pair.a, send);

        let target = kind.make(&pair.b, len + 1);
        let receive = pair.b.start(Op::recv(Filter::any(), &*target));
        // SAFETY: a pattern is never freed, and a send only reads.
        let raw = unsafe { Buffer::from_raw(bytes.as_ptr().cast_mut(), len) };
        pair.run(Op::send_buffer(&pair.to_b, 2, raw));
        assert_eq!(pair.succeed(&pair.b, receive).len, len);
        assert_bytes(&target.get(0, len), bytes, format_args!("raw to {kind}"));
    }
}

fn a_post_copies_what_it_borrows(rig: &Rig) {
    let pair = Pair::new(rig);
    for len in FEW_SIZES {
        let mut bytes = pattern(len, len).to_vec();
        let send = pair.a.start(Op::send(&pair.to_b, 1, &bytes));
        bytes.fill(0);
        pair.expect_message(Filter::any(), 1, pattern(len, len));
        pair.succeed(&pair.a, send);
    }
}

fn a_message_that_does_not_fit_stays(rig: &Rig) {
    let pair = Pair::new(rig);
    for (kind, len) in rig.regions.iter().flat_map(|k| [(k, 9), (k, 50_000)]) {
        let target = kind.make(&pair.b, len);
        let short = || Op::recv(Filter::any(), target.slice(0, len - 1));
        let early = pair.b.start(short());
        let send = pair.a.start(Op::send(&pair.to_b, 4, pattern(4, len)));
        let refused = pair.finish(&pair.b, early);
        assert_eq!((refused.tag, refused.len), (4, len));
        expect_error(refused.result, ErrorKind::Truncated);
        let brief = short().timeout(std::time::Duration::ZERO);
        let error = pair.fail(&pair.b, pair.b.start(brief), ErrorKind::TimedOut);
        assert!(error.to_string().contains("larger buffer"), "{error}");
        assert_bytes(&target.all(), &vec![0; len], "a buffer that was too short");
        pair.expect_message(Filter::any(), 4, pattern(4, len));
        pair.succeed(&pair.a, send);
    }
}

fn messages_are_built_and_read_in_place(rig: &Rig) {
    let pair = Pair::new(rig);
    let (a, b, peer) = (&pair.a, &pair.b, &pair.to_b);
    for len in sizes().filter(|&len| len <= MAX_IN_PLACE) {
        let bytes = pattern(len, len);
        pair.until("room", || unless_blocked(a.try_send(peer, 1, bytes)));
        pair.until("room", || {
            unless_blocked(a.try_send_with(peer, 2, len, |room| room.write(0, bytes)))
        });
        for wanted in [1, 2] {
            // Only `try_recv` turns the receiver, so that the message is still in its ring.
            let found = until(rig, "a message", || {
                a.turn();
                let read = |it: corelane::Message| (it.peer.clone(), it.tag, it.data.to_vec());
                b.try_recv(Filter::any(), read).expect("receiving")
            });
            assert_eq!((&found.0, found.1), (&pair.to_a, wanted));
            assert_bytes(&found.2, bytes, "a message read in place");
        }
    }
    pair.expect_silence();
}

fn long_messages_are_refused_in_place(rig: &Rig) {
    let pair = Pair::new(rig);
    let (a, peer, long) = (&pair.a, &pair.to_b, pattern(0, MAX_IN_PLACE + 1));
    expect_error(a.try_send(peer, 1, long), ErrorKind::InvalidInput);
    let built = a.try_send_with(peer, 1, long.len(), |_| {});
    expect_error(built, ErrorKind::InvalidInput);
    let burst = a.try_send_burst(peer, &[(1, long)]);
    expect_error(burst, ErrorKind::InvalidInput);
    let burst = a.try_send_burst(peer, &[(2, &long[..5]), (1, long), (3, &long[..5])]);
    assert_eq!(burst, Ok(1));
    pair.expect_message(Filter::any(), 2, &long[..5]);

    let send = a.start(Op::send(peer, 5, long));
    pair.round_trip();
    expect_error(pair.b.try_recv(Filter::any(), |_| ()), ErrorKind::Truncated);
    pair.expect_message(Filter::any(), 5, long);
    pair.succeed(a, send);
}

fn a_panic_while_building_a_message_sends_nothing(rig: &Rig) {
    let pair = Pair::new(rig);
    // More than a ring and a window hold, so that room which is not given back runs out.
    for _ in 0..40 {
        pair.until("room", || {
            let fill = |_: corelane::ViewMut| resume_unwind(Box::new(()));
            let send = || pair.a.try_send_with(&pair.to_b, 1, MAX_IN_PLACE, fill);
            match catch_unwind(AssertUnwindSafe(send)) {
                Ok(result) => unless_blocked(result).map(|()| panic!("it was not built")),
                Err(_) => Some(()),
            }
        });
    }
    pair.expect_silence();
}

fn bursts_wrap_the_rings(rig: &Rig) {
    let pair = Pair::new(rig);
    // Words that would pass for a ring's headers, in each of its first laps.
    let header = |lap: u64| ((0x900 + lap % 16) << 52 | 1 << 47).to_ne_bytes();
    let decoys: Vec<u8> = (0..2100).flat_map(|word| header(word / 4)).collect();
    let message = |number: usize| match number % 64 {
        0 => (number as u64, &decoys[..MAX_IN_PLACE - number % 500]),
        1..8 => (number as u64, &decoys[number % 4 * 8..][..number % 1500]),
        _ => (number as u64, pattern(number, number % 90)),
    };
    let messages: Vec<_> = (0..6000).map(message).collect();
    let (mut sent, mut received) = (0, 0);
    while received < messages.len() {
        until(rig, "a message", || {
            let burst = &messages[sent..messages.len().min(sent + 700)];
            sent += unless_blocked(pair.a.try_send_burst(&pair.to_b, burst)).unwrap_or(0);
            let (before, filter) = (received, Filter::any().from(&pair.to_a));
            let count = pair.b.try_recv_burst(filter, 500, |message| {
                let (tag, bytes) = messages[received];
                assert_eq!(message.tag, tag, "the order");
                assert_bytes(&message.data.to_vec(), bytes, "a message of a burst");
                received += 1;
            });
            assert_eq!(count, Ok(received - before));
            assert!(received - before <= 500);
            (received > before).then_some(())
        });
    }
    pair.expect_silence();
}

/// Such messages share a record, which the calls below leave in every state of being read.
fn a_burst_of_like_messages_is_received_in_any_mix_of_calls(rig: &Rig) {
    let pair = Pair::new(rig);
    let message = |number: usize| {
        let group = number / 50 + usize::from(number % 50 > 46);
        let len = [8, 8, 13, 7, 64, 512, 513][group % 7];
        (group as u64 / 2, pattern(number, len))
    };
    let messages: Vec<_> = (0..8000).map(message).collect();
    let (mut sent, mut received, mut round) = (0, 0, 0);
    while received < messages.len() {
        round += 1;
        until(rig, "a message", || {
            let burst = &messages[sent..messages.len().min(received + 80).max(sent)];
            sent += unless_blocked(pair.a.try_send_burst(&pair.to_b, burst)).unwrap_or(0);
            pair.a.turn();
            let before = received;
            if round % 17 == 0 && received < sent {
                let (tag, bytes) = messages[received];
                pair.expect_message(Filter::any(), tag, bytes);
                received += 1;
            }
            let mut check = |message: corelane::Message| {
                let (tag, bytes) = messages[received];
                assert_eq!(message.tag, tag, "the order");
                assert_bytes(&message.data.to_vec(), bytes, "a message of a burst");
                received += 1;
            };
            match round % 9 {
                0 => drop(pair.b.try_recv(Filter::any(), check).expect("receiving")),
                most => {
                    let count = pair
                        .b
                        .try_recv_burst(Filter::any(), most * most, &mut check);
                    assert!(count.expect("receiving") <= most * most);
                }
            }
            (received > before).then_some(())
        });
    }
    pair.expect_silence();
}

fn large_messages_cross_in_both_directions(rig: &Rig) {
    let pair = Pair::new(rig);
    let mut ops = Vec::new();
    for (side, peer) in [(&pair.a, &pair.to_b), (&pair.b, &pair.to_a)] {
        for number in 0..8 {
            let bytes = pattern(number, 20_000 + number * 70_000);
            let send = side.start(Op::send(peer, number as u64, bytes));
            let receive = side.start(Op::recv(Filter::any(), Vec::new()));
            ops.push((side, send, receive, number as u64, bytes));
        }
    }
    for (side, send, receive, tag, bytes) in ops {
        pair.succeed(side, send);
        expect_received(pair.finish(side, receive), tag, bytes);
    }
}
