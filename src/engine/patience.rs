//! How long a waiter keeps its processor before it sleeps.
//!
//! Spinning is best while the peer has a processor too. Once several waits in a row have run out, the
//! peer is slow or is waiting for this very one. Waiters then spin only briefly, and yield a few times.

use std::time::{Duration, Instant};

pub(super) struct Patience {
    /// How long to keep looking after the last sign of life.
    pub spin: Duration,
    /// How often a spin has run out since one last succeeded.
    misses: u32,
    /// How many are left for this wait.
    yields: u32,
    no_yield_until: Instant,
}

impl Patience {
    pub fn new(spin: Duration) -> Self {
        let spin = spin.min(Duration::from_secs(u32::MAX.into()));
        Self { spin, misses: 0, yields: YIELDS, no_yield_until: Instant::now() }
    }

    /// How long this wait spins. A few always take the full time, to notice a change.
    #[inline]
    pub fn limit(&self) -> Duration {
        let hopeful = self.misses < MISSES || self.misses.is_multiple_of(PROBE_EVERY);
        if hopeful { self.spin } else { self.spin / 16 }
    }

    /// A wait has got what it was waiting for, `in_time` if that was while it spun.
    #[inline]
    pub fn reward(&mut self, in_time: bool) {
        self.yields = YIELDS;
        if in_time {
            self.misses = 0;
        }
    }

    /// A spin has run out. Returns whether to yield and look again, instead of sleeping.
    pub fn yields(&mut self) -> bool {
        self.misses = self.misses.wrapping_add(u32::from(self.yields == YIELDS));
        let may = self.yields > 0 && self.misses >= MISSES && !self.spin.is_zero();
        self.yields = self.yields.saturating_sub(1);
        may && Instant::now() >= self.no_yield_until
    }

    /// A yield that began at `start` has returned. A thread that only computes keeps the processor for a
    /// whole time slice, where a sleeper would be woken at once. So that is rarely risked again.
    pub fn has_yielded(&mut self, start: Instant) {
        let took = start.elapsed();
        if took > SLOW_YIELD {
            self.no_yield_until = start + took.min(Duration::from_millis(20)) * 64;
        }
    }
}

/// Decides how long an idle loop goes on, reading the clock only now and then.
#[derive(Default)]
pub(super) struct Spin {
    idle_turns: u32,
    since: Option<Instant>,
    spent: bool,
}

impl Spin {
    pub fn spent() -> Self {
        Self { spent: true, ..Self::default() }
    }

    pub fn is_spent(&self) -> bool {
        self.spent
    }

    #[inline]
    pub fn goes_on(&mut self, busy: bool, limit: Duration) -> bool {
        if busy {
            *self = Self::default();
            return true;
        }
        self.idle_turns = self.idle_turns.wrapping_add(1);
        if self.idle_turns.is_multiple_of(8) {
            self.spent |= self.since.get_or_insert_with(Instant::now).elapsed() >= limit;
        }
        !self.spent && !limit.is_zero()
    }
}

const MISSES: u32 = 4;
const PROBE_EVERY: u32 = 64;
const YIELDS: u32 = 8;
const SLOW_YIELD: Duration = Duration::from_micros(500);
