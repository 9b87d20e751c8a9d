//! `corelane send` and `corelane recv`: the whole stream arrives, or both ends exit 1.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{ChildStdin, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread;

use corelane_tests::daemon::{Daemon, Site};
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::process::{Process, Signal, run};
use corelane_tests::waiting::{PATIENCE, eventually};
use sha2::{Digest, Sha256};

use crate::LISTEN;

const GIB: usize = 1 << 30;

/// Writes `len` bytes in which no 4 KiB repeat, in uneven pieces, and gives their SHA-256.
fn write_stream(mut to: impl Write, len: usize) -> Vec<u8> {
    let mut block: Vec<u8> = (0..1_000_003u32)
        .map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8)
        .collect();
    let (mut hash, mut written) = (Sha256::new(), 0);
    while written < len {
        for at in (0..block.len() - 8).step_by(4096) {
            block[at..at + 8].copy_from_slice(&((written + at) as u64).to_le_bytes());
        }
        let piece = &block[..block.len().min(len - written)];
        hash.update(piece);
        to.write_all(piece).unwrap();
        written += piece.len();
    }
    hash.finalize().to_vec()
}

fn read_stream(mut from: impl Read, progress: Sender<()>) -> (usize, Vec<u8>) {
    let (mut hash, mut len, mut block) = (Sha256::new(), 0, vec![0; 1 << 20]);
    loop {
        match from.read(&mut block).unwrap() {
            0 => return (len, hash.finalize().to_vec()),
            count => {
                hash.update(&block[..count]);
                len += count;
                progress.send(()).unwrap();
            }
        }
    }
}

fn start_sender(site: &Site, peer: &str) -> (Process, ChildStdin) {
    let mut command = site.command(&["send", peer, "--timeout", "120"]);
    let mut sender = Process::spawn(command.stdin(Stdio::piped()));
    let input = sender.stdin();
    (sender, input)
}

#[track_caller]
fn check_stream(from: &Site, to: &Site, peer: &str, len: usize, transport: &str) {
    let (sender, input) = start_sender(from, peer);
    let mut receiver = Process::spawn(to.command(&["recv", "sink"]).stdout(Stdio::piped()));
    let output = receiver.stdout();
    let writing = thread::spawn(move || write_stream(input, len));
    let (progress, has_moved) = mpsc::channel();
    let reading = thread::spawn(move || read_stream(output, progress));
    while has_moved.recv_timeout(PATIENCE).is_ok() {}
    for end in [sender, receiver] {
        let ended = end.finish();
        assert!(
            ended.log.contains(&format!("transport=\"{transport}\"")),
            "{ended:#?}"
        );
        ended.success();
    }
    assert_eq!(reading.join().unwrap(), (len, writing.join().unwrap()));
}

/// Two engines that share no runtime folder, and the address of "sink" behind the second.
fn over_tcp() -> (Daemon, Daemon, String) {
    let start = |listen| {
        Site::new()
            .config(&format!("{listen}select.transports = 'shm,tcp'"))
            .start()
    };
    let (near, far) = (start(""), start(LISTEN));
    let peer = format!("sink@{}", far.address());
    (near, far, peer)
}

#[test]
fn a_gibibyte_has_the_same_sha256_over_shm() {
    let daemon = Site::new().start();
    check_stream(&daemon, &daemon, "sink", GIB, "shm");
}

#[test]
fn a_gibibyte_has_the_same_sha256_over_rc_mlx5_on_the_model() {
    let fabric = Fabric::new();
    let hosts = [(); 2].map(|()| fabric.host([Nic::default()]));
    let [near, far] = (hosts.each_ref()).map(|host| {
        Site::new()
            .config(LISTEN)
            .start_with(|command| host.apply(command))
    });
    check_stream(
        &near,
        &far,
        &format!("sink@{}", far.address()),
        GIB,
        "rc_mlx5",
    );
    assert!(hosts[0].nic(0).counters().bytes_sent >= GIB as u64);
    assert_eq!(fabric.violations(), [""; 0]);
}

#[test]
fn streams_of_any_length_arrive_here_and_over_tcp() {
    let (near, far, peer) = over_tcp();
    for len in [0, 1, corelane::MAX_IN_PLACE + 1, (5 << 20) + 3] {
        check_stream(&far, &far, "sink", len, "shm");
        check_stream(&near, &far, &peer, len, "tcp");
    }
}

/// A sender and a receiver between which some bytes have passed, and the input, still open.
fn under_way(from: &Site, to: &Site, peer: &str) -> (Process, Process, ChildStdin) {
    let receiver = Process::capturing(&mut to.command(&["recv", "sink"]));
    let (sender, mut input) = start_sender(from, peer);
    input.write_all(b"so far").unwrap();
    eventually("the first bytes", || {
        (receiver.output() == "so far").then_some(())
    });
    (sender, receiver, input)
}

#[test]
fn the_death_of_either_end_fails_the_other_even_while_the_input_is_silent() {
    let (near, far, remote) = over_tcp();
    for (from, peer) in [(&far, "sink"), (&near, remote.as_str())] {
        let (sender, receiver, _input) = under_way(from, &far, peer);
        sender.signal(Signal::KILL);
        receiver.finish().failure(1, "broke off after 6 bytes");

        let (sender, receiver, _input) = under_way(from, &far, peer);
        receiver.signal(Signal::KILL);
        sender.finish().failure(1, "is incomplete");
    }
}

#[test]
fn the_death_of_an_engine_between_them_fails_both_ends() {
    let (near, far, peer) = over_tcp();
    let (sender, receiver, _input) = under_way(&near, &far, &peer);
    drop(far);
    sender.finish().failure(1, "is incomplete");
    receiver.finish().failure(1, "broke off");
}

#[test]
fn a_receiver_that_cannot_write_tells_the_sender_why() {
    let daemon = Site::new().start();
    for input in [daemon.config_file(), "/dev/zero".into()] {
        std::fs::write(daemon.config_file(), "# a few bytes").unwrap();
        let full = File::options().write(true).open("/dev/full").unwrap();
        let receiver = Process::spawn(daemon.command(&["recv", "sink"]).stdout(full));
        let sent = run(daemon
            .command(&["send", "sink"])
            .stdin(File::open(input).unwrap()));
        sent.failure(1, "No space left on device");
        receiver.finish().failure(1, "No space left on device");
    }
}

#[test]
fn a_sender_that_cannot_read_fails_both_ends() {
    let daemon = Site::new().start();
    let receiver = Process::capturing(&mut daemon.command(&["recv", "sink"]));
    let folder = File::open(daemon.folder()).unwrap();
    run(daemon.command(&["send", "sink"]).stdin(folder)).failure(1, "cannot read standard input");
    receiver.finish().failure(1, "broke off");
}

#[test]
fn a_second_sender_waits_for_the_next_receiver() {
    let daemon = Site::new().start();
    let (first, receiver, input) = under_way(&daemon, &daemon, "sink");
    run(&mut daemon.command(&["send", "sink", "--timeout", "1"])).failure(1, "sink did not");
    let (second, mut second_input) = start_sender(&daemon, "sink");
    second_input.write_all(b"next").unwrap();
    eventually("the second sender to reach the first receiver", || {
        let peers = &daemon.await_client("sink")["lanes"][0]["peers"];
        (peers.as_array()?.len() == 2).then_some(())
    });
    drop((input, second_input));
    first.finish().success();
    assert_eq!(receiver.finish().success(), "so far");
    assert_eq!(
        run(&mut daemon.command(&["recv", "sink"])).success(),
        "next"
    );
    second.finish().success();
}

#[test]
fn waiting_for_the_other_end_has_a_deadline_and_names_are_checked() {
    let daemon = Site::new().start();
    for (args, code, fragment) in [
        (
            &["send", "nobody", "--timeout", "0.3"][..],
            1,
            "nobody did not appear",
        ),
        (&["recv", "sink", "--timeout", "100ms"], 1, "no sender came"),
        (&["send", "a@"], 2, "not an address"),
        (&["recv", "a\u{1b}[2J"], 2, "printable ASCII"),
        (&["send", "a", "--timeout", "soon"], 2, "not a duration"),
    ] {
        run(&mut daemon.command(args)).failure(code, fragment);
    }
    let _holder: corelane::Client = daemon.options().name("sink").attach().unwrap();
    run(&mut daemon.command(&["recv", "sink"])).failure(1, "sink");
}
