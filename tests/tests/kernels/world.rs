//! Clients and their embedded engines, in a process that has its own NICs, GPUs and runtime folder.

use std::time::Duration;

use corelane::{Client, Options, Region, RegionOptions, Rights, Serialized};
use corelane_engine::{Config, Engine};
use corelane_gpu::{Queue, QueueKind, QueueOptions};
use corelane_tests::gpus::{self, Gpu, StandIns};
use corelane_tests::model::{Fabric, Nic};
use corelane_tests::waiting::PATIENCE;
use tempfile::TempDir;

use crate::on_host;

/// Starts the calling test again to run `body`, and holds it to the rules of the NIC and of CUDA.
pub fn isolated(body: impl FnOnce()) {
    isolated_with(|gpus| gpus, body);
}

/// As [`isolated`], with changed GPUs.
pub fn isolated_with(change: impl FnOnce(StandIns) -> StandIns, body: impl FnOnce()) {
    if gpus::role().is_some() {
        return body();
    }
    let (fabric, runtime) = (Fabric::new(), TempDir::new().unwrap());
    let stand_ins = change(StandIns::new([Gpu::new(0)]));
    let nics = [0, 0, 1, 1].map(|rail| Nic::default().rail(rail));
    let host = fabric.host(nics).sysfs(stand_ins.sysfs());
    for nic in 0..4 {
        // So that a signal which does not wait for its data to land overtakes it.
        host.nic(nic).set_landing_delay(Duration::from_millis(2));
    }
    let mut command = gpus::this_test("kernels");
    command
        .env("XDG_RUNTIME_DIR", runtime.path())
        .env("STAND_IN_KERNELS", on_host::build());
    gpus::pass(host.apply(stand_ins.apply(&mut command)));
    let broken = [fabric.violations(), stand_ins.violations()].concat();
    assert_eq!(broken, [""; 0]);
}

/// How two clients reach each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Direct,
    ThroughEngine,
    ThroughInlineEngine,
    /// Two engines that may use these transports.
    Remote(&'static str),
}

pub const MLX5: Way = Way::Remote("rc_mlx5,gda");

/// Each kind of queue, and each thread that can serve one.
pub const EVERY_KIND: [(Way, QueueKind); 7] = [
    (Way::Direct, QueueKind::CommandRing),
    (Way::ThroughEngine, QueueKind::CommandRing),
    (Way::ThroughInlineEngine, QueueKind::CommandRing),
    (Way::Remote("tcp"), QueueKind::CommandRing),
    (Way::Remote("rc_verbs"), QueueKind::CommandRing),
    (MLX5, QueueKind::GdaRungByCore),
    (MLX5, QueueKind::Gda),
];

pub type Rank = Client<Serialized>;

pub fn engine(transports: &str, nics: &str) -> Engine {
    Engine::embedded(&config(transports, nics)).unwrap()
}

fn config(transports: &str, nics: &str) -> Config {
    let mut config = Config::default();
    for (key, value) in [
        ("select.transports", transports),
        ("select.nics", nics),
        ("network.listen", "127.0.0.1:0"),
        ("network.peer_timeout", "60s"),
        ("network.link_timeout", "20s"),
        ("network.handshake_timeout", "60s"),
    ] {
        config.set(key, value).unwrap();
    }
    config
}

pub fn attach(engine: &Engine, direct: bool) -> Rank {
    engine
        .attach(&Options::new().direct(direct).timeout(PATIENCE))
        .unwrap()
}

/// A sender and a receiver. Of the engines, the first is the sender's and the last the receiver's.
pub struct World {
    pub near: Rank,
    pub far: Rank,
    pub engines: Vec<Engine>,
}

impl World {
    pub fn new(way: Way) -> Self {
        let engines = match way {
            Way::Remote(transports) => {
                vec![engine(transports, "mlx5_0"), engine(transports, "mlx5_1")]
            }
            Way::ThroughInlineEngine => vec![Engine::inline(&config("shm", "any")).unwrap()],
            _ => vec![engine("shm", "any")],
        };
        Self::on(engines, way == Way::Direct)
    }

    pub fn on(engines: Vec<Engine>, direct: bool) -> Self {
        Self {
            near: attach(&engines[0], direct),
            far: attach(&engines[engines.len() - 1], direct),
            engines,
        }
    }
}

pub fn options() -> QueueOptions {
    QueueOptions::new().on_host_threads().timeout(PATIENCE)
}

pub fn open(options: QueueOptions, from: &Rank, to: &Rank) -> corelane::Result<Queue> {
    options.open(from, &from.peer(&to.address())?)
}

pub fn region(owner: &Rank, len: usize, rights: Rights) -> Region {
    owner
        .alloc_with(len, &RegionOptions::new().rights(rights))
        .unwrap()
}

pub fn start(region: &Region) -> usize {
    region.bytes().as_ptr().addr()
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}
