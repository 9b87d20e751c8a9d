//! Our side: a rail, called through the same dynamic interface as a polling core calls it.

use std::hint::black_box;
use std::os::fd::AsRawFd;

use corelane_config::{Config, Transport};
use corelane_drivers::protocol::{Ends, NicAddress, Rail, Span, Work};
use corelane_drivers::transport::{Direction, Piece};
use corelane_drivers::{rc::Nics, rdma};

use crate::{BURST, BURSTS};

pub fn run() {
    let (nics, ports) = (Nics::new(&Config::default()), rdma::ports().unwrap());
    let prepare = |core| nics.prepare(core, Transport::RcMlx5, &[&ports[0]]).unwrap();
    let [(near, at_near), (far, at_far)] = [0, 1].map(prepare);
    let (_, rails) = near.connect(&at_far).unwrap();
    let (_, far_rails) = far.connect(&at_near).unwrap();
    let [(mut near, at_near), (mut far, at_far)] =
        [&rails[0], &far_rails[0]].map(|plan| plan.source.create().unwrap());
    near.connect(at_far).and(far.connect(at_near)).unwrap();

    let mut bytes = [0; 2 * 8 * BURST];
    let memory = Span::of_mut(&mut bytes);
    // SAFETY: the keys are dropped before the bytes.
    let keys = unsafe { rails[0].nic.register(memory) }.unwrap();
    let address = memory.start as u64;
    let [local, remote] = [keys.lkey(), keys.rkey()].map(|key| NicAddress { address, key });
    let ends = Ends { local, remote };
    let burst: [Piece; BURST] = std::array::from_fn(|at| Piece {
        local: 8 * at as u64,
        remote: 8 * (BURST + at) as u64,
        len: 8,
    });

    let (rail, queue) = (&mut *near, rails[0].source.queue());
    let words = memory.start.cast::<[[u64; BURST]; 2]>();
    for round in 1..=BURSTS {
        let sent = std::array::from_fn(|at| (round * BURST + at) as u64);
        // SAFETY: the array lies in `bytes`, and the NIC is idle.
        unsafe { words.write_unaligned([sent, [0; BURST]]) };
        queue.arm();
        measured_post(black_box(rail), ends, black_box(&burst));
        let mut woken = libc::pollfd {
            fd: queue.descriptor().as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: the array has one entry.
        assert_eq!(unsafe { libc::poll(&mut woken, 1, 60_000) }, 1);
        assert_eq!(measured_complete(black_box(rail)) as usize, BURST);
        // SAFETY: as above.
        assert_eq!(unsafe { words.read_unaligned() }, [sent; 2]);
    }
}

#[inline(never)]
fn measured_post(rail: &mut dyn Rail, ends: Ends, burst: &[Piece]) {
    assert!(rail.room() >= burst.len());
    // SAFETY: there is room, and the memory stays registered until the burst has completed.
    unsafe { rail.post(Work::Copy(Direction::Write, ends, burst)) };
    rail.ring().unwrap();
}

#[inline(never)]
fn measured_complete(rail: &mut dyn Rail) -> u32 {
    rail.poll().unwrap().finished
}
