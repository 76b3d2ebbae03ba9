//! Waiting by blocking the thread.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::core::Core;
use super::mode::Parts;
use super::patience::Spin;
use super::{Engine, Mailbox, Sleeper};
use crate::protocol::Id;

/// Where the wakers of many requests report.
pub(crate) trait News {
    fn has_come(&self) -> bool;

    /// Has `waker` woken by the next report, or returns false if there is one already.
    fn listen(&self, waker: &Waker) -> bool;
}

enum Next {
    Return,
    Again,
    Yield,
    /// For at most that long.
    Doze(Bed, Option<Duration>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Bed {
    Descriptor,
    /// Another thread is driving.
    Parked,
}

/// Each of these returns None in a forked child.
impl<M: Parts> Core<M> {
    /// Blocks until the request has ended.
    pub(crate) fn wait(&self, id: Id) -> Option<()> {
        let step = |spin: &mut Spin| {
            self.enter(|engine| {
                let busy = engine.protocol.has_ended(id) || engine.user_turn(M::LOCAL);
                if busy && engine.protocol.has_ended(id) {
                    engine.waiters.patience.reward(!spin.is_spent());
                    return Next::Return;
                }
                engine.go_on(busy, spin, None)
            })
        };
        // The end of a request rouses whoever sleeps on the descriptor.
        self.block(step, |bed| {
            let waker = (bed == Bed::Parked).then(thread_waker);
            waker
                .is_none_or(|waker| self.enter(|it| it.protocol.set_waker(id, waker)) == Some(true))
        })
    }

    /// Blocks until there is news of any of many requests, whose wakers are set, or until the worker's
    /// clock has reached the deadline. Returns whether there is news.
    pub(crate) fn wait_for(&self, news: &impl News, deadline: Option<Instant>) -> Option<bool> {
        let step = |spin: &mut Spin| {
            if news.has_come() {
                return Some(Next::Return);
            }
            self.enter(|engine| {
                let busy = engine.user_turn(M::LOCAL);
                if busy {
                    engine.waiters.patience.reward(!spin.is_spent());
                }
                match deadline.map(|deadline| deadline.saturating_duration_since(engine.now())) {
                    Some(Duration::ZERO) => Next::Return,
                    left => engine.go_on(busy, spin, left),
                }
            })
        };
        // A request's waker may report only after its end has roused the sleeper.
        self.block(step, |bed| match bed {
            Bed::Descriptor => news.listen(&self.mailbox.clone().into()),
            Bed::Parked => news.listen(&thread_waker()),
        })?;
        Some(news.has_come())
    }

    /// `set_alarm` comes before each doze, and returns false if the wait is over already.
    #[inline(always)]
    fn block(
        &self,
        mut step: impl FnMut(&mut Spin) -> Option<Next>,
        set_alarm: impl Fn(Bed) -> bool,
    ) -> Option<()> {
        let (mut spin, mut slept) = (Spin::default(), false);
        loop {
            match step(&mut spin)? {
                Next::Return => break,
                Next::Again => {}
                Next::Yield => self.give_way(),
                Next::Doze(bed, limit) => {
                    match (set_alarm(bed), bed) {
                        (false, _) => {}
                        (true, Bed::Descriptor) => self.sleep(limit),
                        (true, Bed::Parked) => {
                            limit.map_or_else(thread::park, thread::park_timeout)
                        }
                    }
                    self.get_up(bed);
                    (spin, slept) = (Spin::spent(), true);
                }
            }
        }
        if slept {
            self.pass_on_sleeping();
        }
        Some(())
    }

    /// Undoes `prepare_sleep`.
    fn get_up(&self, bed: Bed) {
        if bed == Bed::Descriptor {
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

impl Engine {
    /// What follows a turn that has not ended a wait, of which this much time is `left`.
    #[inline]
    fn go_on(&mut self, busy: bool, spin: &mut Spin, left: Option<Duration>) -> Next {
        if spin.goes_on(busy, self.waiters.patience.limit()) {
            Next::Again
        } else {
            self.prepare_sleep(left)
        }
    }

    #[cold]
    fn prepare_sleep(&mut self, left: Option<Duration>) -> Next {
        if self.waiters.patience.yields() {
            Next::Yield
        } else if self.waiters.thread.is_some() {
            self.waiters.hand_over();
            Next::Doze(Bed::Parked, left)
        } else if self.waiters.has_sleeper {
            self.waiters.followers.push(thread::current());
            Next::Doze(Bed::Parked, left)
        } else if self.arm(Sleeper::Library) {
            self.waiters.has_sleeper = true;
            Next::Doze(Bed::Descriptor, left)
        } else {
            Next::Again
        }
    }
}

/// Wakes the thread that is blocked on the library's descriptor.
impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.ring(Sleeper::Library);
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
