//! A worker's lock while it is held, and what must happen when it is released.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

use smallvec::SmallVec;

use super::Engine;
use super::mode::Parts;
use crate::protocol::Deferred;

/// It must go to [`unlock`](Self::unlock) or [`make_way`](Self::make_way).
pub(crate) struct Locked<'a, M: Parts> {
    fuse: Fuse,
    guard: M::Guard<'a>,
}

/// No user code runs under the lock, so a panic there is a bug in the library or in a transport. It
/// may leave a slot with the address of a buffer that unwinding is about to free.
struct Fuse;

impl Drop for Fuse {
    fn drop(&mut self) {
        std::process::abort();
    }
}

impl<'a, M: Parts> Locked<'a, M> {
    #[inline(always)]
    pub(super) fn new(guard: M::Guard<'a>) -> Self {
        Self { fuse: Fuse, guard }
    }

    #[inline(always)]
    pub fn unlock(self) {
        if self.has_loose_ends() { self.leave() } else { drop(self.defuse()) }
    }

    /// Unlocks so that a thread which is waiting gets in before this one does again.
    #[inline(always)]
    pub fn make_way(self) {
        if self.has_loose_ends() { self.leave() } else { M::make_way(self.defuse()) }
    }

    #[inline(always)]
    fn defuse(self) -> M::Guard<'a> {
        std::mem::forget(self.fuse);
        self.guard
    }

    #[inline(never)]
    fn leave(mut self) {
        self.protocol.tidy();
        if self.protocol.stirred {
            self.rouse_all();
        }
        let deferred: SmallVec<[Deferred; 32]> = self.protocol.deferred.drain(..).collect();
        M::make_way(self.defuse());
        for deferred in deferred {
            // The panic hook has reported it, and the other requests must still be woken.
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| deferred.run())) {
                // Dropping a panic's payload is user code too.
                let dropped = catch_unwind(AssertUnwindSafe(|| drop(panic)));
                std::mem::forget(dropped);
            }
        }
    }
}

impl<M: Parts> Deref for Locked<'_, M> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.guard
    }
}

impl<M: Parts> DerefMut for Locked<'_, M> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.guard
    }
}
