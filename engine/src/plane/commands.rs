//! What the control thread and a core say to each other.

#![forbid(unsafe_code)]

use std::sync::{Arc, mpsc};
use std::time::Duration;

use corelane::abi::duplex::{Inlet, Outlet};
use corelane_drivers::kernel::Failure;
use corelane_drivers::protocol::{NewPath, PathId};
use corelane_drivers::transport::{Fault, RegionId, RouteId};

use super::lane::Lane;
use super::saving::{SavedCore, SavedHold, SavedLane};
use super::{ClientId, Core, Drain, LaneKey, QueueId, Service, Traffic};

pub(crate) struct NewLane {
    pub key: LaneKey,
    pub completions: Outlet,
    pub submissions: Inlet,
    /// The lane's share of the core's copying, in slices a round.
    pub weight: u32,
    pub traffic: Arc<Traffic>,
    /// What an earlier engine knew of it.
    pub saved: Option<Box<SavedLane>>,
}

/// The other end of a route.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Far {
    Local {
        to: RouteId,
        client: ClientId,
    },
    Remote {
        to: RouteId,
        path: PathId,
    },
    /// The route `id` is suspended, and what is for its other end waits in its hold.
    Held {
        to: RouteId,
        id: RouteId,
    },
}

impl Far {
    /// The route's id at the other end.
    #[inline(always)]
    pub fn to(self) -> RouteId {
        let (Self::Local { to, .. } | Self::Remote { to, .. } | Self::Held { to, .. }) = self;
        to
    }

    #[inline(always)]
    pub fn path(self) -> Option<PathId> {
        match self {
            Self::Remote { path, .. } => Some(path),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn is_held(self) -> bool {
        matches!(self, Self::Held { .. })
    }
}

pub(crate) enum Command {
    OpenLane(NewLane),
    /// The lane's last submissions are still carried out. `cause` follows its name in its peers'
    /// errors.
    CloseLane {
        lane: LaneKey,
        cause: &'static str,
    },
    /// Joins an expected route to its lane, and gives the lane `introduction`. For a route that is
    /// connected already, only the introduction is given again.
    Connect {
        route: RouteId,
        lane: LaneKey,
        far: Far,
        introduction: Vec<u8>,
    },
    /// Closes this end of a route whose other end needs no telling.
    CloseRoute {
        route: RouteId,
        cause: String,
    },
    OpenKernelQueue(QueueId, Service),
    CloseKernelQueue(QueueId, Failure),
    Install(NewPath),
    ClosePath(PathId),
    /// Lets go of a retired region, known by these ids, and fails the copies on it with `fault`.
    Recall {
        client: ClientId,
        ids: [RegionId; 2],
        fault: Fault,
    },
    /// Asks the core to say when it has no work left; see [`Handle::is_quiet`](super::Handle::is_quiet).
    Drain(Drain),
    /// Starts to park a route. Its other end waits for this engine's successor for `patience`.
    Suspend {
        route: RouteId,
        patience: Duration,
    },
    /// Lets a parked route carry on.
    Release {
        route: RouteId,
        far: Far,
    },
    /// Takes the parked routes out of the core, with their lanes.
    Save(mpsc::Sender<SavedCore>),
    RestoreHold(SavedHold),
    Stop,
}

pub(crate) enum Report {
    RouteClosed(RouteId),
    /// Nothing of the route is on its way. A stopping engine at either end may stay away for `patience`.
    Parked {
        route: RouteId,
        patience: Duration,
    },
    /// To be dropped by the control thread, as destroying a queue pair is slow.
    Unused(Service),
    /// The lane did what no correct library does, and has been closed.
    Violation {
        lane: LaneKey,
        what: &'static str,
    },
}

impl Core {
    #[cold]
    pub(super) fn obey_commands(&mut self) {
        while let Some(command) = self.handle.next_command() {
            self.switch.admit_new_routes();
            self.obey(command);
        }
    }

    fn obey(&mut self, command: Command) {
        let (switch, network) = (&mut self.switch, &mut self.network);
        match command {
            Command::OpenLane(NewLane {
                key,
                completions,
                submissions,
                weight,
                traffic,
                saved,
            }) => {
                let lane = Lane::new(key, completions, weight, traffic, &switch.shared);
                let index = switch.add_lane(lane);
                if let Some(saved) = saved {
                    switch.restore_lane(network, index, *saved);
                }
                if self.submissions.insert(index, submissions).is_err() {
                    self.expel(index, "could not be watched, for want of kernel memory");
                }
            }
            Command::CloseLane { lane, cause } => {
                if let Some(index) = switch.index_of(lane) {
                    self.take_last_submissions(index);
                    self.close_lane(index, cause);
                }
            }
            Command::Connect {
                route,
                lane,
                far,
                introduction,
            } => {
                switch.connect(network, route, lane, far, &introduction);
            }
            Command::CloseRoute { route, cause } => {
                switch.close_route(route, cause.as_bytes().into())
            }
            Command::OpenKernelQueue(id, service) => self.open_kernel_queue(id, service),
            Command::CloseKernelQueue(id, why) => self.close_kernel_queue(id, why),
            Command::Install(path) => network.install(path),
            Command::ClosePath(path) => network.close(path, Fault::PeerLost),
            Command::Recall { client, ids, fault } => {
                for id in ids {
                    switch.regions.forget(client, id);
                    network.recall(id);
                }
                switch.stop_jobs_on(ids[0], fault);
            }
            Command::Drain(drain) => {
                self.draining = Some(drain);
                switch.begin_drain();
            }
            Command::Suspend { route, patience } => {
                // What its lane has been told is accepted goes now, in case no engine follows.
                if let Some(index) = switch.routes.get(&route).map(|it| it.lane) {
                    self.take_last_submissions(index);
                    self.switch.suspend(route, patience);
                }
            }
            Command::Release { route, far } => switch.release(network, route, far),
            Command::Save(answer) => drop(answer.send(self.save())),
            Command::RestoreHold(hold) => switch.restore_hold(hold),
            Command::Stop => self.is_stopped = true,
        }
    }

    pub(super) fn close_lane(&mut self, index: usize, cause: &str) {
        self.submissions.remove(index);
        self.switch.close_lane(&mut self.network, index, cause);
    }

    #[cold]
    pub(super) fn expel(&mut self, index: usize, what: &'static str) {
        let lane = self.switch.lane(index).key;
        self.close_lane(index, "broke the protocol, and was detached");
        (self.switch.shared.report)(Report::Violation { lane, what });
    }
}
