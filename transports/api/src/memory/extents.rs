//! A set of free address ranges.

use std::collections::{BTreeMap, BTreeSet};

/// A range of one arena. Ranges of different arenas never merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub arena: u32,
    pub offset: usize,
    pub len: usize,
}

/// Free ranges, with neighbours merged. Every operation takes logarithmic time.
#[derive(Default)]
pub(super) struct Extents {
    by_place: BTreeMap<(u32, usize), usize>,
    by_len: BTreeSet<(usize, u32, usize)>,
    total: usize,
}

impl Extents {
    /// The free bytes in all.
    pub fn total(&self) -> usize {
        self.total
    }

    /// Adds a range, and returns the merged range that holds it.
    pub fn add(&mut self, mut extent: Extent) -> Extent {
        let arena = extent.arena;
        let before = self.by_place.range((arena, 0)..(arena, extent.offset)).next_back();
        if let Some((&(_, offset), &len)) = before
            && offset + len == extent.offset
        {
            self.remove(Extent { arena, offset, len });
            extent = Extent { arena, offset, len: len + extent.len };
        }
        let offset = extent.offset + extent.len;
        if let Some(&len) = self.by_place.get(&(arena, offset)) {
            self.remove(Extent { arena, offset, len });
            extent.len += len;
        }
        self.by_place.insert((arena, extent.offset), extent.len);
        self.by_len.insert((extent.len, arena, extent.offset));
        self.total += extent.len;
        extent
    }

    /// Removes a range, exactly as `add` returned it.
    pub fn remove(&mut self, extent: Extent) {
        self.by_place.remove(&(extent.arena, extent.offset));
        self.by_len.remove(&(extent.len, extent.arena, extent.offset));
        self.total -= extent.len;
    }

    /// Takes `len` bytes from the smallest range that has them.
    pub fn take(&mut self, len: usize) -> Option<Extent> {
        let &(found, arena, offset) = self.by_len.range((len, 0, 0)..).next()?;
        self.remove(Extent { arena, offset, len: found });
        if found > len {
            self.add(Extent { arena, offset: offset + len, len: found - len });
        }
        Some(Extent { arena, offset, len })
    }

    /// Takes the whole of the largest range.
    pub fn take_largest(&mut self) -> Option<Extent> {
        self.take(self.by_len.last()?.0)
    }
}
