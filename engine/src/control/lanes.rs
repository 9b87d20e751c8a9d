//! Opening a client's lanes, each on the core that suits it, and closing them.

#![forbid(unsafe_code)]

use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use corelane::abi::address::LaneName;
use corelane::abi::control::Reply;
use corelane::abi::duplex::{self, Inlet, Outlet, Side};
use corelane::abi::record::MOST_UNREAD;

use super::Control;
use super::descriptors::explain;
use crate::plane::{ClientId, Command, LaneKey, NewLane, SavedLane, Traffic};

pub(super) struct Lane {
    pub id: u64,
    pub core: usize,
    /// The core that its routes' ids name. It is another only in an engine with fewer than an earlier one.
    pub home: usize,
    /// Its rings, for the next engine.
    pub segment: Option<OwnedFd>,
    pub traffic: Arc<Traffic>,
    /// As its client last said.
    pub is_full: bool,
}

/// Why a dial of a lane that [`Control::is_full`] has to wait.
pub(super) fn too_full(name: &impl Display) -> String {
    format!("{name} takes no new peers until it has received what earlier ones sent it")
}

impl Control {
    /// Whether a lane has so many messages waiting that it is to get no new senders.
    pub(super) fn is_full(&self, key: LaneKey) -> bool {
        let lane = &self.clients[&key.client].lanes[&key.lane];
        lane.is_full || lane.traffic.backlog.load(Relaxed) > MOST_UNREAD
    }

    pub(super) fn open_lane(
        &mut self,
        key: LaneKey,
        id: u64,
        parked: &[OwnedFd],
    ) -> Result<(), String> {
        // The lane stays parked, for the engine after this one.
        if self.is_suspending && !parked.is_empty() {
            return Ok(());
        }
        let client = &self.clients[&key.client];
        let (member, most) = (
            client.member().expect("the client is attached"),
            self.config.limits.lanes as usize,
        );
        if client.lanes.len() >= most || client.lanes.contains_key(&key.lane) {
            return Err(format!(
                "{} has {most} lanes already; raise limits.lanes",
                member.name
            ));
        }
        // An inline engine runs only the first of the placed cores.
        let core = self
            .placement
            .core_for_lane(&self.loads, member.gpu.as_ref(), &member.cpus)
            .min(self.loads.len() - 1);
        let name = LaneName {
            lane: key.lane,
            ..member.name.clone()
        };
        if self.resume_lane(key, (&name, id), parked) {
            return Ok(());
        }
        let failed = |cause| explain("open a lane", &cause);
        let [near, far] = duplex::create().map_err(failed)?;
        let segment = self.may_restart().then(|| far[0].try_clone());
        let segment = segment.transpose().map_err(failed)?;
        let rings = duplex::open(far, Side::Far).map_err(failed)?;
        let reply = Reply::Lane {
            lane: key.lane,
            refusal: None,
        };
        self.start_lane(key, (id, core), (rings, segment), None);
        self.clients[&key.client].channel.send(&reply, near.into());
        Ok(())
    }

    /// Gives a lane's rings to its core.
    pub(super) fn start_lane(
        &mut self,
        key: LaneKey,
        (id, home): (u64, usize),
        ((completions, submissions), segment): ((Outlet, Inlet), Option<OwnedFd>),
        saved: Option<SavedLane>,
    ) {
        let client = (self.clients.get_mut(&key.client)).expect("the client is being heard");
        let (core, traffic) = (home % self.loads.len(), Arc::<Traffic>::default());
        self.shared.cores[core].command(Command::OpenLane(NewLane {
            key,
            completions,
            submissions,
            weight: client.member().map_or(1, |member| member.weight),
            traffic: Arc::clone(&traffic),
            saved: saved.map(Box::new),
        }));
        self.loads[core] += 1;
        let lane = Lane {
            id,
            core,
            home,
            segment,
            traffic,
            is_full: false,
        };
        client.lanes.insert(key.lane, lane);
        self.publish_lane(key, true);
    }

    /// Forgets a lane, without telling its core.
    pub(super) fn take_lane(&mut self, key: LaneKey) -> Option<Lane> {
        self.publish_lane(key, false);
        let lane = self.clients.get_mut(&key.client)?.lanes.remove(&key.lane)?;
        self.loads[lane.core] -= 1;
        Some(lane)
    }

    pub(super) fn close_lane(&mut self, key: LaneKey, cause: &'static str) {
        if let Some(Lane { core, .. }) = self.take_lane(key) {
            self.shared.cores[core].command(Command::CloseLane { lane: key, cause });
            self.abandon_routes_of(key);
        }
    }

    pub(super) fn close_lanes(&mut self, client: ClientId, cause: &'static str) {
        while let Some(&lane) = self
            .clients
            .get(&client)
            .and_then(|client| client.lanes.keys().next())
        {
            self.close_lane(LaneKey { client, lane }, cause);
        }
    }
}
