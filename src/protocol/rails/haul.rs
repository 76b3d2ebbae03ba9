//! A haul's life: it starts, its pieces are reported, and it ends once none is in flight.

use std::collections::BTreeMap;
use std::ops::Range;

use ucp_transport::{Fate, Registrations};

use super::Reaches;
use crate::memory::{Owner, Payload};
use crate::protocol::jobs::{Job, Queue};
use crate::protocol::{Deferred, Direction, Id, Protocol, Verb};
use crate::{Buffer, Error, Outcome};

pub(super) struct Haul {
    pub cargo: Cargo,
    pub direction: Direction,
    /// Where a put or a get starts.
    pub target: Option<Target>,
    /// For the first byte of the window, or of what has been lent.
    pub remote: Reaches,
    pub len: usize,
    /// Where the bytes start that have never been posted.
    pub next: usize,
    /// The pieces to post again.
    pub redo: Vec<Range<usize>>,
    pub flying: usize,
    pub trouble: Option<Trouble>,
    /// Its window has refused another haul, so this one fails unless what it has posted is enough.
    stale: bool,
    /// No rail works, so the rest of this put goes in frames.
    pub by_frames: bool,
    /// Whether a job for it is queued.
    pub has_job: bool,
    /// The request whose buffer it uses, which is busy for as long as the haul exists.
    pub lodger: Option<Id>,
    /// The buffer that it uses, if no request or message has that any more.
    orphan: Option<Buffer>,
    /// The address of the buffer that was used last, and whether that is worth registering.
    pub registers: Option<(usize, bool)>,
    /// For long buffers that have no memory handle, by address.
    pub one_offs: BTreeMap<usize, Box<Registrations>>,
    /// A put keeps its epoch open, so that a flush waits for it even when its request has ended.
    pub epoch: Option<u64>,
}

/// The name of a window, and an offset in it.
pub(in crate::protocol) type Target = (u128, usize);

/// Whom a haul is for.
pub(in crate::protocol) enum Cargo {
    /// A put's or a get's request.
    Transfer(Id),
    /// An announced message, from this offset on.
    Message(Id, usize),
    /// A put that has no request, or none any more. The copy is for posting it again.
    Copy(Payload),
    /// Nobody, so it only has to drain.
    Abandoned,
}

/// Why a haul cannot finish.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::protocol) enum Trouble {
    Refused,
    /// A piece of a put was in flight on a rail that broke.
    Reset,
    /// No rail works for a get.
    NoRail,
}

/// A piece in flight.
pub(super) struct Flight {
    pub haul: Id,
    pub rail: usize,
    pub range: Range<usize>,
}

impl Haul {
    pub fn is_abandoned(&self) -> bool {
        matches!(self.cargo, Cargo::Abandoned)
    }

    /// The bytes to post next.
    pub fn unposted(&self) -> Option<Range<usize>> {
        self.rest().filter(|_| self.trouble.is_none() && !self.stale && !self.is_abandoned())
    }

    fn rest(&self) -> Option<Range<usize>> {
        Some(self.redo.last().cloned().unwrap_or(self.next..self.len)).filter(|it| !it.is_empty())
    }

    /// The bytes that `unposted` gave have been posted, up to `end`.
    pub fn advance(&mut self, end: usize) {
        match self.redo.pop() {
            Some(redone) => self.redo.extend(Some(end..redone.end).filter(|it| !it.is_empty())),
            None => self.next = end,
        }
    }
}

impl Protocol {
    /// Starts to move `len` bytes, which are not none. They are in the buffer of `lodger`, if any.
    pub(in crate::protocol) fn start_haul(
        &mut self,
        peer: Id,
        (cargo, lodger): (Cargo, Option<Id>),
        (direction, target): (Direction, Option<Target>),
        remote: Reaches,
        len: usize,
    ) -> Id {
        let state = &mut *self.peers[peer];
        let mut epoch = state.epochs.current();
        if let Some(lodger) = lodger {
            let slot = &mut self.requests[lodger];
            assert!(!std::mem::replace(&mut slot.busy, true), "a buffer has one haul at a time");
            epoch = slot.epoch;
        }
        let epoch = (direction == Direction::Put).then(|| state.epochs.prolong(epoch));
        let id = state.rails.hauls.insert(Haul {
            cargo,
            direction,
            target,
            remote,
            len,
            next: 0,
            redo: Vec::new(),
            flying: 0,
            trouble: None,
            stale: false,
            by_frames: false,
            has_job: false,
            lodger,
            orphan: None,
            registers: None,
            one_offs: BTreeMap::new(),
            epoch,
        });
        self.queue_haul(peer, id);
        id
    }

    /// Posts no more of a haul, and returns whether any of it had been. `orphan` is its buffer, if
    /// that is not a request's.
    pub(in crate::protocol) fn abandon_haul(
        &mut self,
        peer: Id,
        id: Id,
        orphan: Option<Buffer>,
    ) -> bool {
        let haul = &mut self.peers[peer].rails.hauls[id];
        (haul.cargo, haul.orphan) = (Cargo::Abandoned, orphan);
        let begun = haul.next > 0;
        if haul.flying > 0 {
            self.watch_drain(peer);
        }
        self.settle_haul(peer, id);
        begun
    }

    /// The buffer has left its request, and stays where it is.
    pub(in crate::protocol) fn evict_lodger(&mut self, peer: Id, id: Id) {
        if let Some(lodger) = self.peers[peer].rails.hauls[id].lodger.take() {
            self.quieten(lodger);
        }
    }

    pub(super) fn on_piece(
        &mut self,
        peer: Id,
        Flight { haul: id, range, .. }: Flight,
        fate: Fate,
    ) {
        let hauls = &mut self.peers[peer].rails.hauls;
        let haul = &mut hauls[id];
        haul.flying -= 1;
        match (fate, haul.direction) {
            (Fate::Done, _) => {}
            (Fate::Refused, _) => {
                haul.trouble = Some(Trouble::Refused);
                // Each of the others to this window would break the rail again.
                let window = |haul: &Haul| haul.target.map(|(name, _)| name);
                let stale = window(haul);
                for other in hauls.values_mut().filter(|it| stale.is_some() && window(it) == stale)
                {
                    other.stale = true;
                }
            }
            // A put that may have landed is never replayed: the target may have moved on since.
            (Fate::Unknown, Direction::Put) => haul.trouble = haul.trouble.or(Some(Trouble::Reset)),
            (Fate::Skipped | Fate::Unknown, _) => haul.redo.push(range),
        }
        self.settle_haul(peer, id);
    }

    /// The rails have gone.
    pub(super) fn ground(&mut self, peer: Id, id: Id) {
        let haul = &mut self.peers[peer].rails.hauls[id];
        haul.flying = 0;
        if let Cargo::Copy(_) | Cargo::Abandoned = haul.cargo {
            haul.trouble = Some(Trouble::Reset);
            self.settle_haul(peer, id);
        }
    }

    /// Has the rest of a haul posted, or ends it if there is none and nothing is in flight.
    pub(super) fn settle_haul(&mut self, peer: Id, id: Id) {
        let hauls = &mut self.peers[peer].rails.hauls;
        if hauls[id].unposted().is_some() {
            return self.queue_haul(peer, id);
        }
        if hauls[id].flying > 0 {
            return;
        }
        let trouble = hauls[id].trouble.or(hauls[id].rest().map(|_| Trouble::Refused));
        let Haul { cargo, target, next, by_frames, lodger, orphan, one_offs, epoch, .. } =
            hauls.remove(id);
        self.deferred.extend(one_offs.into_values().map(Deferred::Deregister));
        self.drop_later(orphan.map_or(Owner::Caller, Owner::Buffer));
        if let Some(lodger) = lodger {
            self.quieten(lodger);
        }
        let mut fault = None;
        match cargo {
            Cargo::Transfer(request) => {
                self.on_hauled(peer, request, trouble, (next > 0, by_frames))
            }
            Cargo::Message(message, _) => self.on_pulled(peer, message, trouble.is_none()),
            Cargo::Copy(bytes) => {
                fault =
                    trouble.zip(target).map(|(why, (name, _))| self.put_failure(peer, name, why));
                if let Payload::Heap { block, .. } = bytes {
                    self.recycler.give(block);
                }
            }
            Cargo::Abandoned => {}
        }
        if !self.peers[peer].fences.is_empty() {
            self.activate(peer);
        }
        if let Some(epoch) = epoch {
            self.end_in_epoch(peer, epoch, fault.as_ref());
        }
    }

    fn put_failure(&mut self, peer: Id, name: u128, trouble: Trouble) -> Error {
        let reason = self.peers[peer].reason().cloned();
        let error = reason.unwrap_or_else(|| self.explain(peer, name, trouble));
        self.peers[peer].blame(error).during(Verb::Put.name()).having(Outcome::Unknown)
    }

    fn queue_haul(&mut self, peer: Id, id: Id) {
        let rails = &mut self.peers[peer].rails;
        let short = rails.is_short(rails.hauls[id].len);
        let haul = &mut rails.hauls[id];
        if !std::mem::replace(&mut haul.has_job, true) {
            let queue = match (haul.by_frames, short) {
                (false, true) => Queue::ShortCopies,
                (false, false) => Queue::Copies,
                (true, true) => Queue::Short,
                (true, false) => Queue::Long,
            };
            self.add_job(peer, queue, Job::Haul(id));
        }
    }
}
