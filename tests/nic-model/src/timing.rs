//! A NIC's time: when a packet has left a port, and when it has arrived at one.
//!
//! Each time is worked out from the times that caused it, and never from when the model's thread
//! happened to wake. After a late wake-up the model therefore catches up, and the link loses nothing.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::time::{ClockId, clock_gettime};

use crate::host::Nic;
use crate::settings::NicSettings;

/// Nanoseconds of the monotonic clock, which the processes of a fabric share.
pub type Time = u64;

const GAPS_REMEMBERED: usize = 256;

pub fn now() -> Time {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// A port's link, in real nanoseconds: the slow-down is already applied.
pub struct Timing {
    /// Zero if the rate has no limit.
    per_byte: f64,
    pub round_trip: Time,
    egress: Direction,
    ingress: Direction,
}

impl Timing {
    pub fn new(nic: &NicSettings, slowdown: u32) -> Self {
        let slowdown = f64::from(slowdown);
        Self {
            per_byte: nic.mbps.map_or(0.0, |it| 8e3 * slowdown / it as f64),
            round_trip: (nic.rtt_ns as f64 * slowdown) as Time,
            egress: Direction::default(),
            ingress: Direction::default(),
        }
    }

    pub fn is_timed(&self) -> bool {
        self.per_byte > 0.0 || self.round_trip > 0
    }

    /// The bytes that leave in one round trip, if the rate has a limit.
    pub fn bytes_in_flight(&self) -> Option<f64> {
        (self.per_byte > 0.0).then(|| self.round_trip as f64 / self.per_byte)
    }

    fn of(&self, bytes: usize) -> Time {
        (bytes as f64 * self.per_byte).ceil() as Time
    }
}

impl Nic {
    /// Sends a payload that was `ready` then. Returns when it has left, and when it reaches the
    /// other port.
    pub fn depart(&self, ready: Time, bytes: usize) -> (Time, Time) {
        let (timing, free_at) = (&self.timing, &self.panel.egress_free_at);
        let left = timing.egress.reserve(free_at, ready, timing.of(bytes));
        (left, left + timing.round_trip / 2)
    }

    /// When a payload that `reaches` this port has come in, behind those of other senders.
    pub fn arrive(&self, reaches: Time, bytes: usize) -> Time {
        let (length, free_at) = (self.timing.of(bytes), &self.panel.ingress_free_at);
        let first_byte = reaches.saturating_sub(length);
        self.timing.ingress.reserve(free_at, first_byte, length)
    }
}

/// One direction of a link. All of the NIC's processes share the time from which it is free.
#[derive(Default)]
struct Direction {
    /// The idle stretches that this process skipped, oldest first. Work that the model comes to
    /// late may still use them.
    gaps: Mutex<VecDeque<Range<Time>>>,
}

impl Direction {
    /// Takes the first `length` of idle time from `ready` on, and returns its end.
    fn reserve(&self, free_at: &AtomicU64, ready: Time, mut length: Time) -> Time {
        if length == 0 {
            return ready;
        }
        let mut gaps = self.gaps.lock().expect("a panic in the model aborts");
        let mut index = gaps.partition_point(|gap| gap.end <= ready);
        while let Some(gap) = gaps.remove(index) {
            let start = gap.start.max(ready);
            let end = gap.end.min(start + length);
            for rest in [gap.start..start, end..gap.end] {
                if !rest.is_empty() {
                    gaps.insert(index, rest);
                    index += 1;
                }
            }
            length -= end - start;
            if length == 0 {
                return end;
            }
        }
        let extend = |free: Time| Some(free.max(ready) + length);
        let (Ok(free) | Err(free)) = free_at.fetch_update(Relaxed, Relaxed, extend);
        if free < ready {
            gaps.push_back(free..ready);
        }
        let excess = gaps.len().saturating_sub(GAPS_REMEMBERED);
        gaps.drain(..excess);
        free.max(ready) + length
    }
}
