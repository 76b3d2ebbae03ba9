//! RDMA, for any transport that has rails: striping, retrying, and ending transfers early.
//!
//! A *haul* moves one transfer in pieces, a bounded number of them in flight on each rail. A device
//! uses the bytes until it reports a piece, so a request that ends early stays *busy*, and its result
//! is not handed over until its haul has drained. If that stalls, the rail is broken and replaced.

mod haul;
mod path;
mod reaches;
mod read_back;
mod register;
mod stripe;

use std::collections::VecDeque;

use slab::Slab;
use ucp_transport::{MAX_RAILS, Rail, Ticket};

pub(super) use self::haul::{Cargo, Trouble};
use self::haul::{Flight, Haul};
use self::path::Path;
pub(super) use self::reaches::Reaches;
pub(super) use self::register::{ONE_OFF, PAUSE, is_worth_registering};
use super::table::Table;
use super::{Direction, Id, Protocol};

/// One peer's rails, and what is moving on them.
#[derive(Default)]
pub(super) struct Rails {
    paths: Vec<Path>,
    hauls: Table<Haul>,
    flights: Slab<Flight>,
    /// Those whose guards are being checked, oldest first.
    validating: VecDeque<Checked>,
    /// A timer is watching hauls that must drain.
    watching: bool,
}

/// What has been read under a guard.
pub(super) enum Checked {
    /// With the attempt.
    Message(Id, u64),
    Get(Id),
}

impl Rails {
    pub fn new(rails: Vec<Box<dyn Rail>>) -> Self {
        Self {
            paths: rails.into_iter().take(MAX_RAILS).map(Path::new).collect(),
            ..Self::default()
        }
    }

    #[inline]
    pub fn exist(&self) -> bool {
        !self.paths.is_empty()
    }

    /// Whether a window's key needs a guard, as a lease's always does.
    pub fn need_guards(&self) -> bool {
        self.paths.iter().any(|path| !path.traits.enforces)
    }

    pub fn count(&self) -> usize {
        self.paths.len()
    }

    /// Whether this many bytes are one piece even if they are not registered.
    fn is_short(&self, len: usize) -> bool {
        self.paths.first().is_some_and(|path| len <= path.traits.staged)
    }

    pub fn has_haul(&self, id: Id) -> bool {
        self.hauls.get(id).is_some()
    }

    pub fn have_puts(&self) -> bool {
        self.hauls.iter().any(|(_, haul)| haul.direction == Direction::Put)
    }

    pub fn names(&self) -> Vec<String> {
        self.paths.iter().map(|path| path.rail.name().to_owned()).collect()
    }

    /// Whether a wake-up may be for something other than a frame.
    #[inline]
    pub fn are_busy(&self) -> bool {
        self.exist()
            && (!self.hauls.is_empty()
                || !self.validating.is_empty()
                || self.paths.iter().any(Path::is_changing))
    }
}

impl Protocol {
    /// Takes what the rails and the lane's checks have to report.
    pub(super) fn tend_rails(&mut self, peer: Id) {
        for index in 0..self.peers[peer].rails.paths.len() {
            while let Some(report) = self.peers[peer].rails.paths[index].rail.poll() {
                self.on_report(peer, index, report);
            }
        }
        while let state = &mut *self.peers[peer]
            && !state.rails.validating.is_empty()
            && let Some(stood) = state.out.lane.validated()
            && let Some(checked) = state.rails.validating.pop_front()
        {
            match checked {
                Checked::Message(message, attempt) => self.on_validated(message, attempt, stood),
                Checked::Get(request) => self.on_get_checked(peer, request, stood),
            }
        }
    }

    /// Asks whether bytes that have been read were still on offer.
    pub(super) fn validate(&mut self, peer: Id, checked: Checked, ticket: &Ticket) {
        let state = &mut *self.peers[peer];
        state.out.lane.validate(ticket, matches!(checked, Checked::Message(..)));
        state.out.held = true;
        state.rails.validating.push_back(checked);
    }

    /// Drops the rails of an endpoint that has ended, after which nothing is in flight. The hauls
    /// of requests and messages go when those are ended.
    pub(super) fn end_rails(&mut self, peer: Id) {
        for rail in 0..self.peers[peer].rails.count() {
            self.forgo_read_backs(peer, rail);
        }
        let rails = &mut self.peers[peer].rails;
        rails.paths.clear();
        rails.flights.clear();
        rails.validating.clear();
        for id in rails.hauls.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.ground(peer, id);
        }
    }
}
