//! Wire frames: any bytes on a path's two wires, while it has work of every kind in flight. All of
//! that work must complete once, and a region that may only be read must not change.

use corelane_drivers::transport::{Atomic, Fault, Rights, Work};

use crate::pair::{KIB, Link, PATH, Pair, atomic, notifying, pattern, read, write};
use crate::{take, take_number};

const LEN: usize = 5 * KIB;

/// Starts work from `a` to `b`, lets `meddle` act, and checks how it all ends.
fn under_way(link: Link, meddle: impl FnOnce(&mut Pair)) {
    let mut pair = Pair::new(link);
    // Staged, so that no made-up lease reaches a NIC, which would rightly refuse it.
    let local = pair.a.region_with(&pattern(1, LEN), true, |_| ());
    let [open, sealed] = [0, 1].map(|_| pair.b.region(&[0; LEN]));
    let entry = pair.b.clients.regions.get_mut(&sealed.id());
    entry.expect("it was just registered").1 = Rights::READ;
    pair.send(1, b"packet");
    let work = [
        notifying(write(&local, &open, 8), 1),
        write(&local, &open, LEN),
        read(&local, &sealed, 8),
        read(&local, &sealed, LEN),
        atomic(&open, 0, Atomic::FetchAdd(1)),
        Work::Flush,
    ];
    let tokens = work.map(|work| pair.start(work));
    while pair.a.turn() {}
    meddle(&mut pair);
    pair.a.network().close(PATH, Fault::PeerLost);
    pair.run_until(|pair| tokens.iter().all(|&token| pair.is_complete(token)));
    assert!(sealed.contents() == [0; LEN], "a write without the right");
}

fn link(choice: u64) -> Link {
    [Link::Pipes(64 * KIB), Link::Rails][choice as usize % 2]
}

/// What two correct ends say to each other.
pub fn seeds() -> Vec<Vec<u8>> {
    let record = |choice: u8| {
        let mut seed = vec![choice];
        under_way(link(choice.into()), |pair| {
            for side in [1, 0, 1, 0] {
                for wire in 0..2 {
                    let bytes = pair.pipes[wire].towards(side).clone();
                    seed.push((side * 2 + wire) as u8);
                    seed.extend((bytes.len() as u16).to_le_bytes());
                    seed.extend(bytes);
                }
                while pair.end(side).turn() {}
            }
        });
        seed
    };
    vec![record(0), record(1)]
}

/// The input is a choice of link, then chunks: a byte for the side and wire, a length, the bytes.
pub fn check(mut input: &[u8]) {
    under_way(link(take_number(&mut input, 1)), |pair| {
        while !input.is_empty() {
            let (to, len) = (
                take_number(&mut input, 1) as usize,
                take_number(&mut input, 2),
            );
            // What the real end said is lost, and the input speaks in its place.
            for pipe in &pair.pipes {
                (0..2).for_each(|side| pipe.towards(side).clear());
            }
            let side = to / 2 % 2;
            pair.pipes[to % 2]
                .towards(side)
                .extend(take(&mut input, len as usize));
            pair.end(side).network();
            while pair.end(side).turn() {}
        }
    });
}
