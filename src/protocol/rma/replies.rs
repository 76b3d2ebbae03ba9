//! What the target sends back to a slot.

use bytes::Buf;
use ucp_transport::{Incoming, SpanMut};

use super::routes::{Gate, MAX_MAPPED, Map, Route};
use super::transfer::Way;
use super::{Initiator, resolve};
use crate::memory::{Extent, Refusal};
use crate::protocol::request::Op;
use crate::protocol::service::Step;
use crate::protocol::{Id, Protocol};
use crate::{Access, Error, Key};

/// What a slot is waiting for. It goes on waiting after its request has been aborted.
pub(super) enum Awaited {
    /// A get's bytes from the position `start` on. It has listed this many `ranges`.
    Bytes {
        request: Id,
        start: usize,
        len: usize,
        done: usize,
        ranges: usize,
    },
    /// With a lease's map so far, unless that has grown too large.
    Route(u128, Option<Map>),
    Word(Id),
    Check(Id),
}

impl Initiator {
    /// The slots of a get.
    pub(super) fn slots_of(&self, id: Id) -> Vec<usize> {
        let is_its = |it: &Awaited| matches!(it, Awaited::Bytes { request, .. } if *request == id);
        self.slots.iter().filter(|(_, awaited)| is_its(awaited)).map(|(slot, _)| slot).collect()
    }

    /// Has `add` extend the map that is arriving in a slot.
    fn extend_map(
        &mut self,
        slot: usize,
        add: impl FnOnce(&mut Map) -> Option<()>,
    ) -> Result<(), Error> {
        let Some(Awaited::Route(_, arriving)) = self.slots.get_mut(slot) else {
            return Err(unasked());
        };
        let Some(map) = arriving else { return Ok(()) };
        self.mapping -= map.size();
        add(map).ok_or_else(bad_map)?;
        match self.mapping + map.size() {
            mapping @ ..=MAX_MAPPED => self.mapping = mapping,
            _ => *arriving = None,
        }
        Ok(())
    }
}

impl Protocol {
    pub(in crate::protocol) fn on_get_data(
        &mut self,
        peer: Id,
        slot: usize,
        offset: usize,
        incoming: &Incoming,
    ) -> Result<Step, Error> {
        let state = &mut *self.peers[peer];
        let Some(Awaited::Bytes { request, start, len, done, .. }) =
            state.initiator.slots.get_mut(slot)
        else {
            return Err(unasked());
        };
        if offset.checked_add(incoming.done) != Some(*done) || incoming.left() > *len - *done {
            return Err(Error::protocol("a piece of a get that does not fit it"));
        }
        let (id, len, from) = (*request, *len, *start + *done);
        let moved = if let Some(get) = self.requests.pending(id) {
            let runs = get.runs(from..from + incoming.left());
            state.out.read_rooms(runs.flat_map(|run| get.data.rooms(run.local_range())))
        } else {
            state.out.lane.skip();
            incoming.left()
        };
        *done += moved;
        if *done == len {
            self.free_slot(peer, slot)?;
            if let Some(Op::Transfer(get)) = self.requests.pending(id).map(|slot| &mut slot.op) {
                match &mut get.way {
                    Way::Listed(arrived) if *arrived + len < get.len => *arrived += len,
                    _ => self.finish(id),
                }
            }
        }
        Ok(Step::Took(moved))
    }

    pub(in crate::protocol) fn on_fetched(
        &mut self,
        peer: Id,
        slot: usize,
        old: u64,
    ) -> Result<(), Error> {
        let Awaited::Word(id) = self.free_slot(peer, slot)? else { return Err(unasked()) };
        if self.requests.is_pending(id) {
            self.finish_atomic(id, old);
        }
        Ok(())
    }

    /// The next window of a lease that is being resolved.
    pub(in crate::protocol) fn on_gate(
        &mut self,
        peer: Id,
        slot: usize,
        gate: Gate,
    ) -> Result<(), Error> {
        self.peers[peer].initiator.extend_map(slot, |map| {
            map.gates.push(gate);
            Some(())
        })
    }

    /// Its next extents, in a payload of `len` bytes.
    pub(in crate::protocol) fn on_extents(
        &mut self,
        peer: Id,
        slot: usize,
        len: usize,
    ) -> Result<Step, Error> {
        let state = &mut *self.peers[peer];
        if len > state.out.traits.eager || !len.is_multiple_of(resolve::EXTENT) {
            return Err(bad_map());
        }
        let mut bytes = vec![0; len];
        state.out.lane.read(SpanMut::new(&mut bytes));
        state.initiator.extend_map(slot, |map| {
            bytes.chunks(resolve::EXTENT).try_for_each(|mut entry| {
                let [window, offset, len] = [(); 3].map(|()| entry.get_u64_le() as usize);
                map.gates.get(window)?;
                map.layout.push(Extent { window, offset, len })
            })
        })?;
        Ok(Step::Took(len))
    }

    pub(in crate::protocol) fn on_resolved(
        &mut self,
        peer: Id,
        slot: usize,
        (len, access): (usize, Access),
        gate: Gate,
    ) -> Result<(), Error> {
        let Awaited::Route(name, map) = self.free_slot(peer, slot)? else { return Err(unasked()) };
        let key = Key { name, len, access };
        let is_window = map.as_ref().is_some_and(|map| map.gates.is_empty());
        let route = match map {
            _ if self.peers[peer].rails.need_guards() && gate.ticket.is_none() && is_window => {
                Route::by_frames(key)
            }
            _ if is_window => Route { key, gate, map: None },
            map => Route::lease(key, map.unwrap_or_default()),
        };
        let initiator = &mut self.peers[peer].initiator;
        initiator.routes.remember(route.clone());
        for id in initiator.resolving.remove(&name).into_iter().flatten() {
            self.follow(peer, id, &route);
        }
        self.activate(peer);
        Ok(())
    }

    /// With no refusal, it passes a check or confirms a cancellation.
    pub(in crate::protocol) fn on_refused(
        &mut self,
        peer: Id,
        slot: usize,
        refusal: Option<Refusal>,
    ) -> Result<(), Error> {
        let awaited = self.free_slot(peer, slot)?;
        let passed = refusal.is_none() && matches!(awaited, Awaited::Check(_));
        let requests = match awaited {
            Awaited::Bytes { request: id, .. } | Awaited::Word(id) | Awaited::Check(id) => {
                Some([id].into())
            }
            Awaited::Route(name, _) => self.peers[peer].initiator.resolving.remove(&name),
        };
        for id in requests.into_iter().flatten() {
            let error = || refusal.unwrap_or(Refusal::Key).into();
            match self.requests.pending(id).map(|slot| &mut slot.op) {
                None => {}
                Some(_) if passed => self.finish(id),
                Some(Op::Transfer(transfer)) if !matches!(transfer.way, Way::Asked(_)) => {
                    self.cancel_transfer(peer, id, error());
                }
                Some(_) => self.fail(id, error()),
            }
        }
        Ok(())
    }

    fn free_slot(&mut self, peer: Id, slot: usize) -> Result<Awaited, Error> {
        if self.peers[peer].initiator.wants_slot() {
            self.activate(peer);
        }
        let initiator = &mut self.peers[peer].initiator;
        let awaited = initiator.slots.try_remove(slot).ok_or_else(unasked)?;
        match &awaited {
            Awaited::Bytes { ranges, .. } => initiator.listed -= ranges,
            Awaited::Route(_, Some(map)) => initiator.mapping -= map.size(),
            _ => {}
        }
        Ok(awaited)
    }
}

#[cold]
fn unasked() -> Error {
    Error::protocol("a reply that was not asked for")
}

#[cold]
fn bad_map() -> Error {
    Error::protocol("a bad map of a lease")
}
