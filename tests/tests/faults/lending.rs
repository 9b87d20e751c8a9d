//! Regions that are lent over direct links: a paused peer delays nobody, and a peer gets no memory
//! without its key.

use std::fs;
use std::process::Command;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use corelane::{
    Client, ErrorKind, Filter, Key, Message, Multi, Op, Peer, Piece, Region, RegionOptions,
};
use corelane_tests::actor::{ECHO, READ, REGION_LEN, SCRIBBLE};
use corelane_tests::daemon::{Daemon, Site};
use corelane_tests::process::{Process, Signal, run};
use corelane_tests::skip;
use corelane_tests::waiting::{PATIENCE, eventually};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use rustix::process::{Pid, kill_process};

use crate::cast::*;

/// An actor of this user that shares the daemon, and can see no other process.
struct Pod {
    _unshare: Process,
    pid: u32,
}

impl Pod {
    fn start(daemon: &Daemon, name: &str) -> Option<Self> {
        let unshare = || {
            let mut command = Command::new("unshare");
            command.args(["--map-root-user", "--pid", "--kill-child", "--mount-proc"]);
            command
        };
        run(unshare().arg("true")).status.success().then_some(())?;
        let process = Process::spawn(daemon.apply(&mut unshare()).args([ACTOR, name, "direct"]));
        daemon.await_client(name);
        let children = format!("/proc/{0}/task/{0}/children", process.id());
        Some(Self {
            pid: fs::read_to_string(children).ok()?.trim().parse().ok()?,
            _unshare: process,
        })
    }

    fn pause(&self) {
        kill_process(Pid::from_raw(self.pid as i32).unwrap(), Signal::STOP).unwrap();
        eventually("the pod to stop", || {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap();
            let stat = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("stat"));
            let is_stopped = threads.all(|it| stat(it.unwrap()).unwrap().contains(") T"));
            is_stopped.then_some(())
        });
    }
}

fn mapped_regions(pid: u32) -> usize {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    maps.matches("memfd:corelane-region").count()
}

fn both_kinds(client: &Client) -> [Region; 2] {
    [
        client.alloc(REGION_LEN),
        client.register(vec![0; REGION_LEN]),
    ]
    .map(Result::unwrap)
}

fn have_read(me: &Client, peer: &Peer, region: &Region) {
    me.send(peer, READ, &region.key().to_bytes()).unwrap();
    me.recv(Filter::tag(READ).from(peer)).unwrap();
}

/// Learns the keys by another client, so that the one under test has used nothing.
fn keys_of(site: &Site, name: &str) -> [Key; 2] {
    let scout = client(site, "");
    keys(&scout, &scout.peer(name).unwrap())
}

#[test]
fn a_paused_owner_is_read_and_written_at_first_contact() {
    let daemon = Site::new().start();
    let (owner, keys) = (actor(&daemon, "owner", "direct"), keys_of(&daemon, "owner"));
    owner.pause();
    let me = client(&daemon, "me");
    let (peer, local) = (me.peer("owner").unwrap(), me.alloc(REGION_LEN).unwrap());
    for key in &keys {
        write_and_read_back(&me, &peer, &local, key, 3);
    }
    let stale = me.run(Op::read(&peer, &local, &local.key(), WHOLE));
    assert_eq!(stale.unwrap_err().kind(), ErrorKind::BadKey);
}

#[test]
fn an_owner_that_is_paused_with_its_embedded_engine_is_reached_too() {
    let daemon = Site::new().start();
    let owner = Process::spawn(
        daemon
            .apply(&mut Command::new(ACTOR))
            .args(["owner", "embedded"]),
    );
    let keys = keys_of(&daemon, "owner");
    owner.pause();
    let me = client(&daemon, "me");
    let (peer, local) = (me.peer("owner").unwrap(), me.alloc(REGION_LEN).unwrap());
    for key in &keys {
        write_and_read_back(&me, &peer, &local, key, 3);
    }
    me.send(&peer, ECHO, b"sent meanwhile").unwrap();
    owner.signal(Signal::CONT);
    assert_eq!(
        me.recv(Filter::any().from(&peer)).unwrap().data,
        b"sent meanwhile"
    );
    echo(&me, &peer);
}

#[test]
fn the_engine_lends_for_a_paused_owner_in_another_container() {
    let daemon = Site::new().start();
    let Some(owner) = Pod::start(&daemon, "owner") else {
        skip!("this host has no unprivileged namespaces");
    };
    let [shared, foreign] = keys_of(&daemon, "owner");
    owner.pause();
    let me = client(&daemon, "me");
    let (peer, local) = (me.peer("owner").unwrap(), me.alloc(REGION_LEN).unwrap());
    // Only its owner can copy that one, and the other must not wait behind it.
    me.post(Op::read(&peer, &local, &foreign, WHOLE)).unwrap();
    write_and_read_back(&me, &peer, &local, &shared, 3);
    assert!(me.poll().is_none());
}

#[test]
fn work_that_waits_for_an_owner_holds_up_only_its_region_and_a_flush() {
    let daemon = Site::new().start();
    let (owner, me) = (actor(&daemon, "owner", "direct"), client(&daemon, "me"));
    let (peer, local) = (me.peer("owner").unwrap(), me.alloc(REGION_LEN).unwrap());
    let [shared, foreign] = keys(&me, &peer);
    owner.pause();
    let [atomic, read, flush] = [
        Op::fetch_add(&peer, &foreign, 0, 1),
        Op::read(&peer, &local, &shared, WHOLE),
        Op::flush(&peer),
    ]
    .map(|op| me.post(op).unwrap());
    let next = || me.wait(PATIENCE).map(|it| (it.id, it.result));
    assert_eq!(next(), Some((read, Ok(()))));
    assert!(me.wait(Duration::from_millis(20)).is_none());
    owner.signal(Signal::CONT);
    assert_eq!(
        [next(), next()],
        [atomic, flush].map(|id| Some((id, Ok(()))))
    );
}

#[test]
fn a_paused_reader_delays_no_deregistration_and_lets_go_when_it_runs() {
    let daemon = Site::new().start();
    let (reader, me) = (actor(&daemon, "reader", "direct"), client(&daemon, "me"));
    let (peer, regions) = (me.peer("reader").unwrap(), both_kinds(&me));
    regions.iter().for_each(|it| have_read(&me, &peer, it));
    assert_eq!(mapped_regions(reader.id()), 2);
    reader.pause();
    regions.iter().for_each(|it| it.deregister().unwrap());
    reader.signal(Signal::CONT);
    eventually("the reader to unmap the region", || {
        (mapped_regions(reader.id()) == 1).then_some(())
    });
}

#[test]
fn a_writer_that_is_paused_in_mid_stream_never_writes_deregistered_memory() {
    let daemon = Site::new().start();
    let (writer, me) = (actor(&daemon, "writer", "direct"), client(&daemon, "me"));
    let peer = me.peer("writer").unwrap();
    for round in 0..24 {
        let (len, is_shared) = ([8, 64 << 10, REGION_LEN][round % 3], round % 4 == 3);
        let region = match is_shared {
            true => me.alloc(len).unwrap(),
            false => me.register(vec![0; len]).unwrap(),
        };
        me.send(&peer, SCRIBBLE, &region.key().to_bytes()).unwrap();
        let bytes = || region.bytes().view().to_vec();
        eventually("the first write", || (bytes()[0] == 1).then_some(()));
        // A mapped copy cannot be called off half-way, so that writer is left running.
        if !is_shared {
            writer.pause();
        }
        region.deregister().unwrap();
        region.bytes().fill(0);
        writer.signal(Signal::CONT);
        me.recv(Filter::tag(SCRIBBLE).from(&peer)).unwrap();
        assert!(bytes() == vec![0; len], "round {round}");
    }
}

#[test]
fn foreign_memory_is_freed_after_a_detach_however_late_the_engine_lets_go() {
    let daemon = Site::new().start();
    let (me, token) = (client(&daemon, "me"), Arc::new(()));
    let mut bytes = vec![0; 8];
    let (start, owner) = (bytes.as_mut_ptr(), (bytes, token.clone()));
    // SAFETY: the vector is the owner, and is not otherwise used.
    let region = unsafe { me.register_raw(start, 8, owner, &RegionOptions::new()) }.unwrap();
    daemon.process.pause();
    drop((region, me));
    assert_eq!(Arc::strong_count(&token), 2);
    daemon.process.signal(Signal::CONT);
    eventually("the memory to be freed", || {
        (Arc::strong_count(&token) == 1).then_some(())
    });
}

#[test]
fn the_owner_of_memory_that_an_operation_held_last_may_call_the_lane() {
    struct Owner(
        Arc<Client<Multi>>,
        mpsc::Sender<()>,
        #[expect(dead_code)] Vec<u8>,
    );
    impl Drop for Owner {
        fn drop(&mut self) {
            self.0.run(Op::nop()).unwrap();
            self.1.send(()).unwrap();
        }
    }
    let daemon = Site::new().start();
    let me = Arc::new(daemon.options().attach::<Multi>().unwrap());
    let (myself, remote) = (me.peer(&me.address()).unwrap(), me.alloc(8).unwrap());
    let ((dropped, drops), mut bytes) = (mpsc::channel(), vec![0; 8]);
    let (start, owner) = (bytes.as_mut_ptr(), Owner(Arc::clone(&me), dropped, bytes));
    // SAFETY: the vector is in the owner, and is not otherwise used.
    let local = unsafe { me.register_raw(start, 8, owner, &RegionOptions::new()) }.unwrap();
    me.send(&myself, 0, b"").unwrap();
    me.run(Op::flush(&myself)).unwrap();
    daemon.process.pause();
    let piece = Piece { len: 8, ..WHOLE };
    me.post(Op::write(&myself, &local, &remote.key(), piece))
        .unwrap();
    // The lane is in use until the region has gone, so only then does it see the write's end.
    let deregister = |_: Message<'_>| {
        daemon.process.signal(Signal::CONT);
        local.deregister().unwrap();
        drop(local);
    };
    me.recv_with(Filter::any(), deregister).unwrap();
    drops.recv_timeout(PATIENCE).unwrap();
}

#[test]
fn a_large_send_lends_its_region_only_to_a_receiver_that_could_take_it() {
    let daemon = Site::new().start();
    let Some(pod) = Pod::start(&daemon, "pod") else {
        skip!("this host has no unprivileged namespaces");
    };
    let (neighbour, me) = (actor(&daemon, "neighbour", "direct"), client(&daemon, "me"));
    let region = me.alloc(REGION_LEN).unwrap();
    region.bytes().fill(9);
    let borrowed_after_a_send = |name, pid| {
        let peer = me.peer(name).unwrap();
        let send = Op::send_buffer(&peer, ECHO, region.slice(4096, 64 << 10));
        me.run(send).unwrap();
        assert!(me.recv(Filter::tag(ECHO).from(&peer)).unwrap().data == [9; 64 << 10]);
        mapped_regions(pid) - 1
    };
    assert_eq!(borrowed_after_a_send("pod", pod.pid), 0);
    assert_eq!(borrowed_after_a_send("neighbour", neighbour.id()), 1);
    have_read(&me, &me.peer("pod").unwrap(), &region);
    assert_eq!(borrowed_after_a_send("pod", pod.pid), 1);
}

#[test]
fn memory_that_cannot_be_read_is_refused_with_the_remedy() {
    let daemon = Site::new().start();
    let me = client(&daemon, "me");
    for len in [1 << 20, 64 << 20] {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, and is never unmapped.
        unsafe {
            let start = mmap_anonymous(std::ptr::null_mut(), len, access, MapFlags::PRIVATE);
            let start = start.unwrap();
            let register = || me.register_raw(start.cast(), len, (), &RegionOptions::new());
            register().unwrap().deregister().unwrap();
            // As CUDA reserves a device's addresses.
            mprotect(start.byte_add(len / 2), 1, MprotectFlags::empty()).unwrap();
            let error = register().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(
                error.to_string().contains("corelane_gpu::enable"),
                "{error}"
            );
        }
    }
}
