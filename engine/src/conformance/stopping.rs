//! Cancellation and deadlines end an operation once, and free its memory for good.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use corelane::{Buffer, ErrorKind, Filter, Op};

use super::memory::{LONGEST, assert_bytes, piece};
use super::pair::{Pair, Side, expect_error};
use super::{Rig, pattern};

cases![
    a_cancelled_receive_takes_no_message,
    a_cancelled_large_send_is_never_delivered,
    a_cancelled_send_that_waits_for_room_leaves_no_gap,
    either_end_may_give_a_large_message_up_at_no_cost_to_the_other,
    a_stopped_reads_buffer_never_changes_afterwards,
    a_cancelled_write_notifies_only_if_it_succeeded,
    deadlines_end_what_waits,
    work_for_an_absent_peer_waits_until_its_deadline,
];

const SHORT: Duration = Duration::from_millis(20);

fn a_cancelled_receive_takes_no_message(rig: &Rig) {
    let pair = Pair::new(rig);
    let receive = pair.b.start(Op::recv(Filter::any(), vec![3; 4]));
    assert!(pair.b.cancel(receive));
    let cancelled = pair.finish(&pair.b, receive);
    assert!(!expect_error(cancelled.result, ErrorKind::Cancelled).outcome_is_unknown());
    assert_eq!(
        cancelled.buffer.and_then(Buffer::into_vec),
        Some(vec![3; 4])
    );
    assert!(!pair.b.cancel(receive) && !pair.b.cancel(u64::MAX.into()));
    pair.run(Op::send(&pair.to_b, 1, b"later"));
    pair.expect_message(Filter::any(), 1, b"later");
}

fn a_cancelled_large_send_is_never_delivered(rig: &Rig) {
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let source = kind.filled(&pair.a, 1, 100_000);
        let send = pair.a.start(Op::send_buffer(&pair.to_b, 1, &*source));
        pair.round_trip();
        assert!(pair.a.cancel(send));
        assert!(
            !pair
                .fail(&pair.a, send, ErrorKind::Cancelled)
                .outcome_is_unknown()
        );
        pair.expect_silence();
    }
}

fn a_cancelled_send_that_waits_for_room_leaves_no_gap(rig: &Rig) {
    let pair = Pair::new(rig);
    let send = |tag| pair.a.start(Op::send(&pair.to_b, tag, pattern(0, 16_000)));
    let sends: Vec<_> = (0..40).map(send).collect();
    assert!(pair.a.cancel(sends[30]));
    for (tag, id) in (0..).zip(sends) {
        if tag == 30 {
            assert!(
                !pair
                    .fail(&pair.a, id, ErrorKind::Cancelled)
                    .outcome_is_unknown()
            );
            continue;
        }
        pair.expect_message(Filter::any(), tag, pattern(0, 16_000));
        pair.succeed(&pair.a, id);
    }
    assert_eq!(pair.a.try_send(&pair.to_b, 1, b"x"), Ok(()));
}

fn either_end_may_give_a_large_message_up_at_no_cost_to_the_other(rig: &Rig) {
    const LEN: usize = 1 << 20;
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let (source, target) = (kind.make(&pair.a, LEN), kind.make(&pair.b, LEN));
        for round in 0..8 {
            source.set(0, pattern(round, LEN));
            let send = pair.a.start(match round % 4 < 2 {
                true => Op::send_buffer(&pair.to_b, 1, &*source),
                false => Op::send(&pair.to_b, 1, pattern(round, LEN)),
            });
            pair.round_trip();
            let receive = pair.b.start(Op::recv(Filter::any(), &*target));
            if round >= 4 {
                pair.b.turn();
                pair.a.turn();
            }
            // Each side uses its memory again as soon as it may.
            if round % 2 == 0 {
                pair.a.cancel(send);
                let sent = pair.finish(&pair.a, send).result;
                source.set(0, pattern(50, LEN));
                pair.run(Op::send(&pair.to_b, 2, b"next"));
                let received = pair.succeed(&pair.b, receive);
                if received.tag == 1 {
                    assert!(
                        sent.as_ref().err().is_none_or(|it| it.outcome_is_unknown()),
                        "{sent:?}"
                    );
                    assert_bytes(&target.all(), pattern(round, LEN), kind);
                    pair.expect_message(Filter::any(), 2, b"next");
                } else {
                    expect_error(sent, ErrorKind::Cancelled);
                }
                target.set(0, pattern(60, LEN));
            } else {
                pair.b.cancel(receive);
                let (received, held) = (pair.finish(&pair.b, receive).result, target.all());
                target.set(0, pattern(60, LEN));
                if received.is_ok() {
                    assert_bytes(&held, pattern(round, LEN), kind);
                } else {
                    expect_error(received, ErrorKind::Cancelled);
                    pair.expect_message(Filter::any(), 1, pattern(round, LEN));
                }
                pair.succeed(&pair.a, send);
            }
            pair.expect_silence();
            assert_bytes(
                &target.all(),
                pattern(60, LEN),
                "a buffer that was given back",
            );
        }
    }
}

fn a_stopped_reads_buffer_never_changes_afterwards(rig: &Rig) {
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let (local, remote) = (
            kind.make(&pair.a, LONGEST),
            kind.filled(&pair.b, 1, LONGEST),
        );
        let key = remote.key();
        let read = |len| Op::read(&pair.to_b, &local, &key, piece(0, 0, len));
        // The first is stopped before the region is open, and the others under way.
        for (turns, kind) in [
            (0, ErrorKind::Cancelled),
            (3, ErrorKind::Cancelled),
            (0, ErrorKind::TimedOut),
        ] {
            local.set(0, pattern(2, LONGEST));
            let timeout = if kind == ErrorKind::TimedOut {
                Duration::ZERO
            } else {
                rig.patience
            };
            let id = pair.a.start(read(LONGEST).timeout(timeout));
            (0..turns).for_each(|_| pair.a.turn());
            if kind == ErrorKind::Cancelled {
                pair.a.cancel(id);
            }
            let result = pair.finish(&pair.a, id).result;
            let at_completion = local.all();
            match result {
                Ok(()) => assert_bytes(&at_completion, pattern(1, LONGEST), "a whole read"),
                Err(error) if error.kind() != kind => panic!("{error:?}"),
                Err(error) if error.outcome_is_unknown() => {}
                Err(_) => assert_bytes(&at_completion, pattern(2, LONGEST), "a read not started"),
            }
            pair.run(read(0));
            pair.run(Op::flush(&pair.to_b));
            pair.round_trip();
            assert_bytes(&local.all(), &at_completion, "a buffer that was given back");
        }
    }
}

fn a_cancelled_write_notifies_only_if_it_succeeded(rig: &Rig) {
    const LEN: usize = 1 << 20;
    let pair = Pair::new(rig);
    for kind in &rig.regions {
        let (local, remote) = (kind.make(&pair.a, LEN), kind.make(&pair.b, LEN));
        let key = remote.key();
        for turns in 0..3 {
            local.set(0, pattern(turns, LEN));
            remote.set(0, pattern(9, LEN));
            let write = Op::write(&pair.to_b, &local, &key, piece(0, 0, LEN));
            let write = pair.a.start(write.notify(1, b"done"));
            (0..turns).for_each(|_| pair.a.turn());
            pair.a.cancel(write);
            let result = pair.finish(&pair.a, write).result;
            local.set(0, pattern(8, LEN));
            pair.run(Op::flush(&pair.to_b));
            pair.round_trip();
            let notified = pair.b.try_recv(Filter::any(), |_| ()).expect("receiving");
            if notified.is_some() {
                assert_bytes(&remote.all(), pattern(turns, LEN), "notified data");
            }
            match result {
                Ok(()) => assert!(notified.is_some(), "a write succeeded without notifying"),
                Err(error) if error.kind() != ErrorKind::Cancelled => panic!("{error:?}"),
                Err(error) if error.outcome_is_unknown() => {}
                Err(_) => assert_bytes(&remote.all(), pattern(9, LEN), "a write not started"),
            }
        }
    }
}

fn deadlines_end_what_waits(rig: &Rig) {
    let (pair, began) = (Pair::new(rig), Instant::now());
    let patient = Op::recv(Filter::tag(2), Vec::new()).timeout(Duration::MAX);
    let patient = pair.a.start(patient);
    let ops = [
        Op::recv(Filter::any().from(&pair.to_b), Vec::new()),
        Op::send(&pair.to_b, 1, pattern(1, 100_000)),
    ];
    for id in ops.map(|op| pair.a.start(op.timeout(SHORT))) {
        assert!(
            !pair
                .fail(&pair.a, id, ErrorKind::TimedOut)
                .outcome_is_unknown()
        );
        assert!(began.elapsed() >= SHORT, "a deadline passed early");
    }
    pair.expect_silence();
    assert!(pair.a.is_pending(patient));

    let hasty = Side::new(&rig.near, &pair.options.clone().timeout(SHORT), "c");
    let began = Instant::now();
    expect_error(hasty.recv(Filter::any()), ErrorKind::TimedOut);
    expect_error(hasty.recv_with(Filter::any(), |_| ()), ErrorKind::TimedOut);
    assert!(hasty.wait(SHORT).is_none() && hasty.wait(Duration::ZERO).is_none());
    assert!(began.elapsed() >= 3 * SHORT, "a wait ended early");
}

fn work_for_an_absent_peer_waits_until_its_deadline(rig: &Rig) {
    let (pair, kind) = (Pair::new(rig), &rig.regions[0]);
    let absent = pair.a.peer(&pair.b.address().replacen(":b", ":nobody", 1));
    let (absent, region) = (absent.expect("an address"), kind.make(&pair.a, 8));
    let key = region.key();
    expect_error(pair.a.try_send(&absent, 1, b"x"), ErrorKind::WouldBlock);
    let ops = [
        Op::send(&absent, 1, b"x"),
        Op::write(&absent, &region, &key, piece(0, 0, 8)),
        Op::fetch_add(&absent, &key, 0, 1),
        Op::flush(&absent),
    ];
    for id in ops.map(|op| pair.a.start(op.timeout(SHORT))) {
        let error = pair.fail(&pair.a, id, ErrorKind::TimedOut);
        assert!(
            !error.outcome_is_unknown() && error.to_string().contains("nobody"),
            "{error}"
        );
    }
    assert_eq!(absent.transport(), None);
}
