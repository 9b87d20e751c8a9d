//! The service thread's side of a direct link: it answers the peer's wants, and stages for it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::{Poll, ready};

use super::attachment::out_of_descriptors;
use super::regions::Regions;
use super::word::{Claim, MOST_WANTS, Word};
use super::{Context, Event, EventQueue, HEARD_AT_ONCE, Membership, Neighbour, State};
use crate::abi::address::Address;
use crate::abi::channel::{Channel, Incoming};
use crate::abi::control::{Introduction, Place, Request};
use crate::abi::device::GpuWay;
use crate::abi::duplex::{self, Side, Waker};
use crate::abi::fault::Fault;
use crate::abi::loan::{self, Ledger};
use crate::abi::stage::Stage;
use crate::abi::table::{Slot, Tag};
use crate::{Error, ErrorKind};

/// The most messages that wait for a peer that keeps to the limit on wants: the answers to its own,
/// this end's, and the news of openings that follows them.
const MOST_BACKLOG: usize = 4 * MOST_WANTS;

pub(super) struct Contact {
    neighbour: Arc<Neighbour>,
    events: Arc<EventQueue>,
    lane: u32,
    address: Address,
    /// The peer's marks on this client's regions.
    ledger: Ledger,
    /// For the peer's access to this client's foreign memory.
    stage: Stage,
    /// Wakes the peer's lane.
    waker: Waker,
    /// Those that are unanswered, as they wait for a stream.
    wants: Vec<(Tag, Claim)>,
}

impl Contact {
    pub fn announcement(&self) -> Request {
        Request::Linked {
            link: self.neighbour.token,
            lane: self.lane,
            peer: self.address.clone(),
        }
    }

    /// Lets go of the peer's regions. The socket closes when the lane has too, and only that tells
    /// the peer that nothing here touches its memory any more.
    pub fn close(&self) {
        self.neighbour.channel.ignore();
        self.neighbour.close();
    }

    /// Has the peer let go of a revoked region, when it next runs.
    pub fn recall(&self, slot: Slot) {
        if self.ledger.recall(slot) {
            self.neighbour.channel.socket().nudge();
        }
    }

    /// Whether the peer may still write a revoked region.
    pub fn holds(&self, slot: Slot, place: &Place) -> bool {
        let is_stopped = || self.neighbour.locator.is_some_and(|it| it.is_stopped());
        match place {
            Place::Shared => self.ledger.stop_writing(slot),
            Place::Foreign { .. } => self.ledger.stop_writing(slot) && !is_stopped(),
            Place::Gpu(_) => self.ledger.is_opened(slot),
        }
    }

    pub fn take_loan_by_engine(&self, id: u128, fds: &[OwnedFd]) {
        self.neighbour.note_loan_by_engine(id, fds);
        self.events.poller.wake();
    }
}

impl Context {
    pub(super) fn meet(
        &self,
        state: &mut State,
        lane: u32,
        side: Side,
        peer: Introduction,
        fds: Vec<OwnedFd>,
    ) {
        let token = state.new_token();
        let (Some(entry), Some(address)) = (state.lanes.get(&lane), peer.addresses.first()) else {
            return;
        };
        let open = || {
            let [segment, socket, control, loans] =
                fds.try_into().map_err(|_| out_of_descriptors())?;
            let rings = duplex::open([segment, socket], side)?;
            let channel = Channel::new(control.into(), &self.poller, token)?;
            let loans = loan::open(loans.as_fd(), side, Arc::clone(channel.socket()))?;
            io::Result::Ok((rings, channel, loans))
        };
        let ((outlet, inlet), channel, ((ledger, stage), borrowing)) = match open() {
            Ok(opened) => opened,
            Err(cause) => {
                let reason = Error::system("open a link", cause).to_string();
                for address in peer.addresses {
                    entry.events.post(Event::Absent {
                        address,
                        reason: reason.clone(),
                        retry: false,
                    });
                }
                return;
            }
        };
        ledger.note_open();
        outlet.wake();
        // The peer may have had the link for long, and have borrowed regions that have gone since.
        ledger.recall_all();
        channel.socket().nudge();
        let neighbour = Neighbour::new(token, channel, &address.lane, peer.locator, borrowing);
        let contact = Contact {
            neighbour: Arc::new(neighbour),
            events: Arc::clone(&entry.events),
            lane,
            address: address.clone(),
            ledger,
            stage,
            waker: outlet.waker(),
            wants: Vec::new(),
        };
        let membership = Membership(Arc::clone(&contact.neighbour));
        entry
            .events
            .post(Event::Joined(peer, outlet, inlet, membership));
        state.tell_engine(&contact.announcement());
        state.contacts.insert(token, contact);
    }

    pub(super) fn hear_contact(&self, state: &mut State, token: u64) {
        let mut heard = 0..HEARD_AT_ONCE;
        while heard.next().is_some()
            && let Some(contact) = state.contacts.get_mut(&token)
        {
            let channel = &contact.neighbour.channel;
            channel.flush();
            let is_flooding = contact.wants.len() > MOST_WANTS || channel.backlog() > MOST_BACKLOG;
            match channel.receive() {
                Incoming::Nothing => break,
                Incoming::Message(word, fds) if !is_flooding => state.take_word(token, word, &fds),
                Incoming::Nudge => {}
                _ => state.part(token),
            }
        }
        // Whatever was heard: a nudge is dropped when the socket is full of other messages.
        let Some(contact) = state.contacts.get_mut(&token) else {
            return;
        };
        contact.neighbour.heed_recall();
        let (regions, engine) = (&state.regions, state.engine.as_ref());
        contact.wants.retain(|&(tag, claim)| {
            let Poll::Ready((word, fds)) = self.answer(regions, tag, claim) else {
                return true;
            };
            contact.neighbour.channel.send(&word, fds);
            false
        });
        let admit = |id, needed| {
            let entry = ready!(regions.ready(id))?;
            Poll::Ready(match entry.registration.rights.contains(needed) {
                true => Ok(entry.take(GpuWay::Staged, engine)),
                false => Err(Fault::Denied),
            })
        };
        let served = contact.stage.serve_some(admit, || contact.waker.wake());
        state
            .regions
            .unfinished
            .extend(served.is_pending().then_some(token));
    }

    fn answer(&self, regions: &Regions, tag: Tag, claim: Claim) -> Poll<(Word, Vec<OwnedFd>)> {
        let refusal = |why| Poll::Ready((Word::Refuse { tag, why }, Vec::new()));
        let is_proven = |&id: &u128| match claim {
            Claim::Key(claimed) => claimed == id,
            Claim::Cookie(cookie) => cookie == self.identity.cookie.value,
        };
        let Some(id) = regions.id_of(tag).filter(is_proven) else {
            return refusal(None);
        };
        let Ok(entry) = ready!(regions.ready(id)) else {
            return refusal(None);
        };
        let handle = match &entry.registration.place {
            Place::Gpu(facts) => facts.handle.clone(),
            _ => None,
        };
        let fds = [self.table.as_fd()].into_iter().chain(entry.segment());
        match fds.map(|fd| fd.try_clone_to_owned()).collect() {
            Ok(fds) => Poll::Ready((Word::Grant { id, handle }, fds)),
            Err(cause) => refusal(Some(Error::system("lend a region", cause).to_string())),
        }
    }

    /// Sends a request that need not arrive, unless the engine is behind with its reading.
    pub(super) fn ask_idle_engine(&self, request: &Request) {
        let state = self.lock();
        if (state.engine.as_ref()).is_some_and(|it| it.channel.backlog() < MOST_WANTS) {
            state.tell_engine(request);
        }
    }
}

impl State {
    fn take_word(&mut self, token: u64, word: Word, fds: &[OwnedFd]) {
        let Some(contact) = self.contacts.get_mut(&token) else {
            return;
        };
        match word {
            Word::Want { tag, claim } => contact.wants.push((tag, claim)),
            Word::Grant { id, handle } => {
                contact.neighbour.note_grant(id, handle, fds);
                contact.events.poller.wake();
            }
            Word::Refuse { tag, why } => {
                let failed = |why| Error::new(ErrorKind::System, "the peer failed").because(why);
                let why = why.map_or(ErrorKind::BadKey.into(), failed);
                contact.neighbour.note_refusal(tag, why);
                contact.events.poller.wake();
            }
            Word::Opened { tag } => {
                let found = self.regions.id_of(tag).map(|id| self.regions.ready(id));
                if let Some(Poll::Ready(Ok(entry))) = found {
                    entry.take(GpuWay::CudaIpc, self.engine.as_ref());
                }
            }
            Word::Goodbye => {
                contact.neighbour.note_goodbye();
                self.part(token);
            }
        }
    }

    fn part(&mut self, token: u64) {
        if let Some(contact) = self.contacts.remove(&token) {
            contact.close();
            self.tell_engine(&Request::Unlinked { link: token });
            contact.events.post(Event::Parted(contact.neighbour));
        }
    }
}
