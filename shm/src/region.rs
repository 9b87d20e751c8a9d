//! Regions: memory that peers can read and write.

use std::any::Any;
use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use crate::abi::control::{Place, Registration};
use crate::abi::memory::Memory;
use crate::abi::segment::Segment;
use crate::buffer::Held;
use crate::session::{Hub, random};
use crate::{AtomicDomain, Buffer, Error, Key, Result, Rights, ViewMut};

/// How a region may be used.
#[derive(Clone, Debug)]
pub struct RegionOptions {
    rights: Rights,
    domain: AtomicDomain,
}

impl Default for RegionOptions {
    fn default() -> Self {
        Self {
            rights: Rights::ALL,
            domain: AtomicDomain::Cpu,
        }
    }
}

impl RegionOptions {
    /// Every right, and atomics by the CPU.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets what a holder of the key may do.
    #[must_use]
    pub fn rights(self, rights: Rights) -> Self {
        Self { rights, ..self }
    }

    /// Sets who carries out atomics.
    #[must_use]
    pub fn atomic_domain(self, domain: AtomicDomain) -> Self {
        Self { domain, ..self }
    }
}

/// A region's bytes, and what keeps them alive. It outlives every peer's and NIC's use of them.
pub(crate) struct Backing {
    memory: Memory,
    pub segment: Option<OwnedFd>,
    owner: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Backing {
    pub fn shared(len: usize) -> Result<Self> {
        let (segment, fd) = Segment::backed("corelane-region", len).map_err(|cause| {
            Error::system(&format!("allocate {len} bytes of shared memory"), cause)
        })?;
        Ok(Self {
            memory: Memory::shared(segment, len),
            segment: Some(fd),
            owner: Mutex::new(None),
        })
    }

    pub fn of_vec(mut vec: Vec<u8>) -> Self {
        // SAFETY: the vector's bytes do not move with it, and it is not touched until it is given
        // back by `into_vec`, which consumes the backing.
        unsafe { Self::foreign(vec.as_mut_ptr(), vec.len(), Box::new(vec)) }
    }

    /// # Safety
    /// As for [`Client::register_raw`](crate::Client::register_raw).
    pub unsafe fn foreign(start: *mut u8, len: usize, owner: Box<dyn Any + Send>) -> Self {
        let start = if len == 0 {
            std::ptr::dangling_mut()
        } else {
            start
        };
        // SAFETY: the caller's promise.
        let memory = unsafe { Memory::here(start, len) };
        Self {
            memory,
            segment: None,
            owner: Mutex::new(Some(owner)),
        }
    }

    #[inline]
    pub fn bytes(&self) -> ViewMut<'_> {
        self.memory
            .bytes()
            .expect("a client can address its own memory")
    }
}

/// Registered memory. Clones are cheap, and share it.
///
/// Peers that hold its [`Key`] may change its bytes at any time, so they are reached through a
/// copying view and never as a slice. Dropping the last clone deregisters the region without
/// waiting, and the memory is freed once nothing can touch it.
#[derive(Clone)]
pub struct Region(Arc<Handle>);

struct Handle {
    key: Key,
    offer_id: u128,
    backing: Arc<Backing>,
    registered: Registered,
}

/// The region's entry with its client.
struct Registered {
    id: u128,
    hub: Arc<Hub>,
    is_live: AtomicBool,
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.hub.retire(self.id);
    }
}

impl Region {
    pub(crate) fn new(hub: &Arc<Hub>, backing: Backing, options: &RegionOptions) -> Result<Self> {
        let bytes = backing.bytes();
        let registration = Registration {
            id: random()?,
            offer_id: random()?,
            len: bytes.len() as u64,
            rights: options.rights,
            domain: options.domain.clone(),
            place: match backing.segment {
                Some(_) => Place::Shared,
                None => Place::Foreign {
                    address: bytes.as_ptr().expose_provenance() as u64,
                },
            },
        };
        let Registration {
            id,
            len,
            rights,
            offer_id,
            ..
        } = registration;
        let region = Self(Arc::new(Handle {
            key: Key { id, len, rights },
            offer_id,
            backing: Arc::new(backing),
            registered: Registered {
                id,
                hub: Arc::clone(hub),
                is_live: true.into(),
            },
        }));
        hub.register(registration, Arc::clone(&region.0.backing))?;
        Ok(region)
    }

    /// What a peer needs to reach this region.
    #[inline]
    pub fn key(&self) -> Key {
        self.0.key
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.key.len as usize
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes.
    #[inline]
    pub fn bytes(&self) -> ViewMut<'_> {
        self.0.backing.bytes()
    }

    /// The 64-bit word at `offset`, which is atomic against peers' atomics in the CPU domain;
    /// `None` if it is outside the region or not aligned to 8 bytes.
    #[inline]
    pub fn word(&self, offset: usize) -> Option<&AtomicU64> {
        self.bytes().word(offset)
    }

    /// A part of the region, as the buffer of a send or a receive.
    ///
    /// # Panics
    /// If it does not lie inside.
    #[track_caller]
    pub fn slice(&self, offset: usize, len: usize) -> Buffer {
        let total = self.len();
        assert!(
            offset <= total && len <= total - offset,
            "{len} bytes at offset {offset} lie outside a region of {total} bytes"
        );
        Buffer(Held::Region {
            region: self.clone(),
            offset,
            len,
        })
    }

    /// Kills the key, and waits until no peer, engine or NIC can touch the memory. Operations of
    /// this client that are already in flight still may, until they complete.
    ///
    /// A paused peer can make this time out. The key is dead all the same, and the call may be
    /// repeated.
    pub fn deregister(&self) -> Result<()> {
        let Registered { id, hub, is_live } = &self.0.registered;
        is_live.store(false, Relaxed);
        hub.retire(*id);
        hub.await_release(*id)
    }

    /// Deregisters a region made by [`Client::register`](crate::Client::register), and gives the
    /// vector back. Fails, giving the region back, if it is of another kind, has clones or
    /// operations in flight, or [`Region::deregister`] fails.
    pub fn into_vec(self) -> Result<Vec<u8>, Self> {
        let owner = |backing: &Backing| {
            let owner = backing.owner.lock().unwrap_or_else(PoisonError::into_inner);
            owner.as_ref().is_some_and(|owner| owner.is::<Vec<u8>>())
        };
        if Arc::strong_count(&self.0) > 1 || !owner(&self.0.backing) || self.deregister().is_err() {
            return Err(self);
        }
        let handle = Arc::try_unwrap(self.0).map_err(Self)?;
        let mut owner = handle
            .backing
            .owner
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let vec = owner.take().and_then(|owner| owner.downcast().ok());
        Ok(*vec.expect("the owner was just seen to be a vector"))
    }

    #[inline]
    pub(crate) fn range(&self, offset: usize, len: usize) -> ViewMut<'_> {
        self.bytes()
            .get(offset, len)
            .expect("a slice was checked when it was made")
    }

    pub(crate) fn offer_id(&self) -> u128 {
        self.0.offer_id
    }

    /// Whether the region is registered, and with this client.
    #[inline]
    pub(crate) fn is_live_in(&self, hub: &Arc<Hub>) -> bool {
        let registered = &self.0.registered;
        Arc::ptr_eq(&registered.hub, hub) && registered.is_live.load(Relaxed)
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.0.key).finish()
    }
}
