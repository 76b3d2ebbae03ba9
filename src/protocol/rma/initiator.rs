//! Starting puts and gets: at once where that can be done, and otherwise by finding their route.

use std::collections::VecDeque;

use foldhash::HashMap;
use slab::Slab;
use ucp_transport::Span;

use super::replies::Awaited;
use super::routes::{Map, Route, Routes};
use super::{Direction, SLOTS, Transfer};
use crate::memory::Held;
use crate::protocol::jobs::COPY_CHUNK;
use crate::protocol::outlet::Outlet;
use crate::protocol::peer::Peer;
use crate::protocol::request::Op;
use crate::protocol::table::enqueue;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Posted, Protocol, Verb};
use crate::{Access, Error, Key};

#[derive(Default)]
pub(in crate::protocol) struct Initiator {
    pub(super) routes: Routes,
    /// Requests that do not know their route yet, need a slot to ask for it, or are behind a fence.
    unrouted: VecDeque<Id>,
    /// Those that are waiting for a key to be resolved.
    pub(super) resolving: HashMap<u128, VecDeque<Id>>,
    /// The sum of the sizes of the maps that are arriving for those.
    pub(super) mapping: usize,
    /// Those that have one frame to send, and may need a slot for it.
    pub(super) asking: VecDeque<Id>,
    /// Gets that have lists of ranges to send.
    pub(super) listing: VecDeque<Id>,
    /// The ranges in the lists that have not been answered.
    pub(super) listed: usize,
    pub(super) slots: Slab<Awaited>,
}

impl Initiator {
    /// Sends a frame with a free slot, and returns that slot if there was one and the frame went.
    pub(super) fn ask(
        &mut self,
        out: &mut Outlet,
        awaited: Awaited,
        frame: impl FnOnce(usize) -> Frame,
        payload: &[u8],
    ) -> Option<usize> {
        // A cancellation must not arrive after its slot's next use.
        let sent = self.slots.len() < SLOTS
            && out.send_control()
            && out.send(frame(self.slots.vacant_key()), Span::new(payload));
        sent.then(|| self.slots.insert(awaited))
    }

    /// Whether a request is waiting for a slot.
    pub(super) fn wants_slot(&self) -> bool {
        self.asking.len() | self.listing.len() | self.unrouted.len() != 0
    }
}

impl Peer {
    /// Whether memory may be reached without frames.
    #[inline(always)]
    pub fn has_direct_access(&self) -> bool {
        self.out.traits.direct.is_some() || self.rails.exist()
    }

    /// Does a whole put at once, if it can.
    #[inline(always)]
    fn put_now(&mut self, key: &Key, offset: usize, bytes: Span<'_>) -> bool {
        if self.has_direct_access() {
            let Some(route) = self.initiator.routes.get(key.name) else { return false };
            if route.ticket(Direction::Put).is_some() {
                let fits = bytes.len() <= COPY_CHUNK
                    && route.key.check(Access::Write, offset, bytes.len()).is_ok();
                return match route.direct(Direction::Put, offset, bytes.len()) {
                    Some((ticket, at)) if fits => self.out.lane.put(ticket, at, bytes, 0).is_ok(),
                    _ => false,
                };
            }
            if route.has_rails(Direction::Put) {
                return false;
            }
        }
        self.put_in_one_frame(key, offset, bytes)
    }

    #[inline(always)]
    fn put_in_one_frame(&mut self, key: &Key, offset: usize, bytes: Span<'_>) -> bool {
        let (name, end, epoch) = (key.name, offset + bytes.len(), self.epochs.current());
        bytes.len() <= self.out.traits.eager
            && self.out.control.is_empty()
            && self.out.send_write(Frame::Put { name, offset, end, epoch }, bytes)
    }

    /// Does a whole get at once, if it can.
    #[inline(always)]
    fn get_now(&mut self, key: &Key, offset: usize, data: &Held) -> bool {
        let into = data.room_at(0, COPY_CHUNK);
        let route = self.initiator.routes.get(key.name).filter(|route| {
            into.len() == data.len() && route.key.check(Access::Read, offset, into.len()).is_ok()
        });
        let direct = route.and_then(|route| route.direct(Direction::Get, offset, into.len()));
        direct.is_some_and(|(ticket, at)| self.out.lane.get(ticket, at, into, 0).is_ok())
    }
}

impl Protocol {
    #[inline(always)]
    pub fn transfer(
        &mut self,
        direction: Direction,
        peer: Id,
        key: &Key,
        offset: usize,
        data: Held,
    ) -> Posted<()> {
        let state = &mut self.peers[peer];
        if state.takes_work() && key.check(direction.access(), offset, data.len()).is_ok() {
            match direction {
                Direction::Put
                    if let Some(bytes) = data.whole()
                        && state.put_now(key, offset, bytes) =>
                {
                    return self.leave(Verb::Put, peer, data);
                }
                Direction::Get if state.get_now(key, offset, &data) => {
                    state.counts.add(Verb::Get, data.len());
                    return Posted::Ended(());
                }
                _ => {}
            }
            if direction == Direction::Put
                && state.rails.posts_at_once(data.len())
                && let Some(bytes) = data.whole()
                && self.put_copy(peer, key, offset, bytes) == Some(true)
            {
                self.peers[peer].counts.add(Verb::Put, data.len());
                return Posted::Ended(());
            }
        }
        Posted::Slot(self.queue_transfer(direction, peer, key, offset, data.alias()))
    }

    /// Returns whether the bytes were put.
    pub fn try_put(
        &mut self,
        peer: Id,
        key: &Key,
        offset: usize,
        bytes: &[u8],
    ) -> Result<bool, Error> {
        self.try_now(Verb::Put, peer, bytes.len(), |this| {
            key.admit(Access::Write, offset, bytes.len())?;
            let bytes = Span::new(bytes);
            if this.peers[peer].rails.exist()
                && let Some(taken) = this.put_copy(peer, key, offset, bytes)
            {
                return Ok(taken);
            }
            let state = &mut *this.peers[peer];
            // Frames work with a key that has not been resolved, and report one that is stale.
            Ok(state.put_now(key, offset, bytes) || state.put_in_one_frame(key, offset, bytes))
        })
    }

    /// Returns whether the rails took a copy of the bytes, or None if they are not the way for them.
    #[inline(never)]
    fn put_copy(&mut self, peer: Id, key: &Key, offset: usize, bytes: Span<'_>) -> Option<bool> {
        let route = self.peers[peer].initiator.routes.get(key.name)?;
        route.key.check(Access::Write, offset, bytes.len()).ok()?;
        let (by_rails, reaches) = (route.has_rails(Direction::Put), route.gate.reaches);
        (by_rails && !bytes.is_empty())
            .then(|| self.try_haul(peer, (key.name, offset), reaches, bytes))
    }

    #[inline(never)]
    fn queue_transfer(
        &mut self,
        direction: Direction,
        peer: Id,
        key: &Key,
        offset: usize,
        data: Held,
    ) -> Id {
        let len = data.len();
        let allowed = key.admit(direction.access(), offset, len);
        if let Some(error) = allowed.err().or_else(|| self.peers[peer].refusal.clone()) {
            return self.refuse(direction.verb(), Some(peer), data, error);
        }
        let transfer = Transfer::new(direction, key.name, offset..offset + len, len);
        let id = self.start(direction.verb(), Some(peer), data, Op::Transfer(transfer));
        self.route(peer, id);
        self.set_off(peer);
        id
    }

    /// Sets a new request on its way, or has it wait for that.
    pub(super) fn route(&mut self, peer: Id, id: Id) {
        let state = &self.peers[peer];
        if !(state.is_open() && state.initiator.unrouted.is_empty() && self.try_route(peer, id)) {
            let unrouted = &mut self.peers[peer].initiator.unrouted;
            enqueue(unrouted, id, |id| self.requests.is_pending(*id));
        }
    }

    /// Starts what has been routed, if that is alone.
    pub(super) fn set_off(&mut self, peer: Id) {
        if self.peers[peer].rails.exist() {
            self.hurry_hauls(peer);
        }
        self.kick(peer);
    }

    /// Sets a request on its way, or asks the target about its key. Returns false if it must wait for
    /// a fence, or for a slot or room.
    fn try_route(&mut self, peer: Id, id: Id) -> bool {
        let Some(slot) = self.requests.pending(id) else { return true };
        let state = &mut *self.peers[peer];
        let (name, resolves) = match &slot.op {
            _ if state.fences.holds(id, slot) => return false,
            Op::Transfer(transfer) => (transfer.name, state.has_direct_access()),
            // A device's atomics are not atomic against processors.
            Op::Atomic(atomic) => (atomic.name, state.out.traits.direct.is_some()),
            _ => unreachable!("nothing else has a route"),
        };
        let Peer { initiator, out, .. } = state;
        if !resolves {
            self.use_frames(peer, id);
        } else if let Some(route) = initiator.routes.get(name).cloned() {
            self.follow(peer, id, &route);
        } else if let Some(waiting) = initiator.resolving.get_mut(&name) {
            enqueue(waiting, id, |id| self.requests.is_pending(*id));
        } else {
            let awaited = Awaited::Route(name, Some(Map::default()));
            if initiator.ask(out, awaited, |slot| Frame::Resolve { slot, name }, &[]).is_none() {
                return false;
            }
            initiator.resolving.insert(name, [id].into());
        }
        true
    }

    pub(super) fn follow(&mut self, peer: Id, id: Id, route: &Route) {
        match self.requests.pending(id).map(|slot| slot.op) {
            Some(Op::Transfer(_)) => self.start_transfer(peer, id, route),
            Some(Op::Atomic(atomic)) => self.start_atomic(peer, id, &atomic, route),
            _ => {}
        }
    }

    /// Routes the requests that can be, and sends what those in frames have to ask.
    pub(in crate::protocol) fn transmit_transfers(&mut self, peer: Id) {
        while let Some(&id) = self.peers[peer].initiator.unrouted.front()
            && self.try_route(peer, id)
        {
            self.peers[peer].initiator.unrouted.pop_front();
        }
        while let Some(&id) = self.peers[peer].initiator.asking.front()
            && self.send_question(peer, id)
        {
            self.peers[peer].initiator.asking.pop_front();
        }
        while let Some(&id) = self.peers[peer].initiator.listing.front()
            && self.send_lists(peer, id)
        {
            self.peers[peer].initiator.listing.pop_front();
        }
    }
}
