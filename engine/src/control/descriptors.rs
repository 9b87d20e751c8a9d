//! Running out of descriptors: noticing it, and still telling a client why it is refused.

#![forbid(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use corelane::abi::control::Reply;
use corelane::abi::socket::Socket;
use rustix::io::Errno;

/// Why the engine failed at `doing`, with the remedy if it has no descriptor left.
pub(super) fn explain(doing: &str, cause: &io::Error) -> String {
    let remedy = match Errno::from_io_error(cause) {
        Some(Errno::MFILE) => "; raise its limit with \"ulimit -n\" or LimitNOFILE",
        _ => "",
    };
    format!("the engine cannot {doing}: {cause}{remedy}")
}

/// The one descriptor of a request. The kernel drops it if this process has no room for it.
pub(super) fn descriptor(fds: &[OwnedFd]) -> io::Result<&OwnedFd> {
    fds.first().ok_or(Errno::MFILE.into())
}

/// A descriptor that is given up when the others have run out, so that a client can be told that.
pub(super) struct Spare(Option<File>);

impl Spare {
    pub fn new() -> Self {
        Self(File::open("/dev/null").ok())
    }

    /// Takes one connection. With no descriptor for it, it is turned away rather than left waiting,
    /// which would keep the listener readable.
    pub fn accept(&mut self, listener: &Socket) -> Option<Socket> {
        let error = match listener.accept() {
            Ok(socket) => return Some(socket),
            Err(error) => error,
        };
        if matches!(
            Errno::from_io_error(&error),
            Some(Errno::MFILE | Errno::NFILE)
        ) {
            self.0 = None;
            if let Ok(socket) = listener.accept() {
                let reason = explain("take a client", &error);
                tracing::warn!("{reason}");
                let refusal = serde_json::to_vec(&Reply::Refused { reason })
                    .expect("a refusal is plain data");
                let _ = socket.send(&refusal, &[]);
            }
            *self = Self::new();
        }
        None
    }
}
