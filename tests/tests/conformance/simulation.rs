//! Seeded runs of random work and faults on three inline engines, checked against their history.
//!
//! `SIMULATION_SEEDS=0..10000` chooses the seeds. A seed fixes the work, the faults and the order of
//! the turns. Connecting and registering happen on other threads, so their timing still varies.

use std::os::fd::{FromRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use corelane_tests::alone::alone;
use corelane_tests::model::{self, Nic};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::net::{AddressFamily, Shutdown, getpeername, shutdown};

use crate::world::{HOMES, World};

const STEPS: usize = 60;
const LENGTHS: [usize; 10] = [0, 1, 8, 8, 47, 200, 4097, 16_384, 16_385, 70_000];

fn run(world: &mut World, seed: u64, break_link: &dyn Fn(usize)) {
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
    let mut below = |limit: usize| random.random_range(0..limit);
    // Besides cancellations, deadlines and a client that pauses, one seed in three has a fault.
    let (fault, fault_at, paused) = (below(60), below(STEPS), below(HOMES.len()));
    for step in 0..STEPS {
        let who = below(HOMES.len());
        let to = (who + 1 + below(HOMES.len() - 1)) % HOMES.len();
        let len = LENGTHS[below(LENGTHS.len())];
        match below(20) {
            0..4 => world.send(who, to, len, below(2) == 0, below(16) == 0),
            4..6 => world.receive(who),
            6..10 => world.copy(who, to, len, below(2) == 0, below(2) == 0),
            10 => world.add(who, to),
            11 => world.flush(who, to),
            12..14 => world.cancel(who, below(2)),
            _ if who == paused && step % 30 < 20 => {}
            _ => drop(world.turn(who)),
        }
        match fault {
            _ if step != fault_at => {}
            0 => world.replace_engine(HOMES[who]),
            1..5 => world.replace_client(who),
            5..13 => world.replace_region(who),
            13..20 => break_link(below(1 << 16)),
            _ => {}
        }
    }
    settle(world, World::unfinished);
    settle(world, |world| {
        (!world.stop_receiving()).then(|| "cancelled receives".into())
    });
    world.audit();
}

fn settle(world: &mut World, mut unfinished: impl FnMut(&mut World) -> Option<String>) {
    let (began, mut idle) = (Instant::now(), 0);
    while let Some(awaited) = unfinished(world) {
        assert!(began.elapsed() < Duration::from_secs(60), "{awaited} hangs");
        let has_moved = (0..HOMES.len()).filter(|&who| world.turn(who)).count() > 0;
        idle = if has_moved { 0 } else { idle + 1 };
        if idle > 4 {
            thread::sleep(Duration::from_micros(50 * idle.min(40)));
        }
    }
}

fn simulate(transport: &'static str, seeds: &str, break_link: &dyn Fn(usize)) {
    let seeds = env::var("SIMULATION_SEEDS").unwrap_or(seeds.into());
    let (first, end) = seeds
        .split_once("..")
        .expect("SIMULATION_SEEDS is FIRST..END");
    let mut world = World::new(transport);
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let outcome = catch_unwind(AssertUnwindSafe(|| run(&mut world, seed, break_link)));
        assert!(outcome.is_ok(), "seed {seed} failed");
    }
    println!(
        "seeds {seeds} passed, with completions {:?}",
        world.outcomes
    );
    assert!(world.outcomes["Ok"] > 0);
}

/// Shuts down one of the connections between this process's engines.
fn cut_a_connection(choice: usize) {
    let numbers = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let numbers = numbers.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut sockets = Vec::new();
    // The standard streams are not the engines'.
    for number in numbers.filter(|&it: &i32| it > 2).collect::<Vec<_>>() {
        // SAFETY: this only makes a new descriptor, or fails if another thread has closed that one.
        let copy = unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0) };
        // SAFETY: the copy is ours.
        let copy = (copy >= 0).then(|| unsafe { OwnedFd::from_raw_fd(copy) });
        let is_tcp = |fd: &OwnedFd| matches!(getpeername(fd), Ok(Some(it)) if it.address_family() == AddressFamily::INET);
        sockets.extend(copy.filter(is_tcp));
    }
    if !sockets.is_empty() {
        let _ = shutdown(&sockets[choice % sockets.len()], Shutdown::Both);
    }
}

#[test]
fn over_tcp() {
    alone(|| simulate("tcp", "0..500", &cut_a_connection));
}

#[test]
fn over_rc_mlx5() {
    /// "Transport retry counter exceeded".
    const SYNDROME: u8 = 0x15;
    model::inside([Nic::default()], |host| {
        alone(|| {
            simulate("rc_mlx5", "0..60", &|choice| {
                host.nic(0).fail_request(choice as u64 % 8, SYNDROME)
            })
        });
        assert_eq!(host.violations(), [""; 0]);
    });
}
