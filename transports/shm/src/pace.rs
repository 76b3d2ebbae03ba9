//! Finds the faster way for the peer's long payloads that lie outside its arenas.
//!
//! `process_vm_readv` makes one copy, but pins each page. Frames make two, on two cores at once. Between
//! cores that share a cache those are up to three times as fast, and otherwise half as fast. Processes
//! move, so the reader times the way that is in use, and now and then has the other one tried.

use std::time::Instant;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    Kernel,
    Frames,
}

pub(crate) struct Pace {
    way: Way,
    on_trial: bool,
    /// The bytes until the next change.
    left: usize,
    /// Each way's least seconds for a byte, when it was last in use. A mean would count page faults, and
    /// times when the reader was not running.
    costs: [f64; 2],
}

impl Default for Pace {
    fn default() -> Self {
        Self { way: Way::Kernel, on_trial: false, left: TRIAL, costs: [f64::INFINITY; 2] }
    }
}

impl Pace {
    pub fn way(&self) -> Way {
        self.way
    }

    /// Counts a copy of `len` bytes, in the way that is in use, which began at `start`.
    pub fn note(&mut self, len: usize, start: Instant) {
        let cost = &mut self.costs[self.way as usize];
        *cost = cost.min(start.elapsed().as_secs_f64() / len as f64);
        self.left = self.left.saturating_sub(len);
        if self.left > 0 {
            return;
        }
        // Frames keep the sender busy too, and it must first be asked for them.
        let frames_win = 2. * self.costs[Way::Frames as usize] < self.costs[Way::Kernel as usize];
        let frames = if self.on_trial { frames_win } else { self.way == Way::Kernel };
        self.way = if frames { Way::Frames } else { Way::Kernel };
        self.on_trial = !self.on_trial;
        self.left = if self.on_trial { TRIAL } else { TERM };
        self.costs[self.way as usize] = f64::INFINITY;
    }
}

const TRIAL: usize = 4 << 20;
/// So long that trials of a way which is three times as slow cost 3%.
const TERM: usize = 256 << 20;
