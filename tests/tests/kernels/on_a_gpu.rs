//! Queues in a GPU's memory, with GPU regions and the shipped launcher, on the stand-in for CUDA.

use std::sync::Arc;

use corelane::{Region, RegionOptions, Rights};
use corelane_gpu::{Buffer, Context, Exercise, Kernels, QueueKind, QueueOptions};
use corelane_tests::gpus;

use crate::on_host::PATIENCE;
use crate::world::{MLX5, Rank, Way, World, isolated, isolated_with, open};

const JOB: Exercise = Exercise {
    warps: 2,
    per_warp: false,
    rounds: 20,
    words: 9,
    signal_every: 4,
    seed: 5,
};

fn on_gpu(
    context: &Arc<Context>,
    owner: &Rank,
    len: usize,
    rights: Rights,
) -> (Arc<Buffer>, Region) {
    let buffer = Arc::new(Buffer::new(context, len).unwrap());
    let options = RegionOptions::new().rights(rights);
    // SAFETY: the region keeps the buffer.
    let region =
        unsafe { owner.register_raw(buffer.address() as *mut u8, len, buffer.clone(), &options) };
    (buffer, region.unwrap())
}

/// Returns the reason for the queue's kind.
fn exchange(way: Way, expected: QueueKind) -> Option<String> {
    corelane_gpu::enable();
    let context = Context::create(None).unwrap();
    let World { near, far, .. } = &World::new(way);
    let source = on_gpu(&context, near, JOB.records_len(), Rights::NONE);
    let records = on_gpu(&context, far, JOB.records_len(), Rights::WRITE);
    let signals = on_gpu(&context, far, JOB.parties() * 8, Rights::ATOMIC);
    let options = QueueOptions::new().timeout(PATIENCE).sole_adder(true);
    let forth = options
        .clone()
        .local(&source.1)
        .remote(records.1.key())
        .remote(signals.1.key());
    let (forth, back) = (
        open(forth, near, far).unwrap(),
        open(options, far, near).unwrap(),
    );
    assert_eq!(forth.kind(), expected, "{:?}", forth.reason());

    let mut kernels = Kernels::load(&context).unwrap();
    kernels.produce(&JOB, &forth, &source.0).unwrap();
    let mut consume = |job| kernels.consume(&job, &back, &records.0, &signals.0, PATIENCE);
    consume(JOB).unwrap();
    let complaint = consume(Exercise { seed: 6, ..JOB }).unwrap_err();
    assert!(
        complaint.starts_with(&format!("{} words", JOB.records_len() / 8)),
        "{complaint}"
    );
    forth.reason().map(String::from)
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
