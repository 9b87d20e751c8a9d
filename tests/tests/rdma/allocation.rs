//! Wires and rails allocate nothing once they are connected.

use std::time::{Duration, Instant};

use corelane_drivers::protocol::{Mark, Span, Work};
use corelane_tests::allocations::{self, Counting};

use crate::links::{PAIRINGS, open, path};
use crate::on_two_nics;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn traffic_allocates_nothing() {
    on_two_nics(|_| {
        for transports in PAIRINGS {
            let [(mut a, a_rails), (mut b, b_rails)] = path(transports);
            let [mut near, mut far] = open([&a_rails[0], &b_rails[0]]);
            let (mut bytes, deadline) = ([0; 3000], Instant::now() + Duration::from_secs(120));
            let before = allocations::count();
            for round in 0..200 {
                let len = [8, 3000][round % 2];
                let (mut sent, mut got, mut finished, mut marks) = (0, 0, 0, 0);
                // SAFETY: the rail is idle, and a mark names no memory.
                unsafe { near.post(Work::Mark(Mark::Fence)) };
                near.ring().unwrap();
                while (got, finished, marks) != (len, 1, 1) {
                    // SAFETY: the spans lie in `bytes`.
                    unsafe {
                        a.small.receive(&[]).unwrap();
                        sent += a.small.transmit(&[Span::of(&bytes[sent..len])]).unwrap();
                        got += b.small.receive(&[Span::of_mut(&mut bytes)]).unwrap();
                    }
                    finished += near.poll().unwrap().finished;
                    marks += far.poll().unwrap().marks;
                    assert!(Instant::now() < deadline);
                    std::thread::sleep(Duration::from_micros(50));
                }
            }
            assert_eq!(allocations::count(), before);
        }
    });
}
