//! Flushes, and the wait for readiness.
//!
//! Each flush ends an epoch. It is over when every operation of that epoch and the earlier ones has
//! ended, and the peer has confirmed the count of frames that they sent.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::credit::MESSAGE_OVERHEAD;
use super::request::Op;
use super::table::enqueue;
use super::wire::Frame;
use super::{Id, Protocol, Verb};
use crate::memory::{Held, Refusal};
use crate::{Error, Outcome};

#[derive(Default)]
pub(super) struct Epochs {
    /// Those that a flush has ended, oldest first.
    past: VecDeque<Epoch>,
    present: Epoch,
    /// The present one's number.
    current: u64,
    /// The weight of all outbound operations that have not ended.
    load: usize,
    /// Requests that are waiting for the load to fall.
    ready: VecDeque<Id>,
    /// How many counted frames the peer has been asked about, and has confirmed.
    asked: u64,
    pub confirmed: u64,
    /// The epoch that a close ended is over, and this is the first failure from there on. No later
    /// flush may take that from the close.
    closed: Option<Option<Error>>,
    /// The peer should be asked.
    ask: bool,
}

#[derive(Default)]
struct Epoch {
    /// How many of its operations have not ended.
    open: usize,
    /// How many counted frames had been sent when the last one did.
    mark: u64,
    /// The first failure that nobody saw.
    fault: Option<Error>,
    flush: Option<Id>,
}

impl Epochs {
    #[inline]
    pub fn current(&self) -> u64 {
        self.current
    }

    /// Whether every outbound operation has ended.
    pub fn is_drained(&self) -> bool {
        self.load == 0
    }

    /// Counts an operation of `len` bytes, and returns its epoch.
    #[inline]
    pub fn begin(&mut self, len: usize) -> u64 {
        self.present.open += 1;
        self.load = self.load.wrapping_add(MESSAGE_OVERHEAD.wrapping_add(len));
        self.current
    }

    /// Counts more bytes for an operation that has begun.
    pub fn add_load(&mut self, len: usize) {
        self.load = self.load.wrapping_add(len);
    }

    /// Has the peer asked to confirm this many frames, and returns false if it has been already.
    pub fn ask_about(&mut self, count: u64) -> bool {
        self.asked.max(self.confirmed) < count && !std::mem::replace(&mut self.ask, true)
    }

    /// Counts one more operation, of no bytes, in an epoch that has one. Returns its number.
    pub fn prolong(&mut self, number: u64) -> u64 {
        self.get(number).open += 1;
        self.load = self.load.wrapping_add(MESSAGE_OVERHEAD);
        number
    }

    /// Counts an operation's end, and returns whether something may have been waiting for it.
    #[inline]
    pub fn end(&mut self, number: u64, len: usize, sent: u64, fault: Option<&Error>) -> bool {
        self.load = self.load.wrapping_sub(MESSAGE_OVERHEAD.wrapping_add(len));
        let past = number < self.current;
        let epoch = self.get(number);
        epoch.open -= 1;
        epoch.mark = sent;
        if epoch.fault.is_none() {
            epoch.fault = fault.cloned();
        }
        let drained = past && epoch.open == 0;
        self.ask |= drained;
        drained || (!self.ready.is_empty() && self.load < READY_BELOW)
    }

    /// Keeps a failure for the next flush.
    pub fn add_fault(&mut self, error: &Error) {
        self.present.fault.get_or_insert_with(|| error.clone());
    }

    /// The first failure that no flush has reported, or that a close must.
    pub fn fault(&self) -> Option<&Error> {
        let faults = self.past.iter().chain([&self.present]).map(|epoch| &epoch.fault);
        self.closed.iter().chain(faults).find_map(Option::as_ref)
    }

    /// An epoch that is over counts as the oldest that is not.
    #[inline]
    fn get(&mut self, number: u64) -> &mut Epoch {
        let age = self.current.saturating_sub(number) as usize;
        let index = self.past.len().saturating_sub(age);
        self.past.get_mut(index).unwrap_or(&mut self.present)
    }
}

impl Protocol {
    pub fn flush(&mut self, peer: Id) -> Id {
        let state = &self.peers[peer];
        if state.reason().is_some() {
            return self.conclude(Verb::Flush, peer);
        }
        let id = self.start(Verb::Flush, Some(peer), Held::NOTHING, Op::Waiting);
        self.end_epoch(peer, Some(id));
        id
    }

    pub(super) fn end_epoch(&mut self, peer: Id, flush: Option<Id>) {
        let state = &mut *self.peers[peer];
        let epochs = &mut state.epochs;
        let present = std::mem::take(&mut epochs.present);
        epochs.past.push_back(Epoch { mark: state.out.sent, flush, ..present });
        epochs.current += 1;
        epochs.ask = true;
        state.messages_out.hasten();
        self.flush_rails(peer);
        self.kick(peer);
        self.settle_flushes(peer);
    }

    /// Ends what [`Epochs::prolong`] began.
    pub(super) fn end_in_epoch(&mut self, peer: Id, epoch: u64, fault: Option<&Error>) {
        let state = &mut *self.peers[peer];
        if state.epochs.end(epoch, 0, state.out.sent, fault) {
            self.activate(peer);
        }
    }

    /// Ends once the endpoint is connected and has little in flight.
    pub fn ready(&mut self, peer: Id) -> Id {
        if let Some(refusal) = self.peers[peer].refusal.clone() {
            return self.refuse(Verb::Ready, Some(peer), Held::NOTHING, refusal);
        }
        let id = self.start(Verb::Ready, Some(peer), Held::NOTHING, Op::Waiting);
        enqueue(&mut self.peers[peer].epochs.ready, id, |id| self.requests.is_pending(*id));
        self.settle_flushes(peer);
        id
    }

    /// Ends the flushes and the waits for readiness that are over.
    pub(super) fn settle_flushes(&mut self, peer: Id) {
        if !self.peers[peer].is_open() {
            return;
        }
        while let epochs = &mut self.peers[peer].epochs
            && let Some(over) =
                epochs.past.pop_front_if(|it| it.open == 0 && it.mark <= epochs.confirmed)
        {
            if over.flush.is_none() || matches!(epochs.closed, Some(None)) {
                epochs.closed = Some(over.fault.clone());
            }
            let flush = over.flush.and_then(|id| Some((id, self.requests.pending(id)?)));
            if let Some(fault) = &over.fault
                && flush.as_ref().is_none_or(|(_, slot)| !slot.observed)
            {
                epochs.get(0).fault = Some(fault.clone());
            }
            match (flush, over.fault) {
                (Some((id, slot)), Some(fault)) => {
                    slot.op = Op::Reporting;
                    self.fail(id, fault);
                }
                (Some((id, _)), None) => self.finish(id),
                (None, _) => {}
            }
        }
        while let epochs = &mut self.peers[peer].epochs
            && let Some(id) = epochs.ready.pop_front_if(|_| epochs.load < READY_BELOW)
        {
            if self.requests.is_pending(id) {
                self.finish(id);
            }
        }
    }

    /// Answers the peer's flush, and asks about this side's. Returns false if the lane is full.
    pub(super) fn transmit_flush(&mut self, peer: Id) -> bool {
        let state = &mut *self.peers[peer];
        let (epochs, out) = (&mut state.epochs, &mut state.out);
        if !state.closing.confirm(out) {
            return false;
        }
        if epochs.ask && epochs.asked < out.sent {
            if !out.signal(Frame::Flush {}) {
                return false;
            }
            epochs.asked = out.sent;
        }
        epochs.ask = false;
        true
    }

    pub(super) fn on_flush(&mut self, peer: Id) {
        self.peers[peer].closing.owes_count = true;
        self.activate(peer);
    }

    /// `refused` says why puts of some epochs in a range did not land.
    pub(super) fn on_flushed(
        &mut self,
        peer: Id,
        count: u64,
        refused: Option<(Refusal, RangeInclusive<u64>)>,
    ) -> Result<(), Error> {
        let state = &mut *self.peers[peer];
        if !(state.epochs.confirmed..=state.out.sent).contains(&count) {
            return Err(Error::protocol("a confirmation of frames that were not sent"));
        }
        if let Some((refusal, numbers)) = refused {
            let verb = if refusal == Refusal::Alignment { Verb::Atomic } else { Verb::Put };
            let error = state.blame(refusal.into()).during(verb.name()).having(Outcome::Unknown);
            let epochs = &mut state.epochs;
            let oldest = epochs.current - epochs.past.len() as u64;
            let [first, last] =
                [numbers.start(), numbers.end()].map(|n| oldest.max(*n).min(epochs.current));
            for number in first..=last {
                epochs.get(number).fault.get_or_insert_with(|| error.clone());
            }
        }
        state.epochs.confirmed = count;
        self.settle_flushes(peer);
        self.activate(peer);
        Ok(())
    }
}

/// `ready` waits while this much is in flight.
const READY_BELOW: usize = 8 << 20;
