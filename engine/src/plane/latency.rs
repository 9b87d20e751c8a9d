//! How long a core's transfers take: a histogram that the core writes and any thread reads.

#![forbid(unsafe_code)]

use std::time::Duration;

use corelane_drivers::protocol::Count;
use serde_json::{Value, json};

/// One transfer in so many is timed. It is prime, so that no burst length hides a position.
pub(super) const SAMPLING: u64 = 17;

/// Each doubling of the time is cut into `1 << STEP_BITS` buckets.
const STEP_BITS: u32 = 3;
/// Anything longer, which is over four minutes, counts as this.
const LONGEST_NS: u64 = 1 << 38;
const BUCKETS: usize = bucket_of(LONGEST_NS) + 1;

#[derive(Debug)]
pub(crate) struct Latencies {
    sum_ns: Count,
    buckets: [Count; BUCKETS],
}

const fn bucket_of(nanos: u64) -> usize {
    let below = nanos.saturating_sub(1);
    let shift = (below | 1 << STEP_BITS).ilog2() - STEP_BITS;
    ((shift << STEP_BITS) as u64 + (below >> shift)) as usize
}

/// The longest time that counts in `bucket`.
fn limit_of(bucket: usize) -> u64 {
    let shift = (bucket >> STEP_BITS).saturating_sub(1);
    ((bucket - (shift << STEP_BITS) + 1) as u64) << shift
}

impl Default for Latencies {
    fn default() -> Self {
        Self {
            sum_ns: Count::default(),
            buckets: std::array::from_fn(|_| Count::default()),
        }
    }
}

impl Latencies {
    pub(super) fn record(&self, time: Duration) {
        let nanos = time.as_nanos().min(LONGEST_NS.into()) as u64;
        self.sum_ns.add(nanos);
        self.buckets[bucket_of(nanos)].add(1);
    }

    /// The buckets that are not empty, in order, each as its limit in nanoseconds and its count.
    pub fn to_json(&self) -> Value {
        let buckets = self.buckets.iter().map(Count::get).enumerate();
        let buckets = buckets.filter(|&(_, count)| count > 0);
        let buckets: Vec<_> = buckets
            .map(|(bucket, count)| [limit_of(bucket), count])
            .collect();
        json!({"sum_ns": self.sum_ns.get(), "buckets": buckets})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_counts_in_the_first_bucket_that_holds_it_and_is_overstated_by_an_eighth_at_most() {
        let edges = (4..38).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
        for nanos in (1..5000).chain(edges) {
            let bucket = bucket_of(nanos);
            assert!(
                (nanos..=nanos + nanos / 8).contains(&limit_of(bucket)),
                "{nanos}"
            );
            assert!(bucket == 0 || limit_of(bucket - 1) < nanos, "{nanos}");
        }
        let latencies = Latencies::default();
        latencies.record(Duration::ZERO);
        latencies.record(Duration::MAX);
        assert_eq!(
            latencies.to_json()["buckets"],
            json!([[1, 1], [LONGEST_NS, 1]])
        );
    }
}
