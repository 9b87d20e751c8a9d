//! Processes that are killed, paused, restarted or forked.

use std::os::fd::AsFd;
use std::time::Duration;

use corelane::abi::VERSION;
use corelane::abi::control::{Reply, Request};
use corelane::abi::stage::Stage;
use corelane::{Client, ErrorKind, Filter, Op};
use corelane_tests::actor::{ECHO, FORK, REGION_LEN};
use corelane_tests::daemon::Site;
use corelane_tests::identity::identity;
use corelane_tests::process::Signal;
use corelane_tests::waiting::{PATIENCE, eventually};

use crate::cast::*;
use crate::rogue::Caller;

#[test]
fn a_killed_peer_fails_all_that_waits_for_it() {
    let [near, far] = two_hosts("");
    let local = Site::new().start();
    for (home, away, path) in [
        (&local, &local, "direct"),
        (&local, &local, "engine"),
        (&near, &far, "engine"),
    ] {
        let (me, victim) = (client(home, ""), actor(away, "victim", path));
        let address = if std::ptr::eq(home, away) {
            "victim".into()
        } else {
            format!("victim@{}", away.address())
        };
        let peer = me.peer(&address).unwrap();
        let [_, foreign] = keys(&me, &peer);
        victim.pause();
        let waiting = [
            Op::recv(Filter::any().from(&peer), Vec::new()),
            Op::send_buffer(&peer, 0, vec![0; 1 << 20]),
            Op::fetch_add(&peer, &foreign, 0, 1),
        ];
        let count = waiting.map(|op| me.post(op).unwrap()).len();
        assert!(me.wait(Duration::from_millis(20)).is_none());
        drop(victim);
        for _ in 0..count {
            let error = me.wait(PATIENCE).unwrap().result.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PeerLost, "{path}: {error}");
        }
        let error = me.send(&peer, 0, b"").unwrap_err().to_string();
        assert!(
            error.contains("victim") && error.contains("has died"),
            "{error}"
        );
    }
}

#[test]
fn a_killed_engine_fails_what_goes_through_it_and_clients_attach_to_the_next() {
    let site = Site::new();
    let daemon = site.start();
    let (_near, _behind) = (
        actor(&daemon, "near", "direct"),
        actor(&daemon, "behind", "engine"),
    );
    let me = client(&site, "me");
    let (near, behind) = (me.peer("near").unwrap(), me.peer("behind").unwrap());
    let (near_keys, behind_keys) = (keys(&me, &near), keys(&me, &behind));
    let local = me.register(vec![0; REGION_LEN]).unwrap();
    behind_keys
        .iter()
        .for_each(|key| write_and_read_back(&me, &behind, &local, key, 5));

    me.post(Op::recv(Filter::any().from(&behind), Vec::new()))
        .unwrap();
    drop(daemon);
    let error = me.wait(PATIENCE).unwrap().result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::EngineLost, "{error}");
    assert!(!me.is_attached());
    assert_eq!(me.run(Op::nop()).unwrap_err().kind(), ErrorKind::EngineLost);
    // Direct traffic needs no engine, even for regions that it has not used before.
    let made_meanwhile = me.alloc(REGION_LEN).unwrap();
    echo(&me, &near);
    near_keys
        .iter()
        .for_each(|key| write_and_read_back(&me, &near, &made_meanwhile, key, 6));

    let daemon = site.start();
    let behind = me.peer("behind").unwrap();
    for local in [&local, &made_meanwhile] {
        behind_keys
            .iter()
            .for_each(|key| assert_holds(&me, &behind, local, key, 5));
    }
    daemon.await_client("near");
    echo(&me, &near);
    assert!(near == me.peer("near").unwrap());
}

#[test]
fn a_silent_host_fails_what_waits_for_it() {
    // Long enough that a busy machine is not taken for a lost host before the pause.
    let [near, far] = two_hosts("peer_timeout = '6s'");
    let _actor = actor(&far, "far", "engine");
    let me = client(&near, "me");
    let peer = me.peer(&format!("far@{}", far.address())).unwrap();
    let ([key, _], local) = (keys(&me, &peer), me.alloc(REGION_LEN).unwrap());
    far.process.pause();
    let error = me.run(Op::read(&peer, &local, &key, WHOLE)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
    assert!(error.to_string().contains("peer_timeout"), "{error}");
}

#[test]
fn a_paused_client_stays_and_delays_nobody_else() {
    let daemon = Site::new().start();
    for path in PATHS {
        let (paused, _other) = (
            actor(&daemon, &format!("paused-{path}"), path),
            actor(&daemon, path, path),
        );
        let me = client(&daemon, "");
        let (slow, quick) = (
            me.peer(&format!("paused-{path}")).unwrap(),
            me.peer(path).unwrap(),
        );
        let ([_, foreign], quick_keys) = (keys(&me, &slow), keys(&me, &quick));
        paused.pause();
        while me.try_send(&slow, 0, &[0; 1000]).is_ok() {}
        let stuck = me.post(Op::fetch_add(&slow, &foreign, 0, 1)).unwrap();
        let hurried = Op::fetch_add(&slow, &foreign, 8, 1).timeout(Duration::from_millis(30));
        assert_eq!(me.run(hurried).unwrap_err().kind(), ErrorKind::TimedOut);

        echo(&me, &quick);
        let local = me.alloc(REGION_LEN).unwrap();
        quick_keys
            .iter()
            .for_each(|key| write_and_read_back(&me, &quick, &local, key, 9));
        assert!(me.poll().is_none());

        paused.signal(Signal::CONT);
        let completion = me.wait(PATIENCE).unwrap();
        assert_eq!((completion.id, completion.result), (stuck, Ok(())));
        echo(&me, &slow);
    }
}

#[test]
fn old_keys_never_reach_a_successor() {
    let daemon = Site::new().start();
    for path in PATHS {
        let me = client(&daemon, "");
        let first = actor(&daemon, path, path);
        let old = me.peer(path).unwrap();
        let (old_keys, local) = (keys(&me, &old), me.alloc(REGION_LEN).unwrap());
        old_keys
            .iter()
            .for_each(|key| write_and_read_back(&me, &old, &local, key, 1));
        // An answer that is never received must not stand between this client and the successor.
        me.send(&old, ECHO, b"").unwrap();
        keys(&me, &old);
        drop(first);
        assert_eq!(
            me.recv(Filter::tag(0).from(&old)).unwrap_err().kind(),
            ErrorKind::PeerLost
        );

        let _second = actor(&daemon, path, path);
        let new = me.peer(path).unwrap();
        for (old_key, new_key) in old_keys.iter().zip(keys(&me, &new)) {
            let write = |peer| {
                me.run(Op::write(peer, &local, old_key, WHOLE))
                    .unwrap_err()
                    .kind()
            };
            assert_eq!(
                [write(&old), write(&new)],
                [ErrorKind::PeerLost, ErrorKind::BadKey]
            );
            assert_holds(&me, &new, &me.alloc(REGION_LEN).unwrap(), &new_key, 0);
        }
    }
}

#[test]
fn a_crash_at_any_step_of_attach_frees_the_name_at_once() {
    let daemon = Site::new().start();
    for steps in 0..=4 {
        let (caller, (_stage, stage)) = (Caller::new(&daemon), Stage::create().unwrap());
        let requests = [
            (Request::Hello { version: VERSION }, vec![]),
            (Request::Attach(identity("", "same")), vec![stage]),
            (Request::OpenLane { lane: 0, id: 1 }, vec![]),
            (Request::OpenLane { lane: 1, id: 2 }, vec![]),
        ];
        requests
            .into_iter()
            .take(steps)
            .for_each(|(request, fds)| caller.0.send(&request, fds));
        drop(caller);
        client(&daemon, "same").run(Op::nop()).unwrap();
    }
    eventually("the last client to go", || {
        (daemon.stat()["cores"][0]["lanes"] == 0).then_some(())
    });
    assert_eq!(daemon.stat()["clients"], serde_json::json!([]));
}

#[test]
fn a_forked_child_gets_errors_and_keeps_no_name_alive() {
    let daemon = Site::new().start();
    let mut parent = actor(&daemon, "parent", "direct");
    let me = client(&daemon, "me");
    let (peer, _keeps_the_child) = (me.peer("parent").unwrap(), parent.stdin());
    me.send(&peer, FORK, b"").unwrap();
    parent.await_log("child: [Some(Forked), Some(Forked), Some(Forked), Some(Forked)]");
    echo(&me, &peer);
    drop(parent);
    assert_eq!(
        me.recv(Filter::any().from(&peer)).unwrap_err().kind(),
        ErrorKind::PeerLost
    );
    client(&daemon, "parent");
}

#[test]
fn another_version_is_refused_with_both_named() {
    let daemon = Site::new().start();
    let caller = Caller::new(&daemon);
    caller
        .0
        .socket()
        .send(br#"{"Hello":{"version":77}}"#, &[])
        .unwrap();
    let (Reply::Refused { reason }, _) = caller.hear() else {
        panic!("not refused")
    };
    assert!(
        reason.contains("version 77") && reason.contains(&format!("version {VERSION};")),
        "{reason}"
    );
}

#[test]
fn a_stopping_engine_delivers_what_it_had_accepted() {
    let [near, far] = two_hosts("[engine]\nrestart_timeout = '100ms'");
    let (sender, receiver) = (client(&near, "sender"), client(&far, "receiver"));
    let peer = sender.peer(&receiver.address()).unwrap();
    (0..1000u64).for_each(|tag| sender.send(&peer, tag, &tag.to_le_bytes()).unwrap());
    near.stop().success();
    (0..1000).for_each(|tag| assert_eq!(receiver.recv(Filter::any()).unwrap().tag, tag));
    let error = sender
        .recv(Filter::any().from(&peer))
        .unwrap_err()
        .to_string();
    assert!(error.contains("stop"), "{error}");
}

#[test]
fn a_death_makes_the_descriptor_readable() {
    let daemon = Site::new().start();
    let (victim, me): (_, Client) = (actor(&daemon, "victim", "direct"), client(&daemon, "me"));
    let peer = me.peer("victim").unwrap();
    echo(&me, &peer);
    me.post(Op::recv(Filter::any().from(&peer), Vec::new()).timeout(Duration::MAX))
        .unwrap();
    while !me.arm() {}
    drop(victim);
    let mut watched = [rustix::event::PollFd::from_borrowed_fd(
        me.as_fd(),
        rustix::event::PollFlags::IN,
    )];
    assert_eq!(
        rustix::event::poll(&mut watched, Some(&PATIENCE.try_into().unwrap())),
        Ok(1)
    );
    assert_eq!(
        me.wait(PATIENCE).unwrap().result.unwrap_err().kind(),
        ErrorKind::PeerLost
    );
}

#[test]
fn a_client_of_an_embedded_engine_is_promised_no_successor() {
    corelane_tests::alone::alone(|| {
        let engine = corelane_engine::Engine::embedded(&Default::default()).unwrap();
        let me: corelane::Client = engine.attach(&corelane::Options::new()).unwrap();
        drop(engine);
        let error = eventually("the engine's loss", || me.run(Op::nop()).err());
        assert!(!error.to_string().contains("attaches again"), "{error}");
    });
}
