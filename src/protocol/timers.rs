//! Deadlines.

use std::time::{Duration, Instant};

use super::jobs::{Job, Queue};
use super::peer::State;
use super::{Id, Protocol};
use crate::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Deadline(Id),
    /// What it means depends on the peer's state.
    Peer(Id),
    /// Look again whether a window or a lease is quiet.
    Revoke(Id),
    /// End the lease of this name.
    Expiry(u128),
    /// Try again to accept.
    Listener(Id),
    /// Look again whether a request's memory has been registered.
    Register(Id),
    /// Queue a peer's job again.
    Job(Id, Queue, Job),
    /// Look whether a peer's rails are draining.
    Drain(Id),
}

impl Protocol {
    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    /// Replaces a request's deadline. None stands for a time too far off to count.
    pub fn set_deadline(&mut self, id: Id, deadline: Option<Instant>) {
        let Some(slot) = self.requests.pending(id) else { return };
        let old = std::mem::replace(&mut slot.deadline, deadline);
        self.move_timer(Timer::Deadline(id), old, deadline);
    }

    pub(super) fn set_peer_timer(&mut self, peer: Id, after: Option<Duration>) {
        let at = after.and_then(|after| self.now.checked_add(after));
        let old = std::mem::replace(&mut self.peers[peer].timer, at);
        self.move_timer(Timer::Peer(peer), old, at);
    }

    pub(super) fn add_timer(&mut self, timer: Timer, after: Duration) {
        self.move_timer(timer, None, Some(self.now + after));
    }

    pub(super) fn move_timer(&mut self, timer: Timer, old: Option<Instant>, new: Option<Instant>) {
        if let Some(old) = old {
            self.timers.remove(&(old, timer));
        }
        if let Some(new) = new {
            self.stirred |= self.next_deadline().is_none_or(|first| new < first);
            self.timers.insert((new, timer));
        }
    }

    /// Fires the timers that are due, and returns whether there were any.
    pub fn expire(&mut self) -> bool {
        let mut fired = false;
        while let Some(&(at, timer)) = self.timers.first()
            && at <= self.now
        {
            self.timers.pop_first();
            fired = true;
            match timer {
                Timer::Deadline(id) => {
                    self.requests[id].deadline = None;
                    self.cancel(id, Error::new(ErrorKind::TimedOut, "its deadline passed"));
                }
                Timer::Peer(peer) => match &self.peers[peer].state {
                    State::Connecting(_) => self.handshake_expired(peer),
                    _ => self.close_expired(peer),
                },
                Timer::Revoke(id) => self.check_revoke(id),
                Timer::Expiry(name) => self.expire_lease(name),
                Timer::Listener(listener) => self.resume_accepting(listener),
                Timer::Register(id) => self.check_registration(id),
                Timer::Job(peer, queue, job) => {
                    if self.peers.get(peer).is_some_and(|peer| peer.is_open()) {
                        self.add_job(peer, queue, job);
                    }
                }
                Timer::Drain(peer) => self.check_drain(peer),
            }
        }
        fired
    }
}
