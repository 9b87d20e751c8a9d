//! What a kernel is told when its peer, a region or an engine goes, on every kind of queue.

use std::thread;

use corelane::{ErrorKind, Region, Rights};
use corelane_gpu::{Queue, QueueKind};
use corelane_tests::waiting::PATIENCE;

use crate::on_host::{Call, call, status};
use crate::world::{EVERY_KIND, Way, World, contents, isolated, open, options, region};

const PUT: Call = Call::PutSignal {
    to: (0, 8),
    from: (0, 0),
    len: 8,
    word: (0, 0),
};

/// A queue that has been seen to work, with its source and its target.
fn working(world: &World, kind: QueueKind) -> (Queue, Region, Region) {
    let (source, target) = (
        region(&world.near, 8, Rights::NONE),
        region(&world.far, 16, Rights::ALL),
    );
    source.write(0, b"arrived!").unwrap();
    let options = options()
        .kind(kind)
        .sole_adder(true)
        .local(&source)
        .remote(target.key());
    let queue = open(options, &world.near, &world.far).unwrap();
    assert_eq!(put_and_flush(&queue), status::OK);
    assert_eq!(
        contents(&target),
        [1u64.to_ne_bytes(), *b"arrived!"].concat()
    );
    (queue, source, target)
}

pub fn put_and_flush(queue: &Queue) -> u32 {
    match call(queue.handle().into(), PUT) {
        status::OK => call(queue.handle().into(), Call::Flush),
        failure => failure,
    }
}

/// The status of a wait for a signal that never comes, during which `event` happens.
pub fn wait_through(queue: &Queue, event: impl FnOnce()) -> u32 {
    static SILENT: u64 = 0;
    let wait = Call::Wait {
        signal: (&raw const SILENT).addr(),
        least: 1,
        timeout: PATIENCE,
    };
    thread::scope(|scope| {
        let waiting = scope.spawn(|| call(queue.handle().into(), wait));
        event();
        waiting.join().unwrap()
    })
}

#[test]
fn a_peer_that_leaves_ends_a_wait_and_fails_later_puts() {
    isolated(|| {
        for (way, kind) in EVERY_KIND {
            let world = World::new(way);
            let (queue, _source, target) = working(&world, kind);
            let told = wait_through(&queue, || drop(world.far));
            // A client that detaches gives up its regions first.
            assert!(
                matches!(told, status::PEER_LOST | status::REVOKED),
                "{way:?} {kind}: {told}"
            );
            assert_eq!(put_and_flush(&queue), told);
            assert_eq!(contents(&target)[..8], 1u64.to_ne_bytes());
        }
    });
}

#[test]
fn the_loss_of_either_engine_ends_a_wait() {
    isolated(|| {
        for (way, kind) in EVERY_KIND
            .into_iter()
            .filter(|(way, _)| matches!(way, Way::Remote(_)))
        {
            for (engine, expected) in [(0, status::TRANSPORT), (1, status::PEER_LOST)] {
                let mut world = World::new(way);
                let (queue, _source, _target) = working(&world, kind);
                let told = wait_through(&queue, || drop(world.engines.remove(engine)));
                assert_eq!(told, expected, "{way:?} {kind}");
            }
        }
    });
}

#[test]
fn deregistering_a_target_waits_for_no_kernel_and_keeps_later_puts_out() {
    isolated(|| {
        for (way, kind) in EVERY_KIND {
            let world = World::new(way);
            let (queue, _source, target) = working(&world, kind);
            let (other, ..) = &working(&world, kind);
            target.deregister().unwrap();
            assert_eq!(put_and_flush(&queue), status::REVOKED, "{way:?} {kind}");
            assert_eq!(queue.check().unwrap_err().kind(), ErrorKind::BadKey);
            assert_eq!(contents(&target)[..8], 1u64.to_ne_bytes());
            assert_eq!(put_and_flush(other), status::OK, "{way:?} {kind}");
        }
    });
}

#[test]
fn deregistering_a_source_or_closing_fails_the_queue() {
    isolated(|| {
        for (way, kind) in EVERY_KIND {
            let world = World::new(way);
            let (queue, source, _target) = working(&world, kind);
            source.deregister().unwrap();
            // A kernel that rings for itself learns of it at its first wait.
            put_and_flush(&queue);
            assert_eq!(put_and_flush(&queue), status::REVOKED, "{way:?} {kind}");
            let (queue, ..) = &working(&world, kind);
            assert_eq!(wait_through(queue, || queue.close()), status::CLOSED);
        }
    });
}
