//! Queues in a GPU's memory, with GPU regions and the shipped launcher, on the stand-in for CUDA.

use corelane_gpu::{Context, Exercise, QueueKind, QueueOptions, Trial};
use corelane_tests::gpus;
use corelane_tests::waiting::PATIENCE;

use crate::world::{MLX5, Way, World, isolated, isolated_with};

const JOB: Exercise = Exercise {
    warps: 2,
    per_warp: false,
    rounds: 8,
    words: 9,
    signal_every: 4,
};

/// Returns the reason for the queue's kind.
fn exchange(way: Way, expected: QueueKind) -> Option<String> {
    let context = Context::create(None).unwrap();
    let World { near, far, .. } = &World::new(way);
    let mut trial = Trial::new(&context, JOB, [near, far], QueueOptions::new(), PATIENCE).unwrap();
    let reason = trial.queue().reason().map(String::from);
    assert_eq!(trial.queue().kind(), expected, "{reason:?}");
    assert_eq!(trial.send_and_check(5, 5), Ok(0));
    assert_eq!(trial.send_and_check(6, 5), Ok(JOB.records_len() as u32 / 8));
    reason
}

#[test]
fn kernels_move_gpu_memory_on_each_transport_and_every_mapping_is_undone() {
    isolated(|| {
        assert_eq!(exchange(MLX5, QueueKind::Gda), None);
        for way in [
            Way::Direct,
            Way::ThroughEngine,
            Way::Remote("tcp"),
            Way::Remote("rc_verbs"),
        ] {
            exchange(way, QueueKind::CommandRing);
        }
        assert_eq!(
            gpus::count("cuMemHostRegister_v2"),
            gpus::count("cuMemHostUnregister")
        );
    });
}

#[test]
fn kernels_that_fill_the_gpu_still_get_their_data_and_signals() {
    isolated_with(
        |gpus| gpus.lacking("room"),
        || {
            for way in [Way::Direct, Way::Remote("tcp")] {
                exchange(way, QueueKind::CommandRing);
            }
        },
    );
}

#[test]
fn a_core_rings_the_doorbell_for_a_gpu_that_cannot_map_it() {
    isolated_with(
        |gpus| gpus.lacking("io_memory"),
        || {
            let reason = exchange(MLX5, QueueKind::GdaRungByCore).unwrap();
            assert!(reason.contains("cannot map the doorbell page"), "{reason}");
        },
    );
}

#[test]
fn gpu_memory_that_no_nic_can_reach_gets_a_command_ring() {
    let lacking = |gpus: gpus::StandIns| {
        gpus.lacking("gpu_direct")
            .lacking("dma_buf")
            .lacking("peer_memory")
    };
    isolated_with(lacking, || drop(exchange(MLX5, QueueKind::CommandRing)));
}
