//! Waiting for a request: by blocking, or as a task.
//!
//! A waiter drives progress itself for as long as things keep happening, so that the busy case
//! needs no other thread. Then it hands over to the progress thread, or sleeps on the descriptor.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::core::Core;
use super::mode::Parts;
use super::patience::{Patience, Spin};
use super::{Engine, Mailbox, Sleeper};
use crate::protocol::{Id, Protocol};

pub(super) struct Waiters {
    pub patience: Patience,
    pub thread: Option<Thread>,
    pub stopping: bool,
    /// Turns made by others since the progress thread last looked.
    pub user_turns: u32,
    pub posts: u32,
    /// The owner sleeps on the descriptor, and so can be relied on to drive progress.
    owner_drives: bool,
    /// With no thread, one blocked waiter sleeps on the descriptor, and these wait behind it.
    has_sleeper: bool,
    followers: Vec<Thread>,
    /// The one task that keeps rescheduling itself to drive progress for all.
    driver: Option<Id>,
    /// When it stops, unless something happens first.
    drive_until: Instant,
    /// Tasks that rely on it, one of which takes over when it leaves.
    passengers: VecDeque<Id>,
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
            driver: None,
            drive_until: Instant::now(),
            passengers: VecDeque::new(),
        }
    }

    /// Has the progress thread take over now, instead of after its nap.
    fn hand_over(&mut self) {
        self.user_turns = 0;
        if let Some(thread) = &self.thread {
            thread.unpark();
        }
    }
}

enum Blocked {
    Ended,
    Again,
    Yield,
    /// Another thread is driving.
    Park,
    Sleep,
}

pub(crate) enum Polled {
    Ended,
    /// Come back at once.
    Driving,
    /// The same, after giving other threads a chance.
    Yielding,
    /// Someone else will drive.
    Riding,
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
    fn user_turn(&mut self, home: bool) -> bool {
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
    fn strive(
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

    #[inline]
    fn block(&mut self, id: Id, spin: &mut Spin, home: bool) -> Blocked {
        let busy = self.protocol.has_ended(id) || self.user_turn(home);
        if busy && self.protocol.has_ended(id) {
            self.waiters.patience.reward(!spin.is_spent());
            Blocked::Ended
        } else if spin.goes_on(busy, self.waiters.patience.limit()) {
            Blocked::Again
        } else {
            self.prepare_sleep()
        }
    }

    #[cold]
    fn prepare_sleep(&mut self) -> Blocked {
        if self.waiters.patience.yields() {
            Blocked::Yield
        } else if self.waiters.thread.is_some() {
            self.waiters.hand_over();
            Blocked::Park
        } else if self.waiters.has_sleeper {
            self.waiters.followers.push(thread::current());
            Blocked::Park
        } else if self.arm(Sleeper::Library) {
            self.waiters.has_sleeper = true;
            Blocked::Sleep
        } else {
            Blocked::Again
        }
    }

    /// `first` says that the request has not been polled before. `hurry` is as for `check`.
    #[inline(always)]
    pub(crate) fn poll_request(
        &mut self,
        (id, first): (Id, bool),
        home: bool,
        mut hurry: impl FnMut(&mut Protocol) -> bool,
    ) -> Polled {
        if self.protocol.has_ended(id) {
            self.waiters.patience.reward(false);
            return Polled::Ended;
        }
        let alone = self.waiters.thread.is_none() && !self.waiters.owner_drives;
        let other_drives = self.waiters.driver.is_some_and(|driver| driver != id);
        if !alone && other_drives && Instant::now() < self.waiters.drive_until {
            return Polled::Riding;
        }
        // An answer from a local peer takes less time than a trip through the executor.
        let (mut since, limit) = (None, self.waiters.patience.spin.min(POLL_SPIN));
        let (ended, busy) = loop {
            let (ended, busy) = self.strive(id, home, &mut hurry);
            if ended || busy {
                break (ended, busy);
            }
            let now = Instant::now();
            if now - *since.get_or_insert(now) >= limit {
                break (false, false);
            }
        };
        if self.waiters.driver.replace(id) == Some(id) && ended {
            self.waiters.patience.reward(Instant::now() < self.waiters.drive_until);
        }
        if ended && self.waiters.passengers.is_empty() {
            return Polled::Ended;
        }
        let now = Instant::now();
        if busy || first {
            self.waiters.drive_until = now + self.waiters.patience.limit();
        }
        if ended {
            Polled::Ended
        } else if alone || busy || now < self.waiters.drive_until {
            Polled::Driving
        } else if self.waiters.patience.yields() {
            Polled::Yielding
        } else {
            self.waiters.driver = None;
            self.waiters.hand_over();
            Polled::Riding
        }
    }

    /// A request will not be polled again, so another task must drive if it did.
    #[inline]
    pub(crate) fn stop_driving(&mut self, id: Id) {
        if self.waiters.driver.is_some_and(|driver| driver.index == id.index) {
            self.change_driver();
        }
    }

    #[inline(never)]
    fn change_driver(&mut self) {
        self.waiters.driver = None;
        while let Some(next) = self.waiters.passengers.pop_back()
            && !self.protocol.wake_early(next)
        {}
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

    /// Blocks until the request has ended.
    pub(crate) fn wait(&self, id: Id) -> Option<()> {
        let (mut spin, mut slept) = (Spin::default(), false);
        loop {
            match self.enter(|engine| engine.block(id, &mut spin, M::LOCAL))? {
                Blocked::Ended => break,
                Blocked::Again => {}
                Blocked::Yield => self.give_way(),
                blocked => {
                    self.doze(id, &blocked);
                    (spin, slept) = (Spin::spent(), true);
                }
            }
        }
        if slept {
            self.pass_on_sleeping();
        }
        Some(())
    }

    #[cold]
    pub(crate) fn give_way(&self) {
        let start = Instant::now();
        thread::yield_now();
        self.enter(|engine| engine.waiters.patience.has_yielded(start));
    }

    #[cold]
    fn doze(&self, id: Id, how: &Blocked) {
        if let Blocked::Sleep = how {
            self.sleep(None);
        } else {
            let waker = thread_waker();
            if self.enter(|engine| engine.protocol.set_waker(id, waker)) == Some(true) {
                thread::park();
            }
        }
        self.get_up(how);
    }

    /// Undoes `prepare_sleep`.
    fn get_up(&self, how: &Blocked) {
        if let Blocked::Sleep = how {
            self.enter(|engine| {
                engine.disarm(Sleeper::Library);
                engine.waiters.has_sleeper = false;
            });
        } else {
            let me = thread::current().id();
            self.enter(|engine| engine.waiters.followers.retain(|thread| thread.id() != me));
        }
    }

    /// A waiter that may have been the sleeper is leaving, so another must take its place.
    #[cold]
    fn pass_on_sleeping(&self) {
        self.enter(|engine| {
            let waiters = &mut engine.waiters;
            if waiters.thread.is_none() && !waiters.has_sleeper {
                waiters.followers.drain(..).for_each(|thread| thread.unpark());
            }
        });
    }
}

/// Where the wakers of many requests report.
pub(crate) trait News {
    fn has_come(&self) -> bool;

    /// Has `waker` woken by the next report, or returns false if there is one already.
    fn listen(&self, waker: &Waker) -> bool;
}

/// Waiting for any of many requests, whose wakers are set. Each of these returns None in a forked
/// child.
impl<M: Parts> Core<M> {
    /// Blocks until there is news, or the worker's clock has reached the deadline. Returns whether
    /// there is news.
    pub(crate) fn wait_for(&self, news: &impl News, deadline: Option<Instant>) -> Option<bool> {
        let (mut spin, mut slept) = (Spin::default(), false);
        while !news.has_come() {
            match self.enter(|engine| engine.block_until(deadline, &mut spin, M::LOCAL))? {
                (Blocked::Ended, _) => break,
                (Blocked::Again, _) => {}
                (Blocked::Yield, _) => self.give_way(),
                (blocked, left) => {
                    self.doze_for(news, &blocked, left);
                    (spin, slept) = (Spin::spent(), true);
                }
            }
        }
        if slept {
            self.pass_on_sleeping();
        }
        Some(news.has_come())
    }

    #[cold]
    fn doze_for(&self, news: &impl News, how: &Blocked, limit: Option<Duration>) {
        if let Blocked::Sleep = how {
            // A request's end rouses the sleeper, but its waker may report only after that.
            if news.listen(&self.mailbox.clone().into()) {
                self.sleep(limit);
            }
        } else if news.listen(&thread_waker()) {
            limit.map_or_else(thread::park, thread::park_timeout);
        }
        self.get_up(how);
    }

    /// Drives for a task in the name of `id`, one of its requests, and returns whether the task must
    /// come back at once. If not, that request may be woken early for the task to take over.
    pub(crate) fn poll_for(&self, id: Id, first: bool) -> Option<bool> {
        let polled = self.enter(|engine| {
            let polled = engine.poll_request((id, first), M::LOCAL, |_| false);
            if let Polled::Riding = polled {
                engine.board(id);
            }
            polled
        })?;
        if let Polled::Yielding = polled {
            self.give_way();
        }
        Some(matches!(polled, Polled::Driving | Polled::Yielding))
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
}

/// Wakes the thread that is blocked on the library's descriptor.
impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.ring(Sleeper::Library);
    }
}

impl Engine {
    /// One turn of a wait that only the deadline ends, and the time that is left.
    fn block_until(
        &mut self,
        deadline: Option<Instant>,
        spin: &mut Spin,
        home: bool,
    ) -> (Blocked, Option<Duration>) {
        let busy = self.user_turn(home);
        let left = deadline.map(|deadline| deadline.saturating_duration_since(self.now()));
        if busy {
            self.waiters.patience.reward(!spin.is_spent());
        }
        let blocked = if left == Some(Duration::ZERO) {
            Blocked::Ended
        } else if spin.goes_on(busy, self.waiters.patience.limit()) {
            Blocked::Again
        } else {
            self.prepare_sleep()
        };
        (blocked, left)
    }

    /// Returns false if the request has ended meanwhile.
    pub(crate) fn ride(&mut self, id: Id, waker: Waker) -> bool {
        self.board(id);
        self.protocol.set_waker(id, waker)
    }

    fn board(&mut self, id: Id) {
        let passengers = &mut self.waiters.passengers;
        if passengers.len() == MAX_PASSENGERS {
            passengers.pop_front();
        }
        passengers.push_back(id);
    }
}

/// Blocks on a future that someone else drives.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    let (mut future, waker) = (pin!(future), thread_waker());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

fn thread_waker() -> Waker {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    fn new() -> Waker {
        Arc::new(Unpark(thread::current())).into()
    }

    thread_local!(static WAKER: Waker = new());
    WAKER.try_with(Waker::clone).unwrap_or_else(|_| new())
}

const POSTS_PER_TURN: u32 = 64;
const POLL_SPIN: Duration = Duration::from_micros(2);
/// Forgetting a passenger costs at most one nap of the progress thread.
const MAX_PASSENGERS: usize = 64;
