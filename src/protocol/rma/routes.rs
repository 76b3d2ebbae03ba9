//! How an endpoint reaches the windows and leases whose keys it has resolved.

use std::sync::Arc;

use foldhash::HashMap;
use ucp_transport::Ticket;

use super::Direction;
use crate::Key;
use crate::memory::Layout;
use crate::protocol::rails::Reaches;

#[derive(Default)]
pub(super) struct Routes {
    /// The one that was used last, which saves hashing.
    recent: Option<Route>,
    all: HashMap<u128, Route>,
    /// The sum of the sizes of their maps.
    mapped: usize,
}

#[derive(Clone)]
pub(super) struct Route {
    /// As the target describes it, whatever the user's copy says.
    pub key: Key,
    /// For a lease, what all its gates have in common.
    pub gate: Gate,
    /// Only a lease has one.
    pub map: Option<Arc<Map>>,
}

/// The ways to one window that need no frames.
#[derive(Clone, Copy, Default)]
pub(in crate::protocol) struct Gate {
    /// For the lane's direct access. With rails, it is a guard instead, if the key needs one.
    pub ticket: Option<Ticket>,
    pub writable: bool,
    pub reaches: Reaches,
}

/// Where a lease's bytes lie. Every extent's window has a gate.
#[derive(Default)]
pub(in crate::protocol) struct Map {
    pub gates: Vec<Gate>,
    pub layout: Layout,
}

impl Map {
    /// In extents, or their worth of memory.
    pub fn size(&self) -> usize {
        4 * self.gates.len() + self.layout.count()
    }
}

impl Gate {
    pub fn new(ticket: Ticket, writable: bool, reaches: Option<Box<Reaches>>) -> Self {
        let reaches = reaches.map_or_else(Reaches::default, |reaches| *reaches);
        Self { ticket: (ticket.place != 0).then_some(ticket), writable, reaches }
    }

    fn common(self, other: Self) -> Self {
        Self {
            ticket: other.ticket.and(self.ticket),
            writable: self.writable && other.writable,
            reaches: self.reaches.common(&other.reaches),
        }
    }
}

impl Route {
    /// A lease without a ticket for every window is reached by frames.
    pub fn lease(key: Key, map: Map) -> Self {
        let gate = map.gates.iter().copied().reduce(Gate::common);
        match gate.filter(|gate| gate.ticket.is_some() && map.layout.len() == key.len) {
            Some(gate) => Self { key, gate, map: Some(Arc::new(map)) },
            None => Self::by_frames(key),
        }
    }

    pub fn by_frames(key: Key) -> Self {
        Self { key, gate: Gate::default(), map: None }
    }

    /// The ticket for a transfer, if the lane has direct access and that can be used.
    #[inline]
    pub fn ticket(&self, direction: Direction) -> Option<&Ticket> {
        self.gate.ticket.as_ref().filter(|_| direction == Direction::Get || self.gate.writable)
    }

    /// Whether a transfer can use rails. A guard cannot stop a write.
    #[inline]
    pub fn has_rails(&self, direction: Direction) -> bool {
        !self.gate.reaches.is_empty() && (direction == Direction::Get || self.gate.ticket.is_none())
    }

    /// The ticket and the offset of bytes that the lane can reach in one access.
    #[inline(always)]
    pub fn direct(
        &self,
        direction: Direction,
        offset: usize,
        len: usize,
    ) -> Option<(&Ticket, u64)> {
        let ticket = self.ticket(direction)?;
        let Some(map) = &self.map else { return Some((ticket, offset as u64)) };
        let extent = map.layout.locate(offset, len).filter(|extent| extent.len == len)?;
        Some((map.gates[extent.window].ticket.as_ref()?, extent.offset as u64))
    }
}

impl Routes {
    #[inline(always)]
    pub fn get(&mut self, name: u128) -> Option<&Route> {
        if self.recent.as_ref().is_none_or(|route| route.key.name != name) {
            self.switch_to(name)?;
        }
        self.recent.as_ref()
    }

    #[inline(never)]
    fn switch_to(&mut self, name: u128) -> Option<()> {
        self.recent = Some(self.all.get(&name)?.clone());
        Some(())
    }

    pub fn remember(&mut self, route: Route) {
        self.forget(route.key.name);
        // Nothing tells of keys that are revoked and never used again.
        if self.all.len() == MAX_ROUTES || self.mapped > MAX_MAPPED {
            self.all.clear();
            self.mapped = 0;
        }
        self.mapped += route.map.as_ref().map_or(0, |map| map.size());
        self.all.insert(route.key.name, route);
    }

    pub fn forget(&mut self, name: u128) {
        self.mapped -=
            self.all.remove(&name).and_then(|route| route.map).map_or(0, |map| map.size());
        self.recent = None;
    }

    /// Leaves a key to frames, once direct access to it has failed.
    pub fn demote(&mut self, name: u128) {
        if let Some(key) = self.get(name).map(|route| route.key) {
            self.remember(Route::by_frames(key));
        }
    }
}

/// The most keys that one endpoint keeps resolved.
const MAX_ROUTES: usize = 4096;
/// The most extents that it keeps of leases, and the most of those that are still arriving.
pub(super) const MAX_MAPPED: usize = 1 << 18;
