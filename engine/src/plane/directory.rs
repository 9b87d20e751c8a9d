//! Whose regions are whose. The control thread keeps the directory; each core remembers what it
//! has looked up, so that only a region's first use takes the lock.

#![forbid(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

use corelane_drivers::transport::{Fault, Region, RegionId, Rights, RouteId};
use rustc_hash::FxHashMap;

/// One attachment of one client. Ids are not used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Default)]
pub(crate) struct ClientId(pub u64);

type Entry = (Arc<Region>, Rights);

#[derive(Default)]
pub(crate) struct Directory(RwLock<Pages>);

#[derive(Default)]
pub(crate) struct Pages {
    pub regions: HashMap<(ClientId, RegionId), Entry>,
    /// The client at the local end of each route.
    pub owners: HashMap<RouteId, ClientId>,
    pub attached: HashSet<ClientId>,
}

impl Pages {
    /// Why a region is not there. A client's regions go before its peers hear of its end.
    pub fn absence(&self, owner: ClientId) -> Fault {
        if self.attached.contains(&owner) {
            Fault::BadKey
        } else {
            Fault::PeerLost
        }
    }
}

impl Directory {
    pub fn edit(&self) -> RwLockWriteGuard<'_, Pages> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub(super) struct Cache {
    regions: FxHashMap<(ClientId, RegionId), Entry>,
    owners: FxHashMap<RouteId, ClientId>,
}

impl Cache {
    /// Closed routes are forgotten wholesale, once there are this many.
    const MOST_OWNERS: usize = 1 << 16;

    /// A live region that has been looked up before.
    #[inline(always)]
    pub fn known(&self, client: ClientId, id: RegionId) -> Option<&Entry> {
        self.regions
            .get(&(client, id))
            .filter(|(region, _)| !region.is_retired())
    }

    #[inline]
    pub fn of_client(
        &mut self,
        directory: &Directory,
        client: ClientId,
        id: RegionId,
    ) -> Result<&Entry, Fault> {
        let key = (client, id);
        if self.known(client, id).is_none() {
            let pages = directory.0.read().unwrap_or_else(PoisonError::into_inner);
            self.regions.insert(
                key,
                pages
                    .regions
                    .get(&key)
                    .ok_or_else(|| pages.absence(client))?
                    .clone(),
            );
        }
        Ok(&self.regions[&key])
    }

    #[inline]
    pub fn of_route(
        &mut self,
        directory: &Directory,
        route: RouteId,
        id: RegionId,
    ) -> Result<&Entry, Fault> {
        let known = self
            .owners
            .get(&route)
            .filter(|&&client| self.regions.contains_key(&(client, id)));
        let client = match known {
            Some(&client) => client,
            None => {
                let pages = directory.0.read().unwrap_or_else(PoisonError::into_inner);
                let client = *pages.owners.get(&route).ok_or(Fault::PeerLost)?;
                if self.owners.len() >= Self::MOST_OWNERS {
                    self.owners.clear();
                }
                self.owners.insert(route, client);
                client
            }
        };
        self.of_client(directory, client, id)
    }

    pub fn forget(&mut self, client: ClientId, id: RegionId) {
        self.regions.remove(&(client, id));
    }
}
