//! Which of a window's bytes are leased, so that a write lease overlaps no other.

use std::collections::BTreeMap;
use std::ops::Range;

/// How many leases cover the bytes from each key up to the next. Neighbours differ.
#[derive(Default)]
pub(super) struct Coverage(BTreeMap<usize, usize>);

impl Coverage {
    /// Counts a lease of bytes that are not none, unless it conflicts with another.
    pub fn add(&mut self, range: Range<usize>, exclusive: bool) -> bool {
        let conflicts = |depth: usize| if exclusive { depth > 0 } else { depth >= EXCLUSIVE };
        let inside = self.0.range(range.clone()).map(|(_, depth)| *depth);
        let free = !inside.chain([self.depth_at(range.start)]).any(conflicts);
        if free {
            self.change(range, |depth| depth + weight(exclusive));
        }
        free
    }

    /// Undoes `add`.
    pub fn remove(&mut self, range: Range<usize>, exclusive: bool) {
        self.change(range, |depth| depth - weight(exclusive));
    }

    fn change(&mut self, range: Range<usize>, change: impl Fn(usize) -> usize) {
        for edge in [range.end, range.start] {
            self.0.insert(edge, self.depth_at(edge));
        }
        self.0.range_mut(range.clone()).for_each(|(_, depth)| *depth = change(*depth));
        for edge in [range.end, range.start] {
            if self.0[&edge] == edge.checked_sub(1).map_or(0, |before| self.depth_at(before)) {
                self.0.remove(&edge);
            }
        }
    }

    fn depth_at(&self, offset: usize) -> usize {
        self.0.range(..=offset).next_back().map_or(0, |(_, depth)| *depth)
    }
}

fn weight(exclusive: bool) -> usize {
    if exclusive { EXCLUSIVE } else { 1 }
}

/// More than any number of read leases.
const EXCLUSIVE: usize = usize::MAX / 2;
