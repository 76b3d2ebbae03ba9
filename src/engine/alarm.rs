//! The one descriptor on which a worker sleeps.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::Mailbox;
use crate::protocol::Routes;

/// What wakes a worker besides its drivers.
pub(crate) struct Alarm {
    pub mailbox: Arc<Mailbox>,
    timer: OwnedFd,
    set_for: Option<Instant>,
}

impl Alarm {
    /// Also returns the descriptor, which is readable while a driver's is, or the alarm rings.
    pub fn new(routes: &mut Routes) -> io::Result<(Self, OwnedFd)> {
        let mailbox = Arc::new(Mailbox::new()?);
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let descriptor = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let drivers = routes.drivers().filter_map(|driver| (*driver).descriptor());
        for fd in drivers.chain([mailbox.as_fd(), timer.as_fd()]) {
            epoll::add(&descriptor, fd, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok((Self { mailbox, timer, set_for: None }, descriptor))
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
