//! The direct access that peers have to one window or lease.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use parking_lot::Mutex;
use ucp_transport::{Grant, Ticket};

#[derive(Default)]
pub(crate) struct Grants(Mutex<State>);

#[derive(Default)]
struct State {
    /// By endpoint, and by window of a lease.
    standing: BTreeMap<(u64, usize), Box<dyn Grant>>,
    /// Revoked, but a write may still be under way.
    retired: Vec<Box<dyn Grant>>,
}

impl Grants {
    /// An endpoint's ticket for a window and whether it can write, from a grant that `issue` makes
    /// if there is none.
    pub(super) fn ticket(
        &self,
        (endpoint, window): (u64, usize),
        issue: impl FnOnce() -> Option<Box<dyn Grant>>,
    ) -> Option<(Ticket, bool)> {
        let mut state = self.0.lock();
        let grant = match state.standing.entry((endpoint, window)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(issue()?),
        };
        Some((grant.ticket(), grant.is_writable()))
    }

    /// Ends an endpoint's access.
    pub fn end(&self, endpoint: u64) {
        let mut state = self.0.lock();
        let its = (endpoint, 0)..=(endpoint, usize::MAX);
        let grants: Vec<_> = state.standing.extract_if(its, |_, _| true).collect();
        state.retire(grants.into_iter().map(|(_, grant)| grant));
    }

    /// Ends every endpoint's, and returns whether no peer is still writing.
    pub(super) fn end_all(&self) -> bool {
        let mut state = self.0.lock();
        let grants = std::mem::take(&mut state.standing);
        state.retire(grants.into_values());
        state.retired.is_empty()
    }
}

impl State {
    fn retire(&mut self, grants: impl Iterator<Item = Box<dyn Grant>>) {
        self.retired.extend(grants);
        self.retired.retain_mut(|grant| {
            grant.revoke();
            !grant.is_quiet()
        });
    }
}
