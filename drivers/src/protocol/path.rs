//! Joins a session to its wires, and decides which wires are worth reading in a turn.
//!
//! A wire is *hot* for some turns after it was last used, and is then read directly, which saves a
//! ping-pong the call to epoll. A cold wire waits for a wake-up.

#![forbid(unsafe_code)]

use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::chores::ChoreQueue;
use super::inbox::Inbox;
use super::outbox::Sent;
use super::pinning::Port;
use super::rails::Rails;
use super::session::{Landing, Reception, Session};
use super::setup::{NewPath, OnEnd, PathEnd, RailPlan};
use super::{LinkError, Wire};
use crate::transport::{Failure, Host};

const SMALL: usize = 0;
const BULK: usize = 1;

/// For how many turns each wire stays hot.
const HOT_TURNS: [u32; 2] = [1024, 32];

/// What the paths of one core share during a turn.
pub(super) struct Turn<'a> {
    pub host: &'a mut dyn Host,
    pub scratch: &'a mut [u8],
    /// Whether so many paths are busy that one call to epoll beats a system call for each.
    pub is_crowded: bool,
    /// The bytes moved through wires.
    pub bytes: usize,
    pub worked: bool,
}

struct Channel {
    wire: Box<dyn Wire>,
    polls_memory: bool,
    inbox: Inbox<Landing>,
    /// For how many more turns the wire is read.
    heat: u32,
    /// Whether the wire has refused bytes, and given no sign of room since.
    is_blocked: bool,
}

impl Channel {
    fn new(wire: Box<dyn Wire>) -> Self {
        Self {
            polls_memory: wire.polls_memory(),
            wire,
            inbox: Inbox::new(),
            heat: 1,
            is_blocked: false,
        }
    }

    fn warm(&mut self, turns: u32, turn: &Turn<'_>) {
        if self.polls_memory || !turn.is_crowded {
            self.heat = self.heat.max(turns);
        }
    }
}

pub(super) struct Path {
    // Declared first: nothing may be left that could use the session's memory when it is dropped.
    channels: [Channel; 2],
    pub session: Session,
    on_end: OnEnd,
}

impl Path {
    pub fn new(path: NewPath, chores: &ChoreQueue) -> Self {
        let split = |plan: RailPlan| {
            (
                plan.rail,
                Port {
                    nic: plan.nic,
                    location: plan.location,
                },
            )
        };
        let (rails, ports): (Vec<_>, Vec<_>) = path.rails.into_iter().map(split).unzip();
        let rails = Rails::new(rails, path.counters.clone());
        Self {
            channels: [path.wires.small, path.wires.bulk].map(Channel::new),
            session: Session::new(rails, ports.into(), path.counters, chores.clone()),
            on_end: path.on_end,
        }
    }

    /// The descriptors of the two wires, then those of the rails.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let rails = &self.session.rails;
        let wires = self
            .channels
            .iter()
            .map(|channel| channel.wire.descriptor());
        wires.chain(rails.all().iter().map(|rail| rails.rail(rail).descriptor()))
    }

    pub fn polls_memory(&self) -> bool {
        self.channels.iter().all(|channel| channel.polls_memory)
    }

    /// Whether a wake-up has to be asked for, as from a completion queue.
    pub fn needs_arming(&self) -> bool {
        self.channels.iter().any(|channel| channel.polls_memory) || !self.session.rails.is_empty()
    }

    /// Notes a wake-up from the descriptor at `index`. A socket that has `hung_up` gives no other,
    /// so it is read until it fails.
    pub fn wake(&mut self, index: usize, hung_up: bool) {
        if let Some(channel) = self.channels.get_mut(index) {
            channel.heat = channel.heat.max(if hung_up { u32::MAX } else { 1 });
            channel.is_blocked = false;
        }
    }

    /// Has the next turn read each wire that costs no system call to read.
    pub fn glance(&mut self) {
        for channel in self
            .channels
            .iter_mut()
            .filter(|channel| channel.polls_memory)
        {
            channel.heat = channel.heat.max(1);
        }
    }

    /// Asks for wake-ups. A turn has to follow before the core sleeps.
    pub fn arm(&mut self) -> Result<(), LinkError> {
        self.glance();
        self.channels
            .iter_mut()
            .try_for_each(|channel| channel.wire.arm())?;
        self.session.rails.arm()
    }

    /// Whether the next turn may have something to do without a wake-up.
    pub fn is_active(&self) -> bool {
        let [small, bulk] = &self.channels;
        small.heat > 0
            || bulk.heat > 0
            || self.session.has_work()
            || !small.is_blocked && self.session.has_small_output()
            || !bulk.is_blocked && self.session.has_bulk_output()
    }

    pub fn receive(&mut self, turn: &mut Turn<'_>) -> Result<(), LinkError> {
        let session = &mut self.session;
        for (index, channel) in self
            .channels
            .iter_mut()
            .enumerate()
            .filter(|(_, channel)| channel.heat > 0)
        {
            let mut reader = Reception {
                session,
                host: turn.host,
                is_bulk: index == BULK,
            };
            let received = channel
                .inbox
                .receive(&mut *channel.wire, turn.scratch, &mut reader)?;
            channel.heat = (channel.heat - 1).max(received.unfinished.into());
            channel.is_blocked &= !channel.polls_memory;
            if received.bytes > 0 {
                channel.warm(HOT_TURNS[index], turn);
                session.counters.wire_bytes_received.add(received.bytes);
                turn.bytes += received.bytes;
                turn.worked = true;
            }
        }
        if session.rails.need_polling() {
            turn.worked |= session.poll_rails()?;
            let mut reader = Reception {
                session,
                host: turn.host,
                is_bulk: false,
            };
            turn.worked |= self.channels[SMALL].inbox.retry(&mut reader)?;
        }
        turn.worked |= session.report(turn.host);
        Ok(())
    }

    pub fn transmit(&mut self, turn: &mut Turn<'_>) -> Result<(), LinkError> {
        turn.worked |= self.session.post()?;
        if !self.channels[SMALL].is_blocked && self.session.has_small_output() {
            let sent = self
                .session
                .transmit_small(&mut *self.channels[SMALL].wire)?;
            self.note(SMALL, sent, turn);
        }
        if !self.channels[BULK].is_blocked && self.session.has_bulk_output() {
            let sent = self.session.transmit_bulk(&mut *self.channels[BULK].wire)?;
            self.note(BULK, sent, turn);
        }
        turn.worked |= self.session.report(turn.host);
        Ok(())
    }

    fn note(&mut self, index: usize, sent: Sent, turn: &mut Turn<'_>) {
        let channel = &mut self.channels[index];
        channel.is_blocked = sent.blocked;
        // A wire that polls memory learns of room, and frees what it sent, only when it is read.
        if channel.polls_memory && sent.bytes > 0 {
            channel.warm(HOT_TURNS[index], turn);
        }
        if sent.bytes > 0 {
            // Whatever was sent, its answer comes on the small wire.
            self.channels[SMALL].warm(HOT_TURNS[SMALL], turn);
            self.session.counters.transmissions.add(1);
            self.session.counters.wire_bytes_sent.add(sent.bytes);
            turn.bytes += sent.bytes;
            turn.worked = true;
        }
    }

    pub fn trim(&mut self) {
        self.channels
            .iter_mut()
            .for_each(|channel| channel.inbox.trim());
        self.session.trim();
    }

    /// Has the wires and rails destroyed off the core.
    pub fn end(mut self, end: PathEnd, failure: Failure, chores: &ChoreQueue) -> EndingPath {
        let rails = mem::take(&mut self.session.rails);
        let wires = self.channels.map(|channel| channel.wire);
        let is_safe = Arc::new(AtomicBool::new(rails.is_empty()));
        let (flag, on_end) = (is_safe.clone(), self.on_end);
        chores.push(move |_| {
            drop((rails, wires));
            flag.store(true, Release);
            on_end(end);
        });
        EndingPath {
            session: self.session,
            failure,
            is_safe,
        }
    }
}

/// A path whose transfers cannot fail yet, because something may still touch their memory.
pub(super) struct EndingPath {
    session: Session,
    failure: Failure,
    /// Whether the rails are gone.
    is_safe: Arc<AtomicBool>,
}

impl EndingPath {
    /// Fails the transfers that can be, and returns whether that was all.
    pub fn wind_up(&mut self) -> bool {
        self.is_safe.load(Acquire) && self.session.wind_up(self.failure)
    }

    pub fn report(&mut self, host: &mut dyn Host) -> bool {
        self.session.report(host)
    }

    /// Keeps the transfers' memory until the rails are gone, and completes nothing.
    pub fn abandon(self, chores: &ChoreQueue) {
        chores.push(move |_| drop(self));
    }
}
