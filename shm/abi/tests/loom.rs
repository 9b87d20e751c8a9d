//! Checks the ring and the sleep and wake-up protocol under every interleaving and every reordering
//! that the memory model allows. The library's own source files are compiled here, on loom's atomics.

#[allow(dead_code)]
#[path = "../src/ring.rs"]
mod ring;
#[allow(dead_code)]
#[path = "../src/wake.rs"]
mod wake;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use corelane_abi::view;
use loom::cell::UnsafeCell;
use loom::thread;
use ring::{Burst, Class, Consumer, Cursors, Label, Producer, Ring, UNIT, Unit, units_for};
use wake::{Barrier, WakeFlag};

thread_local! {
    /// Whether the sleeper's `membarrier` reaches the waker. All of loom's threads share this.
    static HAS_MEMBARRIER: Cell<bool> = const { Cell::new(false) };
}

mod sync {
    use std::sync::atomic::Ordering;

    pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

    /// `membarrier` is defined as making the other threads' compiler fences real ones.
    pub fn compiler_fence(order: Ordering) {
        if super::HAS_MEMBARRIER.get() {
            fence(order);
        }
    }
}

const _: () = assert!(size_of::<Unit>() == UNIT);

/// A ring's memory. loom cannot watch plain copies, so a cell stands for each unit's payload.
struct Memory {
    units: Vec<Unit>,
    cursors: Cursors,
    payloads: Vec<UnsafeCell<u64>>,
    flag: WakeFlag,
}

impl Memory {
    fn new(units: usize) -> Self {
        Self {
            units: (0..units).map(|_| Unit::default()).collect(),
            cursors: Cursors::default(),
            payloads: (0..units).map(|_| UnsafeCell::new(0)).collect(),
            flag: WakeFlag::default(),
        }
    }

    /// The cells of the record whose payload is at `payload`.
    fn cells(&self, payload: view::View<'_>) -> &[UnsafeCell<u64>] {
        let first = (payload.as_ptr().addr() - self.units.as_ptr().addr()) / UNIT;
        &self.payloads[first..][..units_for(payload.len()) as usize]
    }
}

#[derive(Clone)]
struct Writer(Rc<Memory>, Rc<Producer>);
struct Reader(Rc<Memory>, Consumer);

fn open(units: usize, position: u64) -> (Writer, Reader) {
    let memory = Rc::new(Memory::new(units));
    // SAFETY: both ends hold the memory.
    let ring = unsafe { Ring::new(&memory.units, &memory.cursors) };
    let (producer, consumer) = ring.ends_at(position);
    let writer = Writer(Rc::clone(&memory), Rc::new(producer));
    (writer, Reader(memory, consumer))
}

fn label(word: u64) -> Label {
    Label {
        kind: 1,
        route: word as u32,
        word,
    }
}

/// The payload of a record of this many units.
fn payload_len(units: usize) -> usize {
    units * UNIT - 16
}

impl Writer {
    fn try_push<const SHARED: bool>(&self, class: Class, word: u64, units: usize) -> bool {
        let Some(slot) = self.1.reserve::<SHARED>(class, payload_len(units)) else {
            return false;
        };
        for cell in self.0.cells(slot.payload().view()) {
            // SAFETY: loom fails the test if this races.
            cell.with_mut(|payload| unsafe { *payload = word });
        }
        slot.publish(label(word));
        true
    }

    fn push<const SHARED: bool>(&self, word: u64, units: usize) {
        while !self.try_push::<SHARED>(Class::Control, word, units) {
            thread::yield_now();
        }
    }
}

impl Reader {
    fn try_pop(&mut self) -> Option<u64> {
        let record = self.1.peek().expect("a sound header");
        let word = record.map(|record| {
            assert_eq!(record.label, label(record.label.word));
            for cell in self.0.cells(record.payload) {
                // SAFETY: loom fails the test if this races.
                assert_eq!(cell.with(|payload| unsafe { *payload }), record.label.word);
            }
            record.label.word
        });
        if word.is_some() {
            self.1.advance();
        }
        self.1.release();
        word
    }

    fn pop(&mut self) -> u64 {
        loop {
            match self.try_pop() {
                Some(word) => return word,
                None => thread::yield_now(),
            }
        }
    }
}

/// Runs `body` in every order that has at most two preemptions, or `LOOM_MAX_PREEMPTIONS`.
fn model(body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(body);
}

#[test]
fn records_arrive_whole_and_in_order_across_the_wrap() {
    model(|| {
        // The stamp wraps too, and the second record needs padding.
        let (writer, mut reader) = open(4, 255 * 4 + 2);
        let writing = thread::spawn(move || {
            for (word, units) in [(1, 1), (2, 2), (3, 2)] {
                writer.push::<false>(word, units);
            }
        });
        assert_eq!([(); 3].map(|()| reader.pop()), [1, 2, 3]);
        writing.join().unwrap();
    });
}

#[test]
fn racing_producers_lose_nothing_and_reuse_only_released_room() {
    model(|| {
        let (writer, mut reader) = open(2, 0);
        writer.push::<true>(1, 1);
        let racers = [2, 3].map(|word| {
            let writer = writer.clone();
            thread::spawn(move || {
                writer
                    .try_push::<true>(Class::Control, word, 1)
                    .then_some(word)
            })
        });
        assert_eq!(reader.pop(), 1);
        let early = reader.try_pop();
        let pushed: Vec<_> = racers
            .into_iter()
            .filter_map(|it| it.join().unwrap())
            .collect();
        let mut popped: Vec<_> = early
            .into_iter()
            .chain(std::iter::from_fn(|| reader.try_pop()))
            .collect();
        popped.sort_unstable();
        assert!(!pushed.is_empty());
        assert_eq!(popped, pushed);
    });
}

#[test]
fn a_burst_shows_nothing_until_it_ends_and_loses_no_other_record() {
    model(|| {
        let (writer, mut reader) = open(4, 3);
        let other = writer.clone();
        let racing = thread::spawn(move || other.push::<true>(3, 1));
        let bursting = thread::spawn(move || {
            let mut burst = Burst::default();
            for word in [1, 2] {
                let slot = writer.1.reserve::<true>(Class::Control, 0).unwrap();
                let cell = &writer.0.cells(slot.payload().view())[0];
                // SAFETY: loom fails the test if this races.
                cell.with_mut(|payload| unsafe { *payload = word });
                writer.1.publish_in(&mut burst, slot, label(word));
            }
            writer.1.end(&mut burst);
        });
        let mut popped = Vec::new();
        while popped.len() < 3 {
            popped.push(reader.pop());
            if popped.last() == Some(&1) && popped.contains(&3) {
                assert!(reader.1.is_ready(), "the burst came in parts");
            }
        }
        popped.retain(|&word| word != 3);
        assert_eq!(popped, [1, 2]);
        racing.join().unwrap();
        bursting.join().unwrap();
    });
}

#[test]
fn an_abandoned_slot_is_skipped() {
    model(|| {
        let (writer, mut reader) = open(4, 0);
        let other = writer.clone();
        let abandoning = thread::spawn(move || drop(other.1.reserve::<true>(Class::Message, 0)));
        let writing = thread::spawn(move || writer.push::<true>(1, 1));
        assert_eq!(reader.pop(), 1);
        abandoning.join().unwrap();
        writing.join().unwrap();
        assert_eq!(reader.try_pop(), None);
    });
}

#[test]
fn old_payload_never_passes_for_a_header() {
    model(|| {
        let (writer, mut reader) = open(2, 0);
        let writing = thread::spawn(move || {
            let slot = writer
                .1
                .reserve::<false>(Class::Control, payload_len(2))
                .unwrap();
            let second_unit = slot.payload().as_ptr().wrapping_add(16);
            // SAFETY: a unit starts with its header.
            let header = unsafe { &*second_unit.cast::<sync::AtomicU64>() };
            header.store(0x901 << 52 | 1 << 47 | 99, Relaxed);
            slot.publish(label(0));
            writer.push::<false>(1, 1);
            writer.push::<false>(2, 1);
        });
        assert_eq!([(); 3].map(|()| reader.pop()), [0, 1, 2]);
        writing.join().unwrap();
    });
}

/// Runs `body` with each pairing of the sleeper's and the waker's barriers.
fn with_each_barrier(body: fn(Barrier, Barrier)) {
    let barriers = [Barrier::Fence, Barrier::Asymmetric];
    for (sleeper, waker) in barriers
        .into_iter()
        .flat_map(|it| barriers.map(|other| (it, other)))
    {
        HAS_MEMBARRIER.set([sleeper, waker] == [Barrier::Asymmetric; 2]);
        model(move || body(sleeper, waker));
    }
}

fn armed_flag(sleeper: Barrier) -> Rc<WakeFlag> {
    let flag = Rc::new(WakeFlag::default());
    flag.declare(sleeper);
    flag.arm();
    flag
}

#[test]
fn a_consumer_that_sleeps_is_woken() {
    with_each_barrier(|sleeper, waker| {
        let (writer, reader) = open(4, 0);
        let waking = thread::spawn(move || {
            writer.push::<true>(1, 1);
            writer.0.flag.must_wake(waker)
        });
        // A peer may write before this end has even opened the ring.
        reader.0.flag.declare(sleeper);
        reader.0.flag.arm();
        sleeper.before_sleep();
        let sleeps = !reader.1.is_ready();
        assert!(waking.join().unwrap() || !sleeps, "a wake-up was lost");
    });
}

#[test]
fn a_consumer_on_its_futex_is_woken_there() {
    with_each_barrier(|sleeper, waker| {
        let flag = armed_flag(sleeper);
        flag.enter_futex();
        let waking = thread::spawn(move || flag.must_wake(waker) && flag.is_on_futex());
        assert!(waking.join().unwrap(), "a wake-up was lost");
    });
}

#[test]
fn a_consumer_that_moves_from_its_futex_to_its_socket_is_woken_on_one_of_them() {
    with_each_barrier(|sleeper, waker| {
        let flag = armed_flag(sleeper);
        let same = Rc::clone(&flag);
        let waking = thread::spawn(move || (same.must_wake(waker), same.is_on_futex()));
        flag.enter_futex();
        let sleeps_on_socket = flag.leave_futex();
        let (wakes, by_futex) = waking.join().unwrap();
        assert!(
            wakes && !(by_futex && sleeps_on_socket),
            "a wake-up was lost"
        );
    });
}

#[test]
fn one_of_two_producers_does_the_waking() {
    with_each_barrier(|sleeper, waker| {
        let flag = armed_flag(sleeper);
        let same = Rc::clone(&flag);
        let other = thread::spawn(move || same.must_wake(waker));
        assert_ne!(flag.must_wake(waker), other.join().unwrap());
    });
}

#[test]
fn a_consumer_that_sleeps_again_is_woken_again() {
    with_each_barrier(|sleeper, waker| {
        let (writer, mut reader) = open(4, 0);
        reader.0.flag.declare(sleeper);
        let socket = Rc::new(loom::sync::Notify::new());
        let other_end = Rc::clone(&socket);
        let writing = thread::spawn(move || {
            for word in [1, 2] {
                writer.push::<false>(word, 1);
                if writer.0.flag.must_wake(waker) {
                    other_end.notify();
                }
            }
        });
        // loom reports a deadlock if a wait never ends.
        for word in [1, 2] {
            while !reader.1.is_ready() {
                reader.0.flag.arm();
                sleeper.before_sleep();
                if !reader.1.is_ready() {
                    socket.wait();
                }
                reader.0.flag.disarm();
            }
            assert_eq!(reader.try_pop(), Some(word));
        }
        writing.join().unwrap();
    });
}

#[test]
fn a_producer_that_sleeps_for_room_is_woken() {
    with_each_barrier(|sleeper, waker| {
        let (writer, mut reader) = open(2, 0);
        writer.0.flag.declare(sleeper);
        writer.push::<false>(1, 2);
        let reading = thread::spawn(move || {
            assert_eq!(reader.pop(), 1);
            reader.0.flag.must_wake(waker)
        });
        writer.0.flag.arm();
        sleeper.before_sleep();
        let sleeps = !writer.try_push::<false>(Class::Message, 2, 1);
        assert!(reading.join().unwrap() || !sleeps, "a wake-up was lost");
    });
}
