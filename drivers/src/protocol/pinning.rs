//! Registers a region with the NICs nearest to it, on first use and off the polling cores. Paths
//! and cores share one registration for each region and NIC.

use std::sync::{Arc, OnceLock, Weak};

use rustc_hash::FxHashMap;

use super::chores::ChoreQueue;
use super::frame::MAX_RAILS;
use super::rails::RailSet;
use super::{LinkError, Nic, Registration, Span};
use crate::topology::{Location, sysfs_root};
use crate::transport::{GpuDirect, GpuWay, Region};

/// The local end of a rail.
pub(super) struct Port {
    pub nic: Arc<dyn Nic>,
    pub location: Location,
}

/// One region's registration with one NIC, if that could be made.
struct Pin {
    // Declared first, so that the NIC lets go before the memory does.
    registration: Option<Box<dyn Registration>>,
    _region: Arc<Region>,
}

/// A region's keys on a path's rails.
#[derive(Default)]
pub(super) struct Keys {
    /// The rails that can reach the region; with none, it has to be served.
    pub rails: RailSet,
    pub lkeys: [u32; MAX_RAILS],
    pub rkeys: [u32; MAX_RAILS],
    pins: Vec<Arc<Pin>>,
}

/// Keeps a region registered for one path.
pub(super) struct Pinning {
    pub region: Arc<Region>,
    keys: OnceLock<Keys>,
    chores: ChoreQueue,
}

impl Pinning {
    /// Starts registering `region` on the nearest rails among `allowed`.
    pub fn start(
        region: &Arc<Region>,
        ports: &Arc<[Port]>,
        allowed: RailSet,
        chores: &ChoreQueue,
    ) -> Arc<Self> {
        let pinning = Arc::new(Self {
            region: region.clone(),
            keys: OnceLock::new(),
            chores: chores.clone(),
        });
        let (result, ports) = (pinning.clone(), ports.clone());
        chores.push(move |registry| {
            result
                .keys
                .get_or_init(|| registry.register(&result.region, &ports, allowed));
        });
        pinning
    }

    /// The keys, once the registration has been tried.
    pub fn keys(&self) -> Option<&Keys> {
        self.keys.get()
    }
}

impl Drop for Pinning {
    fn drop(&mut self) {
        let pins = self.keys.take().map(|keys| keys.pins);
        let address = Arc::as_ptr(&self.region).addr();
        self.chores.push(move |registry| {
            drop(pins);
            registry.forget(address);
        });
    }
}

/// The registrations that exist, by the region's address and the NIC's name.
#[derive(Default)]
pub(super) struct Registry {
    pins: FxHashMap<usize, FxHashMap<String, Weak<Pin>>>,
    has_warned: bool,
}

impl Registry {
    fn register(&mut self, region: &Arc<Region>, ports: &[Port], allowed: RailSet) -> Keys {
        let mut keys = Keys::default();
        for rail in nearest(&location_of(region), ports, allowed).iter() {
            let pin = self.pin(region, &*ports[rail].nic);
            if let Some(registration) = &pin.registration {
                keys.rails.insert(rail);
                keys.lkeys[rail] = registration.lkey();
                keys.rkeys[rail] = registration.rkey();
            }
            keys.pins.push(pin);
        }
        keys
    }

    fn pin(&mut self, region: &Arc<Region>, nic: &dyn Nic) -> Arc<Pin> {
        let pins = self.pins.entry(Arc::as_ptr(region).addr()).or_default();
        if let Some(pin) = pins.get(nic.name()).and_then(Weak::upgrade) {
            return pin;
        }
        let register = |span| match &region.gpu_direct {
            // SAFETY: the pin holds the region until it has dropped the registration.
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
        let pin = Arc::new(Pin {
            registration,
            _region: region.clone(),
        });
        pins.insert(nic.name().to_owned(), Arc::downgrade(&pin));
        pin
    }

    fn forget(&mut self, address: usize) {
        let is_dead =
            |pins: &FxHashMap<_, Weak<Pin>>| pins.values().all(|pin| pin.strong_count() == 0);
        if self.pins.get(&address).is_some_and(is_dead) {
            self.pins.remove(&address);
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
    let (way, registration) = match by_dma_buf {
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
    gpu.taken.get_or_init(|| way);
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
fn nearest(to: &Location, ports: &[Port], allowed: RailSet) -> RailSet {
    let distance = |rail: usize| to.distance(&ports[rail].location);
    let least = allowed.iter().map(distance).min();
    allowed
        .iter()
        .filter(|&rail| Some(distance(rail)) == least)
        .collect()
}
