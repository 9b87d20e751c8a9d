//! A lane of any thread mode, with the checks that Rust leaves to the compiler.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use corelane::abi::fork::Birthplace;
use corelane::abi::inline::InlineCore;
use corelane::{
    Client, ErrorKind, Lane, Multi, Options, Serialized, Single, ThreadLevel, ThreadMode,
};

use crate::Failure;
use crate::embedded::Embedded;

/// A client's first lane, or a further one.
pub enum Owner<M: ThreadMode> {
    /// The first lane.
    Client(Client<M>),
    /// A further lane.
    Lane(Lane<M>),
}

impl<M: ThreadMode> Owner<M> {
    /// The client.
    ///
    /// # Panics
    /// If this is a further lane.
    pub fn client(&self) -> &Client<M> {
        match self {
            Self::Client(client) => client,
            Self::Lane(_) => panic!("only a first lane is used as a client"),
        }
    }
}

impl<M: ThreadMode> Deref for Owner<M> {
    type Target = Lane<M>;

    #[inline(always)]
    fn deref(&self) -> &Lane<M> {
        match self {
            Self::Client(client) => client,
            Self::Lane(lane) => lane,
        }
    }
}

/// A lane with its mode as a type again; [`on_lane!`](crate::on_lane) reaches it.
#[allow(missing_docs)]
pub enum Typed {
    Single(Owner<Single>),
    Serialized(Owner<Serialized>),
    Multi(Owner<Multi>),
}

/// Evaluates an expression with the [`Owner`] behind a [`Turn`], whatever its mode.
#[macro_export]
macro_rules! on_lane {
    ($turn:expr, |$lane:ident| $body:expr) => {
        match $turn.typed() {
            $crate::Typed::Single($lane) => $body,
            $crate::Typed::Serialized($lane) => $body,
            $crate::Typed::Multi($lane) => $body,
        }
    };
}

/// A lane that any thread may hold and drop, and that is used through a [`Turn`].
pub struct AnyLane {
    typed: Typed,
    thread: u64,
    is_busy: AtomicBool,
    birthplace: Birthplace,
    /// After `typed`, so that the lane closes before its engine stops.
    engine: Option<Arc<Embedded>>,
}

// SAFETY: `Single` differs from `Serialized`, which is `Send`, only by a marker.
unsafe impl Send for AnyLane {}
// SAFETY: the lane is reached only through a turn, which `enter` gives as its mode allows.
unsafe impl Sync for AnyLane {}

thread_local! {
    /// Unlike a `pthread_t`, never given to a later thread. 0 until the thread opens a lane.
    static THREAD: Cell<u64> = const { Cell::new(0) };
}

#[inline(always)]
fn this_thread() -> u64 {
    THREAD.get()
}

/// Gives the calling thread a number, unless it has one.
fn number_this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if this_thread() == 0 {
        THREAD.set(NEXT.fetch_add(1, Relaxed));
    }
    this_thread()
}

impl AnyLane {
    pub(crate) fn new(typed: Typed, engine: Option<Arc<Embedded>>) -> Self {
        Self {
            typed,
            thread: number_this_thread(),
            is_busy: false.into(),
            birthplace: Birthplace::here(),
            engine,
        }
    }

    /// The thread mode.
    pub fn level(&self) -> ThreadLevel {
        match self.typed {
            Typed::Single(_) => ThreadLevel::Single,
            Typed::Serialized(_) => ThreadLevel::Serialized,
            Typed::Multi(_) => ThreadLevel::Multi,
        }
    }

    /// Whether the engine is in this process.
    pub fn is_embedded(&self) -> bool {
        self.engine.is_some()
    }

    /// The engine's core, if that is inline.
    pub fn inline_core(&self) -> Option<Arc<dyn InlineCore>> {
        self.engine.as_ref()?.inline_core.clone()
    }

    /// Whether this process is a forked child of the lane's.
    pub fn is_forked(&self) -> bool {
        self.birthplace.is_forked()
    }

    /// Gives the calling thread the use of the lane, if its mode allows that now.
    ///
    /// # Safety
    /// In `serialized` mode, two threads must not be in this function itself at once. Catching that
    /// too would take a fence, which costs more than a post.
    #[inline(always)]
    pub unsafe fn enter(&self) -> Result<Turn<'_>, Failure> {
        if self.is_forked() {
            return Err(Failure::Library(ErrorKind::Forked.into()));
        }
        match self.typed {
            Typed::Single(_) if self.thread != this_thread() => {
                return Err(Failure::ThreadMode(
                    "this lane's thread mode is single, and it belongs to another thread; choose \
                     serialized or multi, or open a lane on this thread",
                ));
            }
            Typed::Serialized(_) if self.is_busy.load(Acquire) => {
                return Err(Failure::ThreadMode(
                    "this lane's thread mode is serialized, and another thread is in a call on \
                     it; choose multi, or open a lane for each thread",
                ));
            }
            Typed::Serialized(_) => self.is_busy.store(true, Relaxed),
            _ => {}
        }
        Ok(Turn(self, PhantomData))
    }
}

/// One thread's use of a lane.
pub struct Turn<'a>(&'a AnyLane, PhantomData<*const ()>);

impl Turn<'_> {
    /// The lane.
    #[inline(always)]
    pub fn typed(&self) -> &Typed {
        &self.0.typed
    }

    /// Opens a further lane of this client. In `single` mode it belongs to the calling thread.
    pub fn open_lane(&self, level: ThreadLevel) -> Result<AnyLane, Failure> {
        let typed = on_lane!(self, |lane| match level {
            ThreadLevel::Single => Typed::Single(Owner::Lane(lane.client().open_lane()?)),
            ThreadLevel::Serialized => Typed::Serialized(Owner::Lane(lane.client().open_lane()?)),
            _ => Typed::Multi(Owner::Lane(lane.client().open_lane()?)),
        });
        Ok(AnyLane::new(typed, self.0.engine.clone()))
    }

    /// Attaches a client in `multi` mode to this one's embedded engine, or else to the daemon.
    pub fn attach_beside(&self, options: &Options) -> Result<AnyLane, Failure> {
        let client = match &self.0.engine {
            Some(engine) => engine.attach(options)?,
            None => options.attach()?,
        };
        let typed = Typed::Multi(Owner::Client(client));
        Ok(AnyLane::new(typed, self.0.engine.clone()))
    }
}

impl Drop for Turn<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Typed::Serialized(_) = self.0.typed {
            self.0.is_busy.store(false, Release);
        }
    }
}
