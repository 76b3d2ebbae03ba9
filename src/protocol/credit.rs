//! Flow control. A peer may send only what it has credit for, and all credit comes out of the
//! worker's budget, so memory is bounded whatever peers do.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use ucp_transport::Traits;

use super::outlet::Outlet;
use super::peer::Peer;
use super::wire::Frame;
use super::{Id, Limits, Protocol, Verb};
use crate::Error;
use crate::memory::Payload;

/// Each class has credit of its own, so one that is not read never blocks another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// Bytes of eager tagged messages.
    Tagged,
    /// Bytes.
    Stream,
    /// Tagged messages that are announced by their header alone.
    Announced,
    /// Bytes of eager active messages, and of the others' heads.
    Active,
}

impl Class {
    pub const ALL: [Self; 4] = [Self::Tagged, Self::Stream, Self::Announced, Self::Active];

    /// What each endpoint starts with, and adds to the budget while it is open.
    const fn floor(self) -> usize {
        if matches!(self, Self::Announced) { 64 } else { 128 << 10 }
    }

    /// The most credit that a sender has at once.
    const fn max_window(self) -> usize {
        if matches!(self, Self::Announced) { 4096 } else { 4 << 20 }
    }

    /// The least that is worth a frame.
    const fn step(self) -> usize {
        if matches!(self, Self::Announced) { 1 } else { self.floor() / 4 }
    }

    /// The most that one frame can need, where a sender cannot cut it to its credit.
    const fn max_cost(self) -> usize {
        match self {
            Self::Stream | Self::Announced => 0,
            Self::Tagged | Self::Active => MESSAGE_OVERHEAD + Traits::MAX_EAGER,
        }
    }

    const fn pool(self) -> usize {
        matches!(self, Self::Announced) as usize
    }
}

/// The credit that an eager message takes: what it costs to keep.
#[inline]
pub(super) fn eager_cost(len: usize) -> usize {
    MESSAGE_OVERHEAD + Payload::footprint(len)
}

/// The same for an active message, which has a box however few its bytes.
#[inline]
pub(super) fn active_cost(size: usize) -> usize {
    eager_cost(size.max(MESSAGE_OVERHEAD))
}

/// One endpoint's credit, in both directions.
#[derive(Default)]
pub(super) struct Credits {
    classes: [Credit; 4],
    /// The free bytes that the peer was last found to need for a flush.
    flush_needs: usize,
}

#[derive(Default)]
pub(super) struct Credit {
    /// What this side may still send.
    pub available: usize,
    /// The peer has no more to give for now, so waiting for it is no use.
    pub exhausted: bool,
    /// What the peer may still send, counting what it has not been told yet.
    granted: usize,
    /// What it has sent that is still here.
    stored: usize,
    /// What `granted` is topped up to. It doubles as it is used.
    window: usize,
    /// Granted, and not yet sent.
    owed: usize,
    /// What `exhausted` should be at the peer, and whether it must be told.
    dry: bool,
    news: bool,
}

impl Credit {
    /// Only what the peer has been told counts, or one that never reads could cause endless replies.
    #[inline(always)]
    pub fn covers(&self, cost: usize) -> bool {
        cost <= self.granted - self.owed
    }

    #[inline(always)]
    pub fn check(&self, cost: usize) -> Result<(), Error> {
        if self.covers(cost) { Ok(()) } else { Err(overdrawn()) }
    }

    /// Below this the sender may be about to stall.
    #[inline]
    fn is_low(&self, class: Class) -> bool {
        self.granted < self.window / 2 || self.granted < class.max_cost()
    }
}

impl Credits {
    /// Tells the peer what it has been granted, and returns whether the lane took it all.
    #[inline]
    pub fn send(&mut self, out: &mut Outlet) -> bool {
        for (credit, class) in self.classes.iter_mut().zip(Class::ALL) {
            if credit.news {
                if !out.signal(Frame::Credit { class, amount: credit.owed, dry: credit.dry }) {
                    return false;
                }
                (credit.owed, credit.news) = (0, false);
            }
        }
        true
    }
}

impl Index<Class> for Credits {
    type Output = Credit;

    #[inline]
    fn index(&self, class: Class) -> &Credit {
        &self.classes[class as usize]
    }
}

impl IndexMut<Class> for Credits {
    #[inline]
    fn index_mut(&mut self, class: Class) -> &mut Credit {
        &mut self.classes[class as usize]
    }
}

/// What a worker may keep for its peers: bytes, and announcements.
pub(super) struct Budget {
    pools: [Pool; 2],
    /// Enough has been freed for a starved peer.
    relief: bool,
}

struct Pool {
    limit: usize,
    /// Granted or stored.
    used: usize,
    /// Peers that were given less than they need, by how much must be free to try again.
    starved: BTreeSet<(usize, Id)>,
}

impl Pool {
    fn free(&self) -> usize {
        self.limit.saturating_sub(self.used)
    }

    fn can_relieve(&self) -> bool {
        self.starved.first().is_some_and(|(need, _)| *need <= self.free())
    }
}

impl Budget {
    pub fn new(limits: &Limits) -> Self {
        let pool = |limit: usize| Pool {
            limit: limit.min(usize::MAX / 2),
            used: 0,
            starved: BTreeSet::new(),
        };
        Self { pools: [pool(limits.memory_budget), pool(limits.max_announced)], relief: false }
    }

    /// Bytes that are neither granted nor stored.
    pub fn free_bytes(&self) -> usize {
        self.free(Class::Tagged)
    }

    /// Bytes that are.
    pub fn used_bytes(&self) -> usize {
        self.pools[Class::Tagged.pool()].used
    }

    /// Counts bytes that are kept without credit. They may exceed the limit.
    pub fn charge_bytes(&mut self, len: usize) {
        self.pools[Class::Tagged.pool()].used += len;
    }

    #[inline]
    pub fn has_relief(&self) -> bool {
        self.relief
    }

    fn free(&self, class: Class) -> usize {
        self.pools[class.pool()].free()
    }
}

impl Peer {
    /// Accounts for what has arrived under checked credit, and is `kept` until a `refund`. Returns
    /// whether [`Protocol::settle_credit`] must follow.
    #[inline(always)]
    #[must_use]
    pub fn spend(&mut self, budget: &mut Budget, class: Class, cost: usize, kept: bool) -> bool {
        if class == Class::Stream {
            self.counts.add(Verb::StreamReceive, cost);
        }
        let (credit, pool) = (&mut self.credits[class], &mut budget.pools[class.pool()]);
        credit.granted -= cost;
        if kept {
            credit.stored += cost;
        } else {
            pool.used -= cost;
        }
        credit.is_low(class) || (!kept && !pool.starved.is_empty())
    }
}

impl Protocol {
    /// Gives an endpoint that has just opened its first credit.
    pub(super) fn open_credits(&mut self, peer: Id) {
        for class in Class::ALL {
            self.budget.pools[class.pool()].limit += class.floor();
        }
        for class in Class::ALL {
            self.peers[peer].credits[class].window = class.floor() / 2;
            self.top_up(peer, class);
        }
    }

    /// Takes back what an endpoint that has closed can no longer use.
    pub(super) fn close_credits(&mut self, peer: Id) {
        let flush_needs = self.peers[peer].credits.flush_needs;
        for class in Class::ALL {
            let pool = &mut self.budget.pools[class.pool()];
            pool.limit -= class.floor();
            pool.starved.remove(&(class.step(), peer));
            pool.starved.remove(&(flush_needs, peer));
            let credit = &mut self.peers[peer].credits[class];
            credit.owed = 0;
            let granted = std::mem::take(&mut credit.granted);
            self.free(class, granted);
        }
    }

    pub(super) fn on_credit(&mut self, peer: Id, class: Class, amount: usize, dry: bool) {
        let credit = &mut self.peers[peer].credits[class];
        (credit.available, credit.exhausted) = (credit.available.saturating_add(amount), dry);
        self.activate(peer);
    }

    #[inline(always)]
    pub(super) fn check_credit(&self, peer: Id, class: Class, cost: usize) -> Result<(), Error> {
        self.peers[peer].credits[class].check(cost)
    }

    /// [`Peer::spend`], and what follows.
    #[inline(always)]
    pub(super) fn spend(&mut self, peer: Id, class: Class, cost: usize, kept: bool) {
        if self.peers[peer].spend(&mut self.budget, class, cost, kept) {
            self.settle_credit(peer, class);
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn settle_credit(&mut self, peer: Id, class: Class) {
        self.look_for_relief(class);
        self.top_up_if_low(peer, class);
    }

    /// Counts what has been given back, as if the peer had sent it again.
    pub(super) fn store_again(&mut self, peer: Id, class: Class, cost: usize) {
        self.budget.pools[class.pool()].used += cost;
        if let Some(peer) = self.peers.get_mut(peer) {
            peer.credits[class].stored += cost;
        }
    }

    /// Accounts for what is no longer kept. The peer may be gone.
    #[inline]
    pub(super) fn refund(&mut self, peer: Id, class: Class, cost: usize) {
        self.free(class, cost);
        let Some(state) = self.peers.get_mut(peer) else { return };
        state.credits[class].stored -= cost;
        self.top_up_if_low(peer, class);
    }

    /// Undoes `Budget::charge_bytes`.
    #[inline]
    pub(super) fn refund_bytes(&mut self, len: usize) {
        self.free(Class::Tagged, len);
    }

    #[inline(always)]
    fn free(&mut self, class: Class, amount: usize) {
        self.budget.pools[class.pool()].used -= amount;
        if amount > 0 {
            self.look_for_relief(class);
        }
    }

    #[inline(always)]
    fn look_for_relief(&mut self, class: Class) {
        let pool = &self.budget.pools[class.pool()];
        if !pool.starved.is_empty() && pool.can_relieve() {
            (self.budget.relief, self.stirred) = (true, true);
        }
    }

    /// Has the peer's hastened messages tried again when `len` bytes are free.
    pub(super) fn await_bytes(&mut self, peer: Id, len: usize) {
        let starved = &mut self.budget.pools[Class::Tagged.pool()].starved;
        let before = std::mem::replace(&mut self.peers[peer].credits.flush_needs, len);
        if before != Class::Tagged.step() {
            starved.remove(&(before, peer));
        }
        starved.insert((len, peer));
    }

    /// Lets the peers that went short try again, for as long as there is enough.
    #[cold]
    pub(super) fn relieve_starved(&mut self) {
        self.budget.relief = false;
        for index in 0..self.budget.pools.len() {
            for _ in 0..self.budget.pools[index].starved.len() {
                let pool = &mut self.budget.pools[index];
                let Some(Some((_, peer))) = pool.can_relieve().then(|| pool.starved.pop_first())
                else {
                    break;
                };
                for class in Class::ALL {
                    self.top_up_if_low(peer, class);
                }
                self.fetch_hastened(peer);
            }
        }
    }

    #[inline(always)]
    pub(super) fn top_up_if_low(&mut self, peer: Id, class: Class) {
        if self.peers[peer].credits[class].is_low(class) {
            self.top_up(peer, class);
        }
    }

    #[inline(never)]
    fn top_up(&mut self, peer: Id, class: Class) {
        let (free, state) = (self.budget.free(class), &mut self.peers[peer]);
        if !state.is_open() {
            return;
        }
        let (credit, awaited) = (&mut state.credits[class], state.stream_in.awaited);
        let held = credit.granted + credit.stored;
        // One peer's messages leave half of the budget to the others. A stream pushes back early,
        // as a socket does. Out of credit, a tagged message can still be announced; the other classes
        // have no such way round, so they always have their floor.
        let (cap, reserve) = match class {
            Class::Tagged => (class.floor() + self.limits.memory_budget / 2, 0),
            Class::Active => (class.floor() + self.limits.memory_budget / 2, class.floor()),
            Class::Stream => (MAX_STREAM_BACKLOG + awaited, class.floor() + awaited),
            Class::Announced => (usize::MAX, class.floor()),
        };
        // Idle peers keep their windows, so each takes only a small share of what is left.
        let window = (2 * credit.window).min(class.max_window()).min(class.floor() + free / 32);
        let wanted = window.saturating_sub(credit.granted).min(cap.saturating_sub(held));
        let amount = wanted.min(free.max(reserve.saturating_sub(held)));
        if amount >= class.step() {
            self.budget.pools[class.pool()].used += amount;
            credit.granted += amount;
            credit.owed += amount;
            (credit.window, credit.news) = (window, true);
        }
        if amount < wanted && credit.is_low(class) {
            self.budget.pools[class.pool()].starved.insert((class.step(), peer));
        }
        let dry = class == Class::Tagged && credit.granted < class.max_cost();
        credit.news |= dry != std::mem::replace(&mut credit.dry, dry);
        if credit.news {
            self.activate(peer);
        }
    }
}

#[cold]
fn overdrawn() -> Error {
    Error::protocol("more than it had credit for")
}

/// A message's entry, and its places in the indexes.
pub(super) const MESSAGE_OVERHEAD: usize = 256;
/// The most unread bytes of one stream.
const MAX_STREAM_BACKLOG: usize = 8 << 20;
