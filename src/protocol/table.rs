//! Values under ids that are never used twice.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::ops::{Index, IndexMut};

use slab::Slab;

/// Names an entry of a [`Table`]. Ids sort in the order in which they were made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    pub(crate) serial: NonZeroU64,
    pub(crate) index: usize,
}

impl Id {
    /// Names no entry.
    pub(crate) const NONE: Self = Self { serial: NonZeroU64::MIN, index: usize::MAX };
}

pub(super) struct Table<T> {
    entries: Slab<(NonZeroU64, T)>,
    last: NonZeroU64,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self::starting_at(0)
    }
}

impl<T> Table<T> {
    pub fn starting_at(serial: u64) -> Self {
        Self { entries: Slab::new(), last: NonZeroU64::MIN.saturating_add(serial) }
    }

    /// Takes a place in the order, for a value that may be inserted later.
    #[inline]
    pub fn next_serial(&mut self) -> NonZeroU64 {
        self.last = self.last.saturating_add(1);
        self.last
    }

    #[inline]
    pub fn insert(&mut self, value: T) -> Id {
        let serial = self.next_serial();
        self.insert_as(serial, value)
    }

    #[inline]
    pub fn insert_as(&mut self, serial: NonZeroU64, value: T) -> Id {
        Id { serial, index: self.entries.insert((serial, value)) }
    }

    #[inline]
    pub fn remove(&mut self, id: Id) -> T {
        debug_assert!(self.get(id).is_some());
        self.entries.remove(id.index).1
    }

    #[inline]
    pub fn get(&self, id: Id) -> Option<&T> {
        self.entries.get(id.index).filter(|entry| entry.0 == id.serial).map(|entry| &entry.1)
    }

    #[inline]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        let entry = self.entries.get_mut(id.index).filter(|entry| entry.0 == id.serial);
        entry.map(|entry| &mut entry.1)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The entry that is known to be at `index`.
    #[inline(always)]
    pub fn at(&mut self, index: usize) -> (Id, &mut T) {
        let (serial, value) = &mut self.entries[index];
        (Id { serial: *serial, index }, value)
    }

    /// The id of whatever is at `index` now.
    pub fn id_at(&self, index: usize) -> Option<Id> {
        self.entries.get(index).map(|entry| Id { serial: entry.0, index })
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().map(|(_, (_, value))| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.entries.iter().map(|(index, (serial, value))| (Id { serial: *serial, index }, value))
    }
}

impl<T> Index<Id> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id) -> &T {
        debug_assert!(self.get(id).is_some());
        &self.entries[id.index].1
    }
}

impl<T> IndexMut<Id> for Table<T> {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut T {
        debug_assert!(self.get(id).is_some());
        &mut self.entries[id.index].1
    }
}

/// Appends to a queue whose entries go stale instead of being removed. The stale ones are swept
/// out whenever the queue would otherwise grow, so it stays within a multiple of the live ones.
#[inline(always)]
pub(super) fn enqueue<T>(queue: &mut VecDeque<T>, entry: T, is_live: impl FnMut(&T) -> bool) {
    if queue.len() == queue.capacity() {
        sweep(queue, is_live);
    }
    queue.push_back(entry);
}

#[inline(never)]
fn sweep<T>(queue: &mut VecDeque<T>, is_live: impl FnMut(&T) -> bool) {
    queue.retain(is_live);
    queue.reserve(queue.len().max(16));
}
