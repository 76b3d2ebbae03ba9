//! Waiting as a task. One task keeps rescheduling itself to drive progress, and the others ride along.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::Engine;
use super::core::Core;
use super::mode::Parts;
use crate::protocol::{Id, Protocol};

pub(super) struct Tasks {
    /// The request in whose name a task drives.
    driver: Option<Id>,
    /// When it stops, unless something happens first.
    drive_until: Instant,
    /// Those that rely on it, one of which takes over when it leaves.
    passengers: VecDeque<Id>,
}

impl Default for Tasks {
    fn default() -> Self {
        Self { driver: None, drive_until: Instant::now(), passengers: VecDeque::new() }
    }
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
        let other_drives = self.tasks.driver.is_some_and(|driver| driver != id);
        if !alone && other_drives && Instant::now() < self.tasks.drive_until {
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
        if self.tasks.driver.replace(id) == Some(id) && ended {
            self.waiters.patience.reward(Instant::now() < self.tasks.drive_until);
        }
        if ended && self.tasks.passengers.is_empty() {
            return Polled::Ended;
        }
        let now = Instant::now();
        if busy || first {
            self.tasks.drive_until = now + self.waiters.patience.limit();
        }
        if ended {
            Polled::Ended
        } else if alone || busy || now < self.tasks.drive_until {
            Polled::Driving
        } else if self.waiters.patience.yields() {
            Polled::Yielding
        } else {
            self.tasks.driver = None;
            self.waiters.hand_over();
            Polled::Riding
        }
    }

    /// A request will not be polled again, so another task must drive if it did.
    #[inline]
    pub(crate) fn stop_driving(&mut self, id: Id) {
        if self.tasks.driver.is_some_and(|driver| driver.index == id.index) {
            self.change_driver();
        }
    }

    #[inline(never)]
    fn change_driver(&mut self) {
        self.tasks.driver = None;
        while let Some(next) = self.tasks.passengers.pop_back()
            && !self.protocol.wake_early(next)
        {}
    }

    /// Returns false if the request has ended meanwhile.
    pub(crate) fn ride(&mut self, id: Id, waker: Waker) -> bool {
        self.board(id);
        self.protocol.set_waker(id, waker)
    }

    fn board(&mut self, id: Id) {
        let passengers = &mut self.tasks.passengers;
        if passengers.len() == MAX_PASSENGERS {
            passengers.pop_front();
        }
        passengers.push_back(id);
    }
}

impl<M: Parts> Core<M> {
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
}

const POLL_SPIN: Duration = Duration::from_micros(2);
/// Forgetting a passenger costs at most one nap of the progress thread.
const MAX_PASSENGERS: usize = 64;
