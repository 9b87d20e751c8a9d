//! The switch: a core's lanes and routes, and everything that it sends out. It is all of a core but
//! its incoming rings and its network, so that either can hand it a packet where the packet lies.

#![forbid(unsafe_code)]

use std::mem;
use std::sync::Arc;

use corelane::View;
use corelane::abi::record::{self, Outcome};
use corelane::abi::ring::Label;
use corelane_drivers::protocol::{Network, PathId};
use corelane_drivers::transport::{
    Failure, Fault, Host, MAX_PAYLOAD, Packet, Piece, Region, RegionId, Rights, RouteId, Transfer,
    Work,
};
use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use super::backlog::Backlog;
use super::copying::{RUNS, Runs};
use super::directory::Cache;
use super::lane::Lane;
use super::routes::Route;
use super::{LaneKey, Report, Shared};

/// A vector with more bytes than this is freed, not kept for the next transfer.
pub(super) const MOST_SPARE: usize = 4 << 20;

pub(super) struct Switch {
    pub index: usize,
    pub shared: Arc<Shared>,
    lanes: Vec<Option<Lane>>,
    by_key: FxHashMap<LaneKey, usize>,
    pub routes: FxHashMap<RouteId, Route>,
    /// Routes that are not connected yet, and the packets that have come for them.
    pub expected: FxHashMap<RouteId, Backlog>,
    pub regions: Cache,
    /// The lanes that were given records in this turn, or have a backlog.
    touched: Vec<usize>,
    /// What waits for room in each other core's inbox, and the cores to wake or try again.
    for_cores: Vec<Backlog>,
    touched_cores: Vec<usize>,
    /// The far ends of closed routes, of which the network has yet to hear.
    pub closed_remote: Vec<(PathId, RouteId)>,
    /// The lanes with copies to do, in the order of their turns.
    pub copying: std::collections::VecDeque<usize>,
    pub spare_pieces: Vec<Vec<Piece>>,
    pub spare_bytes: Vec<Vec<u8>>,
    pub spare_bounces: Vec<Vec<u8>>,
    /// Holds the pieces of the slice in hand.
    pub runs: Box<Runs>,
    pub tokens_used: u64,
}

impl Switch {
    pub fn new(index: usize, shared: Arc<Shared>) -> Self {
        Self {
            index,
            lanes: Vec::new(),
            by_key: FxHashMap::default(),
            routes: FxHashMap::default(),
            expected: FxHashMap::default(),
            regions: Cache::default(),
            touched: Vec::new(),
            for_cores: shared.cores.iter().map(|_| Backlog::default()).collect(),
            touched_cores: Vec::with_capacity(shared.cores.len()),
            closed_remote: Vec::new(),
            copying: Default::default(),
            spare_pieces: Vec::new(),
            spare_bytes: Vec::new(),
            spare_bounces: Vec::new(),
            runs: Box::new([[Piece::default(); RUNS]; 2]),
            tokens_used: 0,
            shared,
        }
    }

    #[inline(always)]
    pub fn lane(&mut self, index: usize) -> &mut Lane {
        self.lanes[index]
            .as_mut()
            .expect("an index in use names a lane")
    }

    pub fn index_of(&self, key: LaneKey) -> Option<usize> {
        self.by_key.get(&key).copied()
    }

    pub fn add_lane(&mut self, lane: Lane) -> usize {
        let key = lane.key;
        let index = self.place_lane(lane);
        self.by_key.insert(key, index);
        index
    }

    /// Gives an index to a lane that no key leads to.
    pub fn place_lane(&mut self, lane: Lane) -> usize {
        let index = self
            .lanes
            .iter()
            .position(Option::is_none)
            .unwrap_or_else(|| {
                self.lanes.push(None);
                self.lanes.len() - 1
            });
        self.lanes[index] = Some(lane);
        index
    }

    /// Undoes [`Switch::place_lane`], for a lane with nothing in flight.
    pub fn free_lane(&mut self, index: usize) {
        self.lanes[index] = None;
    }

    pub fn close_lane(&mut self, network: &mut Network, index: usize, cause: &str) {
        let key = self.lane(index).key;
        self.by_key.remove(&key);
        for route in self.lane(index).routes.clone() {
            self.hang_up(network, route, cause);
        }
        self.lane(index).close();
        self.touch(index);
    }

    #[inline(always)]
    fn touch(&mut self, index: usize) {
        if !mem::replace(&mut self.lane(index).is_touched, true) {
            self.touched.push(index);
        }
    }

    #[inline(always)]
    pub fn emit(&mut self, index: usize, label: Label, payload: View<'_>) {
        self.lane(index).emit(label, payload);
        self.touch(index);
    }

    /// Tells a lane how an operation has ended.
    pub fn report(&mut self, index: usize, word: u64, outcome: Result<u64, Failure>) {
        if let Some(outcomes) = &mut self.lane(index).outcomes {
            return outcomes.push((word, outcome.map(drop).map_err(|failure| failure.fault)));
        }
        let label = Label {
            kind: record::DONE,
            route: 0,
            word,
        };
        match outcome {
            Ok(value) => {
                let outcome = Outcome {
                    value: value.into(),
                    fault: 0,
                    started: 0,
                };
                self.emit(index, label, outcome.as_bytes().into());
            }
            Err(Failure {
                fault,
                started,
                detail,
            }) => {
                let outcome = Outcome {
                    value: 0.into(),
                    fault: fault as u8,
                    started: started.into(),
                };
                self.emit(
                    index,
                    label,
                    (&[outcome.as_bytes(), detail.as_bytes()].concat()).into(),
                );
            }
        }
    }

    pub fn pass_on(&mut self, core: usize, label: Label, payload: View<'_>) {
        let Some(backlog) = self.for_cores.get_mut(core) else {
            return;
        };
        if !(backlog.is_empty() && self.shared.cores[core].slot.push(label, payload)) {
            backlog.push(label, payload);
        }
        if !self.touched_cores.contains(&core) {
            self.touched_cores.push(core);
        }
    }

    /// Ends a turn: moves backlogs on, and wakes whoever was given anything. Returns whether that
    /// was work of its own.
    #[inline]
    pub fn publish(&mut self, network: &mut Network) -> bool {
        let mut moved = !self.closed_remote.is_empty();
        while let Some((path, to)) = self.closed_remote.pop() {
            network.close_route(path, to);
        }
        if !self.touched.is_empty() {
            moved |= self.publish_to_lanes();
        }
        if !self.touched_cores.is_empty() {
            moved |= self.publish_to_cores();
        }
        moved
    }

    fn publish_to_cores(&mut self) -> bool {
        let mut moved = false;
        self.touched_cores.retain(|&core| {
            let (slot, backlog) = (&self.shared.cores[core].slot, &mut self.for_cores[core]);
            moved |=
                !backlog.is_empty() && backlog.drain(|label, payload| slot.push(label, payload));
            slot.wake();
            !backlog.is_empty()
        });
        moved
    }

    fn publish_to_lanes(&mut self) -> bool {
        let mut moved = false;
        self.touched.retain(|&index| {
            let slot = &mut self.lanes[index];
            let lane = slot.as_mut().expect("a touched lane exists");
            moved |= lane.publish();
            if lane.has_backlog() && lane.is_overrun() {
                lane.close();
                let what = "does not read its completion ring, and asks for more";
                (self.shared.report)(Report::Violation {
                    lane: lane.key,
                    what,
                });
            }
            lane.is_touched = lane.has_backlog();
            if lane.is_open() || lane.in_flight > 0 || self.by_key.contains_key(&lane.key) {
                return lane.is_touched;
            }
            *slot = None;
            false
        });
        moved
    }

    /// Whether the core waits for something that will not wake it.
    pub fn awaits_other_threads(&self) -> bool {
        !self.copying.is_empty() || !self.touched_cores.is_empty()
    }

    pub fn is_quiet(&self) -> bool {
        let is_idle = |lane: &Lane| lane.in_flight == 0 && !lane.has_backlog();
        self.touched_cores.is_empty() && self.lanes.iter().flatten().all(is_idle)
    }
}

/// A core's token for an operation: a serial number, the lane's index, and the operation's place.
pub(super) fn token_for(serial: u64, lane: usize, word: u64) -> u64 {
    serial << 40 | (lane as u64) << 16 | word & 0xffff
}

const _: () = assert!(record::MAX_DEPTH == 1 << 16);

impl Host for Switch {
    #[inline]
    fn deliver(
        &mut self,
        Packet {
            to,
            kind,
            word,
            payload,
        }: Packet<'_>,
    ) {
        if (record::MESSAGE..=record::CLOSE).contains(&kind) && payload.len() <= MAX_PAYLOAD {
            self.arrive(to, kind, word, payload);
        }
    }

    fn region(&mut self, route: RouteId, id: RegionId) -> Result<(&Arc<Region>, Rights), Fault> {
        let (region, rights) = self.regions.of_route(&self.shared.directory, route, id)?;
        Ok((region, *rights))
    }

    fn complete(&mut self, transfer: Transfer, outcome: Result<u64, Failure>) {
        let index = (transfer.token.0 >> 16) as usize & 0xff_ffff;
        let lane = self.lane(index);
        let flight = lane
            .flight(transfer.token.0)
            .take()
            .expect("a transfer completes once");
        lane.in_flight -= 1;
        if let Work::Copy(mut copy) = transfer.work {
            lane.pieces_in_flight -= copy.pieces.len();
            if copy.pieces.capacity() * size_of::<Piece>() <= MOST_SPARE {
                copy.pieces.clear();
                self.spare_pieces.push(copy.pieces);
            }
            if let Some(notice) = copy.notice {
                if let Some(route) = self
                    .routes
                    .get_mut(&flight.route)
                    .filter(|_| outcome.is_err())
                {
                    route.refund(notice.payload.len());
                }
                self.spare_bytes.push(notice.payload);
            }
        }
        if let Some(began) = flight.began {
            self.shared.cores[self.index]
                .counters
                .latencies
                .record(began.elapsed());
        }
        self.report(index, flight.word, outcome);
    }
}
