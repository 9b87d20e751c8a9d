//! The ring against a plain queue, under random use and under real threads, with its counters
//! started just short of each width at which one could wrap.

#[allow(dead_code)]
#[path = "../src/ring.rs"]
mod ring;

use std::collections::VecDeque;
use std::sync::atomic as sync;
use std::thread;
use std::time::{Duration, Instant};

use corelane_abi::view;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ring::{Class, Consumer, Cursors, Label, Producer, Record, Ring, Unit, units_for};

const STARTS: [u64; 6] = [1 << 16, 1 << 24, 1 << 27, 1 << 31, 1 << 32, 1 << 63];

fn with_ring<T>(units: u64, start: u64, body: impl FnOnce(Producer, Consumer) -> T) -> T {
    let units: Vec<_> = (0..units).map(|_| Unit::default()).collect();
    let cursors = Cursors::default();
    // SAFETY: the ends are used only within `body`.
    let (producer, consumer) = unsafe { Ring::new(&units, &cursors) }.ends_at(start);
    body(producer, consumer)
}

fn label(number: u64) -> Label {
    Label {
        kind: (number % 31 + 1) as u8,
        route: !number as u32,
        word: number,
    }
}

/// Words that would pass for headers of the lap `lap`.
fn decoy(lap: u64, number: u64, len: usize) -> Vec<u8> {
    let word = (0x900 | lap & 0xff) << 52 | 1 << 47 | number & 0xffff_ffff;
    let mut bytes = word.to_ne_bytes().repeat(len.div_ceil(8));
    bytes.truncate(len);
    bytes
}

fn pop(consumer: &mut Consumer) -> Option<(Label, Vec<u8>)> {
    let mut found = None;
    while found.is_none() && consumer.is_ready() {
        let record = consumer.peek().expect("a sound header");
        found = record.map(|record| (record.label, record.payload.to_vec()));
    }
    found.inspect(|_| consumer.advance())
}

#[derive(Clone, Debug)]
enum Step {
    Push(Class, usize),
    Burst(Vec<usize>),
    Abandon(usize),
    Pop(usize),
    Hold(bool),
}

fn step() -> impl Strategy<Value = Step> {
    let len = || prop_oneof![0..50usize, 0..240usize];
    prop_oneof![
        4 => len().prop_map(|len| Step::Push(Class::Message, len)),
        2 => len().prop_map(|len| Step::Push(Class::Control, len)),
        1 => prop::collection::vec(0..48usize, 1..4).prop_map(Step::Burst),
        1 => len().prop_map(Step::Abandon),
        3 => (1..8usize).prop_map(Step::Pop),
        1 => prop::bool::weighted(0.2).prop_map(Step::Hold),
    ]
}

fn follow(steps: &[Step], units: u64, start: u64) {
    with_ring(units, start, |producer, mut consumer| {
        let (mut queue, mut number, mut written) = (VecDeque::new(), 0, start);
        // The units of messages accepted since the consumer began to hold them back.
        let mut held = None;
        for step in steps {
            let mut next = |len| {
                number += 1;
                (
                    label(number),
                    decoy(written / units + 1 + number % 2, number, len),
                )
            };
            let pushed = match *step {
                Step::Push(class, len) => {
                    let (label, bytes) = next(len);
                    let is_pushed = producer.push::<false>(class, label, (&bytes).into());
                    is_pushed.then_some((class, vec![(label, bytes)]))
                }
                Step::Burst(ref lens) => {
                    let burst: Vec<_> = lens.iter().map(|&len| next(len)).collect();
                    let total = lens.iter().map(|&len| units_for(len)).sum();
                    let records = burst.iter().map(|(label, bytes)| Record {
                        label: *label,
                        payload: bytes.into(),
                    });
                    let is_pushed = producer.push_all::<true>(total, records);
                    is_pushed.then_some((Class::Message, burst))
                }
                Step::Abandon(len) => {
                    if let Some(slot) = producer.reserve::<true>(Class::Control, len) {
                        slot.payload().write(0, &next(len).1);
                    }
                    None
                }
                Step::Pop(count) => {
                    (0..count).for_each(|_| assert_eq!(pop(&mut consumer), queue.pop_front()));
                    consumer.release();
                    None
                }
                Step::Hold(holding) => {
                    consumer.hold(holding);
                    held = holding.then_some(held.unwrap_or(0));
                    None
                }
            };
            if let Some((class, records)) = pushed {
                let total: u64 = records.iter().map(|it| units_for(it.1.len())).sum();
                written += total;
                held = held.map(|held| held + total * u64::from(class == Class::Message));
                assert!(
                    held.unwrap_or(0) <= units - units / 8,
                    "a hold did not hold"
                );
                queue.extend(records);
            }
        }
        while let Some(record) = queue.pop_front() {
            assert_eq!(pop(&mut consumer), Some(record));
        }
        assert_eq!(pop(&mut consumer), None);
        consumer.hold(false);
        let has_room = producer.reserve::<false>(Class::Message, 200).is_some();
        assert!(has_room, "an empty ring has lost its room");
    });
}

proptest! {
    // `PROPTEST_RNG_SEED` and `PROPTEST_CASES` choose other and more cases.
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_ring_is_a_queue(
        steps in prop::collection::vec(step(), 0..300),
        units in prop::sample::select(&[32u64, 64, 128]),
        wrap in prop::sample::select(&STARTS),
        short in 0..200u64,
    ) {
        follow(&steps, units, wrap - short);
    }
}

#[test]
fn messages_leave_room_for_control_records() {
    with_ring(64, 0, |producer, _| {
        let fill = |class| {
            (0..)
                .take_while(|_| producer.push::<false>(class, label(0), (&[]).into()))
                .count()
        };
        assert_eq!((fill(Class::Message), fill(Class::Control)), (56, 8));
    });
}

#[test]
fn threads_keep_their_own_order_through_every_stamp() {
    const EACH: u64 = 4000;
    const UNITS: u64 = 128;
    let record = |thread: u64, count: u64| {
        let number = thread << 32 | count;
        (
            label(number),
            decoy(count / 10, number, count as usize % 250),
        )
    };
    with_ring(UNITS, (1 << 32) - 100 * UNITS, |producer, mut consumer| {
        thread::scope(|scope| {
            let producer = &producer;
            let writers = [0, 1, 2].map(|thread| {
                scope.spawn(move || {
                    for (label, bytes) in (0..EACH).map(|count| record(thread, count)) {
                        let began = Instant::now();
                        while !producer.push::<true>(Class::Message, label, (&bytes).into()) {
                            assert!(began.elapsed().as_secs() < 60, "the ring stays full");
                            thread::park_timeout(Duration::from_micros(20));
                        }
                    }
                })
            });
            let mut counts = [0; 3];
            while !writers.iter().all(|it| it.is_finished()) || consumer.is_ready() {
                match pop(&mut consumer) {
                    Some(found) => {
                        let thread = found.0.word >> 32;
                        assert_eq!(found, record(thread, counts[thread as usize]));
                        counts[thread as usize] += 1;
                    }
                    None => thread::park_timeout(Duration::from_micros(20)),
                }
                consumer.release();
            }
            assert_eq!(counts, [EACH; 3]);
        });
    });
}
