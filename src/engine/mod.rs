//! Runs the protocol in the real world: it polls the drivers, reads the clock and sleeps.

mod alarm;
mod blocking;
mod core;
mod lock;
mod locked;
mod mailbox;
mod mode;
mod owner;
mod patience;
mod tasks;
mod thread;
mod waiting;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use alarm::Alarm;
pub(crate) use blocking::{News, block_on};
pub use mailbox::Mailbox;
pub use mode::{Local, Mode, Shared};
pub(crate) use owner::{Handle, Owner};
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
pub(crate) use tasks::Polled;
use ucp_transport::{Turn, Wake};

use self::mailbox::Sleeper;
use self::tasks::Tasks;
use self::waiting::Waiters;
use crate::protocol::{Deferred, Protocol};

/// All that a worker's lock guards.
pub struct Engine {
    pub(crate) protocol: Protocol,
    alarm: Alarm,
    waiters: Waiters,
    tasks: Tasks,
    wakes: Vec<Wake>,
    /// An empty list, for which a long one of deferred work is exchanged. It comes back after the unlock.
    spare: Arc<Mutex<Vec<Deferred>>>,
    /// The coarse clock's reading at the last turn.
    tick: i64,
    /// Which sleepers must be woken if there is work, as bits.
    armed: u8,
    /// The next turn must poll everything.
    thorough: bool,
    /// A deadline is too near for the coarse clock.
    deadline_near: bool,
    /// Time comes from the network, and moves only when that is polled.
    simulated: bool,
    /// How many turns in a row have had work without polling the drivers.
    unpolled: usize,
}

impl Engine {
    pub(crate) fn new(protocol: Protocol, alarm: Alarm, spin: Duration) -> Self {
        Self {
            simulated: protocol.routes.network.now().is_some(),
            protocol,
            alarm,
            waiters: Waiters::new(spin),
            tasks: Tasks::default(),
            wakes: Vec::new(),
            spare: Arc::default(),
            tick: 0,
            armed: 0,
            thorough: true,
            deadline_near: false,
            unpolled: 0,
        }
    }

    /// One turn, which returns whether anything moved. `home` is as in [`Turn`].
    ///
    /// What needs a system call is looked at once per tick of the coarse clock (1 to 10 ms), so
    /// that a worker whose peers are all local makes none in between.
    #[inline(never)]
    pub(crate) fn progress(&mut self, home: bool) -> bool {
        let tick = tick();
        let mut busy = false;
        let thorough = tick != self.tick || self.thorough || self.simulated;
        if thorough {
            busy = self.look_around(tick, home);
        }
        busy |= self.protocol.turn();
        self.unpolled +=
            1 + std::mem::take(&mut self.protocol.moved) / BYTES_PER_POLL * MAX_UNPOLLED;
        if !thorough && (!busy || self.unpolled >= MAX_UNPOLLED) {
            busy |= self.poll(Turn { thorough: false, home }) && self.protocol.turn();
        }
        if thorough || self.deadline_near {
            busy |= self.check_timers();
        }
        if self.is_armed() {
            self.check_drivers();
        }
        busy
    }

    /// Makes a turn if none was made during this tick. Operations that need nothing of the peer
    /// call it, or with no progress thread a loop of them would never notice the peer's death.
    #[inline]
    pub(crate) fn keep_up(&mut self) {
        if self.waiters.thread.is_none() && tick() != self.tick {
            self.catch_up();
        }
    }

    #[cold]
    fn catch_up(&mut self) {
        // The real clock must not decide anything in a simulation.
        if !self.simulated {
            self.progress(false);
        }
    }

    /// Reads the clock, for the protocol too.
    pub(crate) fn now(&mut self) -> Instant {
        self.protocol.now = self.protocol.routes.network.now().unwrap_or_else(Instant::now);
        self.protocol.now
    }

    /// To be called after a deadline has been set.
    pub(crate) fn watch_deadlines(&mut self) {
        let near = |at: Instant| at.saturating_duration_since(self.protocol.now) < NEAR;
        self.deadline_near = self.protocol.next_deadline().is_some_and(near);
    }

    /// Prepares for a sleep on the descriptor, and returns false if there is work to do first.
    fn arm(&mut self, sleeper: Sleeper) -> bool {
        self.alarm.mailbox.silence(sleeper);
        let now = self.now();
        let idle = !self.alarm.mailbox.has_mail()
            && self.protocol.park_all()
            && !self.protocol.is_untidy()
            && self.protocol.routes.drivers().all(|driver| driver.arm())
            && self.protocol.next_deadline().is_none_or(|at| at > now);
        self.disarm(sleeper);
        self.thorough = true;
        if idle {
            self.alarm.set(self.protocol.next_deadline(), now);
            if std::mem::take(&mut self.protocol.stirred) {
                self.rouse_all();
            }
            self.armed |= 1 << sleeper as u8;
        }
        idle
    }

    #[inline(always)]
    fn is_armed(&self) -> bool {
        self.armed != 0
    }

    /// Whether something must be done before the lock is released.
    #[inline(always)]
    fn has_loose_ends(&self) -> bool {
        self.protocol.is_untidy() || (self.is_armed() && self.protocol.stirred)
    }

    /// The sleeper is awake. Returns whether it had been armed.
    #[inline]
    fn disarm(&mut self, sleeper: Sleeper) -> bool {
        let armed = self.armed & 1 << sleeper as u8 != 0;
        self.armed &= !(1 << sleeper as u8);
        self.thorough |= armed;
        armed
    }

    #[inline]
    fn rouse(&mut self, sleeper: Sleeper) {
        if self.disarm(sleeper) {
            self.alarm.mailbox.ring(sleeper);
        }
    }

    fn rouse_all(&mut self) {
        Sleeper::ALL.into_iter().for_each(|sleeper| self.rouse(sleeper));
    }

    #[cold]
    fn look_around(&mut self, tick: i64, home: bool) -> bool {
        self.now();
        if std::mem::replace(&mut self.tick, tick) != tick {
            self.protocol.cool();
        }
        self.thorough = false;
        let mail = self.alarm.mailbox.deliver(&mut self.protocol);
        self.poll(Turn { thorough: true, home }) | mail
    }

    /// Returns whether a driver had news.
    #[inline]
    fn poll(&mut self, turn: Turn) -> bool {
        self.unpolled = 0;
        let use_network = turn.thorough || self.protocol.uses_network();
        let routes = &mut self.protocol.routes;
        for transport in &mut routes.transports {
            transport.poll(turn, &mut self.wakes);
        }
        if use_network {
            routes.network.poll(turn, &mut self.wakes);
        }
        let news = !self.wakes.is_empty();
        if news {
            self.pass_on_wakes();
        }
        news
    }

    #[inline(never)]
    fn pass_on_wakes(&mut self) {
        for wake in self.wakes.drain(..) {
            self.protocol.wake(wake);
        }
    }

    /// A turn behind a sleeper's back may leave a driver with work that only the sleeper can do.
    #[cold]
    fn check_drivers(&mut self) {
        self.protocol.stirred |= !self.protocol.routes.drivers().all(|driver| driver.arm());
    }

    #[inline(never)]
    fn check_timers(&mut self) -> bool {
        self.now();
        let fired = self.protocol.expire();
        self.watch_deadlines();
        fired
    }
}

/// Differs from one tick of the kernel's to the next, and costs a few nanoseconds.
#[inline]
fn tick() -> i64 {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    time.tv_sec << 30 | time.tv_nsec
}

/// Longer than any tick.
const NEAR: Duration = Duration::from_millis(11);
/// A busy lane keeps the drivers from being polled for at most this many turns.
const MAX_UNPOLLED: usize = 16;
/// A turn that moves this much takes far longer than a poll, so one follows it.
const BYTES_PER_POLL: usize = 128 << 10;
