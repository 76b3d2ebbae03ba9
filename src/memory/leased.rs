//! The shared state of a lease.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::region::Bounds;
use super::{Extent, Grants, Layout, Region};
use crate::{Access, Error, ErrorKind, Key, Result, WindowRange};

/// Its windows keep their bytes until it has left the key table and its grants are quiet.
pub(crate) struct Leased {
    pub key: Key,
    pub(super) layout: Layout,
    pub(super) windows: Vec<(Weak<Region>, Bounds)>,
    pub(super) grants: Arc<Grants>,
    /// Whether its ranges have been freed, which workers of any of its windows may race to do.
    left: Mutex<bool>,
}

impl Leased {
    /// Also returns the windows, which have not been told.
    pub(super) fn new(
        name: u128,
        ranges: impl Iterator<Item = WindowRange>,
        access: Access,
    ) -> Result<(Arc<Self>, Vec<Arc<Region>>)> {
        let (mut layout, mut regions) = (Layout::default(), Vec::new());
        let mut numbers = HashMap::default();
        for range in ranges {
            let region = range.region();
            if !region.key.access.allows(access) {
                let cause = "a lease cannot allow more than its window does";
                return Err(Error::new(ErrorKind::AccessDenied, cause));
            }
            let window = *numbers.entry(region.key.name).or_insert_with(|| {
                regions.push(region.clone());
                regions.len() - 1
            });
            let pushed = layout.push(Extent { window, offset: range.offset(), len: range.len() });
            pushed.ok_or_else(|| Error::new(ErrorKind::TooLarge, "the ranges are too long"))?;
        }
        let windows = regions.iter().map(|it| (Arc::downgrade(it), it.bounds)).collect();
        let key = Key { name, len: layout.len(), access };
        let lease = Self { key, layout, windows, grants: Arc::default(), left: Mutex::new(false) };
        Ok((Arc::new(lease), regions))
    }

    /// Takes the lease's ranges in its windows, or none of them.
    pub(super) fn cover(&self, regions: &[Arc<Region>]) -> Result<()> {
        let cover = |extent: &Extent| regions[extent.window].cover(extent.range(), self.writes());
        let covered = self.layout.extents(0).take_while(cover).count();
        if covered == self.layout.count() {
            return Ok(());
        }
        self.uncover(covered, |window| regions.get(window));
        let cause = "a lease that allows writing cannot share a byte with another, or with itself";
        Err(Error::new(ErrorKind::Leased, cause))
    }

    /// Frees the first `count` extents, in the windows that `region` gives.
    pub(super) fn uncover<'a>(
        &self,
        count: usize,
        region: impl Fn(usize) -> Option<&'a Arc<Region>>,
    ) {
        for extent in self.layout.extents(0).take(count) {
            if let Some(region) = region(extent.window) {
                region.uncover(extent.range(), self.writes());
            }
        }
    }

    /// Frees the ranges of a lease that has left the key table, unless a peer is still writing. The
    /// windows that it returns must be dropped outside any lock.
    pub fn leave_if_quiet(&self) -> Option<Vec<Arc<Region>>> {
        if !self.grants.end_all() {
            return None;
        }
        let regions: Vec<_> = self.windows.iter().map(|(region, _)| region.upgrade()).collect();
        let mut left = self.left.lock();
        if !std::mem::replace(&mut *left, true) {
            regions.iter().flatten().for_each(|region| region.remove_lease(self.key.name));
            self.uncover(usize::MAX, |window| regions[window].as_ref());
        }
        Some(regions.into_iter().flatten().collect())
    }

    fn writes(&self) -> bool {
        self.key.access.allows(Access::Write)
    }
}
