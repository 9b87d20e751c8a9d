//! Reading submission rings. A client may write anything there at any time, so each descriptor is
//! copied out once and the copy is checked.

#![forbid(unsafe_code)]

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use corelane::abi::piece::MAX_PIECES;
use corelane::abi::record::{self, AtomicRequest, CopyHead, MAX_EAGER, Pull, WINDOW};
use corelane::abi::ring::{Label, Record, units_for};
use corelane::{View, ViewMut};
use corelane_drivers::protocol::Network;
use corelane_drivers::transport::{
    Atomic, CopyWork, Direction, Fault, Flow, Notice, Piece, RegionId, RouteId, Token, Transfer,
    Work,
};
use zerocopy::IntoBytes;

use super::lane::{Ending, Flight};
use super::latency::SAMPLING;
use super::pool::Pool;
use super::switch::{Switch, token_for};
use super::{Core, Far, Traffic};

/// The ring units that one lane gets in a turn, so that none keeps the others waiting.
const BURST: u64 = 1024;
/// What a record of one-sided work counts as, in ring units.
const WORK: u64 = 32;
/// Cold lanes glanced at in a turn that copies, and so is long anyway.
const GLANCES_A_SLICE: usize = 32;
/// Among many cold lanes, one is glanced at in so many other turns.
const TURNS_A_GLANCE: u32 = 32;

/// What a lane did that no correct library does.
type Violation = &'static str;
const OVERRUN: Violation = "sent more than its peer has room for";

impl Core {
    #[inline]
    pub(super) fn take_submissions(&mut self) -> bool {
        self.turns = self.turns.wrapping_add(1);
        self.submissions
            .begin_turn(match self.switch.copying.is_empty() {
                true => usize::from(
                    !self.submissions.is_crowded() || self.turns.is_multiple_of(TURNS_A_GLANCE),
                ),
                false => GLANCES_A_SLICE,
            });
        let (mut worked, mut position) = (false, 0);
        while let Some(&index) = self.submissions.hot().get(position) {
            position += 1;
            if self.submissions.is_ready(index) {
                worked = true;
                if let Err(what) = self.take_from(index, BURST) {
                    self.expel(index, what);
                }
            }
        }
        worked
    }

    /// Takes what a closing lane has left in its ring, as far as that makes sense.
    pub(super) fn take_last_submissions(&mut self, index: usize) {
        let _ = self
            .take_from(index, WORK * WINDOW)
            .and_then(|()| self.take_from(index, WORK * WINDOW));
    }

    fn take_from(&mut self, index: usize, budget: u64) -> Result<(), Violation> {
        let Some(inlet) = self.submissions.get(index) else {
            return Ok(());
        };
        let (mut spent, mut packets, mut bytes) = (0, 0, 0);
        while spent < budget
            && let Some(Record { label, payload }) = inlet
                .ring()
                .peek()
                .map_err(|_| "wrote a record of an impossible length")?
        {
            spent += units_for(payload.len());
            match label.kind {
                record::MESSAGE..=record::RUN => {
                    packets += 1;
                    bytes += payload.len() as u64;
                    self.switch
                        .send_packet(&mut self.network, index, label, payload)?;
                }
                record::NOP => self.switch.report(index, label.word, Ok(0)),
                _ => {
                    spent += WORK;
                    self.switch
                        .take_work(&mut self.network, index, label, payload)?;
                }
            }
            inlet.ring().advance();
        }
        inlet.release();
        self.switch.count(index, |traffic| {
            traffic.packets.add(packets);
            traffic.bytes.add(bytes);
        });
        Ok(())
    }
}

impl Switch {
    #[inline(always)]
    fn count(&mut self, index: usize, add: impl Fn(&Traffic)) {
        add(&self.lane(index).traffic);
        add(&self.shared.cores[self.index].counters.traffic);
    }

    #[inline(always)]
    fn send_packet(
        &mut self,
        network: &mut Network,
        index: usize,
        label: Label,
        payload: View<'_>,
    ) -> Result<(), Violation> {
        // A route that has closed takes packets until its lane hears of it.
        let Some(route) = self
            .routes
            .get_mut(&RouteId(label.route))
            .filter(|route| route.lane == index)
        else {
            return Ok(());
        };
        let (id, far) = (RouteId(label.route), route.far);
        let has_room = if label.kind == record::CREDIT {
            let is_allowed = route.credits_allowed > 0;
            route.credits_allowed -= u64::from(is_allowed);
            self.grant_window(id);
            is_allowed
        } else {
            route.window.charge(payload.len()) || self.press_window(id)
        };
        if payload.len() > MAX_EAGER || !has_room {
            return Err(OVERRUN);
        }
        if matches!(
            label.kind,
            record::OFFER | record::ASK | record::TAKEN | record::PUT_BACK | record::DECLINE
        ) {
            self.note_packet(id, label.kind, label.word);
        }
        self.forward(network, far, label.kind, label.word, payload);
        Ok(())
    }

    fn take_work(
        &mut self,
        network: &mut Network,
        index: usize,
        label: Label,
        payload: View<'_>,
    ) -> Result<(), Violation> {
        const SHORT: Violation = "wrote a descriptor that is too short";
        let (route, word) = (RouteId(label.route), label.word);
        let mut ending = Ending::Plain;
        let work = match label.kind {
            record::NARROW => {
                if self.far_end(index, route).is_some() {
                    self.return_window(route, word);
                }
                return Ok(());
            }
            record::PULL => {
                let Pull {
                    offer,
                    local,
                    offset,
                } = payload.load().ok_or(SHORT)?;
                ending = Ending::Pull(offer.get());
                if !self.lane(index).pieces.is_empty() || self.lane(index).notice.is_some() {
                    return Err("asked for a message in the middle of a page list");
                }
                match self.find_offer(route, offer.get(), offset.get()) {
                    Some((remote, piece)) => {
                        self.gather_pieces(index, 0, piece.as_bytes().into())?;
                        let head = CopyHead {
                            local,
                            remote: remote.0.into(),
                        };
                        self.copy_work(index, route, Direction::Read, head)?
                    }
                    None => Err(Fault::BadKey),
                }
            }
            record::PIECES => return self.gather_pieces(index, word, payload),
            record::NOTICE => return self.gather_notice(index, word, payload),
            record::CANCEL => {
                match self.far_end(index, route) {
                    Some(_) => self.withdraw_offer(route, word),
                    None => self.cancel(network, index, word),
                }
                return Ok(());
            }
            record::CLOSE => {
                if self.far_end(index, route).is_some() {
                    self.hang_up(network, route, "has cut this client off");
                }
                return Ok(());
            }
            record::READ | record::WRITE => {
                let head = payload.load::<CopyHead>().ok_or(SHORT)?;
                let pieces =
                    payload.get(size_of::<CopyHead>(), payload.len() - size_of::<CopyHead>());
                self.gather_pieces(index, 0, pieces.ok_or(SHORT)?)?;
                let direction = if label.kind == record::READ {
                    Direction::Read
                } else {
                    Direction::Write
                };
                self.copy_work(index, route, direction, head)?
            }
            record::FETCH_ADD | record::COMPARE_SWAP => {
                let AtomicRequest {
                    remote,
                    offset,
                    operands: [first, new],
                } = payload.load().ok_or(SHORT)?;
                let atomic = match label.kind {
                    record::FETCH_ADD => Atomic::FetchAdd(first.get()),
                    _ => Atomic::CompareSwap {
                        expected: first.get(),
                        new: new.get(),
                    },
                };
                Ok(Work::Atomic {
                    remote: RegionId(remote.get()),
                    offset: offset.get(),
                    atomic,
                })
            }
            record::FLUSH => {
                ending = Ending::Flush;
                Ok(Work::Flush)
            }
            _ => return Err("wrote a record of an unknown kind"),
        };
        match (work, self.far_end(index, route)) {
            (Ok(work), Some(far)) => {
                self.check_room(index, word)?;
                self.launch(network, index, word, route, far, work, ending);
            }
            (Err(fault), Some(_)) => self.report(index, word, Err(fault.not_started())),
            (_, None) => self.report(index, word, Err(Fault::PeerLost.not_started())),
        }
        Ok(())
    }

    fn far_end(&self, index: usize, route: RouteId) -> Option<Far> {
        self.routes
            .get(&route)
            .filter(|route| route.lane == index)
            .map(|route| route.far)
    }

    /// Room for the `announced` pieces is taken at once, so that a long list is not moved as it grows.
    fn gather_pieces(
        &mut self,
        index: usize,
        announced: u64,
        payload: View<'_>,
    ) -> Result<(), Violation> {
        let count = payload.len() / size_of::<Piece>();
        if self.lane(index).pieces.capacity() == 0 {
            self.lane(index).pieces = self.spare_pieces.take();
        }
        let lane = self.lane(index);
        let gathered = lane.pieces.len();
        if count * size_of::<Piece>() != payload.len()
            || lane.pieces_in_flight + gathered + count > MAX_PIECES
        {
            return Err("wrote a page list that is malformed or too long");
        }
        if gathered == 0 {
            lane.pieces
                .reserve_exact(announced.min(MAX_PIECES as u64) as usize);
        }
        lane.pieces.resize(gathered + count, Piece::default());
        ViewMut::from(lane.pieces[gathered..].as_mut_bytes()).write(0, payload);
        Ok(())
    }

    fn gather_notice(&mut self, index: usize, word: u64, data: View<'_>) -> Result<(), Violation> {
        let mut payload = self.spare_bytes.take();
        data.append_to(&mut payload);
        let earlier = self.lane(index).notice.replace(Notice {
            kind: record::MESSAGE,
            word,
            payload,
        });
        if earlier.is_some() || data.len() > MAX_EAGER {
            return Err("wrote a notification that is too long, or has no transfer");
        }
        Ok(())
    }

    /// Makes a read or a write of what the lane has gathered, checked against its own region.
    fn copy_work(
        &mut self,
        index: usize,
        route: RouteId,
        direction: Direction,
        head: CopyHead,
    ) -> Result<Result<Work, Fault>, Violation> {
        let lane = self.lane(index);
        // Room that was announced and not used counts against no limit.
        lane.pieces.shrink_to(
            lane.pieces
                .len()
                .max(Pool::<Piece>::MOST_BYTES / size_of::<Piece>()),
        );
        let (client, pieces, notice) = (
            lane.key.client,
            mem::take(&mut lane.pieces),
            lane.notice.take(),
        );
        let local =
            match self
                .regions
                .of_client(&self.shared.directory, client, RegionId(head.local.get()))
            {
                Ok((local, _))
                    if pieces
                        .iter()
                        .all(|piece| piece.fits(local.memory.size(), u64::MAX)) =>
                {
                    Arc::clone(local)
                }
                Ok(_) => return Ok(Err(Fault::OutOfBounds)),
                Err(fault) => return Ok(Err(fault)),
            };
        if let Some(notice) = &notice
            && let Some(open) = self
                .routes
                .get_mut(&route)
                .filter(|route| route.lane == index)
            && !(open.window.charge(notice.payload.len()) || self.press_window(route))
        {
            return Err(OVERRUN);
        }
        Ok(Ok(Work::Copy(CopyWork {
            direction,
            local,
            remote: RegionId(head.remote.get()),
            pieces,
            notice,
        })))
    }

    fn check_room(&mut self, index: usize, word: u64) -> Result<(), Violation> {
        if self.lane(index).in_flight >= self.shared.in_flight {
            return Err("has more work in flight than limits.in_flight allows");
        }
        if self.lane(index).flight(word).is_some() {
            return Err("gave two operations one token");
        }
        Ok(())
    }

    /// Starts checked work, at a place among the lane's flights that is free.
    #[inline]
    #[expect(clippy::too_many_arguments)]
    pub fn launch(
        &mut self,
        network: &mut Network,
        index: usize,
        word: u64,
        route: RouteId,
        far: Far,
        work: Work,
        ending: Ending,
    ) {
        let bytes = match &work {
            Work::Copy(copy) => copy
                .pieces
                .iter()
                .map(|piece| piece.len)
                .fold(0, u64::wrapping_add),
            _ => 0,
        };
        self.count(index, |traffic| {
            traffic.transfers.add(1);
            traffic.bytes.add(bytes);
        });
        let began = self.tokens_used.is_multiple_of(SAMPLING).then(Instant::now);
        self.tokens_used += 1;
        let token = Token(token_for(self.tokens_used, index, word));
        let (to, path) = match far {
            Far::Local { to, .. } => (to, None),
            Far::Remote { to, path } => (to, Some(path)),
        };
        let lane = self.lane(index);
        *lane.flight(word) = Some(Flight {
            word,
            token,
            route,
            path,
            began,
            ending,
            parts: 1 + u8::from(ending == Ending::Flush),
            failure: None,
            is_cancelled: false,
            has_notified: false,
        });
        lane.in_flight += 1;
        if let Work::Copy(copy) = &work {
            lane.pieces_in_flight += copy.pieces.len();
        }
        let transfer = Transfer {
            token,
            flow: Flow(index as u32),
            weight: lane.weight,
            to,
            work,
        };
        if let Ending::Pull(offer) = ending {
            self.begin_pull(route, offer, word);
        }
        match far {
            Far::Local { client, .. } => self.start_local(index, client, transfer),
            Far::Remote { path, .. } => network.start(path, transfer),
        }
        if ending == Ending::Flush {
            // Its extra part kept it in flight until now.
            self.ask_receipt(route, word);
            self.end_part(index, word, Ok(0));
        }
    }

    pub fn cancel(&mut self, network: &mut Network, index: usize, word: u64) {
        let flight = self
            .lane(index)
            .flight(word)
            .filter(|flight| flight.word == word);
        let Some(Flight {
            token, path, route, ..
        }) = flight
        else {
            return;
        };
        match path {
            Some(path) => network.cancel(path, token),
            None => self.stop_jobs(index, Fault::Cancelled, |job| job.transfer.token == token),
        }
        // A transfer that ends well all the same must not start to wait for a paused receiver.
        if let Some(flight) = self.lane(index).flight(word) {
            flight.is_cancelled = true;
        }
        self.forgo_receipt(route, word);
    }
}
