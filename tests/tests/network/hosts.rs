//! A daemon on a modelled host, and the steps that the tests on such hosts share.

use corelane::{Client, Completion, Op, Peer, Piece, Region, Serialized};
use corelane_tests::daemon::{Daemon, Site};
use corelane_tests::model::Host;
use corelane_tests::waiting::PATIENCE;
use serde_json::Value;

pub type Application = Client<Serialized>;

pub struct Node {
    pub daemon: Daemon,
    pub host: Host,
}

impl Node {
    /// `cores` is the end of the config file.
    pub fn start(host: Host, cores: &str) -> Self {
        let daemon = site(cores).start_with(|command| host.apply(command));
        Self { daemon, host }
    }

    pub fn attach(&self, name: &str) -> Application {
        self.daemon.options().name(name).attach().unwrap()
    }

    /// The sum of a counter over all paths and rails.
    pub fn total(&self, counter: &str) -> u64 {
        fn sum(value: &Value, counter: &str) -> u64 {
            let own = value[counter].as_u64().unwrap_or(0);
            let fields = value.as_object().into_iter().flat_map(|it| it.values());
            let parts = fields.chain(value.as_array().into_iter().flatten());
            own + parts.map(|part| sum(part, counter)).sum::<u64>()
        }
        sum(&self.daemon.stat()["network"], counter)
    }

    /// Checks that nothing that the engine did upset one of its first `nics`.
    pub fn assert_healthy(&self, nics: usize) {
        assert_eq!(self.host.violations(), [""; 0]);
        for counters in (0..nics).map(|nic| self.host.nic(nic).counters()) {
            assert_eq!((counters.error_completions, counters.rnr_naks), (0, 0));
        }
    }
}

/// The time-out is long, so that a loaded machine is not taken for a lost host.
pub fn site(cores: &str) -> Site {
    let network = "listen = '127.0.0.1:0'\npeer_timeout = '120s'\nhandshake_timeout = '120s'";
    Site::new().config(&format!("[network]\n{network}\n{cores}"))
}

pub fn peer_of(near: &Application, far: &Application) -> Peer {
    near.peer(&far.address()).unwrap()
}

/// A region whose bytes differ with each position and each seed, and are never 0.
pub fn patterned(client: &Application, seed: usize, len: usize) -> Region {
    let period: Vec<u8> = (0..65_521)
        .map(|at| (seed + at * 7 + at / 251) as u8 | 1)
        .collect();
    let region = client.alloc(len).unwrap();
    for at in (0..len).step_by(period.len()) {
        region
            .bytes()
            .write(at, &period[..period.len().min(len - at)]);
    }
    region
}

pub fn contents(region: &Region) -> Vec<u8> {
    region.bytes().view().to_vec()
}

pub fn whole(region: &Region) -> Piece {
    Piece {
        len: region.len() as u64,
        ..Piece::default()
    }
}

/// Writes a new region of `len` bytes to `far`, and checks what arrived.
pub fn write_checked(near: &Application, far: &Application, len: usize) {
    let (from, to) = (patterned(near, len, len), far.alloc(len).unwrap());
    let (peer, key) = (peer_of(near, far), to.key());
    near.run(Op::write(&peer, &from, &key, whole(&from)).notify(1, b""))
        .unwrap();
    far.recv(corelane::Filter::tag(1)).unwrap();
    assert!(contents(&to) == contents(&from));
}

pub fn next(client: &Application) -> Completion {
    client.wait(PATIENCE).expect("a completion")
}
