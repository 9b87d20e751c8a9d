//! How a lane's packets reach one peer: through a ring of their own, or along a route through the
//! lane's core.
//!
//! A core takes whatever it is given, so a route has a window that the receiver opens with credits.
//! It behaves as a direct ring's room does, and so nothing else needs to know which way it is.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::View;
use crate::abi::duplex::Outlet;
use crate::abi::offers::OfferWords;
use crate::abi::record::{Credit, MESSAGE_GROWTH, WINDOW};
use crate::abi::ring::{Class, Label, Producer, Slot, units_for};

pub(crate) enum SendPath {
    Direct(Outlet),
    Routed {
        core: Arc<Outlet>,
        route: u32,
        window: Window,
    },
}

/// Counts ring units since the route was opened.
#[derive(Default)]
pub(crate) struct Window {
    sent: AtomicU64,
    /// The receiver's cursor for each [`Class`].
    cursors: [AtomicU64; 2],
    /// What the cores have added to the window for the distance.
    growth: AtomicU64,
}

impl Window {
    pub fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    pub fn widen(&self, units: u64) {
        self.growth.fetch_add(units, Relaxed);
    }

    /// Takes the growth away, and says how much it was.
    pub fn narrow(&self) -> u64 {
        self.growth.swap(0, Relaxed)
    }

    /// Whether little has gone since `sent` had, and little is still on its way.
    pub fn is_idle_since(&self, sent: u64) -> bool {
        self.sent()
            <= (sent + WINDOW).min(self.cursors[Class::Message as usize].load(Relaxed) + WINDOW / 2)
    }

    #[inline(always)]
    fn take<const SHARED: bool>(&self, class: Class, units: u64) -> bool {
        let growth = self.growth.load(Relaxed);
        let room = match class {
            Class::Message => WINDOW - WINDOW / 8 + growth.min(MESSAGE_GROWTH),
            Class::Control => WINDOW + growth,
        };
        let limit = self.cursors[class as usize].load(Relaxed) + room;
        let within = |sent: u64| Some(sent + units).filter(|&sent| sent <= limit);
        if SHARED {
            return self.sent.fetch_update(Relaxed, Relaxed, within).is_ok();
        }
        within(self.sent.load(Relaxed))
            .map(|sent| self.sent.store(sent, Relaxed))
            .is_some()
    }
}

impl SendPath {
    pub fn is_direct(&self) -> bool {
        matches!(self, Self::Direct(_))
    }

    #[inline(always)]
    pub fn route(&self) -> u32 {
        match self {
            Self::Direct(_) => 0,
            Self::Routed { route, .. } => *route,
        }
    }

    #[inline(always)]
    fn outlet(&self) -> &Outlet {
        match self {
            Self::Direct(outlet) => outlet,
            Self::Routed { core, .. } => core,
        }
    }

    pub fn offers_sent(&self) -> &OfferWords {
        self.outlet().offers_sent()
    }

    pub fn offers_received(&self) -> &OfferWords {
        self.outlet().offers_received()
    }

    /// The ring, for one who has taken credit or needs none.
    #[inline(always)]
    pub fn ring(&self) -> &Producer {
        self.outlet().ring()
    }

    #[inline(always)]
    pub fn wake(&self) {
        self.outlet().wake();
    }

    #[inline(always)]
    pub fn take_credit<const SHARED: bool>(&self, class: Class, units: u64) -> bool {
        match self {
            Self::Direct(_) => true,
            Self::Routed { window, .. } => window.take::<SHARED>(class, units),
        }
    }

    /// Gives back credit for a packet that did not go.
    #[cold]
    pub fn refund(&self, units: u64) {
        if let Self::Routed { window, .. } = self {
            window.sent.fetch_sub(units, Relaxed);
        }
    }

    pub fn open_window(&self, credit: Credit) {
        if let Self::Routed { window, .. } = self {
            let head = credit.head.get().min(window.sent.load(Relaxed));
            window.cursors[Class::Control as usize].fetch_max(head, Relaxed);
            window.cursors[Class::Message as usize]
                .fetch_max(credit.messages.get().min(head), Relaxed);
        }
    }

    /// Room for a packet. The receiver credits only what it gets, so it must be published.
    #[inline(always)]
    pub fn reserve<const SHARED: bool>(&self, class: Class, len: usize) -> Option<Slot<'_>> {
        if !self.take_credit::<SHARED>(class, units_for(len)) {
            return None;
        }
        let slot = self.ring().reserve::<SHARED>(class, len);
        if slot.is_none() {
            self.refund(units_for(len));
        }
        slot
    }

    /// Sends a packet, and says whether there was room.
    #[inline(always)]
    pub fn push<const SHARED: bool>(
        &self,
        class: Class,
        kind: u8,
        word: u64,
        payload: View<'_>,
    ) -> bool {
        let Some(slot) = self.reserve::<SHARED>(class, payload.len()) else {
            return false;
        };
        slot.payload().write(0, payload);
        slot.publish(Label {
            kind,
            route: self.route(),
            word,
        });
        self.wake();
        true
    }

    /// As [`SendPath::push`], for code that is not compiled once for each thread mode.
    pub fn send(
        &self,
        is_shared: bool,
        class: Class,
        kind: u8,
        word: u64,
        payload: View<'_>,
    ) -> bool {
        if is_shared {
            self.push::<true>(class, kind, word, payload)
        } else {
            self.push::<false>(class, kind, word, payload)
        }
    }
}
