//! What a flush or a notification has vouched for arrives, and a stopping engine lets work finish.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use corelane::{Client, ErrorKind, Filter, Op, Piece};
use corelane_tests::actor::ECHO;
use corelane_tests::daemon::Site;
use corelane_tests::process::Signal;
use corelane_tests::waiting::{PATIENCE, SetOnDrop, eventually};

use crate::cast::*;

const NOTHING: Piece = Piece {
    local: 0,
    remote: 0,
    len: 8,
};

#[test]
fn what_was_vouched_for_outlives_the_sender_and_both_engines() {
    for signal in [Signal::KILL, Signal::TERM] {
        let [near, far] = two_hosts("");
        let receiver = client(&far, "receiver");
        let target = receiver.alloc(8).unwrap();
        // Together they send more than the receiver's ring holds, and it makes no call.
        let senders = [(); 4].map(|()| client(&near, ""));
        for (number, sender) in senders.iter().enumerate() {
            let (peer, local) = (
                sender.peer(&receiver.address()).unwrap(),
                sender.alloc(8).unwrap(),
            );
            (0..12).for_each(|_| sender.send(&peer, 1, &[7; 16_000]).unwrap());
            let key = target.key();
            let vouch = match number % 2 {
                0 => Op::flush(&peer),
                _ => Op::read(&peer, &local, &key, NOTHING).notify(2, b"read"),
            };
            sender.run(vouch).unwrap();
        }
        for daemon in [far, near] {
            daemon.process.signal(signal);
            daemon.process.finish();
        }
        drop(senders);
        let count = |tag| {
            let next = || receiver.try_recv(Filter::tag(tag), |_| ()).unwrap();
            std::iter::from_fn(next).count()
        };
        eventually("the engine's loss", || {
            (!receiver.is_attached()).then_some(())
        });
        receiver.poll();
        assert_eq!((count(1), count(2)), (48, 2), "after {signal:?}");
    }
}

#[test]
fn a_flush_waits_while_a_paused_receiver_has_no_room() {
    let [near, far] = two_hosts("");
    let actor = actor(&far, "actor", "engine");
    let senders = [(); 2].map(|()| client(&near, ""));
    let peers = senders
        .each_ref()
        .map(|it| it.peer(&format!("actor@{}", far.address())).unwrap());
    senders
        .iter()
        .zip(&peers)
        .for_each(|(sender, peer)| echo(sender, peer));
    actor.pause();
    let flush = |at: usize, timeout| senders[at].run(Op::flush(&peers[at]).timeout(timeout));
    for (sender, peer) in senders.iter().zip(&peers) {
        (0..12).for_each(|_| sender.send(peer, 9, &[7; 16_000]).unwrap());
        if sender.name() == senders[0].name() {
            flush(0, PATIENCE).unwrap();
        }
    }
    let error = flush(1, Duration::from_millis(200)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    actor.signal(Signal::CONT);
    flush(1, PATIENCE).unwrap();
}

/// Until then its end is with the engine, and would die with that.
#[test]
fn nothing_is_vouched_for_before_the_peer_has_its_end_of_a_direct_link() {
    let daemon = Site::new().start();
    let (owner, scout) = (actor(&daemon, "owner", "direct"), client(&daemon, "scout"));
    let [key, _] = keys(&scout, &scout.peer("owner").unwrap());
    owner.pause();
    let [sender, notifier] = [(); 2].map(|()| client(&daemon, ""));
    let [to_send, to_notify] = [&sender, &notifier].map(|it| it.peer("owner").unwrap());
    sender.run(Op::flush(&to_send)).unwrap();
    sender.send(&to_send, ECHO, b"").unwrap();
    sender.post(Op::flush(&to_send)).unwrap();
    let local = notifier.alloc(8).unwrap();
    let read = || Op::read(&to_notify, &local, &key, NOTHING);
    notifier.run(read()).unwrap();
    notifier.post(read().notify(ECHO, b"")).unwrap();
    for client in [&sender, &notifier] {
        assert!(client.wait(Duration::from_millis(20)).is_none());
    }
    owner.signal(Signal::CONT);
    for client in [&sender, &notifier] {
        client.wait(PATIENCE).unwrap().result.unwrap();
        client.recv(Filter::tag(ECHO)).unwrap();
    }
}

#[test]
fn a_stopping_engine_lets_transfers_and_large_messages_towards_it_finish() {
    const LEN: usize = 16 << 20;
    for signal in [Signal::TERM, Signal::HUP] {
        let [near, far] = two_hosts("[engine]\ndrain = '100s'");
        let (me, owner) = (client(&near, "me"), client(&far, "owner"));
        let (local, remote) = (me.alloc(LEN).unwrap(), owner.alloc(LEN).unwrap());
        let (peer, key) = (me.peer(&owner.address()).unwrap(), remote.key());
        let whole = Piece {
            len: LEN as u64,
            ..NOTHING
        };
        let message = owner.alloc(LEN).unwrap();
        owner.post(Op::recv(Filter::any(), &message)).unwrap();
        me.post(Op::send(&peer, 1, &vec![7; LEN])).unwrap();
        let is_under_way = || (message.word(0).unwrap().load(SeqCst) != 0).then_some(());
        eventually("the message's first bytes", is_under_way);
        for _ in 0..4 {
            me.post(Op::read(&peer, &local, &key, whole)).unwrap();
            me.post(Op::write(&peer, &local, &key, whole)).unwrap();
        }
        me.post(Op::nop()).unwrap();
        far.process.signal(signal);
        (0..10).for_each(|_| me.wait(PATIENCE).unwrap().result.unwrap());
        owner.wait(PATIENCE).unwrap().result.unwrap();
        far.process.finish().success();
    }
}

#[test]
fn an_engine_started_with_nohup_outlives_a_hangup() {
    let site = Site::new();
    let mut command = std::process::Command::new("nohup");
    let run = site
        .apply(&mut command)
        .arg(corelane_tests::artifacts::corelane())
        .arg("run");
    let daemon = corelane_tests::process::Process::capturing(run);
    eventually("the engine", || {
        daemon.output().starts_with("ready").then_some(())
    });
    daemon.signal(Signal::HUP);
    daemon.signal(Signal::TERM);
    assert!(daemon.await_log("draining").contains("SIGTERM"));
}

/// A pair of clients on each path.
pub fn on_each_path(check: impl Fn(&dyn Fn() -> Client, &dyn Fn() -> Client)) {
    let (local, [near, far]) = (Site::new().start(), two_hosts(""));
    for (near, far, is_direct) in [
        (&local, &local, true),
        (&local, &local, false),
        (&near, &far, true),
    ] {
        let attach = |site: &Site| site.options().direct(is_direct).attach().unwrap();
        check(&|| attach(near), &|| attach(far));
    }
}

#[test]
fn posted_work_goes_on_while_neither_application_calls() {
    const LEN: usize = 1 << 20;
    on_each_path(|near, far| {
        let (sender, receiver) = (near(), far());
        let (source, target) = (sender.alloc(LEN).unwrap(), receiver.alloc(3 * LEN).unwrap());
        source.bytes().fill(7);
        for at in 0..3 {
            receiver
                .post(Op::recv(Filter::any(), target.slice(at * LEN, LEN)))
                .unwrap();
        }
        // The peer has yet to be reached.
        let peer = sender.peer(&receiver.address()).unwrap();
        sender.post(Op::send(&peer, 0, &[7; 8])).unwrap();
        sender.post(Op::send(&peer, 0, &vec![7; LEN])).unwrap();
        sender.post(Op::send_buffer(&peer, 0, &source)).unwrap();
        for end in [8, 2 * LEN, 3 * LEN] {
            let last = target.word(end - 8).unwrap();
            eventually("a message's last bytes", || {
                (last.load(SeqCst) != 0).then_some(())
            });
        }
        for client in [&sender, &receiver] {
            (0..3).for_each(|_| client.wait(PATIENCE).unwrap().result.unwrap());
        }
    });
}

#[test]
fn a_long_copy_on_a_direct_link_outlasts_its_post_and_needs_no_other_call() {
    const LEN: usize = 32 << 20;
    let daemon = Site::new().start();
    let (me, owner) = (client(&daemon, "me"), client(&daemon, "owner"));
    let (peer, local) = (me.peer("owner").unwrap(), me.alloc(LEN).unwrap());
    let bytes = (1..=251).collect::<Vec<u8>>().repeat(LEN / 251 + 1);
    let whole = [Piece {
        len: LEN as u64,
        ..NOTHING
    }];
    let page = |number: u64| Piece {
        local: number << 12,
        remote: number << 12,
        len: 1 << 12,
    };
    let pages: Vec<_> = (0..LEN as u64 >> 12).map(page).collect();
    for remote in [owner.alloc(LEN), owner.register(vec![0; LEN])].map(Result::unwrap) {
        let key = remote.key();
        me.run(Op::read(&peer, &local, &key, NOTHING)).unwrap();
        for (is_read, pieces) in [
            (true, &whole[..]),
            (true, &pages),
            (false, &whole),
            (false, &pages),
        ] {
            let (source, sink) = if is_read {
                (&remote, &local)
            } else {
                (&local, &remote)
            };
            source.bytes().write(0, &bytes[..LEN]);
            let has_ended = || sink.word(LEN - 8).unwrap().load(SeqCst) != 0;
            // The service thread finishes it first only if this one loses its CPU for long.
            let is_outlasted = |_| {
                sink.bytes().fill(0);
                let copy = if is_read {
                    Op::read_pages
                } else {
                    Op::write_pages
                };
                me.post(copy(&peer, &local, &key, pieces)).unwrap();
                let is_outlasted = !has_ended();
                eventually("the copy's end", || has_ended().then_some(()));
                me.wait(PATIENCE).unwrap().result.unwrap();
                assert!(sink.bytes().view().to_vec() == bytes[..LEN]);
                is_outlasted
            };
            assert!((0..20).any(is_outlasted));
        }
    }
}

/// The pauses hand the lanes to and from their service threads, while sends use the same rings.
#[test]
fn the_service_thread_and_the_application_share_a_lane_without_harm() {
    on_each_path(|near, far| {
        let (sender, receiver) = (near(), far());
        let peer = sender.peer(&receiver.address()).unwrap();
        sender.send(&peer, ECHO, b"").unwrap();
        receiver.recv(Filter::tag(ECHO)).unwrap();
        let bytes = |round: u64| vec![round as u8; 300_000];
        for round in 0..60 {
            receiver.post(Op::recv(Filter::tag(0), Vec::new())).unwrap();
            sender.post(Op::send(&peer, 0, &bytes(round))).unwrap();
            let mut sent = 0u64;
            for _ in 0..100 {
                sent += u64::from(sender.try_send(&peer, 5, &sent.to_le_bytes()).is_ok());
                thread::sleep(Duration::from_micros(round));
            }
            for number in 0..sent {
                assert_eq!(
                    receiver.recv(Filter::tag(5)).unwrap().data,
                    number.to_le_bytes()
                );
            }
            let received = receiver.wait(PATIENCE).unwrap().buffer.unwrap().into_vec();
            assert!(received == Some(bytes(round)));
            sender.wait(PATIENCE).unwrap().result.unwrap();
        }
    });
}

#[test]
fn deregistering_from_another_thread_stops_a_busy_lanes_writes() {
    on_each_path(|near, far| {
        let (reader, owner) = (near(), far());
        let source = owner.alloc(1 << 16).unwrap();
        source.bytes().fill(7);
        let (peer, key) = (reader.peer(&owner.address()).unwrap(), source.key());
        for _ in 0..20 {
            let (target, is_done) = (
                reader.register(vec![0; 1 << 16]).unwrap(),
                AtomicBool::new(false),
            );
            let last = target.word((1 << 16) - 8).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| {
                    let _done = SetOnDrop(&is_done);
                    eventually("a read", || (last.load(SeqCst) != 0).then_some(()));
                    target.deregister().unwrap();
                    target.bytes().fill(0);
                });
                while !is_done.load(SeqCst) {
                    let _ = reader.run(Op::read(
                        &peer,
                        &target,
                        &key,
                        Piece {
                            len: 1 << 16,
                            ..NOTHING
                        },
                    ));
                }
            });
            assert!(target.bytes().view().to_vec() == [0; 1 << 16]);
        }
    });
}

#[test]
fn a_depth_outside_the_limits_is_refused() {
    let daemon = Site::new().start();
    for depth in [0, 65_537] {
        let error = daemon
            .options()
            .depth(depth)
            .attach::<corelane::Single>()
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    }
}
