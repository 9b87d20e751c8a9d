//! A client's regions, and who can still touch each. Memory is let go only when nobody can.

use std::collections::HashMap;
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::attachment::Attachment;
use super::word::Word;
use super::{Context, State};
use crate::abi::channel::Channel;
use crate::abi::control::{Registration, Request};
use crate::abi::device::GpuWay;
use crate::abi::memory::Memory;
use crate::backing::Backing;
use crate::{Error, ErrorKind, Result, Rights};

pub(super) struct Entry {
    pub registration: Registration,
    backing: Arc<Backing>,
    verdict: Option<Result<()>>,
    is_retired: bool,
    is_with_engine: bool,
    /// Each direct peer that was given the region, and under which of its two ids.
    holders: Vec<(u64, u128)>,
}

impl Entry {
    /// The memory, whose bytes are about to take `way`. `stat` hears of it if they are a GPU's.
    pub fn take(&self, way: GpuWay, engine: Option<&Attachment>) -> &Memory {
        if let Some(engine) = engine.filter(|_| self.backing.takes(way)) {
            let id = self.registration.id;
            engine.channel.send(&Request::Took { id, way }, Vec::new());
        }
        &self.backing.memory
    }

    /// The descriptors that go with the region's description.
    pub fn descriptors(&self) -> std::io::Result<Vec<OwnedFd>> {
        self.backing
            .segment
            .iter()
            .map(OwnedFd::try_clone)
            .collect()
    }

    fn present(&mut self, engine: &Channel) -> std::io::Result<()> {
        let mut fds = self.descriptors()?;
        let device = self.backing.memory.device();
        fds.extend(device.and_then(|memory| memory.dma_buf()).map(|it| it.fd));
        engine.send(&Request::Register(self.registration.clone()), fds);
        for way in [GpuWay::CudaIpc, GpuWay::Staged] {
            if self.backing.has_taken(way) {
                let id = self.registration.id;
                engine.send(&Request::Took { id, way }, Vec::new());
            }
        }
        self.is_with_engine = true;
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Regions {
    entries: HashMap<u128, Entry>,
    /// From each id that opens a region to the id of its entry.
    ids: HashMap<u128, u128>,
    released: Vec<Arc<Backing>>,
}

impl Regions {
    pub fn present_all(&mut self, engine: &Channel) {
        for entry in self.entries.values_mut().filter(|entry| !entry.is_retired) {
            if let Err(cause) = entry.present(engine) {
                tracing::warn!("{}", Error::system("register a region again", cause));
            }
        }
    }

    pub fn judge(&mut self, id: u128, refusal: Option<Error>) {
        let Some(entry) = self.entries.get_mut(&id) else {
            return;
        };
        if let (Some(refusal), Some(_)) = (&refusal, &entry.verdict) {
            tracing::warn!("a region was not registered again: {refusal}");
        }
        entry.verdict = Some(refusal.map_or(Ok(()), Err));
    }

    pub fn held_by_engine(&self, id: u128) -> Option<&Entry> {
        self.entries.get(&id).filter(|entry| entry.is_with_engine)
    }

    pub fn held_by_contact(&self, contact: u64, id: u128) -> Option<&Entry> {
        let entry = self.entries.get(self.ids.get(&id)?)?;
        entry.holders.contains(&(contact, id)).then_some(entry)
    }

    /// Notes that `contact` is being given the live region `id`, and says with which rights.
    pub fn lend(&mut self, contact: u64, id: u128) -> Option<(&Entry, Rights)> {
        let entry = self
            .entries
            .get_mut(self.ids.get(&id)?)
            .filter(|entry| !entry.is_retired)?;
        if !entry.holders.contains(&(contact, id)) {
            entry.holders.push((contact, id));
        }
        let is_key = id == entry.registration.id;
        Some((
            entry,
            if is_key {
                entry.registration.rights
            } else {
                Rights::READ
            },
        ))
    }

    pub fn release_by_contact(&mut self, contact: u64, id: u128) {
        if let Some(&key) = self.ids.get(&id) {
            self.update(key, |entry| {
                entry.holders.retain(|&held| held != (contact, id))
            });
        }
    }

    pub fn release_by_engine(&mut self, id: u128) {
        self.update(id, |entry| entry.is_with_engine = false);
    }

    pub fn forget_contact(&mut self, contact: u64) {
        for id in self.all() {
            self.update(id, |entry| {
                entry.holders.retain(|&(holder, _)| holder != contact)
            });
        }
    }

    pub fn forget_engine(&mut self) {
        for id in self.all() {
            self.update(id, |entry| {
                entry.is_with_engine = false;
                entry.verdict.get_or_insert(Ok(()));
            });
        }
    }

    fn all(&self) -> Vec<u128> {
        self.entries.keys().copied().collect()
    }

    fn update(&mut self, id: u128, change: impl FnOnce(&mut Entry)) {
        let Some(entry) = self.entries.get_mut(&id) else {
            return;
        };
        change(entry);
        if entry.is_retired
            && !entry.is_with_engine
            && entry.holders.is_empty()
            && let Some(entry) = self.entries.remove(&id)
        {
            self.ids.remove(&id);
            self.ids.remove(&entry.registration.offer_id);
            self.released.push(entry.backing);
        }
    }

    /// The memory that nobody else can touch any more, to be dropped outside the lock.
    pub fn take_released(&mut self) -> Vec<Arc<Backing>> {
        mem::take(&mut self.released)
    }

    pub fn has_foreign(&self) -> bool {
        self.entries
            .values()
            .any(|entry| entry.backing.segment.is_none())
    }

    /// Leaks the foreign memory that somebody may still write. Shared memory lives on for them.
    pub fn abandon(&mut self) {
        self.entries
            .retain(|_, entry| entry.backing.segment.is_none());
        for entry in self.entries.values() {
            mem::forget(Arc::clone(&entry.backing));
        }
    }
}

impl State {
    fn retire(&mut self, id: u128) {
        let Some(entry) = self
            .regions
            .entries
            .get(&id)
            .filter(|entry| !entry.is_retired)
        else {
            return;
        };
        if entry.is_with_engine {
            self.tell_engine(&Request::Deregister { id });
        }
        for &(contact, id) in &entry.holders {
            self.contacts[&contact].say(&Word::Revoke { id });
        }
        self.regions.update(id, |entry| entry.is_retired = true);
    }

    pub(super) fn retire_all(&mut self) -> Vec<Arc<Backing>> {
        for id in self.regions.all() {
            self.retire(id);
        }
        self.regions.take_released()
    }
}

impl Context {
    /// Returns once the engine knows the region, or at once while there is no engine.
    pub fn register(&self, registration: Registration, backing: Arc<Backing>) -> Result<()> {
        let Registration { id, offer_id, .. } = registration;
        let mut state = self.enter()?;
        let mut entry = Entry {
            registration,
            backing,
            verdict: None,
            is_retired: false,
            is_with_engine: false,
            holders: Vec::new(),
        };
        match &state.engine {
            Some(engine) => {
                entry
                    .present(&engine.channel)
                    .map_err(|cause| Error::system("register a region", cause))?;
            }
            None => entry.verdict = Some(Ok(())),
        }
        state.regions.entries.insert(id, entry);
        state.regions.ids.extend([(id, id), (offer_id, id)]);
        drop(state);
        self.await_answer(|state| state.regions.entries.get(&id)?.verdict.clone())
    }

    pub fn report_way(&self, id: u128, way: GpuWay) {
        if let Ok(state) = self.enter() {
            state.tell_engine(&Request::Took { id, way });
        }
    }

    /// Kills a region's key, and asks everybody to let go of it.
    pub fn retire(&self, id: u128) {
        let Some(mut state) = self.enter().ok().filter(|state| !state.is_stopping) else {
            return;
        };
        state.retire(id);
        let released = state.regions.take_released();
        drop(state);
        drop(released);
    }

    pub fn await_release(&self, id: u128) -> Result<()> {
        drop(self.enter()?);
        let is_released = |state: &State| {
            let is_gone = !state.regions.entries.contains_key(&id);
            (is_gone || state.is_stopping).then_some(is_gone)
        };
        if self.wait(self.patience, is_released) == Some(true) {
            return Ok(());
        }
        let why = "the region's key is dead, but a peer or the engine has not let go of its memory; \
                   it may be paused";
        Err(Error::new(ErrorKind::TimedOut, why))
    }
}
