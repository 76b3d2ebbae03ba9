//! A worker's lock while it is held, and what must happen when it is released.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

use smallvec::SmallVec;

use super::Engine;
use super::mode::Parts;
use crate::protocol::Deferred;

/// It must go to [`unlock`](Self::unlock).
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

    #[inline(always)]
    fn defuse(self) -> M::Guard<'a> {
        mem::forget(self.fuse);
        self.guard
    }

    #[inline(never)]
    fn leave(mut self) {
        self.protocol.tidy();
        if self.protocol.stirred {
            self.rouse_all();
        }
        if self.protocol.deferred.len() > ON_STACK {
            return self.leave_with_many();
        }
        if self.protocol.deferred.len() <= 1 {
            let only = self.protocol.deferred.pop();
            drop(self.defuse());
            return only.into_iter().for_each(run);
        }
        // It is filled and drained in place, being too large to move.
        let mut deferred = SmallVec::<Deferred, ON_STACK>::new();
        deferred.extend(self.protocol.deferred.drain(..));
        drop(self.defuse());
        deferred.drain(..).for_each(run);
    }

    /// One turn may end hundreds of a queue's requests, and that must not allocate.
    #[inline(never)]
    fn leave_with_many(mut self) {
        let spare = self.spare.clone();
        let mut deferred = mem::replace(&mut self.protocol.deferred, mem::take(&mut spare.lock()));
        drop(self.defuse());
        deferred.drain(..).for_each(run);
        *spare.lock() = deferred;
    }
}

fn run(deferred: Deferred) {
    // The panic hook has reported it, and the other requests must still be woken.
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| deferred.run())) {
        // Dropping a panic's payload is user code too.
        mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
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

const ON_STACK: usize = 32;
