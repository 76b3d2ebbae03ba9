//! The descriptors that wake a sleeping worker.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::mailbox::{Mailbox, Sleeper};
use crate::protocol::Routes;

/// What wakes a worker besides its drivers.
pub(crate) struct Alarm {
    pub mailbox: Arc<Mailbox>,
    timer: OwnedFd,
    set_for: Option<Instant>,
}

impl Alarm {
    /// Also returns the library's descriptor and the owner's.
    pub fn new(routes: &mut Routes) -> io::Result<(Self, [OwnedFd; 2])> {
        let mailbox = Arc::new(Mailbox::new()?);
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let alarm = Self { mailbox, timer, set_for: None };
        let [library, owner] =
            [Sleeper::Library, Sleeper::Owner].map(|sleeper| alarm.descriptor(routes, sleeper));
        Ok((alarm, [library?, owner?]))
    }

    /// A new descriptor, which is readable while a driver's is, or while the timer or the sleeper's
    /// bell rings.
    pub(super) fn descriptor(&self, routes: &mut Routes, sleeper: Sleeper) -> io::Result<OwnedFd> {
        let descriptor = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let drivers = routes.drivers().filter_map(|driver| (*driver).descriptor());
        for fd in drivers.chain([self.mailbox.bell(sleeper), self.timer.as_fd()]) {
            epoll::add(&descriptor, fd, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(descriptor)
    }

    /// `at` is later than `now`. Setting the timer also silences it.
    pub(super) fn set(&mut self, at: Option<Instant>, now: Instant) {
        if std::mem::replace(&mut self.set_for, at) != at {
            let never = Timespec::default();
            let it_value = at.and_then(|at| (at - now).try_into().ok()).unwrap_or(never);
            let setting = Itimerspec { it_interval: never, it_value };
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
                .expect("the descriptor and the time are valid");
        }
    }
}
