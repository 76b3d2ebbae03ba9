//! The way into an engine.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use ucp_transport::Process;

use super::locked::Locked;
use super::mode::Parts;
use super::{Engine, Mailbox, Shared, Sleeper};
use crate::Context;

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
        engine.unlock();
        Some(result)
    }

    /// None in a forked child, where the lock may be held for ever.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Option<Locked<'_, M>> {
        (!self.is_inherited()).then(|| Locked::new(M::lock(&self.engine)))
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

impl Core<Shared> {
    pub(super) fn is_locked(&self) -> bool {
        self.engine.is_locked()
    }
}

impl<M: Parts> AsFd for Core<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptors[Sleeper::Owner as usize].as_fd()
    }
}
