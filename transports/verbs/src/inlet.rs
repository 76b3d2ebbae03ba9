//! A station's shared receive queue. It always has a buffer for every credit that peers hold, so no
//! sender ever finds its receiver not ready.
//!
//! Each channel has a window: the buffers that its peer may fill before the channel has read any.
//! Idle ones keep a small one, and busy ones share a fixed number more.

use std::io;
use std::sync::Arc;

use ucp_transport::staging::Slot;

use crate::ibv::{Context, Event, Local, ReceiveQueue, SLOT, Slots};
use crate::station::Counts;

pub(crate) struct Inlet {
    /// Made for the first channel, since a station that has only rails receives nothing.
    queue: Option<Arc<ReceiveQueue>>,
    pub slots: Slots,
    /// For each slot, how many had been posted when it was.
    serials: Vec<u64>,
    posted: u64,
    /// The highest serial that has arrived. Devices take buffers in order, so this also counts
    /// those that a broken queue pair took and never completed.
    taken: u64,
    /// The credits that peers hold.
    promised: usize,
    channels: usize,
    /// What the windows have beyond their floors.
    lent: usize,
    batch: Vec<(u64, Local)>,
}

impl Inlet {
    pub fn new(context: &Arc<Context>) -> Self {
        Self {
            queue: None,
            slots: Slots::new(context.clone(), SLOT),
            serials: Vec::new(),
            posted: 0,
            taken: 0,
            promised: 0,
            channels: 0,
            lent: 0,
            batch: Vec::new(),
        }
    }

    pub fn queue(&mut self, context: &Arc<Context>) -> io::Result<Arc<ReceiveQueue>> {
        let new = || ReceiveQueue::new(context, DEPTH).map(Arc::new);
        let queue = self.queue.clone().map_or_else(new, Ok)?;
        Ok(self.queue.insert(queue).clone())
    }

    /// Whether it has lost so many buffers that it can replace no more.
    pub fn is_worn(&self) -> bool {
        self.slots.total() >= MOST || !self.is_covered()
    }

    pub fn fault(&self) -> Option<Event> {
        self.queue.as_ref().map(|queue| queue.fault())
    }

    /// Makes room for a new channel, and returns its window. The first few start with a wide one, so
    /// that a burst to a peer that is not looking need not wait.
    pub fn admit(&mut self) -> io::Result<usize> {
        self.provide(FLOOR)?;
        self.channels += 1;
        let extra = ((POOL / 2).saturating_sub(self.lent) / 4).min(MAX_WINDOW / 2 - FLOOR);
        Ok(FLOOR + self.lend(extra))
    }

    /// A channel has gone, whose peer still had `credits`.
    pub fn dismiss(&mut self, window: usize, credits: usize) {
        self.channels -= 1;
        self.lent -= window - FLOOR;
        self.promised -= credits;
    }

    /// What a window may grow by, since its peer has run out of credit.
    pub fn widen(&mut self, window: usize) -> usize {
        let limit = if self.is_short() { self.fair_window() } else { MAX_WINDOW };
        self.lend(window.min(limit.saturating_sub(window)).min(POOL - self.lent))
    }

    /// What a window must shrink by, up to `max`, to leave others their share.
    #[inline]
    pub fn narrow(&mut self, window: usize, max: usize) -> usize {
        let cut = if self.is_short() { window.saturating_sub(self.fair_window()) } else { 0 };
        self.lent -= cut.min(max);
        cut.min(max)
    }

    /// To be called before credits go to a peer. Buffers are posted only once they are needed, and
    /// then all that are free in one chain.
    #[inline]
    pub fn promise(&mut self, credits: usize, counts: &mut Counts) -> io::Result<()> {
        self.promised += credits;
        if self.is_covered() { Ok(()) } else { self.refill(counts) }
    }

    /// A peer has used a credit.
    #[inline]
    pub fn redeem(&mut self) {
        self.promised -= 1;
    }

    /// The slot of a completion with this id, if it is a receive's.
    #[inline]
    pub fn arrived(&mut self, id: u64) -> Option<Slot> {
        let index = id.checked_sub(RECEIVE)? as usize;
        self.taken = self.taken.max(self.serials[index]);
        Some(Slot(index))
    }

    #[inline]
    fn is_covered(&self) -> bool {
        self.posted - self.taken >= self.promised as u64
    }

    fn is_short(&self) -> bool {
        self.lent > POOL * 3 / 4
    }

    fn fair_window(&self) -> usize {
        MAX_WINDOW.min(FLOOR + (POOL / self.channels).max(3 * FLOOR))
    }

    /// Returns `extra`, or zero if there is no memory for it.
    fn lend(&mut self, extra: usize) -> usize {
        let granted = !self.slots.is_stunted() && self.provide(extra).is_ok();
        let extra = if granted { extra } else { 0 };
        self.lent += extra;
        extra
    }

    fn provide(&mut self, more: usize) -> io::Result<()> {
        while self.slots.total() < self.channels * FLOOR + self.lent + more + SLACK {
            self.slots.grow()?;
        }
        Ok(())
    }

    #[inline(never)]
    fn refill(&mut self, counts: &mut Counts) -> io::Result<()> {
        self.batch.clear();
        loop {
            self.serials.resize(self.slots.total(), 0);
            while let Some(slot) = self.slots.take() {
                self.posted += 1;
                self.serials[slot.0] = self.posted;
                self.batch
                    .push((RECEIVE + slot.0 as u64, Local::in_slot(&self.slots, &slot, 0, SLOT)));
            }
            // Only buffers that were lost can leave it short. Without more, senders retry.
            if self.is_covered() || self.slots.total() >= MOST || self.slots.grow().is_err() {
                break;
            }
        }
        counts.receive_refills += 1;
        self.queue.as_ref().map_or(Ok(()), |queue| queue.post(&mut self.batch))
    }
}

/// The smallest window that leaves a credit for returning credits, and cannot make that endless.
pub(crate) const FLOOR: usize = 4;
pub(crate) const MAX_WINDOW: usize = 128;
const POOL: usize = 512;
/// Buffers beyond the windows, which make each refill at least this long.
const SLACK: usize = 16;
/// The most receives that can be posted beyond the channels' floors.
pub(crate) const SHARED: usize = POOL + 128;
/// A full station has some 270 channels.
pub(crate) const DEPTH: usize = 2047;
const MOST: usize = DEPTH - 64;
/// Tells the ids of receives from those of other work.
const RECEIVE: u64 = 1 << 63;
