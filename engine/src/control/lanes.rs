//! Opening a client's lanes, each on the core that suits it, and closing them.

#![forbid(unsafe_code)]

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use corelane::abi::control::Reply;
use corelane::abi::duplex::{self, Side};
use corelane::abi::record::MOST_UNREAD;

use super::Control;
use super::descriptors::explain;
use crate::plane::{ClientId, Command, LaneKey, NewLane, Traffic};

pub(super) struct Lane {
    pub id: u64,
    pub core: usize,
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

    pub(super) fn open_lane(&mut self, key: LaneKey, id: u64) -> Result<(), String> {
        let client = self
            .clients
            .get_mut(&key.client)
            .expect("the client is being heard");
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
        let failed = |cause| explain("open a lane", &cause);
        let [near, far] = duplex::create().map_err(failed)?;
        let (completions, submissions) = duplex::open(far, Side::Far).map_err(failed)?;
        let traffic = Arc::<Traffic>::default();
        self.shared.cores[core].command(Command::OpenLane(NewLane {
            key,
            completions,
            submissions,
            weight: member.weight,
            traffic: Arc::clone(&traffic),
        }));
        self.loads[core] += 1;
        let lane = Lane {
            id,
            core,
            traffic,
            is_full: false,
        };
        client.lanes.insert(key.lane, lane);
        client.channel.send(
            &Reply::Lane {
                lane: key.lane,
                refusal: None,
            },
            near.into(),
        );
        self.publish_lane(key, true);
        Ok(())
    }

    pub(super) fn close_lane(&mut self, key: LaneKey, cause: &'static str) {
        self.publish_lane(key, false);
        if let Some(Lane { core, .. }) = self
            .clients
            .get_mut(&key.client)
            .and_then(|it| it.lanes.remove(&key.lane))
        {
            self.loads[core] -= 1;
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
