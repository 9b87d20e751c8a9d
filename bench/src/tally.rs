//! Counting and timing one pass of a test.

#![forbid(unsafe_code)]

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::clock;

/// The percentiles that are kept of each histogram.
const PERCENTILES: [f64; 9] = [1.0, 25.0, 50.0, 75.0, 90.0, 95.0, 99.0, 99.9, 99.99];

/// Durations in ticks.
pub struct Times(Histogram<u64>);

impl Times {
    pub fn new() -> Self {
        Self(Histogram::new_with_bounds(1, 1 << 40, 3).expect("the bounds are in order"))
    }

    /// Records the time from `start` to `end`.
    #[inline]
    pub fn record(&mut self, start: u64, end: u64) {
        self.0.saturating_record(end.saturating_sub(start));
    }

    pub fn percentiles(&self) -> Percentiles {
        let at = |rank| (rank, clock::seconds(self.0.value_at_percentile(rank)) * 1e9);
        match self.0.is_empty() {
            true => Percentiles::default(),
            false => Percentiles(PERCENTILES.map(at).to_vec()),
        }
    }
}

/// Pairs of a percentile and its nanoseconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Percentiles(pub Vec<(f64, f64)>);

impl Percentiles {
    pub fn at(&self, rank: f64) -> Option<f64> {
        self.0.iter().find(|pair| pair.0 == rank).map(|pair| pair.1)
    }
}

/// A pass in progress.
pub struct Tally {
    pub start: u64,
    pub deadline: u64,
    pub ops: u64,
    pub times: Times,
    /// Whether every check so far has held.
    pub is_sound: bool,
}

impl Tally {
    /// Starts a pass of this many seconds.
    pub fn start(seconds: f64) -> Self {
        let (times, length) = (Times::new(), clock::ticks(seconds));
        let start = clock::now();
        Self {
            start,
            deadline: start + length,
            ops: 0,
            times,
            is_sound: true,
        }
    }

    /// Whether to go on. However late the thread was scheduled, a pass does something.
    #[inline(always)]
    pub fn goes_on(&self, now: u64) -> bool {
        now < self.deadline || self.ops == 0
    }

    pub fn stop(self) -> Pass {
        Pass {
            seconds: clock::seconds(clock::now() - self.start),
            ops: self.ops,
            percentiles: self.times.percentiles(),
            is_sound: self.is_sound,
        }
    }
}

/// What one end saw of a pass.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pass {
    pub seconds: f64,
    pub ops: u64,
    pub percentiles: Percentiles,
    pub is_sound: bool,
}

impl Pass {
    /// Turns round trips into their halves.
    pub fn one_way(mut self) -> Self {
        self.ops *= 2;
        self.percentiles.0.iter_mut().for_each(|pair| pair.1 /= 2.0);
        self
    }
}

/// The median and the extremes of some figures.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (&min, &max, count) = (values.first()?, values.last()?, values.len());
        let median = (values[(count - 1) / 2] + values[count / 2]) / 2.0;
        Some(Self { median, min, max })
    }
}

/// The lengths in seconds of the warm-up and of the measured pass.
pub fn passes(seconds: f64) -> [f64; 2] {
    [(seconds / 5.0).min(0.5), seconds]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_trips_percentiles_are_halved_and_in_nanoseconds() {
        let mut tally = Tally::start(0.0);
        for micros in 1..=100 {
            tally
                .times
                .record(0, clock::ticks(f64::from(micros) * 1e-6));
        }
        let percentiles = tally.stop().one_way().percentiles;
        for (rank, nanos) in [(50.0, 25_000.0), (99.0, 49_500.0)] {
            assert!((percentiles.at(rank).unwrap() / nanos - 1.0).abs() < 0.005);
        }
    }
}
