//! The progress thread. It drives the worker when nobody else does, and sleeps when it is idle.
//!
//! It may share a processor with the program, so it stands back whenever a user is driving or is about
//! to. Arming then would also cost the peers a system call for each message.

use std::time::Duration;
use std::{mem, thread};

use super::core::Core;
use super::patience::Spin;
use super::{Engine, Shared, Sleeper};

enum Next {
    Again,
    Nap,
    Sleep,
    Stop,
}

struct Habits {
    spin: Spin,
    /// It has woken a waiter, who will probably drive again.
    expects_user: bool,
    nap: Duration,
    /// The users' count when it last went to sleep.
    posts: u32,
}

pub(super) fn run(core: &Core<Shared>) {
    let mut habits =
        Habits { spin: Spin::default(), expects_user: false, nap: Duration::ZERO, posts: 0 };
    loop {
        let contended = core.is_locked();
        match core.enter(|engine| habits.step(engine, contended)).unwrap_or(Next::Stop) {
            Next::Again => continue,
            Next::Nap => thread::park_timeout(habits.nap),
            Next::Sleep => core.sleep(None),
            Next::Stop => return,
        }
        // It spins again only if it finds work.
        (habits.spin, habits.expects_user) = (Spin::spent(), false);
    }
}

impl Habits {
    fn step(&mut self, engine: &mut Engine, contended: bool) -> Next {
        if engine.waiters.stopping {
            return Next::Stop;
        }
        engine.disarm(Sleeper::Library);
        let busy = engine.progress(true);
        self.expects_user |= engine.protocol.is_waking();
        let (waiters, last_nap) = (&mut engine.waiters, mem::take(&mut self.nap));
        let stands_back = self.expects_user || waiters.posts != self.posts;
        // Long operations make few turns, but hold the lock most of the time.
        if waiters.user_turns >= if contended { 1 } else { BUSY_USERS } {
            self.nap = (2 * last_nap).clamp(FIRST_NAP, LONGEST_NAP);
        } else if self.spin.goes_on(busy, waiters.patience.spin) && (busy || !stands_back) {
            return Next::Again;
        } else if self.expects_user || waiters.user_turns > 0 {
            self.nap = FIRST_NAP;
        } else {
            self.posts = waiters.posts;
            return if engine.arm(Sleeper::Library) { Next::Sleep } else { Next::Again };
        }
        waiters.user_turns = 0;
        Next::Nap
    }
}

/// Users who make this many turns between two of the thread's looks are keeping up by themselves.
const BUSY_USERS: u32 = 8;
const FIRST_NAP: Duration = Duration::from_micros(100);
/// The longest that work can wait when users stop driving without notice.
const LONGEST_NAP: Duration = Duration::from_millis(1);
