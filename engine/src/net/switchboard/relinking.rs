//! Gives an open connection's paths new links: when one fails, and when better ones are back.
//!
//! The engine with the lower id leads, by starting rounds of set-up; the other tells it what has
//! failed. A round replaces the links of all paths, and the cores resume their work on those by
//! themselves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use corelane_config::{Transport, format_duration};
use corelane_drivers::protocol::{NewPath, PathCounters, PathEnd, PathId};
use serde::{Deserialize, Serialize};

use super::Switchboard;
use super::connected::Stage;
use crate::net::channel::{Kind, Letter};
use crate::net::error::{Failure, one_line};
use crate::net::setup::{self, Built, Feed, Meeting, Rank, Round};
use crate::net::{ConnectionId, Event};

/// The least time between the starts of two repairs.
const REPAIR_GAP: Duration = Duration::from_millis(50);
/// Links that are worse than earlier ones are challenged after the first of these pauses, which
/// then doubles up to the second.
const CHALLENGE_GAPS: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(10)];

/// Why a round is run.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Aim {
    /// To replace links that failed, for this reason.
    Repair(String),
    /// To find links above this rank.
    Beat(Rank),
}

/// The latest round whose links are known to have failed.
struct Breakage {
    round: u32,
    cause: String,
    /// When the connection was first without working links.
    since: Instant,
}

/// An open connection's paths, and the state of their links.
pub(super) struct Links {
    pub leads: bool,
    /// Each with its core.
    paths: Vec<(usize, PathId, Arc<PathCounters>)>,
    transport: Transport,
    rank: Rank,
    best_rank: Rank,
    /// The round that made the present links.
    installed: u32,
    /// The latest round.
    round: u32,
    running: Option<(Feed, Aim)>,
    breakage: Option<Breakage>,
    next_repair: Instant,
    next_challenge: Instant,
    challenge_gap: Duration,
}

impl Links {
    pub fn new(
        paths: Vec<(usize, PathId, Arc<PathCounters>)>,
        transport: Transport,
        rank: Rank,
        leads: bool,
    ) -> Self {
        Self {
            leads,
            paths,
            transport,
            rank,
            best_rank: rank,
            installed: 0,
            round: 0,
            running: None,
            breakage: None,
            next_repair: Instant::now(),
            next_challenge: Instant::now(),
            challenge_gap: CHALLENGE_GAPS[0],
        }
    }

    pub fn paths(&self) -> Vec<(usize, PathId)> {
        self.paths.iter().map(|&(core, id, _)| (core, id)).collect()
    }

    /// The round that the leader should start next, and when.
    fn plan(&self) -> Option<(Instant, Aim)> {
        match (&self.breakage, &self.running) {
            _ if !self.leads => None,
            (Some(breakage), Some((_, Aim::Repair(_)))) if breakage.round < self.round => None,
            (Some(breakage), _) => Some((self.next_repair, Aim::Repair(breakage.cause.clone()))),
            (None, None) if self.rank < self.best_rank => {
                Some((self.next_challenge, Aim::Beat(self.rank)))
            }
            (None, _) => None,
        }
    }
}

impl Switchboard {
    fn links(&mut self, id: ConnectionId) -> Option<&mut Links> {
        match &mut self.connections.get_mut(&id)?.stage {
            Stage::Open(links) => Some(links),
            _ => None,
        }
    }

    /// The way to the thread of `round`, unless that round is over.
    pub(super) fn feed(&self, round: Round) -> Option<&Feed> {
        match &self.connections.get(&round.connection)?.stage {
            Stage::SettingUp(feed, _) => Some(feed),
            Stage::Open(links) if links.round == round.number => {
                links.running.as_ref().map(|(feed, _)| feed)
            }
            _ => None,
        }
    }

    pub(super) fn start_round(
        &mut self,
        round: Round,
        to_beat: Option<Rank>,
    ) -> Result<Feed, Failure> {
        let connection = &self.connections[&round.connection];
        let meeting = Meeting {
            round,
            to_beat,
            name: connection.name(),
            leads: self.credentials.hello.engine < connection.theirs.engine,
            dialled: connection.dialled.then_some(connection.at),
            keyed: self.credentials.keyed(),
        };
        self.door.revoke_tickets(round.connection);
        let (feed, thread) = setup::start(Arc::clone(&self.workshop), meeting, &self.mailbox)?;
        self.set_ups.push(thread);
        Ok(feed)
    }

    /// Takes the outcome of a round.
    pub(super) fn conclude(&mut self, round: Round, outcome: Result<Option<Built>, Failure>) {
        self.set_ups.retain(|thread| !thread.is_finished());
        if self.feed(round).is_none() {
            return;
        }
        let id = round.connection;
        let aim = self.links(id).and_then(|links| links.running.take());
        match (aim, outcome) {
            (None, Ok(Some(built))) => self.open(id, built),
            (None, Err(failure)) => self.give_up(id, failure),
            (Some((_, aim)), Ok(Some(built))) => self.install(round, &aim, built),
            // The other end may have installed its half.
            (Some(_), Err(failure)) => self.note_broken(round, failure.reason),
            (_, Ok(None)) => {}
        }
        if let Some(links) = self.links(id) {
            links.next_challenge = Instant::now() + links.challenge_gap;
        }
        self.follow_plan(id, Instant::now());
    }

    pub(super) fn unlinked(&mut self, round: Round, why: PathEnd) {
        // A goodbye that is waiting to be read knows the cause better.
        self.read(round.connection);
        match why {
            PathEnd::Replaced => {}
            PathEnd::Interrupted(error) => self.note_broken(round, error.to_string()),
            PathEnd::Closed | PathEnd::Broke(_) => {
                self.give_up(round.connection, Failure::passing(why))
            }
        }
    }

    /// After the control socket had to be replaced, other sockets are likely to be as dead.
    pub(super) fn doubt_sockets(&mut self, id: ConnectionId) {
        if let Some(links) = self.links(id).filter(|links| links.leads)
            && (links.transport == Transport::Tcp || links.running.is_some())
        {
            let round = Round {
                connection: id,
                number: links.round,
            };
            self.note_broken(round, "the control connection was interrupted".into());
        }
    }

    /// Notes that the links of `round` have failed, or could not be made.
    pub(super) fn note_broken(&mut self, round: Round, cause: String) {
        let (id, now) = (round.connection, Instant::now());
        let limit = self.credentials.hello.peer_timeout;
        let Some(links) = self.links(id) else {
            return;
        };
        let known = links.breakage.as_ref();
        if round.number < links.installed || known.is_some_and(|known| known.round >= round.number)
        {
            return;
        }
        let since = known.map_or(now, |known| known.since);
        if now - since >= limit {
            let limit = format_duration(limit);
            let reason = format!("no working link for {limit} (network.peer_timeout): {cause}");
            return self.give_up(id, Failure::passing(reason));
        }
        let report = Letter::new(&(round.number, &cause));
        links.breakage = Some(Breakage {
            round: round.number,
            cause,
            since,
        });
        if links.leads {
            self.follow_plan(id, now);
        } else {
            self.send(id, Kind::Broken, &report);
        }
    }

    pub(super) fn sweep_links(&mut self, now: Instant) {
        for id in self.connections.keys().copied().collect::<Vec<_>>() {
            self.follow_plan(id, now);
        }
    }

    fn follow_plan(&mut self, id: ConnectionId, now: Instant) {
        let planned = |links: &mut Links| Some((links.round + 1, links.plan()?));
        if let Some((number, (due, aim))) = self.links(id).and_then(planned)
            && self.alarm.passed(due, now)
        {
            self.send(id, Kind::Relink, &Letter::new(&(number, &aim)));
            self.relink(id, (number, aim));
        }
    }

    /// Starts a later round, in place of any that is running.
    pub(super) fn relink(&mut self, id: ConnectionId, (number, aim): (u32, Aim)) {
        let Some(links) = self.links(id) else {
            return;
        };
        let previous = Round {
            connection: id,
            number: std::mem::replace(&mut links.round, number),
        };
        let was_cut_short = links.running.take().is_some();
        let to_beat = match aim {
            Aim::Repair(_) => {
                links.next_repair = Instant::now() + REPAIR_GAP;
                None
            }
            Aim::Beat(rank) => {
                links.challenge_gap = CHALLENGE_GAPS[1].min(2 * links.challenge_gap);
                Some(rank)
            }
        };
        let round = Round { number, ..previous };
        match (self.start_round(round, to_beat), self.links(id)) {
            (Ok(feed), Some(links)) => links.running = Some((feed, aim)),
            (Err(failure), _) => self.note_broken(round, failure.reason),
            (Ok(_), None) => {}
        }
        // The leader is using links whose half at this end will never be installed.
        if was_cut_short && to_beat.is_some() {
            self.note_broken(previous, "set-up was overtaken".into());
        }
    }

    fn install(&mut self, round: Round, aim: &Aim, built: Built) {
        let id = round.connection;
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        let name = connection.name();
        let Stage::Open(links) = &mut connection.stage else {
            return;
        };
        for ((core, path, counters), (_, (wires, rails))) in links.paths.iter().zip(built.paths) {
            let on_end = self.mailbox.on_end(round);
            let new =
                NewPath::resuming(*path, counters.clone(), round.number, wires, rails, on_end);
            (self.outlets.install)(*core, new);
        }
        (links.installed, links.transport) = (round.number, built.transport);
        (links.rank, links.best_rank) = (built.rank, links.best_rank.max(built.rank));
        links.challenge_gap = CHALLENGE_GAPS[0];
        links
            .breakage
            .take_if(|breakage| breakage.round < round.number);

        let transport = built.transport;
        let rails: String = built.rails.iter().map(|rail| format!(", {rail}")).collect();
        match aim {
            Aim::Repair(cause) => {
                let cause = one_line(cause);
                tracing::warn!(
                    "a link to {name} failed ({cause}); carrying on over {transport}{rails}"
                );
            }
            Aim::Beat(_) => tracing::info!("a link to {name} is back; now over {transport}{rails}"),
        }
        let mut pages = self.ledger.pages();
        pages.counters.relinks += 1;
        if let Some((report, _)) = pages.open.get_mut(&id) {
            (report.transport, report.rails) = (transport, built.rails);
            report.encrypted = built.encrypted;
        }
        drop(pages);
        self.report(Event::Moved {
            connection: id,
            transport,
        });
    }
}
