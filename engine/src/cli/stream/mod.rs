//! `corelane send` and `corelane recv`: one stream of bytes between two processes.
//!
//! The sender says `HELLO` and the receiver `ACCEPT`. `DATA` messages follow, then `END` with the
//! stream's length. The receiver's `VERDICT` is empty once it has written every byte, or else says
//! why it cannot. Each end keeps a receive posted for the other, and so learns of its death.

mod progress;
mod receiver;
mod sender;
mod standard;

pub(super) use receiver::recv;
pub(super) use sender::send;

/// "stream" and a version, so that another program's messages are not taken for ours.
const HELLO: u64 = 0x7374_7265_616d_0100;
const ACCEPT: u64 = HELLO + 1;
const DATA: u64 = HELLO + 2;
const END: u64 = HELLO + 3;
const VERDICT: u64 = HELLO + 4;

/// The longest `DATA` message. All slots together fit a core's cache, and four times over the
/// usual limit on locked memory.
const CHUNK: usize = 256 << 10;
const SLOTS: usize = 8;
