//! The same kernels on every kind of queue and every transport, through real engines.

use std::thread;

use corelane::Rights;
use corelane_gpu::QueueKind::{self, CommandRing, Gda, GdaRungByCore};

use crate::on_host::{Exercise, status};
use crate::world::{MLX5, Way, World, contents, isolated, open, options, region, start};

fn deliver(way: Way, kind: QueueKind, transport: &str) {
    let World { near, far, .. } = &World::new(way);
    assert!(Exercise::LONG.requests() > 200_000);
    let brief = Exercise {
        rounds: 300,
        ..Exercise::THREADS
    };
    for (job, depth) in [
        (Exercise::LONG, 16_384),
        (Exercise::WARPS, 64),
        (brief, 1024),
    ] {
        let source = region(near, job.records_len(), Rights::NONE);
        let records = region(far, job.records_len(), Rights::WRITE);
        let signals = region(far, job.parties() * 8, Rights::ATOMIC);
        let options = options().kind(kind).depth(depth).sole_adder(true);
        let forth = options
            .clone()
            .local(&source)
            .remote(records.key())
            .remote(signals.key());
        let (forth, back) = (
            open(forth, near, far).unwrap(),
            open(options, far, near).unwrap(),
        );
        let outcomes = thread::scope(|scope| {
            let consumers =
                scope.spawn(|| job.consume(back.handle().into(), start(&records), start(&signals)));
            let produced = job.produce(forth.handle().into(), start(&source));
            forth.check().inspect_err(|_| back.close()).unwrap();
            (produced, consumers.join().unwrap())
        });
        assert_eq!(outcomes, (status::OK, [status::OK, 0]), "{job:?}");
        assert!(contents(&records) == job.records());
        assert_eq!(contents(&signals), job.signals());
    }
    let peer = near.peer(&far.address()).unwrap();
    assert_eq!(
        (peer.transport(), peer.is_direct()),
        (Some(transport), way == Way::Direct)
    );
}

macro_rules! every_byte_arrives_before_its_signal {
    ($($name:ident: $way:expr, $kind:expr, $transport:literal;)*) => {
        mod every_byte_arrives_before_its_signal {
            use super::*;
            $(#[test]
            fn $name() {
                isolated(|| deliver($way, $kind, $transport));
            })*
        }
    };
}

every_byte_arrives_before_its_signal! {
    gda_rung_by_the_kernel: MLX5, Gda, "rc_mlx5";
    gda_rung_by_a_core: MLX5, GdaRungByCore, "rc_mlx5";
    commands_on_a_direct_link: Way::Direct, CommandRing, "shm";
    commands_through_the_engine: Way::ThroughEngine, CommandRing, "shm";
    commands_on_tcp: Way::Remote("tcp"), CommandRing, "tcp";
    commands_on_rc_verbs: Way::Remote("rc_verbs"), CommandRing, "rc_verbs";
    commands_on_rc_mlx5: MLX5, CommandRing, "rc_mlx5";
}
