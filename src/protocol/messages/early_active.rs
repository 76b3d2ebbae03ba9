//! Taking and receiving a short active message with no slot, and without waiting for a turn.

use ucp_transport::{Incoming, Span, Traits};

use super::early::WATCH_TRIES;
use super::lists::Pattern;
use super::matching::{Body, Message};
use super::{Claimed, Head, Landing, Receive, ShortHead};
use crate::memory::Held;
use crate::protocol::request::Op;
use crate::protocol::slots::Slot;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Posted, Protocol, Verb};

/// An active message in a receive's buffer, with the head that it needs if it is given back.
pub type ActiveLanding = (Landing, ShortHead);

impl Protocol {
    #[inline(always)]
    pub fn am_recv(&mut self, from: Option<Id>, id: u64) -> Posted<Claimed<ShortHead>> {
        let mut found = self.matching.take_message(true, &Pattern::new(from, id.into()));
        if found.is_none() && self.matching.count_posted(true) == 0 {
            found = self.next_active(from, id, 1);
        }
        let Some(message) = found else {
            return Posted::Slot(self.start_receive(
                Verb::ActiveClaim,
                from,
                id.into(),
                Held::NOTHING,
            ));
        };
        self.matching.messages[message].claimed = true;
        self.describe_short(message)
            .map_or_else(|| Posted::Slot(self.restore_claim(message)), Posted::Ended)
    }

    /// Watches the lane for a moment on behalf of the only wait for an active message, as
    /// [`watch_for`](Self::watch_for) does.
    #[inline]
    pub fn watch_for_active(&mut self, id: Id) -> Option<Claimed<ShortHead>> {
        let Slot { op: Op::Receive(Receive::Posted(pattern)), peer: from, .. } = self.requests[id]
        else {
            return None;
        };
        let alone = self.matching.count_posted(true) == 1;
        let message = alone.then(|| self.next_active(from, pattern.tag, WATCH_TRIES))??;
        self.matching.unpost(Verb::ActiveClaim, &pattern, id);
        self.pair(id, message);
        self.take_claim(id)
    }

    /// Takes in the front frame, if that is an eager message for the queue `id`.
    #[inline(always)]
    fn next_active(&mut self, from: Option<Id>, id: u64, tries: u32) -> Option<Id> {
        let (peer, mut incoming) = (from.or_else(|| self.sole_active())?, Incoming::default());
        if !self.peek_early(peer, &mut incoming, tries) {
            return None;
        }
        match Frame::decode(&incoming.header)? {
            Frame::Active { id: found, header, parts } if found == id => {
                let stored = self.store_active(peer, id, (header, parts), incoming.len);
                stored.map_err(|error| self.lane_failed(peer, error)).ok()
            }
            _ => None,
        }
    }

    /// Takes a wait that has found a message with a short head.
    #[inline]
    pub fn take_claim(&mut self, id: Id) -> Option<Claimed<ShortHead>> {
        let Op::Receive(Receive::Claimed(message)) = self.requests[id].op else { return None };
        self.describe_short(message).inspect(|_| self.vacate(id))
    }

    #[inline(always)]
    fn describe_short(&self, id: Id) -> Option<Claimed<ShortHead>> {
        let Message { envelope, head: Some(Head::Short(head)), .. } = self.matching.messages[id]
        else {
            return None;
        };
        Some(Claimed { id, envelope, head })
    }

    /// Gives a slot after all to a wait that ended at once.
    pub fn restore_claim(&mut self, message: Id) -> Id {
        let id = self.start(
            Verb::ActiveClaim,
            None,
            Held::NOTHING,
            Op::Receive(Receive::Claimed(message)),
        );
        self.finish(id);
        id
    }

    #[inline(always)]
    pub fn receive_active(&mut self, id: Id, data: Held) -> Posted<ActiveLanding> {
        let Message { envelope, ref body, ref head, .. } = self.matching.messages[id];
        if let (Body::Here(payload), &Some(Head::Short(head))) = (body, head)
            && envelope.len <= data.len().min(Traits::MAX_EAGER)
        {
            data.fill(Span::new(payload.bytes()));
            self.drop_message(id);
            return Posted::Ended((Landing { envelope, order: id.serial }, head));
        }
        Posted::Slot(self.receive_claimed(id, data))
    }

    /// Gives a slot after all to a receive that ended at once.
    pub fn restore_active(&mut self, data: Held, (landing, head): ActiveLanding) -> Id {
        let message = Message {
            head: Some(Head::Short(head)),
            ..Message::new(landing.envelope, Body::Landed)
        };
        let message = self.matching.messages.insert_as(landing.order, message);
        self.receive_claimed(message, data)
    }
}
