//! Frames that no engine should send. They are built here from the documented layout, not by the
//! code under test.

use corelane_drivers::transport::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::pair::*;

const FIRST: u32 = u32::MAX - 40;

fn frame(kind: u8, id: u32, word: u64, body: &[u8]) -> Vec<u8> {
    let len = (body.len() as u32).to_le_bytes();
    [
        &[kind, 0, 1, 0][..],
        &len,
        &id.to_le_bytes(),
        &[0; 4],
        &word.to_le_bytes(),
        body,
    ]
    .concat()
}

fn request(region: RegionId, reach: u64, offset: u64, len: u32) -> Vec<u8> {
    let words = [0, reach, offset].map(u64::to_le_bytes).concat();
    [&region.0.to_le_bytes()[..], &words, &len.to_le_bytes()].concat()
}

#[test]
fn frames_in_the_documented_layout_are_understood() {
    let mut pair = Pair::new(Link::Pipes(MIB));
    let region = pair.b.region(&[0; 4]);
    let bytes = [
        frame(1, FIRST, 6, b"hi"),
        frame(4, 3, 2, &request(region.id(), 3, 1, 2)),
        b"ab".to_vec(),
    ];
    pair.pipes[0].towards(1).extend(bytes.concat());
    while pair.b.turn() {}
    assert_eq!(
        (pair.b.clients.delivered[0].word, &region.contents()[..]),
        (6, &b"\0ab\0"[..])
    );
    let answer_and_ack = [frame(8, 3, 0, &[]), frame(3, FIRST + 1, 0, &[])].concat();
    assert_eq!(*pair.pipes[0].towards(0), answer_and_ack);
}

#[test]
fn malformed_frame_ends_the_path_and_names_the_rule() {
    let id = Pair::new(Link::Pipes(1)).b.region(&[0; 64]).id();
    let mut other_epoch = frame(1, FIRST, 0, &[]);
    other_epoch[2] = 2;
    for (wire, bytes, rule) in [
        (0, frame(0, 0, 0, &[]), "unknown kind"),
        (0, frame(1, FIRST, 0, &vec![0; MAX_PAYLOAD + 1]), "too long"),
        (0, frame(1, FIRST + 1, 0, &[]), "out of sequence"),
        (0, other_epoch, "another epoch"),
        (1, frame(1, FIRST, 0, &[]), "wrong wire"),
        (0, frame(2, FIRST, 0, &[0; 3]), "wrong length"),
        (0, frame(3, FIRST + 1, 0, &[]), "was not sent"),
        (1, frame(4, 0, 8, &request(id, 8, 60, 8)), "extents"),
        (1, frame(4, 0, 9, &request(id, 8, 0, 8)), "extents"),
        (
            0,
            frame(5, 0, 1 << 30, &request(id, 1 << 30, 0, 1 << 30)),
            "extents",
        ),
        (0, frame(6, FIRST, 0, &[0; 48]), "unknown atomic"),
        (0, frame(14, FIRST, 0, &[0; 4]), "no request"),
        (0, frame(15, FIRST, 0, &[]), "was running"),
        (1, frame(7, 0, 8, &[]), "no request"),
        (0, frame(8, 0, 0, &[]), "no request"),
        (0, frame(10, 0, 0, &id.0.to_le_bytes()), "lease"),
    ] {
        let mut pair = Pair::new(Link::Pipes(MIB));
        let region = pair.b.region(&[0; 64]);
        pair.pipes[wire]
            .towards(1)
            .extend(bytes.into_iter().chain([0xee; 16]));
        pair.run_until(|pair| pair.b.broke().is_some());
        let cause = pair.b.broke().unwrap();
        assert!(cause.contains(rule), "{cause}, not {rule}");
        assert!(region.contents() == [0; 64] && pair.b.clients.delivered.is_empty());
    }
}

#[test]
fn answers_that_do_not_fit_a_read_leave_its_buffer_alone() {
    for answer in [frame(7, FIRST + 1, 9, &[]), frame(8, FIRST + 1, 0, &[])] {
        let mut pair = Pair::new(Link::Pipes(MIB));
        let (local, remote) = (pair.a.region(&[0; 16]), pair.b.region(&[1; 16]));
        let token = pair.start(read(&local, &remote, 8));
        pair.a.turn();
        pair.pipes[0]
            .towards(0)
            .extend(answer.into_iter().chain([0xee; 9]));
        assert_eq!(failure(pair.finish(token)), (Fault::Transport, true));
        assert_eq!(local.contents(), [0; 16]);
    }
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// Damages real traffic in flight, which reaches deeper than random bytes do.
    #[test]
    fn damaged_traffic_completes_everything_once_and_respects_rights(
        link in proptest::sample::select(&[Link::Pipes(64 * KIB), Link::Rails][..]),
        damage in proptest::collection::vec((0..2usize, 0..2usize, 0..200usize, 0..8u32), 6),
    ) {
        let mut pair = Pair::new(link);
        // Staged, so that no damaged lease reaches a NIC, which would rightly refuse it.
        let local = pair.a.region_with(&pattern(1, 32 * KIB), true, |_| ());
        let [open, sealed] = [0, 1].map(|_| pair.b.region(&[0; 32 * KIB]));
        pair.b.clients.regions.get_mut(&sealed.id()).unwrap().1 = Rights::READ;
        let mut tokens = Vec::new();
        for (wire, side, at, bit) in damage {
            // Refused once earlier damage has ended the path.
            let packet = Packet { to: ROUTE, kind: 1, word: 1, payload: b"packet"[..].into() };
            let _ = pair.a.network().send(PATH, packet);
            for len in [8, 32 * KIB] {
                tokens.push(pair.start(notifying(write(&local, &open, len), 1)));
                tokens.push(pair.start(read(&local, &sealed, len)));
            }
            tokens.extend([atomic(&open, 0, Atomic::FetchAdd(1)), Work::Flush].map(|work| pair.start(work)));
            pair.a.turn();
            if side == 0 {
                pair.b.turn();
            }
            if let Some(byte) = pair.pipes[wire].towards(side).get_mut(at) {
                *byte ^= 1 << bit;
            }
            pair.settle();
        }
        pair.a.network().close(PATH, Fault::PeerLost);
        pair.run_until(|pair| tokens.iter().all(|&token| pair.is_complete(token)));
        prop_assert!(sealed.contents() == [0; 32 * KIB]);
    }
}
