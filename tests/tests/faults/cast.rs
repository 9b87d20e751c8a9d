//! Starting actors, and the exchanges that show one to be well.

use std::process::{Command, Stdio};

use corelane::{Client, Filter, Key, Op, Peer, Piece, Region};
use corelane_tests::actor::{ECHO, KEYS, REGION_LEN};
use corelane_tests::daemon::{Daemon, Site};
use corelane_tests::process::Process;

pub const ACTOR: &str = env!("CARGO_BIN_EXE_actor");
pub const PATHS: [&str; 2] = ["direct", "engine"];
pub const WHOLE: Piece = Piece {
    local: 0,
    remote: 0,
    len: REGION_LEN as u64,
};

pub fn actor(daemon: &Daemon, name: &str, path: &str) -> Process {
    let process = Process::spawn(
        daemon
            .apply(&mut Command::new(ACTOR))
            .args([name, path])
            .stdin(Stdio::piped()),
    );
    daemon.await_client(name);
    process
}

/// With an empty `name`, one is made up.
pub fn client(site: &Site, name: &str) -> Client {
    let options = if name.is_empty() {
        site.options()
    } else {
        site.options().name(name)
    };
    options.attach().unwrap()
}

/// Two engines that reach each other over TCP alone.
pub fn two_hosts(network: &str) -> [Daemon; 2] {
    let config = format!("select.transports = 'tcp'\n[network]\nlisten = '127.0.0.1:0'\n{network}");
    [(); 2].map(|()| Site::new().config(&config).start())
}

#[track_caller]
pub fn echo(client: &Client, peer: &Peer) {
    client.send(peer, ECHO, b"are you there?").unwrap();
    assert_eq!(
        client.recv(Filter::tag(ECHO).from(peer)).unwrap().data,
        b"are you there?"
    );
}

/// The keys of an actor's shared and foreign regions.
pub fn keys(client: &Client, peer: &Peer) -> [Key; 2] {
    client.send(peer, KEYS, b"").unwrap();
    let bytes = client.recv(Filter::tag(KEYS).from(peer)).unwrap().data;
    let (shared, foreign) = bytes.split_at(bytes.len() / 2);
    [shared, foreign].map(|key| Key::from_bytes(key).unwrap())
}

#[track_caller]
pub fn assert_holds(client: &Client, peer: &Peer, local: &Region, key: &Key, byte: u8) {
    local.bytes().fill(!byte);
    client.run(Op::read(peer, local, key, WHOLE)).unwrap();
    assert!(local.bytes().view().to_vec() == vec![byte; REGION_LEN]);
}

#[track_caller]
pub fn write_and_read_back(client: &Client, peer: &Peer, local: &Region, key: &Key, byte: u8) {
    local.bytes().fill(byte);
    client.run(Op::write(peer, local, key, WHOLE)).unwrap();
    assert_holds(client, peer, local, key, byte);
}
