//! Requests that consist of others: batches, and the flush of a whole worker.
//!
//! A part is a request that the protocol has posted for itself. Its group is busy until every part
//! has been vacated, so the parts may use the group's bytes.

use bytes::Bytes;

use super::request::Op;
use super::{Id, Protocol, Verb};
use crate::memory::{Held, Owner};
use crate::{Error, Outcome};

pub(super) struct Group {
    parts: Vec<Id>,
    /// How many of them are not over.
    open: usize,
    /// The message that a batch sends once they have all succeeded.
    notice: Option<(u64, Bytes)>,
    /// The first flush that has failed, which keeps its slot.
    failed: Option<Id>,
}

impl Protocol {
    /// Flushes every endpoint that has sent something, and has not been found to have lost it.
    pub fn flush_all(&mut self) -> Id {
        let id = self.start(Verb::Flush, None, Held::NOTHING, Op::Group);
        let peers = self.peers.iter().filter(|(_, peer)| peer.needs_flush()).map(|(id, _)| id);
        let parts = peers.collect::<Vec<_>>().into_iter().map(|peer| self.flush(peer)).collect();
        self.form_group(id, parts, None);
        id
    }

    pub(super) fn form_group(&mut self, id: Id, parts: Vec<Id>, notice: Option<(u64, Bytes)>) {
        for &part in &parts {
            self.requests[part].parent = Some(id);
            if self.has_ended(part) {
                self.unobserved.push(part);
            }
        }
        let group = Group { open: parts.len(), parts, notice, failed: None };
        self.requests[id].busy = true;
        self.groups.insert(id, group);
        self.conclude_if_over(id);
    }

    pub(super) fn on_part_over(&mut self, id: Id, part: Id) {
        let (error, wanted) = (self.requests[part].error.clone(), self.requests.is_pending(id));
        let group = self.groups.get_mut(&id).expect("a group outlives its parts");
        group.open -= 1;
        if self.requests[id].verb != Verb::Flush {
            if let Some(error) = error.filter(|_| wanted) {
                self.cancel(id, error);
            }
            self.hold(self.requests[part].peer.expect("it is an endpoint's"));
            let ending = self.take(part);
            self.dispose(ending);
        } else if error.is_some() && wanted && group.failed.is_none() {
            group.failed = Some(part);
        } else {
            // Its endpoint keeps the failure for the next flush.
            self.discard(part);
        }
        self.conclude_if_over(id);
    }

    fn conclude_if_over(&mut self, id: Id) {
        if self.groups[&id].open > 0 {
            return;
        }
        let Group { notice, failed, .. } = self.disband(id);
        let slot = self.requests.pending(id).map(|slot| (slot.peer, slot.observed));
        match (slot, notice, failed) {
            (Some((Some(peer), _)), Some(notice), _) => self.notify(peer, id, notice),
            (Some((_, true)), _, Some(flush)) => self.report(id, flush),
            (slot, notice, failed) => {
                self.drop_later(notice.map_or(Owner::Caller, |(_, bytes)| Owner::Bytes(bytes)));
                failed.into_iter().for_each(|flush| self.discard(flush));
                if slot.is_some() {
                    self.finish(id);
                }
            }
        }
    }

    pub(super) fn disband(&mut self, id: Id) -> Group {
        self.quieten(id);
        self.groups.remove(&id).expect("it is a group")
    }

    /// Fails a worker's flush as if it were that of one endpoint, which has failed.
    fn report(&mut self, id: Id, flush: Id) {
        let peer = self.requests[flush].peer.expect("it is an endpoint's");
        self.hold(peer);
        let error = self.take(flush).error.expect("it has failed");
        let state = &mut self.peers[peer];
        state.loss_reported = state.reason().is_some();
        let slot = &mut self.requests[id];
        (slot.peer, slot.op) = (Some(peer), Op::Reporting);
        self.fail(id, error);
    }

    pub(super) fn cancel_group(&mut self, id: Id, error: Error) {
        let group = self.groups.get_mut(&id).expect("it is a group");
        let (mut too_late, mut had_effect) = (group.notice.is_none(), false);
        for part in std::mem::take(&mut group.parts) {
            if self.requests.is_pending(part) {
                self.cancel(part, error.clone());
            }
            let error = self.requests.get(part).and_then(|slot| slot.error.as_ref());
            too_late &= error.is_none();
            had_effect |= error.is_none_or(|error| error.outcome() != Outcome::Withdrawn);
        }
        if too_late && self.requests[id].verb != Verb::Flush {
            return self.finish(id);
        }
        let unknown = had_effect && self.requests[id].verb != Verb::Get;
        self.fail(id, error.having(if unknown { Outcome::Unknown } else { Outcome::Withdrawn }));
    }
}
