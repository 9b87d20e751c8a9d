//! A non-blocking socket that carries frames, each a 16-bit length and that many bytes. It never
//! reads past what it was asked for, so the socket can be handed to a polling core afterwards.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;

use corelane::abi::fork::CloseOnFork;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};

use super::error::Failure;
use super::owner;
use super::preamble::Preamble;

pub(super) const LONGEST_FRAME: usize = u16::MAX as usize;
const INTEREST: Interest = Interest::READABLE.add(Interest::WRITABLE);

pub(super) struct Framed {
    socket: CloseOnFork<TcpStream>,
    /// The part of the next preamble or frame that has arrived.
    arrived: Vec<u8>,
    unsent: VecDeque<u8>,
}

impl Framed {
    pub fn new(
        mut socket: CloseOnFork<TcpStream>,
        registry: &Registry,
        id: usize,
    ) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        registry.register(&mut *socket, Token(id), INTEREST)?;
        Ok(Self {
            socket,
            arrived: Vec::new(),
            unsent: VecDeque::new(),
        })
    }

    /// Has events come under `id`, starting with one if input is waiting.
    pub fn rewatch(&mut self, registry: &Registry, id: usize) -> io::Result<()> {
        registry.reregister(&mut *self.socket, Token(id), INTEREST)
    }

    pub fn check_same_user(&self) -> Result<(), Failure> {
        owner::check_same_user(self.socket.local_addr()?, self.socket.peer_addr()?)
    }

    pub fn receive_preamble(&mut self) -> Result<Option<Preamble>, Failure> {
        let filled = self.fill(size_of::<Preamble>());
        let preamble = Preamble::parse(&self.arrived)?;
        if filled? {
            self.arrived = Vec::new();
        }
        Ok(preamble)
    }

    /// The next frame, if all of it has arrived.
    pub fn receive(&mut self, longest: usize) -> Result<Option<Vec<u8>>, Failure> {
        if !self.fill(2)? {
            return Ok(None);
        }
        let len = usize::from(u16::from_be_bytes([self.arrived[0], self.arrived[1]]));
        if len > longest {
            return Err(Failure::lasting(format!(
                "it announced a frame of {len} bytes where at most {longest} are allowed"
            )));
        }
        let whole = self.fill(2 + len)?;
        Ok(whole.then(|| std::mem::take(&mut self.arrived).split_off(2)))
    }

    fn fill(&mut self, len: usize) -> io::Result<bool> {
        let missing = len.saturating_sub(self.arrived.len()) as u64;
        match (&*self.socket).take(missing).read_to_end(&mut self.arrived) {
            Ok(_) if self.arrived.len() >= len => Ok(true),
            Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Returns how many bytes now wait to be sent.
    pub fn queue(&mut self, bytes: &[u8]) -> usize {
        self.unsent.extend(bytes);
        self.unsent.len()
    }

    /// Sends as much of what is queued as the socket takes.
    pub fn flush(&mut self) -> Result<(), Failure> {
        while !self.unsent.is_empty() {
            match self.socket.write(self.unsent.as_slices().0) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
                Err(_) => return Ok(()),
            }
        }
        self.unsent.shrink_to(256);
        Ok(())
    }

    /// Ends the connection, after a last try to send.
    pub fn close(mut self) {
        let _ = self.flush();
        // Closing with unread input resets the connection, which may overtake the last frame.
        let _ = self.socket.read(&mut [0; 4096]);
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    pub fn into_socket(
        mut self,
        registry: &Registry,
    ) -> io::Result<CloseOnFork<std::net::TcpStream>> {
        registry.deregister(&mut *self.socket)?;
        Ok(self.socket.map(Into::into))
    }
}

/// Puts its length before `body`, which is at most [`LONGEST_FRAME`] bytes long.
pub(super) fn frame(body: &[u8]) -> Vec<u8> {
    let len = u16::try_from(body.len()).expect("senders bound their frames");
    [&len.to_be_bytes(), body].concat()
}
