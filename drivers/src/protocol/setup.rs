//! A path on its way from the thread that connected it to the core that will drive it.

#![forbid(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use super::counters::{PathCounters, RailCounters};
use super::frame::MAX_RAILS;
use super::{LinkError, Nic, Rail, Wires};
use crate::topology::Location;

/// Names a path within its engine, and is never used for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PathId(pub u64);

/// A connected rail, and its local end.
pub struct RailPlan {
    /// The queue.
    pub rail: Box<dyn Rail>,
    /// The NIC that memory has to be registered with.
    pub nic: Arc<dyn Nic>,
    /// The port's name, for counters.
    pub name: String,
    /// Where the NIC is. A region uses the rails nearest to it.
    pub location: Location,
}

/// Why a path ended.
#[derive(Debug)]
pub enum PathEnd {
    /// The engine closed it.
    Closed,
    /// A wire or a rail failed, or the other end broke the protocol.
    Broke(LinkError),
}

impl fmt::Display for PathEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed => f.write_str("the connection was closed"),
            Self::Broke(error) => error.fmt(f),
        }
    }
}

pub(super) type OnEnd = Box<dyn FnOnce(PathEnd) + Send>;

/// A path that is ready for [`Network::install`](super::Network::install).
pub struct NewPath {
    pub(super) id: PathId,
    pub(super) wires: Wires,
    pub(super) rails: Vec<RailPlan>,
    pub(super) counters: Arc<PathCounters>,
    pub(super) on_end: OnEnd,
}

impl NewPath {
    /// Both ends must list their rails in the same order. `on_end` is called off the core, once the
    /// installed path has ended and its queues are gone; not if the whole network is dropped.
    ///
    /// # Panics
    /// With more than [`MAX_RAILS`] rails.
    pub fn new(
        id: PathId,
        wires: Wires,
        rails: Vec<RailPlan>,
        on_end: impl FnOnce(PathEnd) + Send + 'static,
    ) -> Self {
        assert!(rails.len() <= MAX_RAILS);
        let named = |plan: &RailPlan| RailCounters {
            name: plan.name.clone(),
            ..Default::default()
        };
        let counters = PathCounters {
            rails: rails.iter().map(named).collect(),
            ..Default::default()
        };
        Self {
            id,
            wires,
            rails,
            counters: Arc::new(counters),
            on_end: Box::new(on_end),
        }
    }

    /// The id that the path was given.
    pub fn id(&self) -> PathId {
        self.id
    }

    /// The path's counters, which outlive it.
    pub fn counters(&self) -> Arc<PathCounters> {
        self.counters.clone()
    }
}

impl fmt::Debug for NewPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NewPath")
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}
