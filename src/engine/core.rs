//! The way into an engine, and out again.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use smallvec::SmallVec;
use ucp_transport::Process;

use super::mode::Parts;
use super::{Engine, Mailbox, Sleeper};
use crate::Context;
use crate::protocol::Deferred;

/// What a worker's handles share with its thread.
pub struct Core<M: Parts> {
    engine: M::Lock,
    process: Process,
    descriptors: [OwnedFd; 2],
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) context: Context,
    pub(crate) id: u128,
}

impl<M: Parts> Core<M> {
    pub(crate) fn new(engine: Engine, descriptors: [OwnedFd; 2], context: Context) -> Self {
        let (mailbox, id) = (engine.alarm.mailbox.clone(), engine.protocol.id);
        Self {
            engine: engine.into(),
            process: Process::current(),
            descriptors,
            mailbox,
            context,
            id,
        }
    }

    /// Runs `work` under the lock, and then whatever user code it left.
    #[inline(always)]
    pub(crate) fn enter<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        let mut engine = self.lock()?;
        let result = work(&mut engine);
        Self::unlock(engine);
        Some(result)
    }

    /// The same, for a caller that will be back at once.
    #[inline(always)]
    pub(super) fn drive<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        let mut engine = self.lock()?;
        let result = work(&mut engine);
        Self::make_way(engine);
        Some(result)
    }

    /// The guard must go to `unlock` or `make_way`. None in a forked child, where the lock may be
    /// held for ever.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Option<M::Guard<'_>> {
        (!self.is_inherited()).then(|| M::lock(&self.engine))
    }

    #[inline(always)]
    pub(crate) fn unlock(engine: M::Guard<'_>) {
        if engine.has_loose_ends() {
            Self::leave(engine);
        }
    }

    /// Unlocks so that a thread which is waiting gets in before this one does again.
    #[inline(always)]
    pub(crate) fn make_way(engine: M::Guard<'_>) {
        if engine.has_loose_ends() { Self::leave(engine) } else { M::make_way(engine) }
    }

    #[inline(never)]
    fn leave(mut engine: M::Guard<'_>) {
        engine.protocol.tidy();
        if engine.protocol.stirred {
            engine.rouse_all();
        }
        let deferred: SmallVec<[Deferred; 32]> = engine.protocol.deferred.drain(..).collect();
        M::make_way(engine);
        for deferred in deferred {
            // The panic hook has reported it, and the other requests must still be woken.
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| deferred.run())) {
                // Dropping a panic's payload is user code too.
                let dropped = catch_unwind(AssertUnwindSafe(|| drop(panic)));
                std::mem::forget(dropped);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    /// Blocks until the descriptor is readable, or a signal comes.
    pub(super) fn sleep(&self, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| limit.try_into().ok());
        // Waking early is harmless: every caller looks again.
        let descriptor = &self.descriptors[Sleeper::Library as usize];
        let _ = poll(&mut [PollFd::new(descriptor, PollFlags::IN)], limit.as_ref());
    }
}

impl<M: Parts> AsFd for Core<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptors[Sleeper::Owner as usize].as_fd()
    }
}
