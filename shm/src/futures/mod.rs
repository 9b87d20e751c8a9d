//! Async Rust: a lane whose operations are futures.
//!
//! An `operation` posts itself at its first poll, and takes a place among the `flights`. The `driver`
//! takes the lane's completions, and wakes the futures that they belong to.

#![forbid(unsafe_code)]

mod driver;
mod flights;
mod operation;

use std::fmt;
use std::sync::Arc;

pub use driver::Driver;
pub use operation::Operation;

use crate::{
    Buffer, Client, Filter, Lane, MAX_IN_PLACE, Multi, Op, Peer, Received, Result, ThreadMode, View,
};
use flights::Shared;

/// A lane for async code. Clones share it, and it closes when the last is dropped.
///
/// In [`Multi`] mode it and its futures are `Send`. It takes the place of [`Options::depth`]: up to
/// 65,536 operations are in flight at once, and any more wait their turn, within their deadlines.
///
/// ```no_run
/// # async fn ping() -> corelane::Result<()> {
/// use corelane::{AsyncLane, Filter, Options};
///
/// let lane = AsyncLane::new(Options::new().attach()?)?;
/// let pong = lane.peer("pong")?;
/// lane.send(&pong, 7, b"hello").await?;
/// assert_eq!(lane.recv(Filter::tag(7)).await?.data, b"hello");
/// # Ok(())
/// # }
/// ```
///
/// [`Options::depth`]: crate::Options::depth
pub struct AsyncLane<M: ThreadMode = Multi>(Arc<Owner<M>>);

struct Owner<M: ThreadMode> {
    client: Arc<Client<M>>,
    shared: Arc<Shared<M>>,
}

impl AsyncLane<Multi> {
    /// Takes over a client, for any executor. A thread of its own drives it.
    pub fn new(client: Client<Multi>) -> Result<Self> {
        let (lane, driver) = Self::with_driver(client)?;
        driver.spawn_thread().map(|()| lane)
    }

    /// Takes over a client, and has a task of the current tokio runtime drive it.
    ///
    /// # Panics
    /// Outside a runtime that has I/O enabled.
    #[cfg(feature = "tokio")]
    pub fn on_tokio(client: Client<Multi>) -> Result<Self> {
        let (lane, driver) = Self::with_driver(client)?;
        tokio::spawn(driver.run_on_tokio()?);
        Ok(lane)
    }
}

impl<M: ThreadMode> AsyncLane<M> {
    /// Takes over a client in any mode. Its futures finish only while the [`Driver`] runs.
    pub fn with_driver(client: Client<M>) -> Result<(Self, Driver<M>)> {
        let client = Arc::new(client);
        let shared = Arc::new(Shared::new(&client));
        let driver = Driver::new(&client, &shared)?;
        Ok((Self(Arc::new(Owner { client, shared })), driver))
    }

    /// The client, to register memory and open further lanes with. Those calls block for one answer of
    /// the engine. Do not post, poll or receive with it: that would take the futures' completions.
    pub fn client(&self) -> &Client<M> {
        &self.0.client
    }

    /// As [`Lane::address`].
    pub fn address(&self) -> String {
        self.client().address()
    }

    /// As [`Lane::peer`].
    pub fn peer(&self, address: &str) -> Result<Peer> {
        self.client().peer(address)
    }

    /// The future of any operation, which is posted when that is first polled.
    pub fn run<'a>(&'a self, op: Op<'a>) -> Operation<'a, M> {
        Operation::new(&self.0, op)
    }

    /// Sends a copy of `data`, as [`Op::send`] does.
    pub async fn send<'a>(&self, peer: &Peer, tag: u64, data: impl Into<View<'a>>) -> Result<()> {
        let (lane, data): (&Lane<M>, _) = (self.client(), data.into());
        let is_sent = data.len() <= MAX_IN_PLACE
            && lane.check_process().is_ok()
            && (self.0.shared.lock()).send_at_once(|| lane.try_send(peer, tag, data).is_ok());
        if !is_sent {
            self.run(Op::send(peer, tag, data)).await?;
        }
        Ok(())
    }

    /// Receives a message of any length. If the future is dropped, its message goes to the next
    /// receive that takes it.
    pub async fn recv(&self, filter: Filter<'_>) -> Result<Received> {
        let completion = self.run(Op::recv(filter, Vec::new())).await?;
        Ok(Received {
            peer: completion.peer.expect("a message has a sender"),
            tag: completion.tag,
            data: (completion.buffer.and_then(Buffer::into_vec)).unwrap_or_default(),
        })
    }
}

/// Makes a further lane a client in its own right, as [`AsyncLane`] takes. It keeps its address.
impl<M: ThreadMode> From<Lane<M>> for Client<M> {
    fn from(lane: Lane<M>) -> Self {
        Self { lane }
    }
}

impl<M: ThreadMode> Drop for Owner<M> {
    fn drop(&mut self) {
        if self.client.check_process().is_ok() {
            self.shared.lock().close();
        }
    }
}

impl<M: ThreadMode> Clone for AsyncLane<M> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<M: ThreadMode> fmt::Debug for AsyncLane<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AsyncLane({}, {})", self.address(), M::LEVEL)
    }
}
