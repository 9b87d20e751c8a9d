//! The `tcp` transport: one non-blocking socket as a wire. The protocol gathers a turn's frames
//! and pages into one call, so the socket itself neither delays nor buffers.

mod cipher;
mod gauge;

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use corelane::abi::fork::CloseOnFork;
use rustix::net::sockopt;

use self::cipher::Encrypted;
pub use self::cipher::{Secret, Seed};
pub use self::gauge::{Gauge, Reading};
use crate::protocol::{LinkError, Source, Span, Wire, Wires};

/// How many connections a path needs.
pub const STREAMS: usize = 2;

/// The most spans that the kernel takes in one call (`UIO_MAXIOV`).
const MAX_SPANS: usize = 1024;

/// Makes a path's wires of connected streams, given in the same order at both ends. The kernel
/// probes a wire that has been idle for `silence`, which also keeps firewalls from forgetting it,
/// and fails one on which nothing sent has been taken for that long.
///
/// With a `secret` the wires are encrypted, under the keys of the `path` with that number.
pub fn wires(
    streams: [impl Into<CloseOnFork<TcpStream>>; STREAMS],
    silence: Duration,
    secret: Option<&Secret>,
    path: usize,
) -> io::Result<Wires> {
    let wire = |stream, number| -> io::Result<Box<dyn Wire>> {
        let socket = Socket::new(stream, silence)?;
        Ok(match secret {
            Some(secret) => Box::new(Encrypted::new(socket, secret, path * STREAMS + number)),
            None => Box::new(socket),
        })
    };
    let [small, bulk] = streams.map(Into::into);
    Ok(Wires {
        small: wire(small, 0)?,
        bulk: wire(bulk, 1)?,
    })
}

struct Socket(Arc<CloseOnFork<TcpStream>>);

impl Socket {
    fn new(stream: CloseOnFork<TcpStream>, silence: Duration) -> io::Result<Socket> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        let period = silence.clamp(Duration::from_secs(1), Duration::from_secs(600));
        sockopt::set_tcp_keepidle(&*stream, period)?;
        sockopt::set_tcp_keepintvl(&*stream, period)?;
        sockopt::set_tcp_user_timeout(&*stream, period.as_millis() as u32)?;
        sockopt::set_socket_keepalive(&*stream, true)?;
        Ok(Socket(Arc::new(stream)))
    }
}

fn message(spans: &[Span]) -> libc::msghdr {
    // SAFETY: all zeros is a valid `msghdr`: no name, no spans and no control data.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = spans.as_ptr().cast_mut().cast();
    message.msg_iovlen = spans.len() as _;
    message
}

/// The bytes that a system call moved; `None` if it would have blocked. A non-blocking socket
/// never sleeps, so it is never interrupted.
fn moved(result: isize) -> Result<Option<usize>, LinkError> {
    if let Ok(count) = usize::try_from(result) {
        return Ok(Some(count));
    }
    let error = io::Error::last_os_error();
    match error.kind() {
        io::ErrorKind::WouldBlock => Ok(None),
        _ => Err(error.into()),
    }
}

impl Wire for Socket {
    fn gauge(&self) -> Option<Gauge> {
        Some(Gauge(Arc::downgrade(&self.0)))
    }

    fn source(&self) -> Source<'_> {
        Source::Socket(self.0.as_fd())
    }

    unsafe fn transmit(&mut self, from: &[Span]) -> Result<usize, LinkError> {
        assert!(from.len() <= MAX_SPANS);
        let socket = self.0.as_raw_fd();
        // SAFETY: the caller vouches for the memory, and spans are laid out as `iovec`s.
        let result = unsafe {
            match from {
                [one] => libc::send(socket, one.start.cast(), one.len, libc::MSG_NOSIGNAL),
                _ => libc::sendmsg(socket, &message(from), libc::MSG_NOSIGNAL),
            }
        };
        Ok(moved(result)?.unwrap_or(0))
    }

    unsafe fn receive(&mut self, into: &[Span]) -> Result<usize, LinkError> {
        assert!(into.len() <= MAX_SPANS);
        let socket = self.0.as_raw_fd();
        // SAFETY: the caller vouches for the memory, and spans are laid out as `iovec`s.
        let result = unsafe {
            match into {
                [one] => libc::recv(socket, one.start.cast(), one.len, 0),
                _ => libc::recvmsg(socket, &mut message(into), 0),
            }
        };
        match moved(result)? {
            Some(0) if into.iter().any(|span| span.len > 0) => {
                Err("a data connection was closed".into())
            }
            count => Ok(count.unwrap_or(0)),
        }
    }
}
