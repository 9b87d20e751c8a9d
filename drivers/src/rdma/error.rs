//! What can go wrong while setting RDMA up, and what a NIC reports when a request fails.

#![forbid(unsafe_code)]

use std::io;
use std::net::IpAddr;

use super::address::AddressError;
use super::facts::Absence;

/// A failure to open a device, register memory, or create or connect a queue.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum SetupError {
    #[error(transparent)]
    Absent(#[from] Absence),
    #[error(transparent)]
    Address(#[from] AddressError),
    #[error("there is no RDMA port {0}; \"corelane info\" lists the ports")]
    NoSuchPort(String),
    #[error("{0} cannot be driven through libmlx5; use rc_verbs on it")]
    NotMlx5(String),
    #[error(
        "cannot {action} on {device}: the locked-memory limit is {}; raise it with \"ulimit -l unlimited\" or LimitMEMLOCK=infinity",
        in_units(*limit)
    )]
    LockedMemory {
        action: String,
        device: String,
        limit: u64,
    },
    #[error("cannot {action} on {device}: {source}")]
    Refused {
        action: String,
        device: String,
        source: io::Error,
    },
    #[error(
        "{device} cannot find the way to {remote}: nothing answers ARP or neighbour discovery; check the cable, the VLAN and the route"
    )]
    NoNeighbour { device: String, remote: IpAddr },
    #[error("{port} cannot carry a connection: {lack}")]
    TooLimited { port: String, lack: &'static str },
    #[error("the remote engine described its queue pairs wrongly: {0}")]
    BadEndpoint(&'static str),
}

/// Why a queue pair stopped working. After failing one request, a NIC flushes all the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Fault {
    #[error("a message was longer than its buffer or the port's limit")]
    Length,
    #[error("the local NIC could not carry out a request; its port may be down")]
    LocalOperation,
    #[error("a local buffer lay outside its registration")]
    LocalProtection,
    #[error("the queue pair had already failed")]
    Flushed,
    #[error("the remote NIC answered out of protocol")]
    BadResponse,
    #[error("the remote NIC wrote to memory that it has no right to")]
    LocalAccess,
    #[error("the remote NIC found a request invalid")]
    InvalidRequest,
    #[error("the remote NIC refused a key, its bounds or its rights")]
    RemoteAccess,
    #[error("the remote NIC could not carry out a request")]
    RemoteOperation,
    #[error("the remote NIC does not answer; check the link, the route and the remote engine")]
    Unreachable,
    #[error(
        "the NIC has neither finished nor failed a request for network.peer_timeout; check the link and its driver"
    )]
    Stalled,
    #[error("the NIC was reset or removed, or one of its shared queues broke")]
    DeviceLost,
    #[error("the remote engine had no receive buffer posted")]
    ReceiverNotReady,
    #[error("the remote NIC aborted a request")]
    Aborted,
    #[error(
        "the remote engine sent what this queue pair does not carry, or returned credits that it did not owe"
    )]
    PeerMisbehaved,
    #[error("the NIC reported error {0:#x}")]
    Other(u8),
}

/// Prints a size in the largest binary unit that it fills.
pub(super) fn in_units(bytes: u64) -> String {
    for (shift, unit) in [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")] {
        if bytes >> shift != 0 {
            let amount = format!("{:.1}", bytes as f64 / (1u64 << shift) as f64);
            return format!("{} {unit}", amount.trim_end_matches(".0"));
        }
    }
    format!("{bytes} B")
}
