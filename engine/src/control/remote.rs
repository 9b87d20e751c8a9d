//! Routes to the lanes of other hosts, opened by letters between the two control threads.

#![forbid(unsafe_code)]

use corelane::abi::address::{Address, LaneName};
use corelane::abi::control::Introduction;
use corelane_drivers::transport::RouteId;
use serde::{Deserialize, Serialize};

use super::Control;
use super::gda_receivers::GdaLetter;
use super::joining::nobody;
use super::routes::{Life, Partner, Route};
use super::users::{User, kept_apart};
use crate::net::{self, ConnectionId};
use crate::plane::{Far, LaneKey};

/// The most spellings of one lane's address that go into an introduction.
const SPELLINGS: usize = 8;

/// One end of a route: its number at its engine, and the id and the user of its lane.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct End {
    route: RouteId,
    id: u64,
    user: User,
    joins_users: bool,
}

impl End {
    fn may_reach(self, other: Self) -> bool {
        self.user.is_same(other.user) || self.joins_users && other.joins_users
    }
}

/// `end` is the sender's end of a route, and `to` the receiver's.
#[derive(Serialize, Deserialize)]
enum Letter {
    Open {
        from: LaneName,
        end: End,
        lane: LaneName,
    },
    Opened {
        end: End,
        to: RouteId,
    },
    Gda(GdaLetter),
    /// There is no such lane, or else it is kept apart from the sender's user.
    Absent {
        to: RouteId,
        is_kept_apart: bool,
    },
    /// Answers an `Opened` that came too late. Open routes are closed by a packet, behind the others.
    Close {
        to: RouteId,
    },
}

/// Whether `route` is open, with `end` as its end at the other engine.
fn leads_to(route: &Route, end: RouteId) -> bool {
    matches!(route.life, Life::Open { far: Far::Remote { to, .. }, .. } if to == end)
}

impl Control {
    fn end(&self, lane: LaneKey, route: RouteId) -> End {
        let client = &self.clients[&lane.client];
        End {
            route,
            id: client.lanes[&lane.lane].id,
            user: client.user,
            joins_users: self.config.engine.join_users,
        }
    }

    pub(super) fn open_remote(
        &mut self,
        lane: LaneKey,
        connection: ConnectionId,
        address: Address,
    ) {
        let Some(card) = self.card(lane) else { return };
        let partner = Partner::Remote(connection, address.lane.clone());
        match self.routes.between(lane, &partner) {
            Some((
                _,
                Route {
                    life: Life::Opening(dialled),
                    ..
                },
            )) => {
                if dialled.len() < SPELLINGS && !dialled.contains(&address) {
                    dialled.push(address);
                }
            }
            Some((id, _)) => self.introduce(id, vec![address]),
            None => {
                let wanted = address.lane.clone();
                let route = self.expect_route(lane, partner, vec![address]);
                self.net.tell(
                    connection,
                    &Letter::Open {
                        from: card.address.lane,
                        end: self.end(lane, route),
                        lane: wanted,
                    },
                );
            }
        }
    }

    pub(super) fn tell_gda(&self, connection: ConnectionId, letter: GdaLetter) {
        self.net.tell(connection, &Letter::Gda(letter));
    }

    /// This engine's end `id` of a route, if that route runs over `connection`.
    pub(super) fn route_on(&self, connection: ConnectionId, id: RouteId) -> Option<&Route> {
        self.routes
            .all
            .get(&id)
            .filter(|route| route.is_on(connection))
    }

    pub(super) fn read_letter(&mut self, connection: ConnectionId, message: &net::Letter) {
        match message.parse() {
            Ok(letter) => self.take_letter(connection, letter),
            Err(cause) => tracing::debug!("another engine sent an unknown letter: {cause}"),
        }
    }

    fn take_letter(&mut self, connection: ConnectionId, letter: Letter) {
        match letter {
            Letter::Open {
                from,
                end: theirs,
                lane,
            } => {
                let lane = self.find_lane(&lane).filter(|_| from.check().is_ok());
                let Some(lane) =
                    lane.filter(|&lane| self.end(lane, theirs.route).may_reach(theirs))
                else {
                    return self.net.tell(
                        connection,
                        &Letter::Absent {
                            to: theirs.route,
                            is_kept_apart: lane.is_some(),
                        },
                    );
                };
                let partner = Partner::Remote(connection, from);
                // When both dial at once, each engine's letter answers the other's. An open route
                // to an earlier lane of that name stays until its last packets have come.
                let ours = match self.routes.between(lane, &partner) {
                    Some((
                        ours,
                        Route {
                            life: Life::Opening(_),
                            ..
                        },
                    )) => ours,
                    _ => self.expect_route(lane, partner, Vec::new()),
                };
                self.connect_remote(connection, ours, theirs);
                self.net.tell(
                    connection,
                    &Letter::Opened {
                        end: self.end(lane, ours),
                        to: theirs.route,
                    },
                );
            }
            Letter::Opened {
                end: theirs,
                to: ours,
            } => match self.route_on(connection, ours) {
                Some(Route {
                    life: Life::Opening(_),
                    ..
                }) => self.connect_remote(connection, ours, theirs),
                Some(route) if leads_to(route, theirs.route) => {}
                _ => self
                    .net
                    .tell(connection, &Letter::Close { to: theirs.route }),
            },
            Letter::Absent { to, is_kept_apart } => {
                if let Some(Route {
                    lane,
                    life: Life::Opening(dialled),
                    ..
                }) = self.route_on(connection, to)
                {
                    for address in dialled {
                        let place = format!("at {}", address.host.as_deref().unwrap_or_default());
                        let reason = if is_kept_apart {
                            kept_apart(address)
                        } else {
                            nobody(&address.lane, &place)
                        };
                        self.report_absence(*lane, address.clone(), reason, !is_kept_apart);
                    }
                    self.close_route(to, String::new());
                }
            }
            Letter::Gda(letter) => self.take_gda_letter(connection, letter),
            Letter::Close { to } => {
                if self.route_on(connection, to).is_some() {
                    self.close_route(to, "has detached".into());
                }
            }
        }
    }

    fn connect_remote(&mut self, connection: ConnectionId, ours: RouteId, theirs: End) {
        let (
            Some(remote),
            Some(Route {
                lane,
                core,
                partner: Partner::Remote(_, name),
                ..
            }),
        ) = (
            self.hosts.connections.get(&connection),
            self.routes.all.get(&ours),
        )
        else {
            return;
        };
        let hosts = self.hosts.spellings(remote, SPELLINGS);
        let peer = Introduction {
            locator: None,
            id: theirs.id,
            addresses: hosts.map(|host| name.at(Some(&host))).collect(),
            transport: remote.transport.to_string(),
            is_trusted: self.clients[&lane.client].user.is_same(theirs.user),
        };
        self.connect_route(
            ours,
            Far::Remote {
                to: theirs.route,
                path: remote.paths[*core],
            },
            peer,
        );
    }
}
