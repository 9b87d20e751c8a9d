//! Checked traffic between the clients of two engines, which runs while a test disturbs the network.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, ScopedJoinHandle};

use corelane::{Client, Filter, Op, Options, Piece};
use corelane_tests::daemon::Daemon;
use corelane_tests::process::Signal;
use corelane_tests::waiting::{PATIENCE, SetOnDrop, eventually};

const MESSAGES: u64 = 8;
const MESSAGE: u64 = 1;
const NOTIFICATION: u64 = 2;

/// The traffic, as the test sees it.
pub struct Load<'a> {
    rounds: &'a AtomicU64,
    thread: ScopedJoinHandle<'a, ()>,
}

impl Load<'_> {
    /// Waits until `holds`, and then for a whole round of traffic.
    #[track_caller]
    pub fn carries_on_once(&self, what: &str, holds: impl Fn() -> bool) {
        let wait = |what, holds: &dyn Fn() -> bool| {
            eventually(what, || {
                assert!(!self.thread.is_finished(), "the traffic has failed");
                holds().then_some(())
            });
        };
        wait(what, &holds);
        let goal = self.rounds.load(SeqCst) + 2;
        wait("traffic", &|| self.rounds.load(SeqCst) >= goal);
    }
}

/// After a failure the traffic may be stuck in the engines, and only their end frees it.
struct KillOnFailure<'a>(&'a [Daemon; 2]);

impl Drop for KillOnFailure<'_> {
    fn drop(&mut self) {
        for engine in self.0.iter().filter(|_| thread::panicking()) {
            engine.process.signal(Signal::KILL);
        }
    }
}

/// Runs `body` while rounds of traffic follow each other. A round has a write of `len` bytes with a
/// notification, a read as long, messages and an atomic, and none of them may fail.
pub fn under_load(engines: &[Daemon; 2], len: usize, body: impl FnOnce(&Load<'_>)) {
    with_traffic(engines.each_ref().map(|it| it.options()), len, |load| {
        let _killer = KillOnFailure(engines);
        body(load);
    });
}

/// As [`under_load`], for engines that come and go.
pub fn with_traffic(options: [Options; 2], len: usize, body: impl FnOnce(&Load<'_>)) {
    let (rounds, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let thread = scope.spawn(|| {
            let clients = options.each_ref().map(|it| it.attach().unwrap());
            run(&clients, len, &rounds, &is_over);
        });
        let _over = SetOnDrop(&is_over);
        let load = Load {
            rounds: &rounds,
            thread,
        };
        load.carries_on_once("the start", || true);
        body(&load);
    });
}

fn run([near, far]: &[Client; 2], len: usize, rounds: &AtomicU64, is_over: &AtomicBool) {
    let peer = near.peer(&far.address()).unwrap();
    let [source, copy] = [(); 2].map(|()| near.alloc(len).unwrap());
    let [target, original, word] = [len, len, 8].map(|len| far.alloc(len).unwrap());
    let [target_key, original_key, word_key] = [&target, &original, &word].map(|it| it.key());
    let whole = Piece {
        local: 0,
        remote: 0,
        len: len as u64,
    };
    let noise: Vec<u8> = (0..len as u64 + 251)
        .map(|at| (at.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8 | 1)
        .collect();
    let blank = vec![0; len];
    while !is_over.load(SeqCst) {
        let round = rounds.load(SeqCst);
        let bytes = &noise[round as usize % 251..][..len];
        source.bytes().write(0, bytes);
        original.bytes().write(0, bytes);
        let numbers: Vec<_> = (0..MESSAGES)
            .map(|index| (round * MESSAGES + index).to_le_bytes())
            .collect();
        let write = Op::write(&peer, &source, &target_key, whole).notify(NOTIFICATION, &numbers[0]);
        let read = Op::read(&peer, &copy, &original_key, whole);
        let sends = numbers
            .iter()
            .map(|number| Op::send(&peer, MESSAGE, number));
        for op in [write, read].into_iter().chain(sends) {
            near.post(op).unwrap();
        }
        let added = near.run(Op::fetch_add(&peer, &word_key, 0, 1)).unwrap();
        assert_eq!(added.value, round, "an atomic was lost or repeated");
        for _ in 0..MESSAGES + 2 {
            near.wait(PATIENCE).expect("a completion").result.unwrap();
        }
        for number in &numbers {
            assert_eq!(far.recv(Filter::tag(MESSAGE)).unwrap().data, number);
        }
        assert_eq!(
            far.recv(Filter::tag(NOTIFICATION)).unwrap().data,
            numbers[0]
        );

        // Blanked at once, so that a byte which comes a second time shows.
        for region in [&target, &copy] {
            assert!(region.bytes().view().to_vec() == bytes, "wrong bytes");
            region.bytes().write(0, &blank);
        }
        near.run(Op::flush(&peer)).unwrap();
        for region in [&target, &copy] {
            assert!(region.bytes().view().to_vec() == blank, "bytes came twice");
        }
        rounds.fetch_add(1, SeqCst);
    }
}
