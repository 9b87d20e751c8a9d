//! Limits, shortages and long runs.

use std::fs;
use std::process::Command;
use std::time::Duration;

use corelane::{Client, Error, ErrorKind, Filter, Op, Piece, RegionOptions, Single};
use corelane_tests::actor::REGION_LEN;
use corelane_tests::daemon::Site;
use corelane_tests::process::{Process, Signal};
use corelane_tests::waiting::{PATIENCE, eventually};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::cast::*;
use crate::vouching::on_each_path;

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Error>, fragment: &str) {
    let error = outcome.unwrap_err();
    assert!(error.to_string().contains(fragment), "{error}");
}

#[test]
fn each_quota_is_refused_by_name_and_frees_up_again() {
    let daemon = Site::new()
        .config("[limits]\nclients = 2\nlanes = 2\nregions = 3\nmemory = '1MiB'")
        .start();
    let (me, other) = (client(&daemon, "me"), client(&daemon, "other"));
    assert_refused(daemon.options().attach::<Single>(), "limits.clients");
    drop(other);
    let other = eventually("room for a client", || {
        daemon.options().attach::<Single>().ok()
    });

    let lane = me.open_lane::<Single>().unwrap();
    assert_refused(me.open_lane::<Single>(), "limits.lanes");
    drop(lane);
    me.open_lane::<Single>().unwrap().run(Op::nop()).unwrap();

    let large = me.alloc(1 << 19).unwrap();
    assert_refused(me.register(vec![0; (1 << 19) + 1]), "limits.memory");
    let _small = [me.alloc(1).unwrap(), me.alloc(1).unwrap()];
    assert_refused(me.alloc(1), "limits.regions");
    other.alloc(1 << 20).unwrap();
    large.deregister().unwrap();
    me.alloc(1000 << 10).unwrap();
}

#[test]
fn work_beyond_the_quota_waits_its_turn() {
    let daemon = Site::new().config("limits.in_flight = 2").start();
    let (_actor, me) = (actor(&daemon, "actor", "engine"), client(&daemon, "me"));
    let peer = me.peer("actor").unwrap();
    let ([key, _], local) = (keys(&me, &peer), me.alloc(REGION_LEN).unwrap());
    for _ in 0..100 {
        me.post(Op::write(&peer, &local, &key, WHOLE)).unwrap();
    }
    (0..100).for_each(|_| me.wait(PATIENCE).unwrap().result.unwrap());
}

#[test]
fn fixed_limits_are_refused_with_their_values() {
    let daemon = Site::new().start();
    assert_refused(
        daemon.options().name("n".repeat(129)).attach::<Single>(),
        "1 to 128 bytes",
    );
    let me = client(&daemon, &"n".repeat(128));
    let (peer, region) = (me.peer(&me.address()).unwrap(), me.alloc(8).unwrap());
    let (key, pieces) = (region.key(), vec![Piece::default(); (1 << 22) + 1]);
    assert_refused(
        me.run(Op::write_pages(&peer, &region, &key, &pieces)),
        "4194304 pieces",
    );
    assert_refused(
        me.run(Op::write_pages(&peer, &region, &key, &[]).notify(0, &[0; 16_385])),
        "16384 bytes",
    );
    assert_refused(me.try_send(&peer, 0, &[0; 16_385]), "16384 bytes");
}

#[test]
fn memory_that_cannot_be_had_is_an_error_at_alloc() {
    let daemon = Site::new().start();
    let me = client(&daemon, "me");
    assert_refused(me.alloc(1 << 46), "MiB left");
    assert_eq!(me.alloc(usize::MAX).unwrap_err().kind(), ErrorKind::System);
}

fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

#[test]
fn running_out_of_descriptors_fails_that_attach_and_nothing_else() {
    let daemon = Site::new().start();
    let (_actor, me) = (actor(&daemon, "actor", "engine"), client(&daemon, "me"));
    let peer = me.peer("actor").unwrap();
    echo(&me, &peer);
    let (pid, open) = (
        Pid::from_raw(daemon.process.id() as i32),
        descriptors(daemon.process.id()) as u64,
    );
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    // Each step lets the attach get one descriptor further.
    let outcomes = (open - 1..open + 8).map(|limit| {
        prlimit(
            pid,
            Resource::Nofile,
            Rlimit {
                current: Some(limit),
                maximum,
            },
        )
        .unwrap();
        let outcome = daemon.options().attach::<Single>().map(drop);
        echo(&me, &peer);
        outcome
    });
    let outcomes: Vec<_> = outcomes.collect();
    assert!(
        outcomes[0].is_err() && outcomes.iter().any(Result::is_ok),
        "{outcomes:?}"
    );
    outcomes
        .into_iter()
        .filter(Result::is_err)
        .for_each(|outcome| assert_refused(outcome, "ulimit -n"));
}

#[test]
fn a_new_buffer_at_an_old_address_is_not_reached_by_the_old_key() {
    let daemon = Site::new().start();
    for path in PATHS {
        let owner: Client = daemon.options().direct(path == "direct").attach().unwrap();
        let me = client(&daemon, "");
        let (peer, local) = (
            me.peer(&owner.address()).unwrap(),
            me.alloc(REGION_LEN).unwrap(),
        );
        let old = owner.register(vec![0; REGION_LEN]).unwrap();
        let old_key = old.key();
        write_and_read_back(&me, &peer, &local, &old_key, 1);
        let new = owner
            .register_with(old.into_vec().unwrap(), &RegionOptions::new())
            .unwrap();
        local.bytes().fill(2);
        assert_eq!(
            me.run(Op::write(&peer, &local, &old_key, WHOLE))
                .unwrap_err()
                .kind(),
            ErrorKind::BadKey
        );
        assert_holds(&me, &peer, &local, &new.key(), 1);
    }
}

/// Descriptors, mappings, and resident KiB.
fn footprint(pid: u32) -> [usize; 3] {
    let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let pages: usize = read("statm").split(' ').nth(1).unwrap().parse().unwrap();
    [
        descriptors(pid),
        read("maps").matches("memfd:").count(),
        pages * rustix::param::page_size() / 1024,
    ]
}

#[test]
fn ten_thousand_attach_cycles_leave_nothing_behind() {
    let daemon = Site::new().config("engine.idle = 'sleep'").start();
    let actors = PATHS.map(|path| actor(&daemon, path, path));
    let cycle = |number: usize| {
        let me: Client = daemon
            .options()
            .name("cycle")
            .idle(corelane::Idle::Sleep)
            .attach()
            .unwrap();
        if number.is_multiple_of(20) {
            let (peer, local) = (
                me.peer(PATHS[number / 20 % 2]).unwrap(),
                me.register(vec![0; 8]).unwrap(),
            );
            for key in keys(&me, &peer) {
                me.run(Op::read(&peer, &local, &key, Piece { len: 8, ..WHOLE }))
                    .unwrap();
            }
        }
    };
    let pids = [daemon.process.id(), actors[0].id(), actors[1].id()];
    (0..500).for_each(cycle);
    let before = pids.map(footprint);
    (0..10_000).for_each(cycle);
    for (pid, [fds, maps, memory]) in pids.into_iter().zip(before) {
        eventually("the last cycle's traces to go", || {
            (footprint(pid)[0] <= fds && footprint(pid)[1] <= maps).then_some(())
        });
        assert!(
            footprint(pid)[2] <= memory + 1024,
            "{:?} after {before:?}",
            footprint(pid)
        );
    }
    let files = fs::read_dir(daemon.folder().join("corelane"))
        .unwrap()
        .count();
    assert!(files <= 7, "{files} files");
}

#[test]
fn messages_that_nobody_asks_for_hold_their_sender_back() {
    let daemon = Site::new().start();
    for path in PATHS {
        let receiver: Client = daemon.options().direct(path == "direct").attach().unwrap();
        let sender = client(&daemon, "");
        let peer = sender.peer(&receiver.address()).unwrap();
        let unwanted = Op::recv(Filter::tag(1), Vec::new());
        receiver.post(unwanted).unwrap();
        let mut sent = 0;
        let error = loop {
            sent += (0..100)
                .take_while(|_| sender.try_send(&peer, 0, &[0; 1000]).is_ok())
                .count();
            assert!(sent < 3000, "the sender is not held back");
            if let Some(completion) = receiver.wait(Duration::from_millis(1)) {
                break completion.result.unwrap_err();
            }
        };
        assert_eq!(error.kind(), ErrorKind::StoreFull, "{error}");
        (0..sent).for_each(|_| drop(receiver.recv(Filter::tag(0)).unwrap()));
    }
}

/// Attaches a sender that leaves 192 kB with `receiver`, or else gives why it was kept waiting.
fn leave_messages(attach: &dyn Fn() -> Client, receiver: &str, is_flushed: bool) -> Option<Error> {
    let sender = attach();
    let peer = sender.peer(receiver).unwrap();
    loop {
        match sender.run(Op::flush(&peer).timeout(Duration::from_millis(200))) {
            Err(error) if error.to_string().contains("no new peers") => return Some(error),
            // A paused receiver's core gives no receipt, but the route is there.
            _ if peer.transport().is_some() => break,
            _ => {}
        }
    }
    (0..12).for_each(|_| sender.send(&peer, 0, &[7; 16_000]).unwrap());
    let last = if is_flushed {
        Op::flush(&peer)
    } else {
        Op::nop()
    };
    sender.run(last).map(|_| None).unwrap()
}

/// How many senders came and went before one was kept waiting.
fn fill_with_departed(attach: &dyn Fn() -> Client, receiver: &str, is_flushed: bool) -> usize {
    let count = (0..600).position(|_| leave_messages(attach, receiver, is_flushed).is_some());
    let count = count.expect("senders are never held back");
    assert!(count * 200_000 >= 64 << 20, "held back after {count}");
    count
}

#[test]
fn messages_of_departed_peers_hold_new_peers_back_and_none_is_dropped() {
    let check = |near: &dyn Fn() -> Client, far: &dyn Fn() -> Client| {
        let receiver = far();
        let count = fill_with_departed(near, &receiver.address(), true);
        let error = receiver.recv(Filter::tag(1)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::StoreFull, "{error}");

        let (named, other) = (near(), near());
        for sender in [&named, &other] {
            let peer = sender.peer(&receiver.address()).unwrap();
            sender.post(Op::send(&peer, 1, b"")).unwrap();
        }
        let peer = receiver.peer(&named.address()).unwrap();
        receiver.recv(Filter::tag(1).from(&peer)).unwrap();
        (0..12 * count).for_each(|_| receiver.recv_with(Filter::tag(0), |_| ()).unwrap());
        receiver.recv(Filter::tag(1)).unwrap();
    };
    on_each_path(check);
}

#[test]
fn messages_that_a_core_holds_for_a_paused_client_hold_new_peers_back() {
    let daemon = Site::new().start();
    let receiver = actor(&daemon, "receiver", "engine");
    let first = client(&daemon, "first");
    echo(&first, &first.peer("receiver").unwrap());
    receiver.pause();
    fill_with_departed(&|| client(&daemon, ""), "receiver", false);
    receiver.signal(Signal::CONT);
    let me = client(&daemon, "me");
    echo(&me, &me.peer("receiver").unwrap());
}

#[test]
fn a_locked_memory_limit_does_not_stop_the_engine() {
    let site = Site::new();
    let mut limited = Command::new("prlimit");
    site.apply(&mut limited)
        .arg("--memlock=65536")
        .arg(corelane_tests::artifacts::corelane())
        .arg("run");
    let _engine = Process::capturing(&mut limited);
    let me: Client = eventually("the engine", || site.options().attach().ok());
    me.alloc(16 << 20).unwrap();
}
