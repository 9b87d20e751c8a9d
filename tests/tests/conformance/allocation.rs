//! In steady state neither a client's calls nor a turn of the poll loop allocates. The engines are
//! inline, so both happen on the one thread whose allocations are counted.

use std::time::{Duration, Instant};

use corelane::{Client, Filter, Multi, Op, Options, Piece, Single, ThreadMode};
use corelane_engine::Engine;
use corelane_tests::allocations::{self, Counting};
use corelane_tests::alone::alone;
use corelane_tests::model::{self, Nic};

use crate::engines::{config, remote};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Rounds that must pass without an allocation; enough to wrap every ring and window.
const QUIET_ROUNDS: u32 = 100;

fn steady<M: ThreadMode>(near: &Engine, far: &Engine, options: &Options) {
    let options = options.clone().timeout(Duration::MAX);
    let (a, b): (Client<M>, Client<M>) = (
        near.attach(&options).unwrap(),
        far.attach(&options).unwrap(),
    );
    let peer = a.peer(&b.address()).unwrap();
    let (local, target) = (a.alloc(1 << 17).unwrap(), b.alloc(1 << 17).unwrap());
    let (key, bytes) = (target.key(), [7; 8000]);
    let piece = |at, len| Piece {
        local: at,
        remote: at,
        len,
    };
    let pages = [piece(4096, 4096), piece(16_384, 70_000)];
    let round = || {
        let sent = [
            Op::send(&peer, 1, &bytes),
            Op::send_buffer(&peer, 1, local.slice(0, 20_000)),
            Op::write(&peer, &local, &key, piece(8, 8)),
            Op::write_pages(&peer, &local, &key, &pages).notify(2, b"done"),
            Op::read_pages(&peer, &local, &key, &pages),
            Op::fetch_add(&peer, &key, 0, 1),
            Op::flush(&peer),
            Op::nop(),
        ];
        let received =
            [1, 1, 2].map(|tag| Op::recv(Filter::tag(tag), target.slice(100_000, 20_000)));
        let mut left = received.map(|op| b.post(op).unwrap()).len()
            + sent.map(|op| a.post(op).unwrap()).len()
            + 2;
        let (began, mut is_sent) = (Instant::now(), false);
        while left > 0 {
            assert!(began.elapsed() < Duration::from_secs(60));
            if !is_sent && a.try_send(&peer, 3, b"in place").is_ok() {
                (is_sent, left) = (true, left - 1);
            }
            left -= b.try_recv(Filter::tag(3), |_| ()).unwrap().iter().count();
            let completed = [a.poll(), b.poll()].into_iter().flatten();
            match completed.map(|it| it.result.unwrap()).count() {
                0 => std::thread::sleep(Duration::from_micros(20)),
                count => left -= count,
            }
        }
    };
    // Queues grow to their largest in the first rounds, at moments that depend on timing.
    let mut quiet = 0;
    for _ in 0..10 * QUIET_ROUNDS {
        let before = allocations::count();
        round();
        quiet = if allocations::count() == before {
            quiet + 1
        } else {
            0
        };
        if quiet == QUIET_ROUNDS {
            return;
        }
    }
    panic!("allocations never stop over {:?}", peer.transport());
}

fn steady_across(transport: &str) {
    let [near, far] = [(); 2].map(|()| Engine::inline(&config(&remote(transport))).unwrap());
    steady::<Single>(&near, &far, &Options::new());
}

#[test]
fn none_on_one_host() {
    alone(|| {
        let engine = Engine::inline(&config(&[])).unwrap();
        for options in [true, false].map(|direct| Options::new().direct(direct)) {
            steady::<Single>(&engine, &engine, &options);
            steady::<Multi>(&engine, &engine, &options);
        }
    });
}

#[test]
fn none_over_tcp() {
    alone(|| steady_across("tcp"));
}

#[test]
fn none_over_rc_mlx5() {
    model::inside([Nic::default()], |_| steady_across("rc_mlx5"));
}
