//! Where the suite's two sides attach, and what they are expected to meet over.

#![forbid(unsafe_code)]

use std::path::PathBuf;
use std::process;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use corelane::{Client, Options, ThreadMode};

use super::RegionKind;
use crate::Engine;

/// An engine that clients can attach to.
#[derive(Clone)]
pub enum Host {
    /// One in this process.
    Engine(Arc<Engine>),
    /// A daemon, by its socket.
    Daemon(PathBuf),
}

impl From<Engine> for Host {
    fn from(engine: Engine) -> Self {
        Self::Engine(Arc::new(engine))
    }
}

impl Host {
    pub(super) fn attach<M: ThreadMode>(&self, options: &Options) -> corelane::Result<Client<M>> {
        match self {
            Self::Engine(engine) => engine.attach(options),
            Self::Daemon(socket) => options.clone().socket(socket).attach(),
        }
    }
}

/// A path to check.
pub struct Rig {
    pub(super) near: Host,
    pub(super) far: Host,
    /// What the near and the far side must report.
    pub(super) transports: [&'static str; 2],
    pub(super) is_direct: bool,
    pub(super) regions: Vec<RegionKind>,
    /// Kinds that are checked only beside those of `regions`.
    partners: Vec<RegionKind>,
    pub(super) patience: Duration,
}

impl Rig {
    /// Clients of one engine, joined directly.
    pub fn direct(host: impl Into<Host>) -> Self {
        let host = host.into();
        Self::between(host.clone(), host, "shm")
    }

    /// Clients of one engine, joined through its cores.
    pub fn through(host: impl Into<Host>) -> Self {
        Self {
            is_direct: false,
            ..Self::direct(host)
        }
    }

    /// Clients of two engines, which must meet over `transport`.
    pub fn between(near: impl Into<Host>, far: impl Into<Host>, transport: &'static str) -> Self {
        Self {
            near: near.into(),
            far: far.into(),
            transports: [transport; 2],
            is_direct: transport == "shm",
            regions: vec![RegionKind::shared(), RegionKind::foreign()],
            partners: Vec::new(),
            patience: Duration::from_secs(30),
        }
    }

    /// For a far engine that drives its end with another back end.
    pub fn far_transport(mut self, transport: &'static str) -> Self {
        self.transports[1] = transport;
        self
    }

    /// Checks this kind of region, alone and beside the shared and foreign ones, in their place.
    pub fn with_region(mut self, kind: RegionKind) -> Self {
        self.partners.append(&mut self.regions);
        self.regions.push(kind);
        self
    }

    /// Sets how long a case waits for anything before it fails; 30 s by default.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Options with a namespace that nobody has used.
    pub(super) fn options(&self) -> Options {
        static USED: AtomicU64 = AtomicU64::new(0);
        let number = USED.fetch_add(1, Relaxed);
        Options::new()
            .namespace(format!("conformance-{}-{number}", process::id()))
            .direct(self.is_direct)
            .timeout(self.patience)
    }

    /// Every kind of region beside every kind.
    pub(super) fn pairings(&self) -> impl Iterator<Item = (&RegionKind, &RegionKind)> {
        let beside = |first| {
            let both_ways = self
                .partners
                .iter()
                .flat_map(move |other| [(first, other), (other, first)]);
            self.regions
                .iter()
                .map(move |second| (first, second))
                .chain(both_ways)
        };
        self.regions.iter().flat_map(beside)
    }
}
