//! The control side of a direct link: two clients lend each other regions and take them back,
//! without the engine.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::task::Poll;

use serde::{Deserialize, Serialize};

use super::attachment::out_of_descriptors;
use super::{HEARD_AT_ONCE, Hub, Mail, Mailbox, State};
use crate::abi::address::Address;
use crate::abi::channel::{Channel, Incoming};
use crate::abi::control::{Cookie, Introduction, Place, Request};
use crate::abi::device::{DeviceMemory, GpuWay, PeerMemory};
use crate::abi::duplex::{self, Side};
use crate::abi::memory::{Memory, Process};
use crate::abi::segment::Segment;
use crate::abi::stage::{Port, Stage};
use crate::{AtomicDomain, Error, ErrorKind, Result, Rights};

/// What the two service threads say.
#[derive(Serialize, Deserialize)]
pub(super) enum Word {
    Want {
        id: u128,
    },
    /// Comes with the stage's descriptor, ahead of the first foreign region.
    Stage {
        pid: i32,
        cookie: Cookie,
    },
    /// Comes with the segment, for a shared region.
    Grant {
        id: u128,
        len: u64,
        rights: Rights,
        place: Place,
        has_cpu_atomics: bool,
    },
    /// With `why`, the owner could not; without, it has no such region.
    Refuse {
        id: u128,
        why: Option<String>,
    },
    /// The sender has opened the region through CUDA IPC.
    Opened {
        id: u128,
    },
    Revoke {
        id: u128,
    },
    Released {
        id: u128,
    },
    /// The sender has let go of every region, and closes the link.
    Goodbye,
}

/// A peer's region that this client may touch. The owner is told when the last use ends.
pub(crate) struct Grant {
    pub memory: Memory,
    pub rights: Rights,
    pub has_cpu_atomics: bool,
    id: u128,
    is_revoked: AtomicBool,
    ipc: Mutex<Ipc>,
    channel: Arc<Channel>,
}

/// A GPU region's openings through CUDA IPC, one for each of this process's contexts.
#[derive(Default)]
struct Ipc {
    /// `None` once it has failed or the link is closing.
    handle: Option<Vec<u8>>,
    openings: Vec<Arc<dyn PeerMemory>>,
}

impl Grant {
    fn ipc(&self) -> MutexGuard<'_, Ipc> {
        self.ipc.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The region as the GPU of `local` reaches it, if it can.
    pub fn opened_for(&self, local: &dyn DeviceMemory) -> Option<Arc<dyn PeerMemory>> {
        let mut ipc = self.ipc();
        if let Some(opening) = ipc.openings.iter().find(|it| it.serves(local)) {
            return Some(Arc::clone(opening));
        }
        let opening = local
            .open(ipc.handle.as_ref()?, self.memory.size() as usize)
            .inspect_err(|why| {
                tracing::warn!("cannot open a peer's GPU memory, which is staged instead: {why}");
                ipc.handle = None;
            })
            .ok()?;
        self.channel.send(&Word::Opened { id: self.id }, Vec::new());
        ipc.openings.push(Arc::clone(&opening));
        Some(opening)
    }

    /// Waits for the GPU's copies too. CUDA requires both before the owner may free the memory.
    fn close_ipc(&self) {
        *self.ipc() = Ipc::default();
    }

    #[inline]
    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Acquire)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.close_ipc();
        self.channel
            .send(&Word::Released { id: self.id }, Vec::new());
    }
}

enum Loan {
    Wanted,
    Granted(Arc<Grant>),
    Refused(Error),
}

/// The other end of a direct link, as its lane and the service thread share it.
pub(crate) struct Neighbour {
    channel: Arc<Channel>,
    loans: Mutex<HashMap<u128, Loan>>,
    said_goodbye: AtomicBool,
}

impl Neighbour {
    fn loans(&self) -> MutexGuard<'_, HashMap<u128, Loan>> {
        self.loans.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The peer's region `id`. While it is pending the peer has been asked, and its answer wakes
    /// the lane.
    pub fn find(&self, id: u128) -> Poll<Result<Arc<Grant>>> {
        let mut loans = self.loans();
        match loans.remove(&id) {
            Some(Loan::Refused(error)) => return Poll::Ready(Err(error)),
            Some(Loan::Granted(grant)) => {
                loans.insert(id, Loan::Granted(Arc::clone(&grant)));
                return Poll::Ready(Ok(grant));
            }
            Some(Loan::Wanted) => {}
            None => self.channel.send(&Word::Want { id }, Vec::new()),
        }
        loans.insert(id, Loan::Wanted);
        Poll::Pending
    }

    /// Whether the peer closed the link itself, as opposed to dying.
    pub fn said_goodbye(&self) -> bool {
        self.said_goodbye.load(Acquire)
    }
}

/// A lane's hold on a [`Neighbour`]. Dropping it ends the link.
pub(crate) struct Membership(pub Arc<Neighbour>);

impl Drop for Membership {
    fn drop(&mut self) {
        for loan in self.0.loans().values() {
            if let Loan::Granted(grant) = loan {
                grant.close_ipc();
            }
        }
        // Only this end stops talking. The peer may still be copying, and closes when it is done.
        self.0.channel.send(&Word::Goodbye, Vec::new());
    }
}

/// The service thread's own part of a direct link.
pub(super) struct Contact {
    token: u64,
    neighbour: Arc<Neighbour>,
    mailbox: Arc<Mailbox>,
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
        self.neighbour.loans().clear();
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

    fn answer(&self, id: u128, loan: Loan) {
        self.neighbour.loans().insert(id, loan);
        self.mailbox.poller.wake();
    }
}

impl Hub {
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
                    entry.mailbox.post(Mail::Absent {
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
            neighbour: Arc::new(Neighbour {
                channel: Arc::new(channel),
                loans: Mutex::default(),
                said_goodbye: false.into(),
            }),
            mailbox: Arc::clone(&entry.mailbox),
            lane,
            address: address.clone(),
            stage: None,
            port: None,
        };
        let membership = Membership(Arc::clone(&contact.neighbour));
        entry
            .mailbox
            .post(Mail::Joined(peer, outlet, inlet, membership));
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
                let loan = match contact.reach(id, len as usize, &place, fds) {
                    Ok(memory) => Loan::Granted(Arc::new(Grant {
                        memory,
                        rights,
                        has_cpu_atomics,
                        id,
                        is_revoked: false.into(),
                        ipc: Mutex::new(Ipc {
                            handle: match place {
                                Place::Gpu(facts) => facts.handle,
                                _ => None,
                            },
                            openings: Vec::new(),
                        }),
                        channel: Arc::clone(&contact.neighbour.channel),
                    })),
                    Err(cause) => {
                        contact.say(&Word::Released { id });
                        Loan::Refused(Error::system("map a peer's region", cause))
                    }
                };
                contact.answer(id, loan);
            }
            Word::Refuse { id, why } => {
                let failed = |why| Error::new(ErrorKind::System, "the peer failed").because(why);
                contact.answer(
                    id,
                    Loan::Refused(why.map_or(ErrorKind::BadKey.into(), failed)),
                );
            }
            Word::Opened { id } => {
                if let Some(entry) = state.regions.held_by_contact(token, id) {
                    entry.take(GpuWay::CudaIpc, state.engine.as_ref());
                }
            }
            Word::Revoke { id } => {
                if let Some(Loan::Granted(grant)) = contact.neighbour.loans().remove(&id) {
                    grant.is_revoked.store(true, Release);
                }
            }
            Word::Released { id } => state.regions.release_by_contact(token, id),
            Word::Goodbye => {
                contact.neighbour.said_goodbye.store(true, Release);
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
            contact.mailbox.post(Mail::Parted(contact.neighbour));
        }
    }
}
