//! The network thread's time, which stands still while its process is stopped. Otherwise a job
//! that is suspended and continued would take its own pause for its peers' silence.

use std::mem;
use std::time::{Duration, Instant};

/// Deadlines closer together than this share a sweep, which visits every connection.
pub(super) const SWEEP_GAP: Duration = Duration::from_millis(20);
/// The most that a sleep may overrun and still count in full.
const LATENESS: Duration = Duration::from_millis(100);

pub(super) struct Clock {
    /// As of the end of the last sleep.
    pub now: Instant,
    /// The real time then.
    woken: Instant,
    next_sweep: Option<Instant>,
}

impl Clock {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            now,
            woken: now,
            next_sweep: None,
        }
    }

    /// The moment after `wait`, at which there will be a sweep.
    pub fn after(&mut self, wait: Duration) -> Instant {
        let deadline = self.now + wait;
        self.next_sweep = Some(self.next_sweep.map_or(deadline, |due| due.min(deadline)));
        deadline
    }

    /// Whether `deadline` has passed. If not, there will be a sweep when it has.
    pub fn passed(&mut self, deadline: Instant) -> bool {
        if deadline > self.now {
            self.after(SWEEP_GAP.max(deadline - self.now));
        }
        deadline <= self.now
    }

    /// Whether a sweep is due. It must ask for the next one.
    pub fn take_sweep(&mut self) -> bool {
        self.next_sweep.take_if(|due| *due <= self.now).is_some()
    }

    /// Has `wait` sleep until the next sweep at most.
    pub fn sleep<T>(&mut self, wait: impl FnOnce(Option<Duration>) -> T) -> T {
        let timeout = self.next_sweep.map(|due| due.duration_since(self.now));
        let (outcome, real) = (wait(timeout), Instant::now());
        let elapsed = real - mem::replace(&mut self.woken, real);
        self.now += timeout.map_or(elapsed, |timeout| elapsed.min(timeout + LATENESS));
        outcome
    }
}
