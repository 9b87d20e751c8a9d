//! Whoever should not get in is turned away with one clear line, while other traffic goes on.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use corelane_engine::net::{ConnectionId, generate_key};
use tempfile::TempDir;

use crate::node::{LISTEN, Node, PATIENCE, eventually, logged};
use crate::relay::Relay;

const VERSION: u16 = 2;

/// A listener with a key, and an engine that is already connected to it.
struct Cluster {
    listener: Node,
    bystander: (Node, ConnectionId),
    key: String,
    _folder: TempDir,
}

impl Cluster {
    fn new(handshake_timeout: &str) -> Self {
        let (folder, key) = new_key();
        let keyed = ("network.key_file", key.as_str());
        let timeout = ("network.handshake_timeout", handshake_timeout);
        let (listener, bystander) = (Node::new(&[LISTEN, keyed, timeout]), Node::new(&[keyed]));
        let connection = bystander
            .connect(&listener, listener.address())
            .0
            .connection;
        Self {
            listener,
            bystander: (bystander, connection),
            key,
            _folder: folder,
        }
    }

    fn member(&self) -> Node {
        Node::new(&[("network.key_file", &self.key)])
    }

    fn send(&self, bytes: &[u8]) -> TcpStream {
        let mut socket = TcpStream::connect(self.listener.address()).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(bytes).unwrap();
        socket
    }

    /// Sends `bytes`, expects a refusal that gives `reason`, and returns the reply.
    #[track_caller]
    fn refuses(&self, bytes: &[u8], reason: &str) -> Vec<u8> {
        let (mut socket, mut reply) = (self.send(bytes), Vec::new());
        if let Err(error) = socket.read_to_end(&mut reply) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
        logged(&[
            &format!("refused {}:", socket.local_addr().unwrap()),
            reason,
        ]);
        reply
    }

    /// Also shows that the listener has reported no new connection.
    #[track_caller]
    fn carries_on_after(&self, refusals: u64) {
        eventually(|| self.listener.counters().refused == refusals);
        self.bystander.0.net.tell(self.bystander.1, &"still here");
        assert_eq!(self.listener.told(), "still here");
    }
}

fn new_key() -> (TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("key");
    generate_key(&path).unwrap();
    (folder, path.to_str().unwrap().into())
}

/// Spelt out here, because every release must be able to read it.
fn preamble(version: u16, release: &str, purpose: u8) -> Vec<u8> {
    let release = format!("{release:\0<20}");
    [
        b"CORELANE",
        &version.to_be_bytes()[..],
        release.as_bytes(),
        &[purpose, 1],
    ]
    .concat()
}

#[test]
fn a_wrong_or_missing_key_is_refused_and_both_ends_say_why() {
    let (cluster, (_folder, other_key)) = (Cluster::new("60s"), new_key());
    let address = cluster.listener.address();
    let (reason, retry) = Node::new(&[("network.key_file", &other_key)]).fail_to_reach(address);
    assert!(
        !retry && reason.contains("its key is not this engine's"),
        "{reason}"
    );
    logged(&["refused", "its key is not this engine's"]);
    logged(&["cannot reach", address, "network.key_file"]);

    let (reason, retry) = Node::new(&[]).fail_to_reach(address);
    assert!(
        !retry && reason.contains("it has a key and this engine has none"),
        "{reason}"
    );
    logged(&["refused", "this engine has a key and it has none"]);
    cluster.carries_on_after(2);
}

#[test]
fn a_replayed_handshake_or_data_socket_is_refused() {
    let cluster = Cluster::new("60s");
    let (relay, member) = (Relay::to(cluster.listener.address()), cluster.member());
    member.connect(&cluster.listener, &relay.address);
    let recorded = relay.recorded.lock().unwrap().clone();
    cluster.refuses(&recorded[0], "replayed");
    cluster.refuses(&recorded[1], "ticket");

    let mut altered = recorded[0].clone();
    altered[15] ^= 1;
    cluster.refuses(&altered, "its key is not this engine's");
    cluster.carries_on_after(3);
}

#[test]
fn a_dialler_of_another_version_is_told_ours_and_both_are_logged() {
    let cluster = Cluster::new("60s");
    let opening = [preamble(9, "7.0.0", 200), vec![0xee; 300]].concat();
    let release = env!("CARGO_PKG_VERSION");
    let both = format!(
        "Corelane 7.0.0 with wire version 9, and this engine is Corelane {release} with wire version 2"
    );
    assert_eq!(
        cluster.refuses(&opening, &both),
        preamble(VERSION, release, 4)
    );
    cluster.carries_on_after(1);
}

#[test]
fn a_listener_of_another_version_or_kind_is_named_by_the_dialler() {
    let answers = [
        (preamble(9, "7.0\n0", 4), "7.0; 0 with wire version 9"),
        (b"SSH-2.0\r\n".to_vec(), "not a Corelane engine"),
    ];
    for (answer, expected) in answers {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let server = std::thread::spawn(move || {
            let (mut socket, _) = listener.accept().unwrap();
            socket.write_all(&answer).unwrap();
            socket
        });
        let (reason, retry) = Node::new(&[]).fail_to_reach(&address);
        assert!(!retry && reason.contains(expected), "{reason}");
        server.join().unwrap();
    }
}

#[test]
fn garbage_and_oversized_frames_are_refused_and_a_health_check_is_ignored() {
    let cluster = Cluster::new("60s");
    drop(cluster.send(b""));
    assert_eq!(cluster.refuses(b"GET /", "not a Corelane engine"), b"");
    for (purpose, rest, reason) in [
        (1, &[0xff, 0xff][..], "at most 48"),
        (1, &[0, 3, 1, 2, 3], "malformed"),
        (2, &[0, 0], "malformed"),
    ] {
        cluster.refuses(&[&preamble(VERSION, "", purpose), rest].concat(), reason);
    }
    cluster.carries_on_after(4);
}

#[test]
fn a_stalled_handshake_ends_at_its_deadline_at_either_end() {
    let cluster = Cluster::new("3s");
    cluster.refuses(b"CORE", "network.handshake_timeout");
    cluster.carries_on_after(1);

    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let dialler = Node::new(&[("network.handshake_timeout", "200ms")]);
    let (reason, retry) = dialler.fail_to_reach(&mute.local_addr().unwrap().to_string());
    assert!(retry && reason.contains("handshake_timeout"), "{reason}");
}

#[test]
fn a_crowd_of_stalled_handshakes_is_bounded_and_keeps_nobody_out() {
    let cluster = Cluster::new("10m");
    let _crowd: Vec<_> = (0..300).map(|_| cluster.send(b"CORE")).collect();
    cluster.carries_on_after(300 - 256);
    cluster
        .member()
        .connect(&cluster.listener, cluster.listener.address());
}

#[test]
fn a_handshake_that_advances_outlasts_a_younger_one_that_stalls() {
    let cluster = Cluster::new("10m");
    let (mut advancing, stalled) = (cluster.send(b""), cluster.send(b"CORE"));
    // Sockets are accepted in order, so both are in after this.
    cluster.refuses(b"GET /", "not a Corelane engine");
    advancing.write_all(&preamble(VERSION, "", 2)).unwrap();
    let _crowd: Vec<_> = (0..255).map(|_| cluster.send(b"CORE")).collect();
    cluster.carries_on_after(2);
    logged(&[&format!("refused {}:", stalled.local_addr().unwrap())]);
}

#[test]
fn an_engine_with_no_key_does_not_dial_beyond_loopback() {
    let (dialler, listener) = (Node::new(&[]), Node::new(&[LISTEN]));
    // The wildcard is not loopback, yet a dial of it would get no further than this listener.
    // "0" is no literal address: the resolver turns it into the wildcard.
    for host in ["0.0.0.0", "0"] {
        let address = listener.address().replace("127.0.0.1", host);
        let (reason, retry) = dialler.fail_to_reach(&address);
        assert!(!retry && reason.contains("network.key_file"), "{reason}");
    }
    assert_eq!(dialler.counters().dials, 0);
}

#[test]
fn engines_with_nothing_in_common_say_what_each_offered() {
    let listener = Node::new(&[LISTEN, ("select.transports", "tcp")]);
    let dialler = Node::new(&[("select.transports", "shm")]);
    let (reason, retry) = dialler.fail_to_reach(listener.address());
    assert!(!retry && !reason.contains('\n'), "{reason}");
    let (ours, theirs) = reason.split_once("the other engine:").unwrap();
    assert!(
        ours.contains("shm offered") && ours.contains("tcp ruled out"),
        "{reason}"
    );
    assert!(theirs.contains("tcp offered"), "{reason}");
    logged(&[
        "refused",
        "this engine: shm ruled out",
        "the other engine: shm offered",
    ]);
}
