//! Where a lease's bytes lie in its windows. Its owner and its peers each have a copy.

use std::ops::Range;

/// A lease's ranges, one after another.
#[derive(Default)]
pub(crate) struct Layout {
    /// Each with the offset in the lease at which it ends.
    extents: Vec<(usize, Extent)>,
}

/// Bytes that are neighbours in one window.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    /// Its number among the lease's windows.
    pub window: usize,
    pub offset: usize,
    pub len: usize,
}

impl Extent {
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }
}

impl Layout {
    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.extents.last().map_or(0, |(end, _)| *end)
    }

    /// The number of extents.
    pub fn count(&self) -> usize {
        self.extents.len()
    }

    /// Appends bytes, unless an offset would overflow.
    pub fn push(&mut self, extent: Extent) -> Option<()> {
        let end = self.len().checked_add(extent.len)?;
        extent.offset.checked_add(extent.len)?;
        match self.extents.last_mut() {
            _ if extent.len == 0 => {}
            Some((last_end, last))
                if last.window == extent.window && last.range().end == extent.offset =>
            {
                (*last_end, last.len) = (end, last.len + extent.len);
            }
            _ => self.extents.push((end, extent)),
        }
        Some(())
    }

    /// The extents from the one with this number on.
    pub fn extents(&self, first: usize) -> impl Iterator<Item = Extent> {
        self.extents[first..].iter().map(|(_, extent)| *extent)
    }

    /// Up to `max` bytes from `offset` on, as far as they are neighbours.
    #[inline]
    pub fn locate(&self, offset: usize, max: usize) -> Option<Extent> {
        let at = self.extents.partition_point(|(end, _)| *end <= offset);
        let &(end, extent) = self.extents.get(at)?;
        let left = end - offset;
        Some(Extent { offset: extent.offset + (extent.len - left), len: left.min(max), ..extent })
    }
}
