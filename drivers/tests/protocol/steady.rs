//! What a busy path and an idle one cost.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use corelane_drivers::protocol::Rest;
use corelane_drivers::transport::*;

use crate::pair::*;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    static HELD: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HELD.set(HELD.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// A core that allocates nothing itself, and starts each transfer again.
struct Recycler {
    region: Arc<Region>,
    idle: Vec<Transfer>,
}

impl Host for Recycler {
    fn complete_short(&mut self, _: &[Token], _: Result<(), Failure>) {
        unreachable!("no short copy is started");
    }

    fn deliver(&mut self, _: Packet<'_>) {}

    fn region(&mut self, _: RouteId, _: RegionId) -> Result<(&Arc<Region>, Rights), Fault> {
        Ok((&self.region, Rights::ALL))
    }

    fn complete(&mut self, transfer: Transfer, outcome: Outcome) {
        outcome.unwrap();
        self.idle.push(transfer);
    }
}

#[test]
fn steady_traffic_allocates_nothing() {
    for link in [Link::Pipes(MIB), Link::Rails] {
        let mut pair = Pair::new(link);
        let (local, remote) = (
            pair.a.region(&pattern(1, MIB)),
            pair.b.region(&vec![0; MIB]),
        );
        let work = [8, MIB].into_iter().flat_map(|len| {
            [
                notifying(write(&local, &remote, len), 1),
                read(&local, &remote, len),
            ]
        });
        let work = work
            .chain([atomic(&remote, 0, Atomic::FetchAdd(1)), Work::Flush])
            .zip(0..);
        let transfer = |(work, token)| Transfer {
            token: Token(token),
            flow: Flow(0),
            weight: 1,
            to: ROUTE,
            work,
        };
        let mut host = Recycler {
            region: remote.region.clone(),
            idle: work.map(transfer).collect(),
        };
        let (count, mut at_half_time) = (host.idle.len(), 0);
        for round in 0..200 {
            if round == 100 {
                at_half_time = ALLOCATIONS.get();
            }
            pair.send(round, b"payload");
            host.idle
                .drain(..)
                .for_each(|transfer| pair.a.network().start(PATH, transfer));
            while host.idle.len() < count {
                pair.tracks.iter().for_each(|track| _ = track.step());
                for network in [pair.a.network(), pair.b.network()] {
                    network.poll(&mut host);
                    network.flush(&mut host);
                }
            }
            host.idle.sort_unstable_by_key(|transfer| transfer.token.0);
        }
        assert_eq!(ALLOCATIONS.get(), at_half_time, "{link:?}");
    }
}

#[test]
fn burst_of_packets_is_one_system_call_and_needs_no_answer() {
    let mut pair = Pair::new(Link::Tcp);
    (0..500).for_each(|word| pair.send(word, &[0; 8]));
    pair.run_until(|pair| pair.b.clients.delivered.len() == 500);
    pair.settle();
    assert_eq!(
        (pair.a.stats().transmissions, pair.b.stats().transmissions),
        (1, 0)
    );
}

#[test]
fn socket_that_was_too_busy_for_epoll_is_heard_again_once_cold_or_asleep() {
    for sleeps in [false, true] {
        let mut pair = Pair::new(Link::Tcp);
        let mut clients = Clients::default();
        let mut exchange = |pair: &mut Pair, word: usize| {
            pair.send(word as u64, b"ping");
            pair.a.turn();
            let deadline = Instant::now() + Duration::from_secs(60);
            while clients.delivered.len() <= word {
                assert!(Instant::now() < deadline, "the socket is not read");
                pair.b.network().poll(&mut clients);
                pair.b.network().flush(&mut clients);
            }
        };
        (0..100).for_each(|word| exchange(&mut pair, word));
        if sleeps {
            pair.settle();
            pair.send(0, b"wake up");
            pair.run_until(|pair| pair.b.clients.delivered.len() == 1);
        } else {
            for _ in 0..2000 {
                pair.b.network().poll(&mut Clients::default());
                pair.b.network().flush(&mut Clients::default());
            }
            exchange(&mut pair, 100);
        }
    }
}

#[test]
fn idle_path_gives_back_its_buffers_and_lets_the_core_sleep() {
    let mut pair = Pair::new(Link::Encrypted);
    let local = pair.a.region_with(&pattern(1, 4 * MIB), true, |_| ());
    let remote = pair.b.region_with(&vec![0; 4 * MIB], true, |_| ());
    let before = HELD.get();
    (0..200).for_each(|word| pair.send(word, &[0; MAX_PAYLOAD]));
    assert_eq!(pair.run(write(&local, &remote, 4 * MIB)), Ok(0));
    pair.run_until(|pair| pair.b.clients.delivered.len() == 200);
    pair.b.clients.delivered = Vec::new();
    assert!(HELD.get() - before > MIB as isize);
    pair.run_until(|pair| {
        let mut clients = Clients::default();
        [pair.a.network(), pair.b.network()].map(|network| network.rest(&mut clients))
            == [Rest::UntilWoken; 2]
    });
    let held = HELD.get() - before;
    assert!(held < 64 << 10, "two idle ends hold {held} bytes");
}

#[test]
fn one_packet_does_not_keep_the_frames_that_follow_it() {
    // The end that gets the packet never has anything else to say on the small wire.
    for (work, is_from_a) in [(read as fn(&_, &_, _) -> _, true), (write, false)] {
        let mut pair = Pair::new(Link::Pipes(MIB));
        let (local, remote) = (pair.a.region(&[1; 8 * KIB]), pair.b.region(&[0; 8 * KIB]));
        let packet = Packet {
            to: ROUTE,
            kind: 0,
            word: 0,
            payload: b"stray"[..].into(),
        };
        let sender = pair.end(usize::from(!is_from_a));
        sender.network().send(PATH, packet).unwrap();
        let [early, late] = [3000, 12_000].map(|count| {
            for _ in 0..count {
                assert_eq!(pair.run(work(&local, &remote, 8 * KIB)), Ok(0));
                pair.a.clients.outcomes.clear();
                pair.a.clients.order.clear();
            }
            HELD.get()
        });
        assert!(late - early < 64 << 10, "grew by {}", late - early);
    }
}
