//! A clock cheap enough to read once a round trip, which all processes of a host share.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// The time in ticks: the time-stamp counter, as `ucx_perftest` and perftest use it.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// The time in ticks.
#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

fn ticks_per_second() -> f64 {
    /// Both clocks at one instant. Of several tries, the tightest was not interrupted.
    fn both() -> (Instant, u64) {
        let tries = (0..16).map(|_| (now(), Instant::now(), now()));
        let tightest = tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before));
        let (ticks, instant, _) = tightest.expect("there were tries");
        (instant, ticks)
    }
    static RATE: OnceLock<f64> = OnceLock::new();
    *RATE.get_or_init(|| {
        let first = both();
        std::thread::sleep(Duration::from_millis(2));
        let last = both();
        (last.1 - first.1) as f64 / (last.0 - first.0).as_secs_f64()
    })
}

/// Converts seconds to ticks.
pub fn ticks(seconds: f64) -> u64 {
    (seconds * ticks_per_second()) as u64
}

/// Converts ticks to seconds.
pub fn seconds(ticks: u64) -> f64 {
    ticks as f64 / ticks_per_second()
}

/// Keeps the CPU, and with it its caches and clock speed, for this long.
pub fn spin_for(seconds: f64) {
    let until = ticks(seconds) + now();
    while now() < until {
        std::hint::spin_loop();
    }
}
