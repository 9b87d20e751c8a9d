//! JSON messages with descriptors over a [`Socket`]. Sending never blocks, so that a paused reader
//! holds nobody up.

#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fork::CloseOnFork;
use super::poller::Poller;
use super::socket::{MAX_MESSAGE, Received, Socket};

type Outbox = VecDeque<(Vec<u8>, Vec<CloseOnFork<OwnedFd>>)>;

/// A socket that a [`Poller`] watches, and the messages that it has had no room for.
#[derive(Debug)]
pub struct Channel {
    socket: Arc<Socket>,
    outbox: Mutex<Outbox>,
    poller: Arc<Poller>,
    token: u64,
}

/// What a read found.
#[derive(Debug)]
pub enum Incoming<T> {
    /// A message.
    Message(T, Vec<OwnedFd>),
    /// A wake-up.
    Nudge,
    /// Nothing yet.
    Nothing,
    /// The other end is gone.
    Closed,
    /// The other end sent something that is not a `T`.
    Garbage,
}

impl Channel {
    /// Has `poller` report `token` whenever [`Channel::flush`] or [`Channel::receive`] has work.
    pub fn new(socket: Socket, poller: &Arc<Poller>, token: u64) -> io::Result<Self> {
        poller.add(&socket, token)?;
        Ok(Self {
            socket: Arc::new(socket),
            outbox: Mutex::default(),
            poller: Arc::clone(poller),
            token,
        })
    }

    /// The socket.
    pub fn socket(&self) -> &Arc<Socket> {
        &self.socket
    }

    fn outbox(&self) -> MutexGuard<'_, Outbox> {
        self.outbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends a message, now or when there is room. If the other end is gone, reading will say so.
    pub fn send(&self, message: &impl Serialize, fds: Vec<OwnedFd>) {
        let bytes = serde_json::to_vec(message).expect("control messages are plain data");
        let mut outbox = self.outbox();
        outbox.push_back((bytes, fds.into_iter().map(Into::into).collect()));
        if outbox.len() == 1 && !self.transmit(&mut outbox) {
            self.poller.watch_output(&*self.socket, self.token, true);
        }
    }

    /// Sends what there is now room for.
    pub fn flush(&self) {
        let mut outbox = self.outbox();
        if !outbox.is_empty() && self.transmit(&mut outbox) {
            self.poller.watch_output(&*self.socket, self.token, false);
        }
    }

    /// Returns whether the outbox is empty.
    fn transmit(&self, outbox: &mut Outbox) -> bool {
        while let Some((bytes, owned)) = outbox.front_mut() {
            let fds: Vec<_> = owned.iter().map(AsFd::as_fd).collect();
            match self.socket.send(bytes, &fds) {
                Ok(()) => drop(outbox.pop_front()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
                // Too many descriptors are in flight. Closing would tell the other end that its
                // memory is free, so it gets the message without them, and reports the shortage.
                Err(error)
                    if error.raw_os_error() == Some(libc::ETOOMANYREFS) && !owned.is_empty() =>
                {
                    owned.clear()
                }
                Err(_) => {
                    // What has arrived can still be read; nothing may be sent after a gap.
                    self.socket.shut_down();
                    outbox.clear();
                }
            }
        }
        true
    }

    /// How many messages wait for room.
    pub fn backlog(&self) -> usize {
        self.outbox().len()
    }

    /// Reads one message.
    pub fn receive<T: DeserializeOwned>(&self) -> Incoming<T> {
        match self.socket.receive(&mut [0; MAX_MESSAGE]) {
            Received::Message(bytes, fds) => serde_json::from_slice(bytes)
                .map_or(Incoming::Garbage, |message| Incoming::Message(message, fds)),
            Received::Nudge => Incoming::Nudge,
            Received::Nothing => Incoming::Nothing,
            Received::Closed => Incoming::Closed,
        }
    }

    /// Stops watching the socket, and leaves it open.
    pub fn ignore(&self) {
        self.poller.remove(&*self.socket);
    }

    /// Closes the socket for both ends, whoever else holds the channel.
    pub fn close(&self) {
        self.ignore();
        self.socket.shut_down();
    }
}
