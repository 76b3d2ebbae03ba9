//! What all who wait have in common, and the waiting of an event loop.
//!
//! A waiter drives progress itself for as long as things keep happening, so that the busy case
//! needs no other thread. Then it hands over to the progress thread, or sleeps on the descriptor.

use std::io;
use std::os::fd::OwnedFd;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::core::Core;
use super::mode::Parts;
use super::patience::Patience;
use super::{Engine, Sleeper};
use crate::protocol::{Id, Protocol};

pub(super) struct Waiters {
    pub patience: Patience,
    pub thread: Option<Thread>,
    pub stopping: bool,
    /// Turns made by others since the progress thread last looked.
    pub user_turns: u32,
    pub posts: u32,
    /// The owner sleeps on the descriptor, and so can be relied on to drive progress.
    pub owner_drives: bool,
    /// With no thread, one blocked waiter sleeps on the descriptor, and these wait behind it.
    pub has_sleeper: bool,
    pub followers: Vec<Thread>,
}

impl Waiters {
    pub fn new(spin: Duration) -> Self {
        Self {
            patience: Patience::new(spin),
            thread: None,
            stopping: false,
            user_turns: 0,
            posts: 0,
            owner_drives: false,
            has_sleeper: false,
            followers: Vec::new(),
        }
    }

    /// Has the progress thread take over now, instead of after its nap.
    pub fn hand_over(&mut self) {
        self.user_turns = 0;
        if let Some(thread) = &self.thread {
            thread.unpark();
        }
    }
}

impl Engine {
    /// Tells the progress thread that it is not needed.
    #[inline(always)]
    pub(crate) fn count_user_turn(&mut self) {
        self.waiters.user_turns = self.waiters.user_turns.saturating_add(1);
    }

    /// Follows the post of a send, a put, a get or an atomic. A thread that only posts makes a turn now
    /// and then, or the progress thread would wake up for each of the peer's answers.
    #[inline(always)]
    pub(crate) fn count_post(&mut self) {
        self.waiters.posts = self.waiters.posts.wrapping_add(1);
        if self.waiters.posts.is_multiple_of(POSTS_PER_TURN) && self.waiters.thread.is_some() {
            self.user_turn(false);
        }
    }

    #[inline]
    pub(super) fn user_turn(&mut self, home: bool) -> bool {
        self.count_user_turn();
        self.progress(home)
    }

    /// Whether the request has ended, after one turn if it had not. Before a turn, `hurry` may end it
    /// and vacate its slot, and returns whether it did.
    #[inline(always)]
    pub(crate) fn check(
        &mut self,
        id: Id,
        home: bool,
        hurry: impl FnOnce(&mut Protocol) -> bool,
    ) -> bool {
        self.protocol.has_ended(id) || self.strive(id, home, hurry).0
    }

    /// Whether a pending request has now ended, and whether anything moved.
    #[inline(always)]
    pub(super) fn strive(
        &mut self,
        id: Id,
        home: bool,
        hurry: impl FnOnce(&mut Protocol) -> bool,
    ) -> (bool, bool) {
        self.count_user_turn();
        if hurry(&mut self.protocol) {
            return (true, true);
        }
        let busy = self.progress(home);
        (self.protocol.has_ended(id), busy)
    }
}

/// Each of these returns None in a forked child.
impl<M: Parts> Core<M> {
    /// One turn on the owner's behalf.
    #[inline]
    pub(crate) fn progress(&self) -> Option<bool> {
        self.progress_as(Sleeper::Owner)
    }

    #[inline]
    fn progress_as(&self, sleeper: Sleeper) -> Option<bool> {
        self.enter(|engine| {
            // The sleeper may be another thread, or another task.
            engine.rouse(sleeper);
            engine.user_turn(M::LOCAL)
        })
    }

    /// Prepares for the owner to sleep on the descriptor.
    pub(crate) fn arm(&self) -> Option<bool> {
        self.enter(|engine| {
            engine.waiters.owner_drives = true;
            if engine.waiters.thread.is_some() {
                self.mailbox.silence(Sleeper::Owner);
                return true;
            }
            // A request may have ended since the owner looked at it.
            !std::mem::take(&mut engine.protocol.has_news) && engine.arm(Sleeper::Owner)
        })
    }

    /// One turn on a queue's behalf.
    #[inline]
    pub(crate) fn turn_loop(&self) -> Option<bool> {
        self.progress_as(Sleeper::Queues)
    }

    /// A descriptor for a queue's event loop. A worker with a thread needs nothing of that, and gives
    /// none.
    pub(crate) fn loop_descriptor(&self) -> Option<io::Result<Option<OwnedFd>>> {
        self.enter(|Engine { alarm, protocol, waiters, .. }| {
            let descriptor = || alarm.descriptor(&mut protocol.routes, Sleeper::Queues);
            waiters.thread.is_none().then(descriptor).transpose()
        })
    }

    /// Prepares for a sleep on such a descriptor. The news of ended requests is left for the owner.
    pub(crate) fn arm_loop(&self) -> Option<bool> {
        self.enter(|engine| {
            if engine.waiters.thread.is_some() {
                engine.waiters.hand_over();
                return true;
            }
            engine.waiters.owner_drives = true;
            let armed = engine.arm(Sleeper::Queues);
            if !armed {
                // Another loop may be asleep, and must take over if this one does not come back.
                self.mailbox.ring(Sleeper::Queues);
            }
            armed
        })
    }

    /// Yields the processor.
    #[cold]
    pub(crate) fn give_way(&self) {
        let start = Instant::now();
        thread::yield_now();
        self.enter(|engine| engine.waiters.patience.has_yielded(start));
    }
}

const POSTS_PER_TURN: u32 = 64;
