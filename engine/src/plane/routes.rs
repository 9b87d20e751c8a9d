//! Routes: opening and closing them, their windows, and the forwarding of packets.

#![forbid(unsafe_code)]

use corelane::View;
use corelane::abi::record::{self, Credit, WINDOW};
use corelane::abi::ring::{Label, units_for};
use corelane_drivers::protocol::Network;
use corelane_drivers::transport::{Fault, Packet, RouteId};

use super::backlog::Backlog;
use super::switch::Switch;
use super::{Far, LaneKey, Report};

const NUMBER_BITS: u32 = 24;
/// The most cores of one engine.
pub(crate) const MAX_CORES: usize = 1 << (32 - NUMBER_BITS);

/// A route's id says which core has it, so that any core can pass its packets on.
pub(crate) fn route_id(core: usize, number: u32) -> RouteId {
    RouteId((core as u32) << NUMBER_BITS | number & ((1 << NUMBER_BITS) - 1))
}

/// This engine's end of a route.
pub(super) struct Route {
    pub lane: usize,
    pub far: Far,
    /// Ring units that the lane has sent, and how many of them the other lane has consumed.
    sent: u64,
    consumed: u64,
    /// Credits draw on no window, so each packet received allows only a few.
    credits_allowed: u64,
}

impl Route {
    /// Draws on the window, and says whether it was open that far.
    #[inline(always)]
    pub fn charge(&mut self, kind: u8, len: usize) -> bool {
        if kind == record::CREDIT {
            let is_allowed = self.credits_allowed > 0;
            self.credits_allowed -= u64::from(is_allowed);
            return is_allowed;
        }
        self.sent += units_for(len);
        self.sent <= self.consumed + WINDOW
    }

    pub fn refund(&mut self, len: usize) {
        self.sent -= units_for(len);
    }
}

impl Switch {
    pub fn admit_new_routes(&mut self) {
        while let Some(route) = self.shared.cores[self.index].new_routes.pop() {
            self.expected.insert(route, Backlog::default());
        }
    }

    pub fn connect(
        &mut self,
        network: &mut Network,
        id: RouteId,
        lane: LaneKey,
        far: Far,
        introduction: &[u8],
    ) {
        let early = self.expected.remove(&id);
        let Some(index) = self.index_of(lane) else {
            if early.is_some() {
                self.forward(network, far, record::CLOSE, 0, b"has detached".into());
                (self.shared.report)(Report::RouteClosed(id));
            }
            return;
        };
        if early.is_some() {
            self.routes.insert(
                id,
                Route {
                    lane: index,
                    far,
                    sent: 0,
                    consumed: 0,
                    credits_allowed: 0,
                },
            );
            self.lane(index).add_route(id);
        }
        if self.routes.contains_key(&id) {
            self.emit(
                index,
                Label {
                    kind: record::OPENED,
                    route: id.0,
                    word: 0,
                },
                introduction.into(),
            );
        }
        early.unwrap_or_default().drain(|label, payload| {
            self.arrive(id, label.kind, label.word, payload);
            true
        });
    }

    /// Sends a packet to the other end of a route.
    #[inline(always)]
    pub fn forward(
        &mut self,
        network: &mut Network,
        far: Far,
        kind: u8,
        word: u64,
        payload: View<'_>,
    ) {
        match far {
            Far::Local { to, .. } => self.arrive(to, kind, word, payload),
            // If the path has ended, the control thread is about to close the route.
            Far::Remote { to, path } => drop(network.send(
                path,
                Packet {
                    to,
                    kind,
                    word,
                    payload,
                },
            )),
        }
    }

    /// Takes a packet for a route of any core of this engine.
    #[inline(always)]
    pub fn arrive(&mut self, id: RouteId, kind: u8, word: u64, payload: View<'_>) {
        let label = Label {
            kind,
            route: id.0,
            word,
        };
        let core = (id.0 >> NUMBER_BITS) as usize;
        if core != self.index {
            return self.pass_on(core, label, payload);
        }
        let Some(route) = self.routes.get_mut(&id) else {
            return self.keep_for_expected(label, payload);
        };
        match kind {
            record::CLOSE => return self.close_route(id, payload),
            record::CREDIT => {
                let Some(credit) = payload.load::<Credit>() else {
                    return;
                };
                route.consumed = route.consumed.max(credit.head.get().min(route.sent));
                // The lane must get the very credit that was counted, whatever its writer does now.
                let lane = route.lane;
                return self.emit(lane, label, zerocopy::IntoBytes::as_bytes(&credit).into());
            }
            _ => route.credits_allowed += 2,
        }
        let lane = route.lane;
        self.emit(lane, label, payload);
    }

    #[cold]
    fn keep_for_expected(&mut self, label: Label, payload: View<'_>) {
        self.admit_new_routes();
        if let Some(early) = self.expected.get_mut(&RouteId(label.route))
            && early.bytes() <= 2 * WINDOW as usize * corelane::abi::ring::UNIT
        {
            early.push(label, payload);
        }
    }

    /// Closes this end, telling its lane why.
    #[cold]
    pub fn close_route(&mut self, id: RouteId, cause: View<'_>) {
        self.expected.remove(&id);
        if let Some(Route { lane, far, .. }) = self.routes.remove(&id) {
            self.lane(lane).routes.retain(|&other| other != id);
            let cause = cause.get(0, cause.len().min(1024)).unwrap_or(cause);
            self.emit(
                lane,
                Label {
                    kind: record::CLOSE,
                    route: id.0,
                    word: 0,
                },
                cause,
            );
            match far {
                Far::Local { to, .. } => {
                    self.stop_jobs(lane, Fault::PeerLost, |job| job.transfer.to == to)
                }
                Far::Remote { to, path } => self.closed_remote.push((path, to)),
            }
        }
        (self.shared.report)(Report::RouteClosed(id));
    }

    /// Closes both ends, the other behind all that was sent to it.
    pub fn hang_up(&mut self, network: &mut Network, id: RouteId, cause: &str) {
        if let Some(far) = self.routes.get(&id).map(|route| route.far) {
            self.close_route(
                id,
                b"cannot be reached, as this client's engine is stopping".into(),
            );
            self.forward(network, far, record::CLOSE, 0, cause.into());
        }
    }
}
