//! Fences. What is posted after one waits in its queue until the puts, gets and atomics before it
//! have had their whole effect.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use super::request::Op;
use super::slots::Slot;
use super::{Id, Protocol};

#[derive(Default)]
pub(super) struct Fences {
    /// For each that has not been passed, the serial number of the last request before it.
    standing: VecDeque<NonZeroU64>,
    /// The requests that they are waiting for, oldest first.
    earlier: VecDeque<Id>,
    /// That number for the last fence, whether or not it has been passed.
    last: Option<NonZeroU64>,
}

impl Fences {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.standing.is_empty()
    }

    /// Whether a request must wait. A part of a batch counts as posted with that.
    #[inline]
    pub fn holds(&self, id: Id, slot: &Slot) -> bool {
        self.standing.front().is_some_and(|last| slot.parent.unwrap_or(id).serial > *last)
    }
}

impl Protocol {
    pub fn fence(&mut self, peer: Id) {
        let state = &mut *self.peers[peer];
        if state.refusal.is_some() {
            return;
        }
        let fences = &mut state.fences;
        let old = state.requests.partition_point(|id| Some(id.serial) <= fences.last);
        let is_access =
            |id: &&Id| self.requests.get(**id).is_some_and(|slot| slot.verb.is_access());
        let before = fences.earlier.len();
        fences.earlier.extend(state.requests.range(old..).filter(is_access));
        let last = *fences.last.insert(self.requests.last_serial());
        // With only messages since the last fence, that one does for both.
        if fences.is_empty() || fences.earlier.len() > before {
            fences.standing.push_back(last);
            if self.settle_fences(peer) && !self.peers[peer].fences.is_empty() {
                self.activate(peer);
            }
        }
    }

    /// Takes down the fences that have been passed, and asks for what the next one needs. Returns
    /// whether that leaves something to send.
    pub(super) fn settle_fences(&mut self, peer: Id) -> bool {
        let is_under_way = |id: &Id| {
            let slot = self.requests.get(*id);
            slot.is_some_and(|slot| !slot.ended && !matches!(slot.op, Op::Notifying(_)))
        };
        let (state, mut passed) = (&mut *self.peers[peer], false);
        while let Some(&last) = state.fences.standing.front() {
            while state.fences.earlier.pop_front_if(|id| !is_under_way(id)).is_some() {}
            if state.fences.earlier.front().is_some_and(|id| id.serial <= last)
                || state.rails.have_puts()
            {
                return passed;
            }
            // On a lane with only frames, nothing can pass those that have been sent.
            let written = if state.has_direct_access() { state.out.written } else { 0 };
            let asks = state.epochs.ask_about(written) | state.rails.ask_for_read_backs();
            if asks || state.epochs.confirmed < written || state.rails.await_read_backs() {
                return passed || asks;
            }
            state.fences.standing.pop_front();
            passed = true;
        }
        passed
    }
}
