//! The settings as plain data, with their defaults. A field here becomes a key through its row in
//! `keys.rs`.

use std::path::PathBuf;
use std::time::Duration;

use crate::{Core, DriverList, Host, Listen, NicList, TransportList, Weights};

/// Everything that can be set about an engine.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The `[engine]` table.
    pub engine: Engine,
    /// The `[[core]]` tables. With none, the engine chooses one core.
    pub cores: Vec<Core>,
    /// The `[limits]` table.
    pub limits: Limits,
    /// The `[network]` table.
    pub network: Network,
    /// The `[select]` table.
    pub select: Select,
    /// The `[rdma]` table.
    pub rdma: Rdma,
    /// The `[gda]` table.
    pub gda: Gda,
    /// The `[metrics]` table.
    pub metrics: Metrics,
}

/// How clients reach the engine, and how its cores share their time.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Engine {
    /// The attach socket, if not the default one in the runtime folder.
    pub socket: Option<PathBuf>,
    /// A group, by name or number, whose members may attach beside the engine's own user.
    pub group: Option<String>,
    /// Whether clients of different users may reach each other.
    pub join_users: bool,
    /// What a core does when it has no work.
    pub idle: Idle,
    /// How long [`Idle::Adaptive`] spins before it sleeps.
    pub spin: Duration,
    /// How long work in flight may take to finish after SIGTERM.
    pub drain: Duration,
    /// How long clients and their peers wait for a stopped daemon's successor.
    pub restart_timeout: Duration,
    /// The most bytes of one transfer that a core moves before it serves another client.
    pub slice: usize,
}

impl Default for Engine {
    fn default() -> Self {
        Self {
            socket: None,
            group: None,
            join_users: false,
            idle: Idle::default(),
            spin: Duration::from_micros(200),
            drain: Duration::from_secs(5),
            restart_timeout: Duration::from_secs(20),
            slice: 64 << 10,
        }
    }
}

/// What a core does when it has no work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// Keeps polling.
    Spin,
    /// Sleeps at once.
    Sleep,
    /// Spins for [`Engine::spin`], then sleeps.
    #[default]
    Adaptive,
}

impl Idle {
    pub(crate) const ALL: [Self; 3] = [Self::Spin, Self::Sleep, Self::Adaptive];

    /// The policy as a file spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Spin => "spin",
            Self::Sleep => "sleep",
            Self::Adaptive => "adaptive",
        }
    }
}

/// What clients may take of an engine.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// The most clients.
    pub clients: u32,
    /// The most lanes of one client.
    pub lanes: u32,
    /// The most regions of one client.
    pub regions: u32,
    /// The most bytes in one client's regions.
    pub memory: Option<usize>,
    /// The most reads, writes and atomics of one lane that the engine works on at once.
    pub in_flight: u32,
    /// Each client's share of a polling core.
    pub weights: Weights,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            clients: 4096,
            lanes: 256,
            regions: 65_536,
            memory: None,
            in_flight: 65_536,
            weights: Weights::default(),
        }
    }
}

/// How other engines reach this one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Network {
    /// Where to accept other engines. With `None` nothing listens.
    pub listen: Option<Listen>,
    /// The host published in clients' addresses, if not the one listened on.
    pub advertise: Option<Host>,
    /// The port published with `advertise`, if not the one listened on. A file gives it as part
    /// of that key.
    pub advertise_port: Option<u16>,
    /// The file holding the secret that engines prove to each other.
    pub key_file: Option<PathBuf>,
    /// Whether payloads on TCP are encrypted and authenticated. Either engine can insist on it.
    pub encrypt: bool,
    /// How long connecting to another engine may take.
    pub handshake_timeout: Duration,
    /// How long a NIC retries a request before its work moves to another link.
    pub link_timeout: Duration,
    /// How long another engine may stay silent before it counts as dead.
    pub peer_timeout: Duration,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            listen: None,
            advertise: None,
            advertise_port: None,
            key_file: None,
            encrypt: true,
            handshake_timeout: Duration::from_secs(10),
            link_timeout: Duration::from_secs(4),
            peer_timeout: Duration::from_secs(5),
        }
    }
}

/// Which transports and NICs may be used.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Select {
    /// The transports that may be used.
    pub transports: TransportList,
    /// The kernel drivers on which RDMA is preferred to TCP.
    pub drivers: DriverList,
    /// The RDMA NICs and ports that may be used.
    pub nics: NicList,
    /// Fail instead of reaching another engine over TCP.
    pub require_rdma: bool,
}

/// Overrides for RDMA addressing and ordering. `None` leaves the choice to the engine.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rdma {
    /// The entry of each port's GID table to send from.
    pub gid_index: Option<u8>,
    /// The traffic class of packets that have a global route header, as all RoCE packets do.
    pub traffic_class: Option<u8>,
    /// The service level, 0 to 15.
    pub service_level: Option<u8>,
    /// The largest path MTU to use, in bytes: 256, 512, 1024, 2048 or 4096.
    pub mtu: Option<u32>,
    /// The InfiniBand partition: a P_Key without its membership bit.
    pub pkey: Option<u16>,
    /// Lets a NIC's writes to a region pass each other on PCIe.
    pub relaxed_ordering: bool,
}

impl Default for Rdma {
    fn default() -> Self {
        Self {
            gid_index: None,
            traffic_class: None,
            service_level: None,
            mtu: None,
            pkey: None,
            relaxed_ordering: true,
        }
    }
}

/// GPU-initiated work.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Gda {
    /// Lets the probe for `gda` retain a CUDA primary context when none is active.
    pub retain_inactive_ctx: bool,
}

/// The Prometheus endpoint of `corelane run`.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// Where to serve `/metrics`. With `None` nothing is served.
    pub listen: Option<Listen>,
}
