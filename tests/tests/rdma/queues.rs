//! Every verb, counter wrap and error, on each back end and between the two.

use std::time::Duration;

use corelane_drivers::rdma::{
    Backend, CompletionQueue, Event, Fault, Local, Mlx5, Payload, QueuePair, Remote, Request,
    Signal, Verbs,
};
use corelane_tests::model::Host;

use crate::end::{End, MEMORY, connected, connected_on, readable, sleep_on};
use crate::{Devices, MODELLED, breaking_rules, on_two_nics, pattern};

/// Makes a test of each function for each pairing of a requester and a responder.
macro_rules! for_each_pairing {
    ($($test:ident $(breaking $rules:literal)?),+) => { $(mod $test {
        use super::*;
        const RULES: usize = 0 $(+ $rules)?;
        #[test] fn mlx5_to_mlx5() { on_model(RULES, super::$test::<Mlx5, Mlx5>) }
        #[test] fn mlx5_to_verbs() { on_model(RULES, super::$test::<Mlx5, Verbs>) }
        #[test] fn verbs_to_mlx5() { on_model(RULES, super::$test::<Verbs, Mlx5>) }
        #[test] fn verbs_to_verbs() { on_model(RULES, super::$test::<Verbs, Verbs>) }
    })+ };
}

fn on_model(rules: usize, test: fn(Devices<'_>, Option<&Host>)) {
    breaking_rules(rules, |host| test(MODELLED, Some(host)));
}

for_each_pairing!(
    sends_and_writes_carry_their_bytes,
    reads_and_atomics_fetch_the_right_values,
    counters_pass_the_16_bit_wrap,
    a_failed_request_is_typed_and_flushes_the_rest breaking 4,
    a_send_longer_than_its_receive_fails_both_ends breaking 1,
    an_armed_queue_wakes_once_for_each_arming
);

const IMMEDIATE: u32 = 0x0102_0304;

pub fn sends_and_writes_carry_their_bytes<A: Backend, B: Backend>(
    on: Devices<'_>,
    _: Option<&Host>,
) {
    let (mut a, mut b) = connected_on::<A, B>(on);
    let inline = (0..=a.pair.max_inline()).map(|len| (len, true));
    let registered = [0, 1, 32, 33, 1023, 1024, 1025, 65_537].map(|len| (len, false));
    for (round, (len, inline)) in inline.chain(registered).enumerate() {
        let immediate = (round % 2 == 0).then_some(IMMEDIATE + round as u32);
        for write in [false, true] {
            let mut bytes = pattern(2 * round + usize::from(write), len);
            let payload = if inline {
                Payload::Inline(&bytes)
            } else {
                Payload::Registered(a.store(5, &bytes))
            };
            b.store(3, &vec![0xee; len + 1]);
            if !write {
                b.expect(3, len);
                a.run(Request::Send { payload, immediate });
                assert_eq!(
                    b.next(),
                    Event::Received {
                        len: len as u32,
                        immediate
                    }
                );
            } else if let Some(value) = immediate {
                b.expect(0, 0);
                a.run(Request::Write {
                    payload,
                    to: b.remote(3),
                    immediate,
                });
                assert_eq!(
                    b.next(),
                    Event::Written {
                        len: len as u32,
                        immediate: value
                    }
                );
            } else {
                a.run(Request::Write {
                    payload,
                    to: b.remote(3),
                    immediate,
                });
            }
            bytes.push(0xee);
            assert!(
                b.load(3, len + 1) == bytes,
                "{len} bytes, inline {inline}, write {write}"
            );
        }
    }
}

pub fn reads_and_atomics_fetch_the_right_values<A: Backend, B: Backend>(
    on: Devices<'_>,
    _: Option<&Host>,
) {
    let (mut a, b) = connected_on::<A, B>(on);
    for len in [0, 1, 8, 64, 65, 1025, 100_000] {
        b.store(9, &pattern(len, len));
        a.run(Request::Read {
            into: a.local(1, len),
            from: b.remote(9),
        });
        assert!(a.load(1, len) == pattern(len, len), "{len} bytes");
    }
    let (start, add, new) = (
        0x0102_0304_0506_07ff_u64,
        0x1000_0000_0000_0001,
        0xa1a2_a3a4_a5a6_a7a8,
    );
    let (old, at) = (a.local(0, 8), b.remote(8));
    b.store(8, &start.to_ne_bytes());
    a.run(Request::FetchAdd { old, at, add });
    assert_eq!((a.word(0), b.word(8)), (start, start + add));
    a.run(Request::CompareSwap {
        old,
        at,
        expected: start,
        new,
    });
    assert_eq!((a.word(0), b.word(8)), (start + add, start + add));
    a.run(Request::CompareSwap {
        old,
        at,
        expected: start + add,
        new,
    });
    assert_eq!((a.word(0), b.word(8)), (start + add, new));
}

/// The send, receive and completion counters all pass 65,536, with requests of one to four blocks
/// that meet the ring's end at every offset, and completions only where the queue asks for them.
pub fn counters_pass_the_16_bit_wrap<A: Backend, B: Backend>(
    on: Devices<'_>,
    model: Option<&Host>,
) {
    const SLOT: usize = 256;
    let (mut a, mut b) = connected_on::<A, B>(on);
    let len = |message: usize| {
        if message.is_multiple_of(3) {
            message % 189
        } else {
            message % 41
        }
    };
    (0..64).for_each(|slot| b.expect(slot * SLOT, SLOT));
    let mut sent = 0;
    for received in 0..72_000 {
        if sent == received {
            while a.pair.inline_room() < 8 {
                assert!(matches!(a.next(), Event::Done(_)));
            }
            while sent - received < 64 && a.pair.inline_room() > 0 {
                a.post(Request::Send {
                    payload: Payload::Inline(&pattern(sent, len(sent))),
                    immediate: Some(sent as u32),
                });
                sent += 1;
                if sent % 29 < 2 {
                    a.pair.ring(Signal::Lazily).unwrap();
                }
            }
            a.pair.ring(Signal::Lazily).unwrap();
        }
        assert_eq!(
            b.next(),
            Event::Received {
                len: len(received) as u32,
                immediate: Some(received as u32)
            }
        );
        assert_eq!(
            b.load(received % 64 * SLOT, len(received)),
            pattern(received, len(received))
        );
        b.expect(received % 64 * SLOT, SLOT);
    }
    let Some(host) = model else { return };
    let counters = host.nic(0).counters();
    assert!(
        counters.work_requests > 70_000 && counters.completions < counters.work_requests / 4,
        "{counters:?}"
    );
}

pub fn a_failed_request_is_typed_and_flushes_the_rest<A: Backend, B: Backend>(
    on: Devices<'_>,
    model: Option<&Host>,
) {
    let write = |from: Local, to: Remote| Request::Write {
        payload: Payload::Registered(from),
        to,
        immediate: None,
    };
    let check = |fault: Fault, spoil: &dyn Fn(&End<A>, &End<B>) -> Request<'static>| {
        let (mut a, b) = connected_on::<A, B>(on);
        a.expect(0, 8);
        a.post(write(a.store(64, b"before"), b.remote(0)));
        let bad = a.post(spoil(&a, &b));
        let after = a.post(write(a.store(128, b"after"), b.remote(8)));
        a.pair.ring(Signal::Now).unwrap();
        let mut events = vec![a.next(), a.next(), a.next()];
        events.retain(|&event| event != Event::ReceiveFailed(Fault::Flushed));
        assert_eq!(
            events,
            [
                Event::Failed(bad, fault),
                Event::Failed(after, Fault::Flushed)
            ]
        );
        assert_eq!(b.load(0, 13), b"before\0\0\0\0\0\0\0");
    };
    check(Fault::RemoteAccess, &|a, b| {
        write(
            a.local(0, 8),
            Remote {
                key: !b.remote(0).key,
                ..b.remote(0)
            },
        )
    });
    check(Fault::RemoteAccess, &|a, b| Request::Read {
        into: a.local(0, 8),
        from: b.remote(MEMORY - 7),
    });
    check(Fault::ReceiverNotReady, &|_, _| Request::Send {
        payload: Payload::Inline(b"unasked"),
        immediate: None,
    });
    let Some(host) = model else { return };
    // Soft-RoCE refuses the first of these when it is posted, and calls the second a bad operation.
    check(Fault::InvalidRequest, &|a, b| Request::FetchAdd {
        old: a.local(0, 8),
        at: b.remote(17),
        add: 1,
    });
    check(Fault::LocalProtection, &|a, b| {
        write(
            Local {
                key: !a.local(0, 8).key,
                ..a.local(0, 8)
            },
            b.remote(16),
        )
    });
    let injected = [
        (0x01, Fault::Length),
        (0x02, Fault::LocalOperation),
        (0x10, Fault::BadResponse),
        (0x11, Fault::LocalAccess),
        (0x14, Fault::RemoteOperation),
        (0x15, Fault::Unreachable),
        (0x22, Fault::Aborted),
    ];
    for (syndrome, fault) in injected {
        host.nic(0).fail_request(1, syndrome);
        check(fault, &|a, b| write(a.local(0, 8), b.remote(16)));
    }
}

pub fn a_send_longer_than_its_receive_fails_both_ends<A: Backend, B: Backend>(
    on: Devices<'_>,
    _: Option<&Host>,
) {
    let (mut a, mut b) = connected_on::<A, B>(on);
    b.expect(0, 4);
    let ticket = a.post(Request::Send {
        payload: Payload::Inline(b"12345"),
        immediate: None,
    });
    a.pair.ring(Signal::Lazily).unwrap();
    assert_eq!(a.next(), Event::Failed(ticket, Fault::InvalidRequest));
    assert_eq!(b.next(), Event::ReceiveFailed(Fault::Length));
    assert_eq!(b.load(4, 1), [0]);
}

/// Nine rounds take mlx5's two-bit count of events round twice.
pub fn an_armed_queue_wakes_once_for_each_arming<A: Backend, B: Backend>(
    on: Devices<'_>,
    _: Option<&Host>,
) {
    let (mut a, mut b) = connected_on::<A, B>(on);
    for _ in 0..9 {
        b.expect(0, 0);
        b.completions.arm();
        assert!(
            !readable(&[b.completions.descriptor()], 5),
            "woken with no completion"
        );
        a.run(Request::Send {
            payload: Payload::EMPTY,
            immediate: None,
        });
        sleep_on(&[b.completions.descriptor()]);
        b.completions.acknowledge();
        assert_eq!(
            b.next(),
            Event::Received {
                len: 0,
                immediate: None
            }
        );
    }
}

#[test]
fn a_burst_takes_one_doorbell_and_a_lone_request_goes_by_blueflame() {
    on_two_nics(|host| {
        let (mut a, b) = connected::<Mlx5, Mlx5>();
        let request = Request::Write {
            payload: Payload::Registered(a.local(0, 8)),
            to: b.remote(0),
            immediate: None,
        };
        let last = (0..16).map(|_| a.post(request)).last().unwrap();
        a.pair.ring(Signal::Now).unwrap();
        assert_eq!(a.next(), Event::Done(last));
        let seen = host.nic(0).counters();
        assert_eq!(
            (
                seen.work_requests,
                seen.doorbells,
                seen.blueflames,
                seen.completions
            ),
            (16, 1, 0, 1)
        );
        // The model misses a copy of which only the first word is there when it looks.
        let three_in_a_row = |_| {
            let before = host.nic(0).counters().blueflames;
            (0..3).for_each(|_| a.run(request));
            host.nic(0).counters().blueflames - before == 3
        };
        assert!((0..3).any(three_in_a_row), "{:?}", host.nic(0).counters());
    });
}

#[test]
fn a_dropped_pair_writes_nothing_more() {
    on_two_nics(|host| {
        let (mut a, b) = connected::<Mlx5, Mlx5>();
        b.store(0, b"too late");
        host.nic(0).set_delay(Duration::from_secs(600));
        a.post(Request::Read {
            into: a.local(0, 8),
            from: b.remote(0),
        });
        a.pair.ring(Signal::Now).unwrap();
        a.pair = End::<Mlx5>::new("mlx5_0").pair;
        host.nic(0).set_delay(Duration::ZERO);
        // Later work through the same NICs shows that they have caught up.
        let (mut c, d) = connected::<Mlx5, Mlx5>();
        c.run(Request::Read {
            into: c.local(0, 8),
            from: d.remote(0),
        });
        assert_eq!(a.word(0), 0);
    });
}
