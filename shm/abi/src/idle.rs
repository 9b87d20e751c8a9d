//! What a thread does between two turns that found no work. Cores and clients wait the same way.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

/// Idle turns between two looks at the clock.
const TURNS_A_LOOK: u32 = 16;
/// How long a thread spins between offers of its CPU while nobody has been taking them.
const YIELD_EVERY: Duration = Duration::from_micros(8);
/// A `sched_yield` that takes this long has run another thread.
const CONTENDED: Duration = Duration::from_micros(3);

/// What to do when there is no work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// Keep polling, and take a whole CPU.
    Spin,
    /// Sleep at once.
    Sleep,
    /// Poll for this long, letting other threads run, and then sleep.
    Adaptive(Duration),
}

impl Default for Idle {
    fn default() -> Self {
        Self::Adaptive(Duration::from_micros(200))
    }
}

/// Paces one thread's polling.
#[derive(Clone, Copy, Debug)]
pub struct Pacer {
    idle: Idle,
    turns: u32,
    /// When the idle spell was first timed, and when the CPU was last offered.
    spell: Option<(Instant, Instant)>,
    /// Another thread took the CPU when it was last offered, and may be the one we wait for.
    is_crowded: bool,
}

impl Pacer {
    /// A pacer that has just seen work.
    #[inline]
    pub fn new(idle: Idle, is_crowded: bool) -> Self {
        Self {
            idle,
            turns: 0,
            spell: None,
            is_crowded,
        }
    }

    /// Whether other threads want this CPU; worth passing to the next pacer.
    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.is_crowded
    }

    /// Notes a turn that found work, or the end of a sleep.
    #[inline]
    pub fn reset(&mut self) {
        (self.turns, self.spell) = (0, None);
    }

    /// Notes a turn that found none, and says whether it is time to sleep.
    #[inline]
    pub fn should_sleep(&mut self) -> bool {
        self.turns += 1;
        match self.idle {
            Idle::Sleep => true,
            Idle::Adaptive(spin) if self.is_crowded || self.turns >= TURNS_A_LOOK => {
                self.look(spin)
            }
            _ => {
                self.turns %= TURNS_A_LOOK;
                false
            }
        }
    }

    fn look(&mut self, spin: Duration) -> bool {
        self.turns = 0;
        let now = Instant::now();
        let (began, yielded) = self.spell.get_or_insert((now, now));
        if now - *began >= spin {
            return true;
        }
        if self.is_crowded || now - *yielded >= YIELD_EVERY {
            std::thread::yield_now();
            *yielded = Instant::now();
            self.is_crowded = *yielded - now >= CONTENDED;
        }
        false
    }
}
