//! Registers a region with the NICs nearest to it, on first use and off the polling cores. Paths
//! and cores share one registration for each region and NIC.

use std::sync::{Arc, OnceLock, Weak};

use rustc_hash::FxHashMap;

use super::frame::MAX_PORTS;
use super::rails::RailSet;
use super::worker::WorkerQueue;
use super::{LinkError, Nic, Registration, Span};
use crate::topology::{Location, sysfs_root};
use crate::transport::{GpuDirect, GpuWay, Region};

/// The local end of a rail.
pub(super) struct RailEnd {
    pub nic: Arc<dyn Nic>,
    pub location: Location,
    /// As [`Pairing::ports`](super::Pairing::ports).
    pub numbers: [usize; 2],
}

/// One region's registration with one NIC, if that could be made.
struct OnNic {
    // Declared first, so that the NIC lets go before the memory does.
    registration: Option<Box<dyn Registration>>,
    _region: Arc<Region>,
}

/// A region's keys on a path's rails.
#[derive(Default)]
pub(super) struct Keys {
    /// The rails that can reach the region; with none, it has to be served.
    pub rails: RailSet,
    /// Enough of them to use each of their ports. A lease names these.
    pub spread: RailSet,
    /// By the number of the local port.
    pub lkeys: [u32; MAX_PORTS],
    pub rkeys: [u32; MAX_PORTS],
    on_nics: Vec<Arc<OnNic>>,
}

/// Keeps a region registered for one path.
pub(super) struct Registered {
    pub region: Arc<Region>,
    keys: OnceLock<Keys>,
    worker: WorkerQueue,
}

impl Registered {
    /// Starts registering `region` on the nearest rails among `allowed`.
    pub fn start(
        region: &Arc<Region>,
        ports: &Arc<[RailEnd]>,
        allowed: RailSet,
        worker: &WorkerQueue,
    ) -> Arc<Self> {
        let registered = Arc::new(Self {
            region: region.clone(),
            keys: OnceLock::new(),
            worker: worker.clone(),
        });
        let (result, ports) = (registered.clone(), ports.clone());
        worker.push(move |registry| {
            result
                .keys
                .get_or_init(|| registry.register(&result.region, &ports, allowed));
        });
        registered
    }

    /// The keys, once the registration has been tried and the region is ready.
    pub fn keys(&self) -> Option<&Keys> {
        self.keys.get().filter(|_| self.region.is_ready())
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let on_nics = self.keys.take().map(|keys| keys.on_nics);
        let address = Arc::as_ptr(&self.region).addr();
        self.worker.push(move |registry| {
            drop(on_nics);
            registry.forget(address);
        });
    }
}

/// The registrations that exist, by the region's address and the NIC's name.
#[derive(Default)]
pub(super) struct Registry {
    on_nics: FxHashMap<usize, FxHashMap<String, Weak<OnNic>>>,
    has_warned: bool,
}

impl Registry {
    fn register(&mut self, region: &Arc<Region>, ports: &[RailEnd], allowed: RailSet) -> Keys {
        let mut keys = Keys::default();
        for rail in nearest(&location_of(region), ports, allowed).iter() {
            let on_nic = self.on_nic(region, &*ports[rail].nic);
            if let Some(registration) = &on_nic.registration {
                keys.rails.insert(rail);
                let [port, _] = ports[rail].numbers;
                keys.lkeys[port] = registration.lkey();
                keys.rkeys[port] = registration.rkey();
            }
            keys.on_nics.push(on_nic);
        }
        keys.spread = spread(keys.rails, ports);
        keys
    }

    fn on_nic(&mut self, region: &Arc<Region>, nic: &dyn Nic) -> Arc<OnNic> {
        let on_nics = self.on_nics.entry(Arc::as_ptr(region).addr()).or_default();
        if let Some(on_nic) = on_nics.get(nic.name()).and_then(Weak::upgrade) {
            return on_nic;
        }
        let register = |span| match &region.gpu_direct {
            // SAFETY: `OnNic` holds the region until it has dropped the registration.
            Some(gpu) => unsafe { register_gpu(nic, gpu, span) },
            // SAFETY: as above.
            None => unsafe { nic.register(span) },
        };
        let registration = match region.nic_span().filter(|span| span.len > 0).map(register) {
            Some(Err(error)) => {
                if !std::mem::replace(&mut self.has_warned, true) {
                    tracing::warn!("{error}; the polling cores copy such regions, which is slower");
                }
                None
            }
            made => made.and_then(Result::ok),
        };
        let on_nic = Arc::new(OnNic {
            registration,
            _region: region.clone(),
        });
        on_nics.insert(nic.name().to_owned(), Arc::downgrade(&on_nic));
        on_nic
    }

    fn forget(&mut self, address: usize) {
        let is_dead = |on_nics: &FxHashMap<_, Weak<OnNic>>| {
            on_nics.values().all(|on_nic| on_nic.strong_count() == 0)
        };
        if self.on_nics.get(&address).is_some_and(is_dead) {
            self.on_nics.remove(&address);
        }
    }
}

/// # Safety
/// As for [`Nic::register`].
unsafe fn register_gpu(
    nic: &dyn Nic,
    gpu: &GpuDirect,
    span: Span,
) -> Result<Box<dyn Registration>, LinkError> {
    let by_dma_buf = match &gpu.dma_buf {
        Some(dma_buf) => nic.register_dma_buf(dma_buf, span),
        None => Err("the GPU's driver exports no DMA-BUF for this memory".into()),
    };
    let (class, registration) = match by_dma_buf {
        Ok(registration) => (GpuWay::DmaBuf, registration),
        Err(error) if gpu.is_here => {
            // SAFETY: the caller's promise.
            let by_address = unsafe { nic.register(span) };
            let explain =
                |second| format!("{error}, and nvidia-peermem may not be loaded ({second})");
            (GpuWay::PeerMemory, by_address.map_err(explain)?)
        }
        Err(error) => {
            let why = format!("{error}, and nvidia-peermem serves only an embedded engine");
            return Err(why.into());
        }
    };
    gpu.taken.get_or_init(|| class);
    Ok(registration)
}

fn location_of(region: &Region) -> Location {
    let gpu = region.gpu_pci_address.as_deref();
    gpu.map(|address| Location::of_pci_device(&sysfs_root(), address))
        .filter(|location| *location != Location::default())
        .or_else(|| region.numa_node.map(Location::of_numa_node))
        .unwrap_or_default()
}

/// The rails among `allowed` that no other among them is nearer than.
fn nearest(to: &Location, ports: &[RailEnd], allowed: RailSet) -> RailSet {
    let distance = |rail: usize| to.distance(&ports[rail].location);
    let least = allowed.iter().map(distance).min();
    allowed
        .iter()
        .filter(|&rail| Some(distance(rail)) == least)
        .collect()
}

/// Picks among `rails` so that each of their ports is used, and is shared only if need be. More
/// would carry no more, and a notification takes a mark on each.
fn spread(rails: RailSet, ports: &[RailEnd]) -> RailSet {
    let (mut picked, mut in_use) = (RailSet::default(), [[false; MAX_PORTS]; 2]);
    for may_share in [false, true] {
        for rail in rails.iter() {
            let [local, remote] = ports[rail].numbers;
            let adds = [!in_use[0][local], !in_use[1][remote]];
            if adds == [true; 2] || may_share && adds != [false; 2] {
                picked.insert(rail);
                (in_use[0][local], in_use[1][remote]) = (true, true);
            }
        }
    }
    picked
}
