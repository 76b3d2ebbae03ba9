//! A put or a get that has a slot: the ways that it can take, and how it ends.

use std::ops::Range;

use ucp_transport::{Denied, Ticket};

use super::CHECKED;
use super::routes::Route;
use crate::memory::Refusal;
use crate::protocol::jobs::{COPY_CHUNK, Job, PIECE_COST, Progress, Queue};
use crate::protocol::peer::Peer;
use crate::protocol::rails::{Cargo, Checked, Trouble};
use crate::protocol::request::Op;
use crate::protocol::{Id, Protocol, Verb};
use crate::{Access, Error, ErrorKind, Outcome};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Put,
    Get,
}

impl Direction {
    pub fn verb(self) -> Verb {
        if self == Self::Put { Verb::Put } else { Verb::Get }
    }

    pub(super) fn access(self) -> Access {
        if self == Self::Put { Access::Write } else { Access::Read }
    }
}

#[derive(Clone, Copy)]
pub(in crate::protocol) struct Transfer {
    pub(super) direction: Direction,
    pub(super) name: u128,
    /// The remote bytes lie from here to `end`.
    pub(super) offset: usize,
    pub(super) end: usize,
    pub(super) len: usize,
    /// How many have been copied, sent or asked for.
    pub(super) done: usize,
    pub(super) way: Way,
    /// It is a put that ends only when its bytes are in the target's memory.
    pub(super) confirms: bool,
    /// Some of them have gone in frames.
    pub(super) framed: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Way {
    Frames,
    Direct(Ticket),
    /// On rails, in this haul.
    Hauled(Id),
    /// A get whose reply is coming to this slot.
    Asked(usize),
    /// A get in lists, of which this many bytes have come.
    Listed(usize),
    /// A put that is waiting for a read on this many rails.
    ReadBack(usize),
    /// It is waiting to hear that its key is still good.
    Checking,
}

impl Transfer {
    pub(super) fn new(direction: Direction, name: u128, remote: Range<usize>, len: usize) -> Self {
        let (offset, end, way) = (remote.start, remote.end, Way::Frames);
        Self { direction, name, offset, end, len, done: 0, way, confirms: false, framed: false }
    }

    /// What the frames of a put in this epoch say besides their offsets: the name, the end and the epoch.
    pub fn label(&self, epoch: u64) -> (u128, usize, u64) {
        (self.name, self.end, if self.confirms { CHECKED } else { epoch })
    }
}

impl Protocol {
    pub(super) fn transfer_of(&mut self, id: Id) -> &mut Transfer {
        let Op::Transfer(transfer) = &mut self.requests[id].op else { unreachable!("it is one") };
        transfer
    }

    pub(super) fn start_transfer(&mut self, peer: Id, id: Id, route: &Route) {
        let Transfer { direction, name, offset, end, len, .. } = *self.transfer_of(id);
        if let Err(refusal) = route.key.check(direction.access(), 0, end) {
            return self.fail(id, refusal.into());
        }
        if route.map.is_some() {
            self.requests[id].course.get_or_insert_default().map = route.map.clone();
        }
        // A device checks no key for an empty transfer, and that has no place in a lease.
        let Peer { out, rails, .. } = &*self.peers[peer];
        let direct = out.traits.direct.is_some() && (len > 0 || route.map.is_none());
        // Frames take one round trip, where a read and a question to the peer take two.
        let by_rails_above = if rails.need_guards() { out.traits.eager } else { 0 };
        if let Some(ticket) = route.ticket(direction).filter(|_| direct) {
            self.transfer_of(id).way = Way::Direct(*ticket);
            self.add_job(peer, Queue::Copies, Job::Copy(id));
        } else if len > by_rails_above && route.has_rails(direction) {
            if route.gate.ticket.is_some() {
                self.requests[id].course.get_or_insert_default().guard = route.gate.ticket;
            }
            let (cargo, what) =
                ((Cargo::Transfer(id), Some(id)), (direction, Some((name, offset))));
            let haul = self.start_haul(peer, cargo, what, route.gate.reaches, len);
            self.transfer_of(id).way = Way::Hauled(haul);
        } else {
            self.use_frames(peer, id);
        }
    }

    /// Copies the next pieces through the lane.
    pub(in crate::protocol) fn copy(&mut self, peer: Id, id: Id) -> Progress {
        let Some(slot) = self.requests.pending(id) else { return Progress::Done(0) };
        let Op::Transfer(Transfer {
            direction, name, len, mut done, way: Way::Direct(ticket), ..
        }) = slot.op
        else {
            return Progress::Done(0);
        };
        let (lane, mut spent) = (&mut self.peers[peer].out.lane, 0);
        let slot = &*slot;
        let piece_at = |position: usize| {
            let run = slot.run(position..len.min(position + COPY_CHUNK));
            let (gate, run) =
                slot.through_lease(run).map_or((None, run), |(gate, run)| (gate.ticket, run));
            (gate.unwrap_or(ticket), run, slot.data.span_at(run.local, run.len))
        };
        let mut next = piece_at(done);
        let result = loop {
            let (ticket, run, bytes) = next;
            if done + bytes.len() < len {
                next = piece_at(done + bytes.len());
                lane.prefetch(&next.0, next.1.remote as u64);
                next.2.prefetch();
            }
            let at = run.remote as u64;
            let result = match direction {
                Direction::Put => lane.put(&ticket, at, bytes, len),
                Direction::Get => lane.get(&ticket, at, slot.data.room_at(run.local, run.len), len),
            };
            if result.is_ok() {
                (done, spent) = (done + bytes.len(), spent + bytes.len() + PIECE_COST);
            }
            if result.is_err() || done == len || spent >= COPY_CHUNK {
                break result;
            }
        };
        self.transfer_of(id).done = done;
        match result {
            Ok(()) if done < len => return Progress::More(spent),
            Ok(()) => self.finish(id),
            Err(Denied::Revoked) => self.refuse_transfer(peer, id),
            // Either frames will work, or the endpoint is about to fail with the true reason.
            Err(Denied::Gone | Denied::Unavailable(_)) => {
                self.peers[peer].initiator.routes.demote(name);
                self.use_frames(peer, id);
            }
        }
        Progress::Done(spent)
    }

    fn refuse_transfer(&mut self, peer: Id, id: Id) {
        let name = self.transfer_of(id).name;
        self.peers[peer].initiator.routes.forget(name);
        self.cancel_transfer(peer, id, Refusal::Key.into());
    }

    /// A transfer's haul has ended. It has `begun` if any was posted, and is `framed` if any was sent.
    pub(in crate::protocol) fn on_hauled(
        &mut self,
        peer: Id,
        id: Id,
        trouble: Option<Trouble>,
        (begun, framed): (bool, bool),
    ) {
        let guard = self.requests[id].course.as_ref().and_then(|course| course.guard);
        let transfer = self.transfer_of(id);
        (transfer.way, transfer.done, transfer.framed) =
            (Way::Checking, usize::from(begun), framed);
        let Transfer { direction, name, confirms, .. } = *transfer;
        match (trouble, guard) {
            (None, Some(guard)) => self.validate(peer, Checked::Get(id), &guard),
            (None, None) if confirms => {
                let rails = self.await_read_backs(peer, id);
                self.count_read_backs(peer, id, rails);
            }
            (None, None) if framed => self.finish_when_gone(peer, id),
            (None, None) => self.finish(id),
            (Some(Trouble::NoRail), _) if direction == Direction::Get => self.use_frames(peer, id),
            (Some(Trouble::Refused), _) if self.peers[peer].rails.need_guards() => {
                self.peers[peer].initiator.routes.forget(name);
                self.use_frames(peer, id);
            }
            (Some(trouble), _) => {
                let error = self.explain(peer, name, trouble);
                self.cancel_transfer(peer, id, error);
            }
        }
    }

    /// The error of a haul to the window `name`.
    pub(in crate::protocol) fn explain(&mut self, peer: Id, name: u128, trouble: Trouble) -> Error {
        if trouble == Trouble::Refused {
            self.peers[peer].initiator.routes.forget(name);
            return Refusal::Key.into();
        }
        Error::new(ErrorKind::PathLost, "the RDMA path broke while the put was in flight")
    }

    /// Whether a guard still stood after a get's last byte.
    pub(in crate::protocol) fn on_get_checked(&mut self, peer: Id, id: Id, stood: bool) {
        if self.requests.is_pending(id) {
            if stood { self.finish(id) } else { self.refuse_transfer(peer, id) }
        }
    }

    /// One rail's writes of a put are in the target's memory.
    pub(in crate::protocol) fn on_put_read_back(&mut self, peer: Id, id: Id) {
        if self.requests.is_pending(id)
            && let Way::ReadBack(rails) = self.transfer_of(id).way
        {
            self.count_read_backs(peer, id, rails - 1);
        }
    }

    fn count_read_backs(&mut self, peer: Id, id: Id, rails: usize) {
        let transfer = self.transfer_of(id);
        transfer.way = Way::ReadBack(rails);
        if rails == 0 {
            if transfer.framed { self.check_put(peer, id) } else { self.finish(id) }
        }
    }

    pub(in crate::protocol) fn cancel_transfer(&mut self, peer: Id, id: Id, error: Error) {
        let transfer = *self.transfer_of(id);
        let mut begun = transfer.done > 0;
        match transfer.way {
            Way::Asked(slot) => self.cancel_slots(peer, vec![slot]),
            Way::Listed(_) => self.cancel_slots(peer, self.peers[peer].initiator.slots_of(id)),
            Way::Hauled(haul) => begun = self.abandon_haul(peer, haul, None),
            _ => {}
        }
        let landed = transfer.direction == Direction::Put && begun;
        self.fail(id, error.having(if landed { Outcome::Unknown } else { Outcome::Withdrawn }));
    }
}
