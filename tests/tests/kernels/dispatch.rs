//! The mixture-of-experts example, on three ranks whose queues are of different kinds.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;

use corelane::Rights;
use corelane_gpu::QueueKind::{CommandRing, Gda};
use corelane_tests::waiting::PATIENCE;

use crate::on_host::{Grid, launch, status};
use crate::world::{attach, contents, engine, isolated, open, options, region, start};

const RANKS: usize = 3;
const EXPERTS_PER_RANK: usize = 2;
const TOKENS: usize = 150;
const TOKEN_WORDS: usize = 70;
const TOP_K: usize = 2;
const MESSAGE_WORDS: usize = 1 + TOKEN_WORDS;
const BOX_BYTES: usize = TOKENS * TOP_K * MESSAGE_WORDS * 8;

#[repr(C)]
struct Dispatch {
    addresses: [usize; 9],
    timeout_ns: u64,
    numbers: [u32; 6],
}

/// Rank 2 sends nothing to rank 0, so one announcement has no messages behind it.
fn expert(rank: usize, choice: usize) -> usize {
    let expert = (choice * 7 + choice / 5 + rank) % (RANKS * EXPERTS_PER_RANK);
    if rank == 2 {
        expert.max(EXPERTS_PER_RANK)
    } else {
        expert
    }
}

fn token(rank: usize, token: usize) -> impl Iterator<Item = u64> {
    (0..TOKEN_WORDS).map(move |word| (rank << 40 | token << 20 | word) as u64)
}

fn words(bytes: &[u8]) -> Vec<u64> {
    let word = |bytes: &[u8]| u64::from_ne_bytes(bytes.try_into().unwrap());
    bytes.chunks(8).map(word).collect()
}

#[test]
fn every_token_reaches_the_ranks_of_its_experts_once() {
    isolated(|| {
        let engines = [
            engine("shm,rc_mlx5,gda", "mlx5_0"),
            engine("rc_mlx5,gda", "mlx5_1"),
        ];
        let ranks = [0, 0, 1].map(|host| attach(&engines[host], true));
        let each = |len, rights| ranks.each_ref().map(|rank| region(rank, len, rights));
        let outboxes = each(BOX_BYTES, Rights::NONE);
        let (inboxes, arrivals) = (
            each(RANKS * BOX_BYTES, Rights::WRITE),
            each(RANKS * 8, Rights::ATOMIC),
        );
        let queue = |from: usize, to: usize| {
            let regions = options()
                .local(&outboxes[from])
                .remote(inboxes[to].key())
                .remote(arrivals[to].key());
            (from != to).then(|| {
                open(regions.depth(64).sole_adder(true), &ranks[from], &ranks[to]).unwrap()
            })
        };
        let queues = [0, 1, 2].map(|from| [0, 1, 2].map(|to| queue(from, to)));
        let kinds = queues[0]
            .each_ref()
            .map(|queue| Some(queue.as_ref()?.kind()));
        assert_eq!(kinds, [None, Some(CommandRing), Some(Gda)]);

        let run = |rank: usize| {
            let handles = queues[rank]
                .each_ref()
                .map(|queue| queue.as_ref().map_or(0u64, |it| it.handle().into()));
            let tokens: Vec<_> = (0..TOKENS).flat_map(|index| token(rank, index)).collect();
            let experts: Vec<_> = (0..TOKENS * TOP_K)
                .map(|choice| expert(rank, choice) as u32)
                .collect();
            let (sent, [finished, status]) = (
                [const { AtomicU32::new(0) }; RANKS],
                [const { AtomicU32::new(0) }; 2],
            );
            let job = Dispatch {
                addresses: [
                    handles.as_ptr().addr(),
                    tokens.as_ptr().addr(),
                    experts.as_ptr().addr(),
                    start(&outboxes[rank]),
                    start(&inboxes[rank]),
                    start(&arrivals[rank]),
                    sent.as_ptr().addr(),
                    finished.as_ptr().addr(),
                    status.as_ptr().addr(),
                ],
                timeout_ns: PATIENCE.as_nanos() as u64,
                numbers: [rank, RANKS, EXPERTS_PER_RANK, TOKENS, TOKEN_WORDS, TOP_K]
                    .map(|it| it as u32),
            };
            // SAFETY: each buffer has the length that the example asks for.
            unsafe { launch("moe_dispatch", Grid(3, 32), &job) };
            assert_eq!(status.load(Relaxed), status::OK);
            check(
                rank,
                &words(&contents(&arrivals[rank])),
                &words(&contents(&inboxes[rank])),
            );
        };
        thread::scope(|scope| (0..RANKS).for_each(|rank| drop(scope.spawn(move || run(rank)))));
    });
}

fn check(rank: usize, arrivals: &[u64], inbox: &[u64]) {
    for (sender, slots) in inbox.chunks(BOX_BYTES / 8).enumerate() {
        let message = |choice: usize| {
            let (index, expert) = (choice / TOP_K, expert(sender, choice));
            let head = (index << 32 | expert) as u64;
            (expert / EXPERTS_PER_RANK == rank)
                .then(|| [head].into_iter().chain(token(sender, index)).collect())
        };
        let mut expected: Vec<Vec<u64>> = (0..TOKENS * TOP_K).filter_map(message).collect();
        let count = arrivals[sender] as usize - 1;
        let mut arrived: Vec<_> = slots.chunks(MESSAGE_WORDS).take(count).collect();
        expected.sort();
        arrived.sort();
        assert!(arrived == expected, "from rank {sender} to rank {rank}");
    }
}
