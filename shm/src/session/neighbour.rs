//! The regions that a lane has borrowed over a direct link. The lane asks for them, and the service
//! thread enters the answers.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;

use super::word::Word;
use crate::abi::channel::Channel;
use crate::abi::control::Place;
use crate::abi::device::{DeviceMemory, PeerMemory};
use crate::abi::memory::Memory;
use crate::{Error, Result, Rights};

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
    pub(super) channel: Arc<Channel>,
    loans: Mutex<HashMap<u128, Loan>>,
    said_goodbye: AtomicBool,
}

impl Neighbour {
    pub(super) fn new(channel: Channel) -> Self {
        Self {
            channel: Arc::new(channel),
            loans: Mutex::default(),
            said_goodbye: false.into(),
        }
    }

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

    pub(super) fn note_grant(
        &self,
        id: u128,
        memory: Memory,
        rights: Rights,
        place: Place,
        has_cpu_atomics: bool,
    ) {
        let handle = match place {
            Place::Gpu(facts) => facts.handle,
            _ => None,
        };
        let grant = Grant {
            memory,
            rights,
            has_cpu_atomics,
            id,
            is_revoked: false.into(),
            ipc: Mutex::new(Ipc {
                handle,
                openings: Vec::new(),
            }),
            channel: Arc::clone(&self.channel),
        };
        self.loans().insert(id, Loan::Granted(Arc::new(grant)));
    }

    pub(super) fn note_refusal(&self, id: u128, why: Error) {
        self.loans().insert(id, Loan::Refused(why));
    }

    pub(super) fn note_revocation(&self, id: u128) {
        if let Some(Loan::Granted(grant)) = self.loans().remove(&id) {
            grant.is_revoked.store(true, Release);
        }
    }

    pub(super) fn note_goodbye(&self) {
        self.said_goodbye.store(true, Release);
    }

    pub(super) fn forget_loans(&self) {
        self.loans().clear();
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
