//! An engine's open RDMA devices, and the source of its paths and probes.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use corelane_config::{Config, Transport};
use rustc_hash::FxHashMap;

use super::endpoint::{PathEndpoint, ProbeEndpoint};
use super::half::Half;
use super::pool::Pool;
use super::probe::Probe;
use super::queues::Port;
use crate::protocol::{self, LinkError, Span};
use crate::rdma::{
    AddressOptions, Backend, Device, Mlx5, PortFacts, Registration, RemoteAccess, SetupError,
    Verbs, choose_address,
};
use crate::transport::DmaBuf;

/// The RDMA devices of one engine. Each is opened when it is first needed.
pub struct Nics {
    options: AddressOptions,
    patience: Duration,
    stall_limit: Duration,
    open: Mutex<FxHashMap<String, Arc<OpenNic>>>,
    /// By device and core, so that a core has one doorbell register however many paths it has.
    direct: Mutex<FxHashMap<(String, usize), Arc<Mlx5>>>,
}

impl Nics {
    /// Touches no device.
    pub fn new(config: &Config) -> Self {
        Self {
            options: (&config.rdma).into(),
            patience: config.network.link_timeout,
            stall_limit: config.network.peer_timeout.max(config.network.link_timeout),
            open: Mutex::default(),
            direct: Mutex::default(),
        }
    }

    /// Creates this end of a path that `core` alone will drive: a rail on each of `ports`, and the
    /// wires on the first. Any transport but `rc_mlx5` gets plain verbs.
    ///
    /// # Panics
    /// If `ports` is empty.
    pub fn prepare(
        &self,
        core: usize,
        transport: Transport,
        ports: &[&PortFacts],
    ) -> Result<(Half, PathEndpoint), SetupError> {
        let ports = ports
            .iter()
            .map(|port| self.port(port))
            .collect::<Result<Vec<_>, _>>()?;
        match transport {
            Transport::RcMlx5 => Half::new(&ports, self.patience, |device| self.mlx5(device, core)),
            _ => Half::new(&ports, self.patience, |device| {
                Verbs::new(device).map(Arc::new)
            }),
        }
    }

    /// Creates this end of a test of whether `port` reaches one remote port.
    pub fn probe(&self, port: &PortFacts) -> Result<(Probe, ProbeEndpoint), SetupError> {
        Probe::new(&self.port(port)?, self.patience / 2)
    }

    /// Reads a port's facts afresh, since its addresses may have changed since it was listed.
    fn port(&self, listed: &PortFacts) -> Result<Port, SetupError> {
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let nic = match open.get(&listed.device) {
            Some(nic) => nic.clone(),
            None => {
                let device = Device::open(&listed.device)?;
                let atomics = device.port(listed.port)?.limits.atomics;
                open.entry(listed.device.clone())
                    .or_insert(Arc::new(OpenNic {
                        device,
                        atomics,
                        pool: OnceLock::new(),
                    }))
                    .clone()
            }
        };
        drop(open);
        let facts = nic.device.port(listed.port)?;
        Ok(Port {
            address: choose_address(&facts, &self.options)?,
            options: self.options,
            stall_limit: self.stall_limit,
            facts,
            nic,
        })
    }

    fn mlx5(&self, device: &Arc<Device>, core: usize) -> Result<Arc<Mlx5>, SetupError> {
        let mut direct = self.direct.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (device.name().to_owned(), core);
        match direct.get(&key) {
            Some(backend) => Ok(backend.clone()),
            None => Ok(direct
                .entry(key)
                .or_insert(Arc::new(Mlx5::new(device)?))
                .clone()),
        }
    }
}

pub(super) struct OpenNic {
    pub device: Arc<Device>,
    atomics: bool,
    pool: OnceLock<Option<Arc<Pool>>>,
}

impl OpenNic {
    /// The long slots, unless there was no room to register them when they were first asked for.
    pub fn pool(&self) -> Option<Arc<Pool>> {
        let note = |error: &SetupError| {
            tracing::info!("large messages will be slower, for want of buffers: {error}");
        };
        let new = || Pool::new(&self.device).inspect_err(note).ok();
        self.pool.get_or_init(new).clone()
    }

    fn access(&self) -> RemoteAccess {
        RemoteAccess {
            atomic: self.atomics,
            ..RemoteAccess::ALL
        }
    }
}

impl protocol::Nic for OpenNic {
    fn name(&self) -> &str {
        self.device.name()
    }

    unsafe fn register(&self, memory: Span) -> Result<Box<dyn protocol::Registration>, LinkError> {
        // SAFETY: the caller keeps the memory mapped, and holds it as a span and not a reference.
        Ok(Box::new(unsafe {
            Registration::new(&self.device, memory.start, memory.len, self.access())
        }?))
    }

    fn register_dma_buf(
        &self,
        dma_buf: &DmaBuf,
        memory: Span,
    ) -> Result<Box<dyn protocol::Registration>, LinkError> {
        let (fd, address) = (dma_buf.fd.as_fd(), memory.start.addr() as u64);
        Ok(Box::new(Registration::of_dma_buf(
            &self.device,
            fd,
            dma_buf.offset,
            memory.len,
            address,
            self.access(),
        )?))
    }
}

impl protocol::Registration for Registration {
    fn lkey(&self) -> u32 {
        self.local(0, 0).key
    }

    fn rkey(&self) -> u32 {
        self.remote(0).key
    }
}
