//! Tells systemd, or another supervisor that sets `NOTIFY_SOCKET`, how the engine is doing.

#![forbid(unsafe_code)]

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

/// Sends a state of sd_notify(3), such as `READY=1`.
pub(super) fn notify(state: &str) {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else {
        return;
    };
    let send = || -> io::Result<usize> {
        let address = match name.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name),
            None => SocketAddr::from_pathname(&name),
        };
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(Duration::from_secs(5)))?;
        socket.send_to_addr(state.as_bytes(), &address?)
    };
    if let Err(cause) = send() {
        tracing::warn!(
            "cannot send {state} to NOTIFY_SOCKET, {}: {cause}",
            name.display()
        );
    }
}
