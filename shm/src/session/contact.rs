//! The service thread's side of a direct link: two clients lend each other regions and take them
//! back, without the engine.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Once};

use super::attachment::out_of_descriptors;
use super::word::Word;
use super::{Context, Event, EventQueue, HEARD_AT_ONCE, Membership, Neighbour, State};
use crate::abi::address::Address;
use crate::abi::channel::{Channel, Incoming};
use crate::abi::control::{Cookie, Introduction, Place, Request};
use crate::abi::device::GpuWay;
use crate::abi::duplex::{self, Side};
use crate::abi::memory::{Memory, Process};
use crate::abi::segment::Segment;
use crate::abi::stage::{Port, Stage};
use crate::{AtomicDomain, Error, ErrorKind};

pub(super) struct Contact {
    token: u64,
    neighbour: Arc<Neighbour>,
    events: Arc<EventQueue>,
    lane: u32,
    address: Address,
    /// For the peer's access to this client's foreign memory.
    stage: Option<Stage>,
    /// For this client's access to the peer's, and its process if that can be reached.
    port: Option<(Arc<Port>, Option<i32>)>,
}

impl Contact {
    pub fn say(&self, word: &Word) {
        self.neighbour.channel.send(word, Vec::new());
    }

    pub fn announcement(&self) -> Request {
        Request::Linked {
            link: self.token,
            lane: self.lane,
            peer: self.address.clone(),
        }
    }

    /// Lets go of the peer's regions. The socket closes when the lane has too, and only that tells
    /// the peer that nothing here touches its memory any more.
    pub fn close(&self) {
        self.neighbour.channel.ignore();
        self.port.iter().for_each(|(port, _)| port.close());
        self.neighbour.forget_loans();
    }

    fn open_port(&mut self, pid: i32, cookie: Cookie, fds: &[OwnedFd]) {
        static DENIED: Once = Once::new();
        let is_reachable = Process {
            pid,
            address: cookie.address,
        }
        .holds(cookie.value);
        if !is_reachable {
            DENIED.call_once(|| {
                tracing::info!(
                    "process_vm_readv cannot reach {}; its foreign memory is staged",
                    self.address
                );
            });
        }
        let open =
            |fd: &OwnedFd| Port::open(fd.as_fd(), Arc::clone(self.neighbour.channel.socket())).ok();
        self.port = fds
            .first()
            .and_then(open)
            .map(|port| (port, is_reachable.then_some(pid)));
    }

    fn reach(&self, id: u128, len: usize, place: &Place, fds: &[OwnedFd]) -> io::Result<Memory> {
        match (place, fds.first(), &self.port) {
            (Place::Shared, Some(fd), _) => Ok(Memory::shared(Segment::map(fd.as_fd(), len)?, len)),
            (&Place::Foreign { address }, _, Some((port, pid))) => {
                let process = pid.map(|pid| Process { pid, address });
                Ok(Memory::foreign(id, len, Arc::clone(port), process))
            }
            (Place::Gpu(_), _, Some((port, _))) => {
                Ok(Memory::foreign(id, len, Arc::clone(port), None))
            }
            _ => Err(out_of_descriptors()),
        }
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
            let [segment, socket, control] = fds.try_into().map_err(|_| out_of_descriptors())?;
            let rings = duplex::open([segment, socket], side)?;
            io::Result::Ok((rings, Channel::new(control.into(), &self.poller, token)?))
        };
        let ((outlet, inlet), channel) = match open() {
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
        let contact = Contact {
            token,
            neighbour: Arc::new(Neighbour::new(channel)),
            events: Arc::clone(&entry.events),
            lane,
            address: address.clone(),
            stage: None,
            port: None,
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
            contact.neighbour.channel.flush();
            match contact.neighbour.channel.receive() {
                Incoming::Message(word, fds) => self.take_word(state, token, word, &fds),
                Incoming::Nudge => {}
                Incoming::Nothing => break,
                Incoming::Closed | Incoming::Garbage => state.part(token),
            }
        }
        // Whatever was heard: a nudge is dropped when the socket is full of other messages.
        if let Some(stage) = state.contacts.get(&token).and_then(|it| it.stage.as_ref()) {
            let (regions, engine) = (&state.regions, state.engine.as_ref());
            stage.serve(|id| {
                Some(
                    regions
                        .held_by_contact(token, id)?
                        .take(GpuWay::Staged, engine),
                )
            });
        }
    }

    fn take_word(&self, state: &mut State, token: u64, word: Word, fds: &[OwnedFd]) {
        let Some(contact) = state.contacts.get_mut(&token) else {
            return;
        };
        match word {
            Word::Want { id } => {
                if let Err(cause) = self.lend(state, token, id) {
                    state.regions.release_by_contact(token, id);
                    let why = Some(Error::system("lend a region", cause).to_string());
                    state.contacts[&token].say(&Word::Refuse { id, why });
                }
            }
            Word::Stage { pid, cookie } => contact.open_port(pid, cookie, fds),
            Word::Grant {
                id,
                len,
                rights,
                place,
                has_cpu_atomics,
            } => {
                match contact.reach(id, len as usize, &place, fds) {
                    Ok(memory) => {
                        let neighbour = &contact.neighbour;
                        neighbour.note_grant(id, memory, rights, place, has_cpu_atomics);
                    }
                    Err(cause) => {
                        contact.say(&Word::Released { id });
                        let why = Error::system("map a peer's region", cause);
                        contact.neighbour.note_refusal(id, why);
                    }
                }
                contact.events.poller.wake();
            }
            Word::Refuse { id, why } => {
                let failed = |why| Error::new(ErrorKind::System, "the peer failed").because(why);
                let why = why.map_or(ErrorKind::BadKey.into(), failed);
                contact.neighbour.note_refusal(id, why);
                contact.events.poller.wake();
            }
            Word::Opened { id } => {
                if let Some(entry) = state.regions.held_by_contact(token, id) {
                    entry.take(GpuWay::CudaIpc, state.engine.as_ref());
                }
            }
            Word::Revoke { id } => contact.neighbour.note_revocation(id),
            Word::Released { id } => state.regions.release_by_contact(token, id),
            Word::Goodbye => {
                contact.neighbour.note_goodbye();
                state.part(token);
            }
        }
    }

    fn lend(&self, state: &mut State, token: u64, id: u128) -> io::Result<()> {
        let Some(contact) = state.contacts.get_mut(&token) else {
            return Ok(());
        };
        let Some((entry, rights)) = state.regions.lend(token, id) else {
            contact.say(&Word::Refuse { id, why: None });
            return Ok(());
        };
        let (region, channel) = (&entry.registration, &contact.neighbour.channel);
        if region.place != Place::Shared && contact.stage.is_none() {
            let (stage, fd) = Stage::create()?;
            let (pid, cookie) = (std::process::id() as i32, self.identity.cookie);
            channel.send(&Word::Stage { pid, cookie }, vec![fd]);
            contact.stage = Some(stage);
        }
        let has_cpu_atomics = region.domain == AtomicDomain::Cpu;
        let grant = Word::Grant {
            id,
            len: region.len,
            rights,
            place: region.place.clone(),
            has_cpu_atomics,
        };
        channel.send(&grant, entry.descriptors()?);
        Ok(())
    }
}

impl State {
    fn part(&mut self, token: u64) {
        if let Some(contact) = self.contacts.remove(&token) {
            contact.close();
            self.regions.forget_contact(token);
            self.tell_engine(&Request::Unlinked { link: token });
            contact.events.post(Event::Parted(contact.neighbour));
        }
    }
}
