//! The layouts that `corelane.cuh` shares with the host. A test holds them against that header.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicU32, AtomicU64};

use serde::{Deserialize, Serialize};
use zerocopy::{FromZeros, Immutable, IntoBytes};

/// Kernels are compiled apart from the library, and refuse a handle of another version.
pub const VERSION: u32 = 2;
/// The longest put, in bytes.
pub const MAX_PUT: u64 = 1 << 30;

/// Why a queue has failed for good. A kernel sees the same numbers as a `corelane::Status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[repr(u32)]
#[allow(missing_docs)]
pub enum Failure {
    #[error("the peer or its engine is gone")]
    PeerLost = 16,
    #[error("one of the queue's regions was deregistered, or its owner refused an access")]
    Revoked = 17,
    #[error("the NIC, the network or the engine failed")]
    Transport = 18,
    #[error("no request completed for the whole of the queue's timeout")]
    TimedOut = 19,
    #[error("the queue was closed")]
    Closed = 20,
}

impl Failure {
    /// The failure that a status word holds, if any.
    pub(super) fn from_code(code: u32) -> Option<Self> {
        let known = [Self::PeerLost, Self::Revoked, Self::TimedOut, Self::Closed];
        let found = known.into_iter().find(|failure| *failure as u32 == code);
        (code != 0).then_some(found.unwrap_or(Self::Transport))
    }
}

/// A region, as a kernel sees it. Only a GDA queue uses the address and the key.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, IntoBytes, Immutable)]
#[repr(C)]
pub struct Window {
    /// The region's start, as its NIC knows it.
    pub address: u64,
    /// Its length in bytes.
    pub len: u64,
    /// The lkey of a local region, or the rkey of a remote one.
    pub key: u32,
    /// The bits of a remote region's [`corelane::Rights`].
    pub rights: u32,
}

/// The start of a queue's host memory. Each cache line has one side as its writer.
#[repr(C)]
pub struct Mailbox {
    /// From the core: how many commands are finished, all earlier ones included.
    pub completed: AtomicU64,
    /// From the host: 0 or a [`Failure`].
    pub host_status: AtomicU32,
    _host: [AtomicU32; 29],
    /// From the kernel: the latest doorbell, where a core rings for it.
    pub doorbell: AtomicU64,
    _doorbell: [AtomicU64; 15],
    /// From the kernel: 0 or the [`Failure`] that its threads are told.
    pub kernel_status: AtomicU32,
    /// From the kernel: the syndrome of a failed completion.
    pub syndrome: AtomicU32,
    _kernel: [AtomicU32; 30],
}

/// One slot of a command ring. The kernel writes it.
#[repr(C)]
pub struct Command {
    /// A put's local offset, or an addend.
    pub operand: AtomicU64,
    /// The remote offset.
    pub offset: AtomicU64,
    /// `len << 32 | local region << 16 | remote region`.
    pub shape: AtomicU64,
    /// `(position + 1) << 1 | is an add`, written last.
    pub stamp: AtomicU64,
}

/// An atomic that a peer has asked of a GPU's memory, in host memory. Requests are numbered from 1.
#[repr(C)]
pub struct AtomicRequest {
    /// From the host, written last: the request's number, or 0 once it is withdrawn.
    pub posted: AtomicU64,
    /// From the host: the word's device address.
    pub word: AtomicU64,
    /// From the host: 1 for a compare-swap, and 0 for an add.
    pub is_swap: AtomicU64,
    /// From the host: what a compare-swap expects.
    pub expected: AtomicU64,
    /// From the host: the addend, or the new value.
    pub operand: AtomicU64,
    _host: [AtomicU64; 11],
    /// From the GPU: the number of the request that a thread has begun.
    pub taken: AtomicU64,
    /// From the GPU: the word's old value.
    pub old: AtomicU64,
    /// From the GPU, written last: `number << 1 | whether it was applied`.
    pub ended: AtomicU64,
    _gpu: [AtomicU64; 13],
}

/// Where a kernel finds the atomics that it may serve; zeros if there are none.
#[derive(Clone, Copy, Debug, Default, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub struct Atomics {
    /// The address of the [`AtomicRequest`].
    pub request: u64,
    /// The address of zeroed GPU memory, by which threads take turns.
    pub turn: u64,
}

impl Atomics {
    /// The length of the memory at [`turn`](Self::turn).
    pub const TURN_BYTES: usize = 16;
}

/// What a handle points at. The host writes it once; its addresses are the kernel's.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub struct State {
    pub version: u32,
    pub is_gda: u32,
    pub depth: u32,
    pub local_count: u32,
    pub remote_count: u32,
    pub pair: u32,
    pub timeout_ns: u64,
    pub locals: u64,
    pub remotes: u64,
    pub mailbox: u64,
    pub ring: u64,
    pub marks: u64,
    pub send_record: u64,
    pub doorbell: u64,
    pub entries: u64,
    pub entry_record: u64,
    pub entry_count: u32,
    pub scratch_key: u32,
    pub scratch: u64,
    pub atomics: Atomics,
    /// The kernel's counters, which start at zero.
    _counters: [u64; 63],
}

#[cfg(test)]
mod tests {
    use std::io::Write as _;
    use std::mem::offset_of;
    use std::process::{Command as Process, Stdio};

    use corelane::Rights;

    use super::*;

    macro_rules! layout {
        ($checks:ident, $type:ident: $($field:ident)+) => {
            let name = stringify!($type);
            $checks.push((format!("sizeof({name})"), size_of::<$type>() as u64));
            $($checks.push((
                format!("offsetof({name}, {})", stringify!($field)),
                offset_of!($type, $field) as u64,
            ));)+
        };
    }

    #[test]
    fn layouts_and_constants_match_the_cuda_header() {
        let constants = [
            ("layout_version", VERSION.into()),
            ("sizeof(Turn)", Atomics::TURN_BYTES as u64),
            ("max_put", MAX_PUT),
            ("may_write", Rights::WRITE.bits().into()),
            ("may_add", Rights::ATOMIC.bits().into()),
            ("Status::peer_lost", Failure::PeerLost as u64),
            ("Status::revoked", Failure::Revoked as u64),
            ("Status::transport", Failure::Transport as u64),
            ("Status::timed_out", Failure::TimedOut as u64),
            ("Status::closed", Failure::Closed as u64),
        ];
        let mut checks = Vec::from(constants.map(|(name, value)| (name.to_owned(), value)));
        layout!(checks, Window: address len key rights);
        layout!(checks, Mailbox: completed host_status doorbell kernel_status syndrome);
        layout!(checks, Command: operand offset shape stamp);
        layout!(checks, AtomicRequest: posted word is_swap expected operand taken old ended);
        layout!(checks, Atomics: request turn);
        layout!(checks, State: version is_gda depth local_count remote_count pair timeout_ns locals
            remotes mailbox ring marks send_record doorbell entries entry_record entry_count
            scratch_key scratch atomics);

        let header = concat!(env!("CARGO_MANIFEST_DIR"), "/gpu/include/corelane.cuh");
        let mut compiler = Process::new("c++")
            .args(["-std=c++17", "-fsyntax-only", "-include", header])
            .args(["-x", "c++", "-"])
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .expect("a C++ compiler");
        let mut source = compiler.stdin.take().unwrap();
        writeln!(source, "using namespace corelane; using namespace detail;").unwrap();
        for (theirs, ours) in checks {
            writeln!(source, "static_assert(u64({theirs}) == {ours});").unwrap();
        }
        drop(source);
        let output = compiler.wait_with_output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{errors}");
    }
}
