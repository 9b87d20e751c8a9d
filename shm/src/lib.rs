//! The client library of Corelane, a kernel-bypass data-plane engine.
//!
//! A [`Client`] attaches to its host's engine under a name, finds a [`Peer`] by address, and sends
//! it messages or reads and writes its [`Region`]s. The same calls work on one host and across
//! RDMA or TCP.
//!
//! ```standalone_crate
//! # let _daemon = include!("../tests/stage/daemon.rs");
//! use corelane::Filter;
//!
//! let client = corelane::attach("ping")?;
//! let pong = client.peer("pong")?;
//! client.send(&pong, 7, b"hello")?;
//! let answer = client.recv(Filter::any().from(&pong))?;
//! println!("{} bytes with tag {}", answer.data.len(), answer.tag);
//! # Ok::<(), corelane::Error>(())
//! ```
//!
//! [`Lane`] has the calls, and [`Op`] the asynchronous operations. [`AsyncLane`] makes futures of them.

mod backing;
mod buffer;
mod claim;
mod client;
mod completion;
mod error;
mod futures;
mod key;
mod lane;
mod message;
mod mode;
mod op;
mod pages;
mod peer;
mod region;
mod session;

#[doc(hidden)]
pub use corelane_abi as abi;
#[doc(hidden)]
pub use session::KernelLine;

pub use abi::device::Stream;
pub use abi::idle::Idle;
pub use abi::level::ThreadLevel;
pub use abi::piece::Piece;
pub use abi::rights::{AtomicDomain, Rights};
pub use abi::view::{View, ViewMut};
pub use buffer::Buffer;
pub use claim::{Claim, Envelope};
pub use client::{Client, Options, attach};
pub use completion::{Completion, OpId, WouldBlock};
pub use error::{Error, ErrorKind, Result};
pub use futures::{AsyncLane, Driver, Operation};
pub use key::Key;
pub use lane::Lane;
pub use message::{Filter, Message, Received};
pub use mode::{Multi, Serialized, Single, ThreadMode};
pub use op::Op;
pub use pages::{Pages, Part, Strided};
pub use peer::Peer;
pub use region::{Region, RegionOptions};

/// The longest notification, and the longest message that is sent or read in place. It may grow.
pub const MAX_IN_PLACE: usize = abi::record::MAX_EAGER;
