//! Unix sockets that carry whole messages and descriptors, and never block.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::fork::{Birthplace, CloseOnFork, NoFork};

/// The longest message.
pub const MAX_MESSAGE: usize = 8 << 10;
/// The most bytes in a socket's path: `sun_path`, less its final zero.
const MAX_PATH: usize = 107;
const MAX_FDS: usize = 4;
/// A message that only wakes its reader.
const NUDGE: &[u8] = &[0];
const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// A `SOCK_SEQPACKET` socket that a forked child does not inherit.
#[derive(Debug)]
pub struct Socket {
    fd: CloseOnFork<OwnedFd>,
    birthplace: Birthplace,
}

/// What a read found.
#[derive(Debug)]
pub enum Received<'a> {
    /// A message. Descriptors are missing from it if this process has run out of them.
    Message(&'a [u8], Vec<OwnedFd>),
    /// A wake-up.
    Nudge,
    /// Nothing yet.
    Nothing,
    /// The other end is gone.
    Closed,
}

/// Fails with [`io::ErrorKind::InvalidFilename`] for a path that no socket can have.
pub fn check_path(path: &Path) -> io::Result<()> {
    match path.as_os_str().len() {
        0..=MAX_PATH => Ok(()),
        len => Err(io::Error::new(
            io::ErrorKind::InvalidFilename,
            format!(
                "{} is too long for a socket: it has {len} bytes, and may have {MAX_PATH}",
                path.display()
            ),
        )),
    }
}

fn unbound() -> io::Result<Socket> {
    let _guard = NoFork::begin();
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?.into())
}

impl Socket {
    /// Two connected ends, ready to be handed to their users.
    pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
        Ok(net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?)
    }

    /// Connects to a listener. `WouldBlock` means that its queue is full.
    pub fn connect(path: &Path) -> io::Result<Self> {
        check_path(path)?;
        let socket = unbound()?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(socket)
    }

    /// Listens at `path`, which gets the permissions `mode` and at no time has wider ones.
    pub fn listen(path: &Path, mode: u32) -> io::Result<Self> {
        check_path(path)?;
        let socket = unbound()?;
        net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        rustix::fs::chmod(path, rustix::fs::Mode::from_raw_mode(mode))?;
        net::listen(&socket, 4096)?;
        Ok(socket)
    }

    /// Takes one waiting connection.
    pub fn accept(&self) -> io::Result<Self> {
        let _guard = NoFork::begin();
        Ok(net::accept_with(self, SocketFlags::CLOEXEC)?.into())
    }

    /// The user of the other end, and its process if that is visible from here.
    pub fn peer_credentials(&self) -> io::Result<(u32, Option<i32>)> {
        let mut credentials = libc::ucred {
            pid: 0,
            uid: u32::MAX,
            gid: u32::MAX,
        };
        let mut len = size_of::<libc::ucred>() as libc::socklen_t;
        // rustix cannot hold the process id 0, which stands for a process in another namespace.
        // SAFETY: the kernel writes at most `len` bytes to `credentials`.
        let failed = unsafe {
            libc::getsockopt(
                self.fd.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                (&raw mut credentials).cast(),
                &mut len,
            )
        };
        if failed != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok((
            credentials.uid,
            (credentials.pid > 0).then_some(credentials.pid),
        ))
    }

    /// Sends one message.
    pub fn send(&self, message: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        assert!(fds.is_empty() || ancillary.push(SendAncillaryMessage::ScmRights(fds)));
        net::sendmsg(self, &[IoSlice::new(message)], &mut ancillary, SEND)?;
        Ok(())
    }

    /// Wakes the other end. If the socket is full it has been woken already.
    #[cold]
    pub fn nudge(&self) {
        let _ = net::send(self, NUDGE, SEND);
    }

    /// Discards a wake-up, and one that came too late for the last call. Says whether the other end
    /// is still there.
    pub fn take_nudge(&self) -> bool {
        let take = || net::recv(self, &mut [0; 1], RecvFlags::DONTWAIT).map(|(len, _)| len);
        matches!(
            take().and_then(|_| take()),
            Ok(1..) | Err(Errno::AGAIN | Errno::INTR)
        )
    }

    /// Reads one message.
    pub fn receive<'a>(&self, buffer: &'a mut [u8; MAX_MESSAGE]) -> Received<'a> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let len = match net::recvmsg(self, &mut [IoSliceMut::new(buffer)], &mut ancillary, flags) {
            // A reset is reported once, ahead of the messages that were sent before it.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => return Received::Nothing,
            Ok(read) if read.bytes > 0 && !read.flags.contains(ReturnFlags::TRUNC) => read.bytes,
            _ => return Received::Closed,
        };
        let mut fds = Vec::new();
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        if &buffer[..len] == NUDGE {
            Received::Nudge
        } else {
            Received::Message(&buffer[..len], fds)
        }
    }

    /// Makes both ends see the socket as closed, whoever else holds a copy of it.
    pub fn shut_down(&self) {
        if !self.birthplace.is_forked() {
            let _ = net::shutdown(self, net::Shutdown::Both);
        }
    }
}

impl From<OwnedFd> for Socket {
    fn from(fd: OwnedFd) -> Self {
        Self {
            fd: fd.into(),
            birthplace: Birthplace::here(),
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
