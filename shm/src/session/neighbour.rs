//! The regions that a lane borrows over a direct link.
//!
//! The owner may be paused, so the lane helps itself where its own rights over the owner's process
//! allow. Otherwise it asks both the owner and the engine, and the service thread enters the first
//! answer. Nobody lends for the sake of a large message what the receiver could not have taken.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError};
use std::task::Poll;

use rustc_hash::FxHashMap;

use super::Context;
use super::attachment::out_of_descriptors;
use super::word::{Claim, MOST_WANTS, Word};
use crate::abi::access::Terms;
use crate::abi::address::LaneName;
use crate::abi::channel::Channel;
use crate::abi::control::Request;
use crate::abi::device::{DeviceMemory, PeerMemory};
use crate::abi::loan::{Borrowing, Hold, Ledger, Loan};
use crate::abi::memory::{Foreign, Memory};
use crate::abi::process::{Locator, Process};
use crate::abi::segment::Segment;
use crate::abi::stage::Port;
use crate::abi::table::{Site, TableView, Tag};
use crate::abi::threads;
use crate::{Error, ErrorKind, Result};

/// The most refusals, or questions to the engine, that are remembered. Work that still waits for a
/// forgotten one asks again.
const MOST_REMEMBERED: usize = 1024;

/// How an operation names a peer's region.
#[derive(Clone, Copy)]
pub(crate) enum Name {
    /// By the id in its key.
    Key(u128),
    /// As the source of a large message, which gives no right to it.
    Offered(Tag),
}

/// A peer's region that this client may touch, for as long as `loan` is live.
pub(crate) struct Grant {
    pub memory: Memory,
    pub terms: Terms,
    pub loan: Loan,
    tag: Tag,
    /// The id in the key, where that is known.
    id: Option<u128>,
    ipc: Mutex<Ipc>,
    channel: Arc<Channel>,
}

/// A GPU region's openings through CUDA IPC, one for each of this process's contexts.
#[derive(Default)]
struct Ipc {
    /// `None` once it has failed or the link is closing.
    handle: Option<Vec<u8>>,
    openings: Vec<Arc<Opening>>,
}

/// A peer's GPU memory, which CUDA forbids its owner to free while this lives.
pub(crate) struct Opening {
    // Declared first, so that its copies end and it is closed before the owner can see that.
    pub memory: Arc<dyn PeerMemory>,
    _hold: Hold,
}

impl Grant {
    fn ipc(&self) -> MutexGuard<'_, Ipc> {
        self.ipc.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The region as the GPU of `local` reaches it, if it can.
    pub fn opened_for(&self, local: &dyn DeviceMemory) -> Option<Arc<Opening>> {
        let mut ipc = self.ipc();
        if let Some(opening) = ipc.openings.iter().find(|it| it.memory.serves(local)) {
            return Some(Arc::clone(opening));
        }
        let (handle, _hold) = (ipc.handle.as_ref()?, self.loan.hold()?);
        let memory = local
            .open(handle, self.memory.size() as usize)
            .inspect_err(|why| {
                tracing::warn!("cannot open a peer's GPU memory, which is staged instead: {why}");
                ipc.handle = None;
            })
            .ok()?;
        let opening = Arc::new(Opening { memory, _hold });
        self.channel
            .send(&Word::Opened { tag: self.tag }, Vec::new());
        ipc.openings.push(Arc::clone(&opening));
        Some(opening)
    }
}

#[derive(Default)]
struct Loans {
    table: Option<Arc<TableView>>,
    /// Whether the table was opened by this process's own rights, once that has been tried.
    has_own_way: Option<bool>,
    /// At most one for each of the owner's regions.
    grants: FxHashMap<Tag, Arc<Grant>>,
    /// What the owner has been asked for, and has not answered.
    wanted: Vec<Tag>,
    /// What the engine has been asked for.
    sought: Vec<Tag>,
    refusals: FxHashMap<Tag, Error>,
    is_closed: bool,
}

/// The other end of a direct link, as its lane and the service thread share it.
pub(crate) struct Neighbour {
    pub(super) token: u64,
    pub(super) channel: Arc<Channel>,
    pub(super) locator: Option<Locator>,
    /// The name of its client.
    name: LaneName,
    /// Its cookie, if this process can read that one's memory.
    cookie: OnceLock<Option<u128>>,
    ledger: Ledger,
    port: Arc<Port>,
    loans: Mutex<Loans>,
    said_goodbye: AtomicBool,
    is_staged: AtomicBool,
}

impl Neighbour {
    pub(super) fn new(
        token: u64,
        channel: Channel,
        name: &LaneName,
        locator: Option<Locator>,
        (ledger, port): Borrowing,
    ) -> Self {
        Self {
            token,
            channel: Arc::new(channel),
            locator,
            name: LaneName {
                lane: 0,
                ..name.clone()
            },
            cookie: OnceLock::new(),
            ledger,
            port,
            loans: Mutex::default(),
            said_goodbye: false.into(),
            is_staged: false.into(),
        }
    }

    fn loans(&self) -> MutexGuard<'_, Loans> {
        self.loans.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn cookie(&self) -> Option<u128> {
        *(self.cookie).get_or_init(|| self.locator?.read_cookie(&self.name))
    }

    /// The peer's region. While it is pending, the answer or the peer's loss wakes the lane.
    pub fn find(&self, name: Name, context: &Context) -> Poll<Result<Arc<Grant>>> {
        let (tag, id) = match name {
            Name::Key(id) => (Tag::of(id), Some(id)),
            Name::Offered(tag) => (tag, None),
        };
        let mut loans = self.loans();
        let serves = |it: &&Arc<Grant>| it.loan.is_live() && (id.is_none() || id == it.id);
        if let Some(grant) = loans.grants.get(&tag).filter(serves) {
            return Poll::Ready(Ok(Arc::clone(grant)));
        }
        if let Some(refusal) = loans.refusals.remove(&tag) {
            return Poll::Ready(Err(refusal));
        }
        if loans.is_closed {
            return Poll::Pending;
        }
        if !loans.wanted.contains(&tag) {
            match self.help_itself(&mut loans, tag, id) {
                Ok(Some(grant)) => return Poll::Ready(Ok(grant)),
                Ok(None) => {}
                Err(_) if loans.table.as_ref().is_some_and(|it| it.is_closed()) => {
                    return Poll::Pending;
                }
                Err(error) => return Poll::Ready(Err(error)),
            }
            let claim = id.map(Claim::Key);
            let claim = claim.or_else(|| self.cookie().map(Claim::Cookie));
            let claim = claim.ok_or(ErrorKind::Denied)?;
            if loans.wanted.len() < MOST_WANTS {
                loans.wanted.push(tag);
                self.channel.send(&Word::Want { tag, claim }, Vec::new());
            }
        }
        if let Some(id) = id.filter(|_| !loans.sought.contains(&tag)) {
            if loans.sought.len() == MOST_REMEMBERED {
                loans.sought.clear();
            }
            loans.sought.push(tag);
            // The service thread takes the two locks in the other order.
            drop(loans);
            let (link, owner) = (self.token, self.name.clone());
            context.ask_idle_engine(&Request::Borrow { link, owner, id });
        }
        Poll::Pending
    }

    /// Takes the region if nobody need be asked. Fails if there is no such region.
    fn help_itself(
        &self,
        loans: &mut Loans,
        tag: Tag,
        id: Option<u128>,
    ) -> Result<Option<Arc<Grant>>> {
        let has_own_way = *loans.has_own_way.get_or_insert_with(|| {
            let fd = self.locator.and_then(|it| it.open(it.table).ok());
            let table = fd.and_then(|fd| TableView::open(fd.as_fd(), &self.name).ok());
            table.map(|it| loans.table = Some(Arc::new(it))).is_some()
        });
        let Some(table) = &loans.table else {
            return Ok(None);
        };
        let segment = match table.find(tag).ok_or(ErrorKind::BadKey)?.1.site {
            Site::Shared(descriptor) => {
                let locator = self.locator.filter(|_| has_own_way);
                match locator.and_then(|it| it.open(descriptor).ok()) {
                    None => return Ok(None),
                    segment => segment,
                }
            }
            Site::Foreign(_) if id.is_some() || self.cookie().is_some() => None,
            Site::Foreign(_) | Site::Gpu => return Ok(None),
        };
        let segment = segment.as_ref().map(AsFd::as_fd);
        self.take(loans, tag, id, segment, None).map(Some)
    }

    fn take(
        &self,
        loans: &mut Loans,
        tag: Tag,
        id: Option<u128>,
        segment: Option<BorrowedFd<'_>>,
        handle: Option<Vec<u8>>,
    ) -> Result<Arc<Grant>> {
        let unmapped = |cause| Error::system("map a peer's region", cause);
        let table = loans.table.as_ref();
        let table = table.ok_or_else(|| unmapped(out_of_descriptors()))?;
        let (slot, listing) = table.find(tag).ok_or(ErrorKind::BadKey)?;
        let loan = Loan::take(table, &self.ledger, slot, tag).ok_or(ErrorKind::BadKey)?;
        let len = listing.terms.len as usize;
        let foreign = |process| {
            let (port, loan) = (Arc::clone(&self.port), Some(loan.clone()));
            let foreign = Foreign {
                id,
                port,
                process,
                loan,
            };
            Memory::of_another(foreign, len)
        };
        let memory = match listing.site {
            Site::Shared(_) => {
                let segment = segment.ok_or_else(out_of_descriptors);
                let segment = segment.and_then(|fd| Segment::map(fd, len));
                Memory::shared(segment.map_err(unmapped)?, len)
            }
            Site::Foreign(address) => foreign(self.pid().map(|pid| Process { pid, address })),
            Site::Gpu => foreign(None),
        };
        let openings = Vec::new();
        let grant = Arc::new(Grant {
            memory,
            terms: listing.terms,
            loan,
            tag,
            id,
            ipc: Mutex::new(Ipc { handle, openings }),
            channel: Arc::clone(&self.channel),
        });
        loans.grants.insert(tag, Arc::clone(&grant));
        Ok(grant)
    }

    /// The peer's process, if this one can reach its memory.
    fn pid(&self) -> Option<i32> {
        static DENIED: Once = Once::new();
        let pid = self.cookie().and(self.locator).map(|it| it.pid);
        if pid.is_none() {
            self.is_staged.store(true, Release);
            DENIED.call_once(|| {
                let name = &self.name;
                tracing::info!(
                    "process_vm_readv cannot reach {name}; its foreign memory is staged"
                );
            });
        }
        pid
    }

    fn note_table(&self, loans: &mut Loans, fds: &[OwnedFd]) {
        if let (None, Some(fd)) = (&loans.table, fds.first()) {
            loans.table = TableView::open(fd.as_fd(), &self.name).ok().map(Arc::new);
        }
    }

    /// Enters the owner's grant.
    pub(super) fn note_grant(&self, id: u128, handle: Option<Vec<u8>>, fds: &[OwnedFd]) {
        let (mut loans, tag) = (self.loans(), Tag::of(id));
        if !loans.note_answer(tag) || loans.grants.get(&tag).is_some_and(|it| it.id.is_some()) {
            return;
        }
        self.note_table(&mut loans, fds);
        let segment = fds.get(1).map(AsFd::as_fd);
        if let Err(error) = self.take(&mut loans, tag, Some(id), segment, handle) {
            loans.refuse(tag, error);
        }
    }

    /// Enters what the engine had. Where that is not enough, the owner's answer is still to come.
    pub(super) fn note_loan_by_engine(&self, id: u128, fds: &[OwnedFd]) {
        let (mut loans, tag) = (self.loans(), Tag::of(id));
        if loans.is_closed || loans.grants.get(&tag).is_some_and(|it| it.id.is_some()) {
            return;
        }
        self.note_table(&mut loans, fds);
        let found = loans.table.as_ref().and_then(|table| table.find(tag));
        if found.is_some_and(|(_, listing)| listing.site != Site::Gpu) {
            let _ = self.take(&mut loans, tag, Some(id), fds.get(1).map(AsFd::as_fd), None);
        }
    }

    pub(super) fn note_refusal(&self, tag: Tag, why: Error) {
        let mut loans = self.loans();
        if loans.note_answer(tag) {
            loans.refuse(tag, why);
        }
    }

    /// Lets go of the regions that have gone, if their owner has said that some have.
    pub(super) fn heed_recall(&self) {
        if self.ledger.take_recall() {
            self.loans().grants.retain(|_, grant| grant.loan.is_live());
        }
    }

    pub(super) fn note_goodbye(&self) {
        self.said_goodbye.store(true, Release);
    }

    /// Lets go of every region, and takes no more.
    pub(super) fn close(&self) {
        self.port.close();
        *self.loans() = Loans {
            is_closed: true,
            ..Loans::default()
        };
    }

    /// Whether the peer has been given its end of the link. When it is, it wakes the lane.
    pub fn has_its_end(&self) -> bool {
        self.ledger.is_open()
    }

    /// Whether the peer has yet to answer a request for a region.
    pub fn is_asked(&self) -> bool {
        !self.loans().wanted.is_empty()
    }

    /// Whether its process can be seen from here, and is stopped.
    pub fn is_stopped(&self) -> bool {
        let locator = self.locator.filter(|_| self.cookie().is_some());
        locator.is_some_and(|it| threads::is_stopped(it.pid))
    }

    /// Whether foreign memory has been borrowed that only the peer can copy.
    pub fn is_staged(&self) -> bool {
        self.is_staged.load(Acquire)
    }

    /// Whether the peer closed the link itself, as opposed to dying.
    pub fn said_goodbye(&self) -> bool {
        self.said_goodbye.load(Acquire)
    }
}

impl Loans {
    /// Says whether the owner was asked.
    fn note_answer(&mut self, tag: Tag) -> bool {
        self.sought.retain(|&other| other != tag);
        let position = self.wanted.iter().position(|&other| other == tag);
        position.map(|at| self.wanted.swap_remove(at)).is_some()
    }

    fn refuse(&mut self, tag: Tag, why: Error) {
        if self.refusals.len() == MOST_REMEMBERED {
            self.refusals.clear();
        }
        self.refusals.insert(tag, why);
    }
}

/// A lane's hold on a [`Neighbour`]. Dropping it ends the link.
pub(crate) struct Membership(pub Arc<Neighbour>);

impl Drop for Membership {
    fn drop(&mut self) {
        // This waits for the GPU's copies too. CUDA requires both before the owner may free the memory.
        for grant in self.0.loans().grants.values() {
            *grant.ipc() = Ipc::default();
        }
        // Only this end stops talking. The peer may still be copying, and closes when it is done.
        self.0.channel.send(&Word::Goodbye, Vec::new());
    }
}
