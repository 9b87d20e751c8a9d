//! The Unix sockets that join the processes of a fabric.
//!
//! Each process claims a slot and listens on that slot's socket. The top bits of a queue pair's
//! number are its process's slot, so a number says where to connect. Sockets with a path work
//! across network namespaces, and the kernel closes them when a process dies.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};
use zerocopy::{IntoBytes, TryFromBytes};

use crate::packet::{CHUNK, Header, Packet};
use crate::panel;

/// The bits of a queue pair's number that tell it from the others of its process.
pub const QPN_INDEX_BITS: u32 = 14;
const SLOTS: u32 = 1 << (24 - QPN_INDEX_BITS);
const SOCKET_BUFFER: usize = 1 << 20;
const MAX_SOCKET_PATH: usize = 107;

/// A process's place in the fabric.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(pub u32);

impl Slot {
    pub fn of_qpn(qpn: u32) -> Self {
        Self(qpn >> QPN_INDEX_BITS)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LinkId {
    /// Carries our requests to a process, and its replies.
    Dialled(Slot),
    /// Carries some process's requests, and our replies.
    Accepted(u64),
}

pub enum Arrival {
    Packet(LinkId, Packet),
    /// No more replies will come from this process.
    Gone(Slot),
}

pub struct Fabric {
    pub slot: Slot,
    folder: Folder,
    _slot_lock: File,
    listener: UnixListener,
    links: BTreeMap<LinkId, Link>,
    accepted: u64,
}

impl Fabric {
    pub fn join(path: &Path) -> io::Result<Self> {
        let folder = Folder(path.into(), File::open(path)?);
        let (slot, lock) = claim_slot(path)?;
        let socket = folder.socket(slot);
        // Whoever made a socket of this name has died, or we would not hold its lock.
        let _ = fs::remove_file(&socket);
        let listener = UnixListener::bind(&socket)?;
        fs::set_permissions(&socket, Permissions::from_mode(0o666))?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            slot,
            folder,
            _slot_lock: lock,
            listener,
            links: BTreeMap::new(),
            accepted: 0,
        })
    }

    /// Queues a request; fails if no process listens at its responder's slot.
    pub fn request(&mut self, packet: &Packet) -> io::Result<()> {
        let slot = Slot::of_qpn(packet.header.responder);
        let id = LinkId::Dialled(slot);
        if !self.links.contains_key(&id) {
            let stream = UnixStream::connect(self.folder.socket(slot))?;
            self.links.insert(id, Link::new(stream));
        }
        self.send(id, packet);
        Ok(())
    }

    /// Queues a packet, unless the link has closed.
    pub fn send(&mut self, id: LinkId, packet: &Packet) {
        if let Some(link) = self.links.get_mut(&id) {
            let payload_len = packet.payload.len() as u32;
            let header = Header {
                payload_len,
                ..packet.header
            };
            link.output.extend_from_slice(header.as_bytes());
            link.output.extend_from_slice(&packet.payload);
        }
    }

    pub fn flush(&mut self) {
        self.links.values_mut().for_each(Link::flush);
    }

    pub fn receive(&mut self) -> Vec<Arrival> {
        while let Ok((stream, _)) = self.listener.accept() {
            self.accepted += 1;
            self.links
                .insert(LinkId::Accepted(self.accepted), Link::new(stream));
        }
        let mut arrivals = Vec::new();
        self.links.retain(|&id, link| {
            let open = link.receive(|packet| arrivals.push(Arrival::Packet(id, packet)));
            if let (false, LinkId::Dialled(slot)) = (open, id) {
                arrivals.push(Arrival::Gone(slot));
            }
            open
        });
        arrivals
    }

    /// Each socket to wait on, and whether it has output waiting.
    pub fn sockets(&self) -> impl Iterator<Item = (RawFd, bool)> {
        let link = |link: &Link| (link.stream.as_raw_fd(), !link.output.is_empty());
        let listener = (self.listener.as_raw_fd(), false);
        self.links.values().map(link).chain([listener])
    }
}

/// Starts at a random slot, so that a restarted process does not inherit its old numbers.
fn claim_slot(folder: &Path) -> io::Result<(Slot, File)> {
    let first = RandomState::new().hash_one(std::process::id()) as u32 % SLOTS;
    for slot in (first..SLOTS).chain(0..first).filter(|&slot| slot != 0) {
        let lock = panel::open_shared(&folder.join(format!("slot-{slot}.lock")))?;
        if flock(&lock, FlockOperation::NonBlockingLockExclusive).is_ok() {
            return Ok((Slot(slot), lock));
        }
    }
    Err(io::Error::other("every slot has a process"))
}

struct Folder(PathBuf, File);

impl Folder {
    fn socket(&self, Slot(slot): Slot) -> PathBuf {
        let path = self.0.join(format!("slot-{slot}"));
        if path.as_os_str().len() <= MAX_SOCKET_PATH {
            return path;
        }
        format!("/proc/self/fd/{}/slot-{slot}", self.1.as_raw_fd()).into()
    }
}

struct Link {
    stream: UnixStream,
    input: Vec<u8>,
    output: Vec<u8>,
    /// How much of `output` has been sent.
    sent: usize,
}

impl Link {
    fn new(stream: UnixStream) -> Self {
        // A smaller buffer is only slower.
        let _ = sockopt::set_socket_send_buffer_size(&stream, SOCKET_BUFFER);
        Self {
            stream,
            input: Vec::with_capacity(SOCKET_BUFFER),
            output: Vec::new(),
            sent: 0,
        }
    }

    fn flush(&mut self) {
        let unsent = &self.output[self.sent..];
        if unsent.is_empty() {
            return;
        }
        self.sent += match send(
            &self.stream,
            unsent,
            SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
        ) {
            Ok(len) => len,
            Err(Errno::PIPE | Errno::CONNRESET) => unsent.len(),
            Err(_) => 0,
        };
        if self.sent >= self.output.len().div_ceil(2) {
            self.output.drain(..self.sent);
            self.sent = 0;
        }
    }

    /// Delivers the whole packets that have arrived; returns false once the link is closed.
    fn receive(&mut self, mut deliver: impl FnMut(Packet)) -> bool {
        match recv(
            &self.stream,
            spare_capacity(&mut self.input),
            RecvFlags::DONTWAIT,
        ) {
            Ok((1.., _)) => {}
            Err(Errno::AGAIN | Errno::INTR) => return true,
            Ok(_) | Err(_) => return false,
        }
        let mut rest = &self.input[..];
        while rest.len() >= size_of::<Header>() {
            let Ok((header, body)) = Header::try_read_from_prefix(rest) else {
                return false;
            };
            if header.payload_len as usize > CHUNK {
                return false;
            }
            let Some((payload, next)) = body.split_at_checked(header.payload_len as usize) else {
                break;
            };
            let payload = payload.to_vec();
            deliver(Packet { header, payload });
            rest = next;
        }
        self.input.drain(..self.input.len() - rest.len());
        true
    }
}
