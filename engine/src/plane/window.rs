//! A route's window: how much its lane may have on the way, and how that grows between hosts.
//!
//! A sender's core that sees the window nearly used asks for more. The receiver's core grants it
//! once its lane keeps up, so a window grows for distance and not for a slow receiver. Both draw on
//! their engine's [`Budget`], and the sending lane gives the growth back when it falls idle.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use corelane::abi::record::{self, Credit, WIDEST_WINDOW, WINDOW};
use corelane::abi::ring::{UNIT, units_for};
use corelane_drivers::transport::RouteId;

use super::Far;
use super::signals::Signal;
use super::switch::Switch;

/// The ring units by which all of an engine's windows together may still grow.
pub(crate) struct Budget(AtomicU64);

impl Default for Budget {
    fn default() -> Self {
        Self(((256 << 20) / UNIT as u64).into())
    }
}

/// A part of the budget, which goes back when it is dropped.
pub(super) struct Share {
    budget: Arc<Budget>,
    units: u64,
}

impl Share {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self {
            budget: Arc::clone(budget),
            units: 0,
        }
    }

    pub fn units(&self) -> u64 {
        self.units
    }

    /// Takes up to `wanted` more, and says how much that was.
    fn grow(&mut self, wanted: u64) -> u64 {
        let take = |free: u64| (free.cast_signed() > 0).then(|| free.saturating_sub(wanted));
        let taken = self
            .budget
            .0
            .fetch_update(Relaxed, Relaxed, take)
            .unwrap_or(0)
            .min(wanted);
        self.units += taken;
        taken
    }

    /// Takes back what an earlier engine had promised, even if that overdraws the budget.
    pub fn reclaim(&mut self, units: u64) {
        self.budget.0.fetch_sub(units, Relaxed);
        self.units += units;
    }

    #[inline]
    pub fn shrink_to(&mut self, units: u64) {
        if units < self.units {
            self.budget.0.fetch_add(self.units - units, Relaxed);
            self.units = units;
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// All in ring units.
pub(super) struct Window {
    /// What the lane has sent, and how much of that the other lane has consumed.
    sent: u64,
    consumed: u64,
    /// With more than this on the way, [`Switch::press_window`] must be called.
    threshold: u64,
    /// The growth that the other end has granted.
    growth: u64,
    /// That, and what is being asked for.
    share: Share,
    /// The growth that this end has granted, and what more the other end asks for.
    pub granted: u64,
    wanted: u64,
}

pub(super) type SavedWindow = [u64; 6];

impl Window {
    pub fn save(&self) -> SavedWindow {
        [
            self.sent,
            self.consumed,
            self.growth,
            self.share.units,
            self.granted,
            self.wanted,
        ]
    }

    pub fn restore(saved: SavedWindow, budget: &Arc<Budget>) -> Self {
        let [sent, consumed, growth, units, granted, wanted] = saved;
        let mut share = Share::new(budget);
        share.reclaim(units);
        Self {
            sent,
            consumed,
            threshold: 0,
            growth,
            share,
            granted,
            wanted,
        }
    }

    /// Has the next packet call [`Switch::press_window`].
    pub fn reconsider(&mut self) {
        self.threshold = 0;
    }

    pub fn new(budget: &Arc<Budget>) -> Self {
        Self {
            sent: 0,
            consumed: 0,
            threshold: 0,
            growth: 0,
            share: Share::new(budget),
            granted: 0,
            wanted: 0,
        }
    }

    /// Counts a packet, and says whether it is well within the window.
    #[inline(always)]
    pub fn charge(&mut self, len: usize) -> bool {
        self.sent += units_for(len);
        self.sent <= self.consumed + self.threshold
    }

    pub fn refund(&mut self, len: usize) {
        self.sent -= units_for(len);
    }

    pub fn credit(&mut self, credit: Credit) {
        self.consumed = self.consumed.max(credit.head.get().min(self.sent));
    }
}

impl Switch {
    /// Asks for a wider window if that is due, and says whether the lane has kept within it.
    #[cold]
    pub fn press_window(&mut self, id: RouteId) -> bool {
        let route = self.route(id);
        let (far, window) = (route.far, &mut route.window);
        let (used, size) = (
            window.sent.saturating_sub(window.consumed),
            WINDOW + window.growth,
        );
        if let Far::Local { .. } = far {
            window.threshold = WINDOW;
            return used <= WINDOW;
        }
        let may_ask = window.share.units == window.growth && size < WIDEST_WINDOW && !far.is_held();
        window.threshold = if may_ask { size * 3 / 4 } else { size };
        if may_ask
            && used > window.threshold
            && let wanted @ 1.. = window.share.grow((3 * size).min(WIDEST_WINDOW - size))
        {
            self.signal(far, Signal::AskWindow, wanted);
        }
        // Other threads may have been in the middle of a send when their lane gave growth back.
        used <= size + WINDOW
    }

    pub fn owe_window(&mut self, id: RouteId, wanted: u64) {
        let window = &mut self.route(id).window;
        window.wanted = wanted.min(WIDEST_WINDOW - window.granted);
        self.grant_window(id);
    }

    /// Answers a request for growth, if there is one and the lane has room for all that has come.
    pub fn grant_window(&mut self, id: RouteId) {
        let route = self.route(id);
        let (index, far, wanted) = (route.lane, route.far, route.window.wanted);
        let lane = self.lane(index);
        if wanted == 0 || lane.has_backlog() {
            return;
        }
        let granted = lane.share.grow(wanted);
        lane.granted += granted;
        let window = &mut self.route(id).window;
        (window.granted, window.wanted) = (window.granted + granted, 0);
        self.signal(far, Signal::GrantWindow, granted);
    }

    pub fn take_window(&mut self, id: RouteId, granted: u64) {
        let window = &mut self.route(id).window;
        let granted = granted.min(window.share.units - window.growth);
        (window.growth, window.threshold) = (window.growth + granted, 0);
        window.share.shrink_to(window.growth);
        if granted > 0 {
            self.tell_lane(id, record::WIDEN, granted);
        }
    }

    /// For the sending lane, which has stopped using so much of its window.
    pub fn return_window(&mut self, id: RouteId, units: u64) {
        let route = self.route(id);
        let (far, window) = (route.far, &mut route.window);
        let units = units.min(window.growth);
        (window.growth, window.threshold) = (window.growth - units, 0);
        window.share.shrink_to(window.share.units - units);
        if units > 0 {
            self.signal(far, Signal::ReturnWindow, units);
        }
    }

    /// The lane's share follows once its backlog is empty.
    pub fn take_window_back(&mut self, id: RouteId, units: u64) {
        let route = self.route(id);
        let (index, units) = (route.lane, units.min(route.window.granted));
        route.window.granted -= units;
        self.lane(index).granted -= units;
        self.touch(index);
    }
}
