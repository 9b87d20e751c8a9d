//! Our mlx5 driver against a C program on plain libibverbs, each checking the other's bytes.
//!
//! In a round, each end in turn reads the other's memory, adds to and swaps a word there, writes,
//! and sends. A mistake made alike in our encoding and our decoding cannot pass.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use corelane_drivers::rdma::{
    Event, GidEntry, MAX_INLINE, Mlx5, PairEndpoint, Payload, PortAddress, QueuePair, Remote,
    Request, Signal,
};

use crate::end::End;
use crate::{compile, on_two_nics, pattern};

const AREA: usize = 4096;
const RECEIVED: usize = 0;
const WRITTEN: usize = AREA;
const READABLE: usize = 2 * AREA;
const SCRATCH: usize = 3 * AREA;
const WORD: usize = 4 * AREA;
const STEP: u64 = 0x0100_0000_0000_0203;

#[test]
fn our_driver_and_plain_libibverbs_agree_on_every_byte() {
    on_two_nics(|_| {
        let program = compile("foreign_peer.c");
        // The time limit ends a peer that is left waiting by a failure at this end.
        let mut peer = Command::new("timeout")
            .arg("120")
            .arg(&program)
            .arg("mlx5_1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();

        let mut end = End::<Mlx5>::new("mlx5_0");
        end.store(READABLE, &pattern(2000, AREA));
        let (ours, memory) = (end.pair.handle().endpoint(), end.remote(0));
        let input = peer.stdin.as_mut().unwrap();
        writeln!(
            input,
            "{} {} {} {} {}",
            end.address.gid.gid, ours.number, ours.first_packet, memory.address, memory.key
        )
        .unwrap();
        let line = BufReader::new(peer.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        let [gid, number, packet, address, key] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let port = PortAddress {
            gid: GidEntry {
                gid: gid.parse().unwrap(),
                ..end.address.gid
            },
            lid: 0,
            mtu: 1024,
            ..end.address
        };
        end.connect(
            &port,
            &PairEndpoint {
                number: number.parse().unwrap(),
                first_packet: packet.parse().unwrap(),
                reads_in: 1,
            },
        );

        let far = Remote {
            address: address.parse().unwrap(),
            key: key.parse().unwrap(),
        };
        (0..200).for_each(|number| round(&mut end, far, number));
        assert!(peer.wait().unwrap().success());
    });
}

fn round(end: &mut End<Mlx5>, memory: Remote, round: usize) {
    let far = |offset: usize| Remote {
        address: memory.address + offset as u64,
        ..memory
    };
    let len = 1 + round * round % 3001;
    end.run(Request::Read {
        into: end.local(SCRATCH, len),
        from: far(READABLE),
    });
    assert!(end.load(SCRATCH, len) == pattern(1000, len));

    let steps = |count: u64| (2 * round as u64 + count).wrapping_mul(STEP);
    let (old, at) = (end.local(SCRATCH, 8), far(WORD));
    end.run(Request::FetchAdd { old, at, add: STEP });
    assert_eq!(end.word(SCRATCH), steps(0));
    end.run(Request::CompareSwap {
        old,
        at,
        expected: steps(1),
        new: steps(2),
    });
    assert_eq!(end.word(SCRATCH), steps(1));

    let (written, sent) = (pattern(round, len), pattern(round + 1, len));
    let payload = |end: &End<Mlx5>, bytes| {
        if len <= MAX_INLINE {
            Payload::Inline(bytes)
        } else {
            Payload::Registered(end.store(SCRATCH, bytes))
        }
    };
    end.run(Request::Write {
        payload: payload(end, &written),
        to: far(WRITTEN),
        immediate: None,
    });
    end.expect(0, 0);
    end.expect(RECEIVED, AREA);
    let ticket = end.post(Request::Send {
        payload: payload(end, &sent),
        immediate: Some(round as u32),
    });
    end.pair.ring(Signal::Now).unwrap();

    let mut events = vec![end.next(), end.next(), end.next()];
    events.retain(|&event| event != Event::Done(ticket));
    assert_eq!(
        events,
        [
            Event::Written {
                len: len as u32,
                immediate: round as u32
            },
            Event::Received {
                len: len as u32,
                immediate: None
            }
        ]
    );
    assert!(
        end.load(WRITTEN, len) == pattern(round + 2, len)
            && end.load(RECEIVED, len) == pattern(round + 3, len)
    );
    assert_eq!(end.word(WORD), steps(2));
}
