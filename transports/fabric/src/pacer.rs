//! Wakes a sleeping worker: by the providers' descriptors, or else by a timer.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use crate::ofi::Rest;

pub(crate) struct Pacer {
    epoll: Arc<OwnedFd>,
    timer: OwnedFd,
    /// When the timer rings, if it is set.
    due: Option<Instant>,
    /// The stations' count of events, and since when it has stood.
    activity: (u64, Instant),
    last_step: Instant,
}

impl Pacer {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        epoll::add(&epoll, &timer, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        let now = Instant::now();
        Ok(Self { epoll: Arc::new(epoll), timer, due: None, activity: (0, now), last_step: now })
    }

    pub fn epoll(&self) -> &Arc<OwnedFd> {
        &self.epoll
    }

    /// Stops watching the descriptors that have become readable, until they are armed again. Returns
    /// the time since the last call, without that for which the worker was not running.
    pub fn step(&mut self) -> Duration {
        _ = epoll::wait(&*self.epoll, &mut [MaybeUninit::uninit(); 16], Some(&Timespec::default()));
        let last = std::mem::replace(&mut self.last_step, Instant::now());
        (self.last_step - last).min(10 * LONGEST_NAP)
    }

    /// Returns whether the worker may sleep. The longer nothing has happened, the longer it naps.
    pub fn rest(&mut self, rest: Rest, activity: u64) -> bool {
        match rest {
            Rest::None => return false,
            Rest::Sleep => _ = self.due.take().map(|_| self.set(Duration::ZERO)),
            Rest::Nap => {
                let now = Instant::now();
                if self.activity.0 != activity {
                    self.activity = (activity, now);
                }
                let nap = ((now - self.activity.1) / 8).clamp(SHORTEST_NAP, LONGEST_NAP);
                if self.due.is_none_or(|due| due <= now || due > now + nap) {
                    self.due = Some(now + nap);
                    self.set(nap);
                }
            }
        }
        true
    }

    /// Zero is never. Setting the timer also silences it.
    fn set(&self, after: Duration) {
        let it_value = Timespec { tv_sec: 0, tv_nsec: after.subsec_nanos().into() };
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
            .expect("the descriptor and the time are valid");
    }
}

const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(4);
