//! Batches. Each key's pieces are one transfer, and the user's request is the group of those.

use bytes::Bytes;

use super::{Course, Direction, Transfer};
use crate::memory::Held;
use crate::protocol::request::Op;
use crate::protocol::{Id, Protocol, Verb};
use crate::{Batch, Error, ErrorKind, Outcome};

impl Protocol {
    /// `notice` is the tagged message that follows the last byte.
    pub fn batch(
        &mut self,
        direction: Direction,
        peer: Id,
        batch: &Batch,
        notice: &mut Option<(u64, Bytes)>,
        data: Held,
    ) -> Id {
        let allowed = batch.check(direction.access(), &data);
        if let Some(error) = allowed.err().or_else(|| self.peers[peer].refusal.clone()) {
            return self.refuse(direction.verb(), Some(peer), data, error);
        }
        let id = self.start(direction.verb(), Some(peer), Held::NOTHING, Op::Group);
        let (slot, confirms) =
            (&mut self.requests[id], notice.is_some() && direction == Direction::Put);
        (slot.data, slot.weight) = (data, batch.total_len());
        self.peers[peer].epochs.add_load(slot.weight);
        let mut parts = Vec::with_capacity(batch.legs().len());
        for (index, leg) in batch.legs().iter().enumerate() {
            let transfer = Transfer::new(direction, leg.key.name, leg.end..leg.end, leg.len);
            let op = Op::Transfer(Transfer { confirms, ..transfer });
            let part = self.start_part(peer, self.requests[id].data.alias(), op);
            self.requests[part].epoch = self.requests[id].epoch;
            self.requests[part].course = Some(Course::of(batch.clone(), index));
            parts.push(part);
        }
        self.form_group(id, parts.clone(), notice.take());
        for part in parts {
            self.route(peer, part);
        }
        self.set_off(peer);
        id
    }

    /// A part has no hold until it leaves its group, or a detached batch would keep its endpoint open.
    fn start_part(&mut self, peer: Id, data: Held, op: Op) -> Id {
        let part = self.start(Verb::Part, Some(peer), data, op);
        self.release(peer);
        part
    }

    /// Every byte of a batch has arrived, so its notice goes, as its last part.
    pub(in crate::protocol) fn notify(&mut self, peer: Id, id: Id, (tag, bytes): (u64, Bytes)) {
        let (data, owner) = Held::owning(bytes);
        // As a send it belongs to the batch's epoch, so that the same flush covers it.
        let notice = self.start_part(peer, data, Op::Waiting);
        let epoch = self.peers[peer].epochs.prolong(self.requests[id].epoch);
        let slot = &mut self.requests[notice];
        (slot.verb, slot.epoch, slot.owner) = (Verb::TagSend, epoch, owner);
        self.peers[peer].epochs.add_load(slot.weight);
        self.requests[id].op = Op::Notifying(notice);
        self.form_group(id, vec![notice], None);
        self.queue_notice(peer, notice, tag);
        self.activate(peer);
    }

    /// It is too late to stop a batch whose notice has been posted, unless its endpoint is ending.
    pub(in crate::protocol) fn cancel_notifying(
        &mut self,
        peer: Id,
        (id, notice): (Id, Id),
        error: Error,
    ) {
        if self.requests.is_pending(notice)
            && self.peers[peer].is_open()
            && error.kind() != ErrorKind::Closed
        {
            self.disband(id);
            self.requests[notice].parent = None;
            self.hold(peer);
            self.detach(notice);
            return self.finish(id);
        }
        if self.requests.is_pending(notice) {
            self.cancel(notice, error);
        }
        match self.requests[notice].error.clone() {
            Some(error) => self.fail(id, error.having(Outcome::Unknown)),
            None => self.finish(id),
        }
    }
}
