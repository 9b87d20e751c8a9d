//! A client's regions, and who can still touch each. Memory is let go only when nobody can.

use std::collections::HashMap;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use super::attachment::Attachment;
use super::{Context, State};
use crate::abi::access::Terms;
use crate::abi::channel::Channel;
use crate::abi::control::{Place, Registration, Request};
use crate::abi::device::{GpuWay, StreamMark};
use crate::abi::fault::Fault;
use crate::abi::memory::Memory;
use crate::abi::poller::Poller;
use crate::abi::process::Descriptor;
use crate::abi::table::{Listing, Site, Slot, Tag};
use crate::backing::{Backing, stream_failure};
use crate::{AtomicDomain, Error, ErrorKind, Result, Stream};

/// The least and the most time between two looks at a peer that is in the middle of a write.
const LOOKS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(100)];

pub(super) struct Entry {
    pub registration: Registration,
    backing: Arc<Backing>,
    slot: Slot,
    /// The GPU work that comes before any peer's access, until that has ended.
    mark: Option<Box<dyn StreamMark>>,
    verdict: Option<Result<()>>,
    is_retired: bool,
    is_with_engine: bool,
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

    pub fn segment(&self) -> Option<BorrowedFd<'_>> {
        self.backing.segment.as_ref().map(AsFd::as_fd)
    }

    fn present(&mut self, engine: &Channel) -> std::io::Result<()> {
        let segment = self.segment().map(|fd| fd.try_clone_to_owned());
        let mut fds = Vec::from_iter(segment.transpose()?);
        let device = self.backing.memory.device();
        fds.extend(device.and_then(|memory| memory.dma_buf()).map(|it| it.fd));
        self.registration.awaits_stream = self.mark.is_some();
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
    /// The ids of those that are live.
    ids: HashMap<Tag, u128>,
    /// Those that have a mark.
    marked: Vec<u128>,
    /// The retired ones that only a direct peer can still hold, and since when.
    draining: Vec<(u128, Instant)>,
    /// The tokens of the sockets to hear again unasked, as their stages have more to serve.
    pub unfinished: Vec<u64>,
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

    pub fn id_of(&self, tag: Tag) -> Option<u128> {
        self.ids.get(&tag).copied()
    }

    /// The live region `id`, once others may touch it.
    pub fn ready(&self, id: u128) -> Poll<Result<&Entry, Fault>> {
        match self.entries.get(&id).filter(|entry| !entry.is_retired) {
            Some(entry) if entry.mark.is_some() => Poll::Pending,
            found => Poll::Ready(found.ok_or(Fault::BadKey)),
        }
    }

    pub fn release_by_engine(&mut self, id: u128) {
        if let Some(entry) = self.entries.get_mut(&id)
            && mem::take(&mut entry.is_with_engine)
            && entry.is_retired
        {
            self.draining.push((id, Instant::now()));
        }
    }

    pub fn forget_engine(&mut self) {
        for entry in self.entries.values_mut() {
            entry.verdict.get_or_insert(Ok(()));
        }
        self.all()
            .into_iter()
            .for_each(|id| self.release_by_engine(id));
    }

    fn all(&self) -> Vec<u128> {
        self.entries.keys().copied().collect()
    }

    /// Whether any is left that must outlive its users. A shared one lives on for them by itself.
    pub fn has_foreign(&self) -> bool {
        self.entries.values().any(|entry| entry.segment().is_none())
    }

    pub fn has_foreign_with_engine(&self) -> bool {
        let is_it = |entry: &Entry| entry.is_with_engine && entry.segment().is_none();
        self.entries.values().any(is_it)
    }

    /// How long the service thread may sleep, as far as the regions go.
    pub fn next_check(&self) -> Option<Duration> {
        if !self.unfinished.is_empty() {
            return Some(Duration::ZERO);
        }
        let (_, newest) = self.draining.last()?;
        Some((newest.elapsed() / 8).clamp(LOOKS[0], LOOKS[1]))
    }
}

struct WakeService(Arc<Poller>);

impl Wake for WakeService {
    fn wake(self: Arc<Self>) {
        self.0.wake();
    }
}

impl Context {
    /// Returns once the engine knows the region, or at once while there is no engine. A GPU's is
    /// kept from peers until what `stream` holds now has ended.
    pub fn register(
        &self,
        registration: Registration,
        backing: Arc<Backing>,
        stream: Stream,
    ) -> Result<()> {
        let failed = |cause| Error::system("register a region", cause);
        let (id, tag) = (registration.id, Tag::of(registration.id));
        let site = match (&registration.place, &backing.segment) {
            (_, Some(fd)) => Site::Shared(Descriptor::of(fd.as_fd()).map_err(failed)?),
            (&Place::Foreign { address }, _) => Site::Foreign(address),
            _ => Site::Gpu,
        };
        let terms = Terms {
            len: registration.len,
            rights: registration.rights,
            has_cpu_atomics: registration.domain == AtomicDomain::Cpu,
        };
        let mark = backing.memory.device().map_or(Ok(None), |memory| {
            let waker = Arc::new(WakeService(Arc::clone(&self.poller)));
            memory.mark(stream, &Waker::from(waker))
        });
        let mark = mark.map_err(stream_failure)?;
        let mut state = self.enter()?;
        let slot = self.table.insert(tag, Listing { terms, site });
        let full = || Error::new(ErrorKind::Refused, "a client may have 500,000 regions");
        let mut entry = Entry {
            registration,
            backing,
            slot: slot.ok_or_else(full)?,
            mark,
            verdict: state.engine.is_none().then_some(Ok(())),
            is_retired: false,
            is_with_engine: false,
        };
        if entry.mark.is_some() {
            state.regions.marked.push(id);
            // The mark may have been passed before it was listed.
            self.poller.wake();
        }
        let presented = state.engine.as_ref().map(|it| entry.present(&it.channel));
        state.regions.entries.insert(id, entry);
        state.regions.ids.insert(tag, id);
        drop(state);
        presented.transpose().map_err(failed)?;
        self.await_answer(|state| state.regions.entries.get(&id)?.verdict.clone())
    }

    pub fn report_way(&self, id: u128, way: GpuWay) {
        if let Ok(state) = self.enter() {
            state.tell_engine(&Request::Took { id, way });
        }
    }

    /// Kills a region's key, and asks everybody to let go of it.
    pub fn retire(&self, id: u128) {
        if let Some(mut state) = self.enter().ok().filter(|state| !state.is_stopping) {
            self.revoke(&mut state, id);
        }
    }

    pub(super) fn retire_all(&self) {
        let mut state = self.lock();
        self.table.close();
        for id in state.regions.all() {
            self.revoke(&mut state, id);
        }
    }

    fn revoke(&self, state: &mut State, id: u128) {
        let regions = &mut state.regions;
        let Some(entry) = regions.entries.get_mut(&id).filter(|it| !it.is_retired) else {
            return;
        };
        entry.is_retired = true;
        regions.ids.remove(&Tag::of(id));
        self.table.revoke(entry.slot);
        for contact in state.contacts.values() {
            contact.recall(entry.slot);
            // Here already for its effect, which must not wait for a paused engine.
            contact.holds(entry.slot, &entry.registration.place);
        }
        let is_with_engine = entry.is_with_engine;
        if !is_with_engine || entry.mark.is_some() {
            self.poller.wake();
        }
        match is_with_engine {
            true => state.tell_engine(&Request::Deregister { id }),
            false => regions.draining.push((id, Instant::now())),
        }
    }

    /// The service thread's work on regions that no socket tells it of. Gives the memory that nobody
    /// else can touch any more, to be dropped outside the lock.
    pub(super) fn tend_regions(&self, state: &mut State) -> Vec<Arc<Backing>> {
        for id in mem::take(&mut state.regions.marked) {
            self.check_mark(state, id);
        }
        let (regions, mut released) = (&mut state.regions, Vec::new());
        regions.draining.retain(|(id, _)| {
            let entry = &regions.entries[id];
            let (slot, place) = (entry.slot, &entry.registration.place);
            let is_held = state.contacts.values().any(|it| it.holds(slot, place));
            if !is_held {
                self.table.remove(slot);
                released.extend(regions.entries.remove(id).map(|entry| entry.backing));
            }
            is_held
        });
        released
    }

    fn check_mark(&self, state: &mut State, id: u128) {
        let Some(entry) = state.regions.entries.get_mut(&id) else {
            return;
        };
        let outcome = entry.mark.as_ref().map(|mark| mark.poll());
        if outcome.is_some_and(|it| it.is_pending()) && !entry.is_retired {
            return state.regions.marked.push(id);
        }
        entry.mark = None;
        match outcome {
            Some(Poll::Ready(Ok(()))) => state.tell_engine(&Request::Ready { id }),
            Some(Poll::Ready(Err(fault))) => {
                tracing::warn!("a region's key is dead: {}", stream_failure(fault));
                self.revoke(state, id);
            }
            _ => {}
        }
        let engine = state.engine.as_ref().map(|it| it.token);
        let waiting = state.contacts.keys().copied().chain(engine);
        state.regions.unfinished = waiting.collect();
    }

    pub fn await_release(&self, id: u128) -> Result<()> {
        drop(self.enter()?);
        let is_gone = |state: &State| (!state.regions.entries.contains_key(&id)).then_some(());
        self.wait(self.patience, is_gone).ok_or_else(|| {
            let by_engine = self
                .lock()
                .regions
                .entries
                .get(&id)
                .map(|it| it.is_with_engine);
            let who = match by_engine {
                Some(true) => "the engine, or another that it lent the region to,",
                _ => "a peer that is in the middle of a write, or has it open through CUDA IPC,",
            };
            let why = format!("the region's key is dead, but {who} has not let go; is it paused?");
            Error::new(ErrorKind::TimedOut, why)
        })
    }

    /// For the service thread's end, when no foreign region is left.
    pub(super) fn forget_regions(&self, state: &mut State) {
        state.regions = Regions::default();
        self.changed.notify_all();
    }
}
