//! Taking an active message from its queue, and receiving it.
//!
//! An eager one needs no slot to be taken, or received into one buffer, and no place in the table if it
//! is taken straight from the lane.

use ucp_transport::Span;

use super::lists::Pattern;
use super::matching::{Body, Message};
use super::{Parcel, Receive};
use crate::memory::{Held, Payload};
use crate::protocol::request::Op;
use crate::protocol::slots::Slot;
use crate::protocol::wire::{Frame, kind};
use crate::protocol::{Id, Posted, Protocol, Verb};
use crate::{Envelope, Error};

impl Protocol {
    #[inline]
    pub fn am_recv(&mut self, from: Option<Id>, id: u64) -> Posted<Box<Parcel>> {
        let parcel = match self.matching.take_message(true, &Pattern::new(from, id.into())) {
            Some(message) => Some(self.hand_out_active(message)),
            None if self.matching.count_posted(true) == 0 => self.next_active(from, id, false),
            None => None,
        };
        match parcel {
            Some(parcel) => Posted::Ended(parcel),
            None => {
                Posted::Slot(self.start_receive(Verb::ActiveClaim, from, id.into(), Held::NOTHING))
            }
        }
    }

    /// Watches the lane for a moment on behalf of the only wait for an active message, as
    /// [`watch_for`](Self::watch_for) does.
    #[inline]
    pub fn watch_for_active(&mut self, id: Id) -> Option<Box<Parcel>> {
        let Slot { op: Op::Receive(Receive::Posted(pattern)), peer: from, .. } = self.requests[id]
        else {
            return None;
        };
        let alone = self.matching.count_posted(true) == 1;
        let parcel = alone.then(|| self.next_active(from, pattern.tag, true))??;
        self.end_watched(id, None, true);
        Some(parcel)
    }

    /// Reads the front frame, if that is an eager message for the queue `id`.
    #[inline(never)]
    fn next_active(&mut self, from: Option<Id>, id: u64, patient: bool) -> Option<Box<Parcel>> {
        let peer = from.or_else(|| self.sole_active())?;
        let front = self.peers[peer].peek_early(&mut self.shortcuts, patient);
        let incoming = front.unwrap_or_else(|error| self.lost_early(peer, &error))?;
        match Frame::decode_if(&incoming.header, kind::Active)? {
            Frame::Active { id: found, shape } if found == id => {
                let parcel = self.read_active(peer, id, shape, incoming.len, false);
                parcel.map_err(|error| self.lane_failed(peer, error)).ok()
            }
            _ => None,
        }
    }

    /// Takes a wait that has found a message.
    pub fn take_active(&mut self, id: Id) -> Option<Box<Parcel>> {
        let Op::Receive(Receive::Claimed(message)) = self.requests[id].op else { return None };
        let parcel = self.hand_out_active(message);
        self.vacate(id);
        Some(parcel)
    }

    /// The parcel of a message that is out of matching: its own if that has the parts, and otherwise a
    /// copy, which claims it.
    #[inline(never)]
    fn hand_out_active(&mut self, id: Id) -> Box<Parcel> {
        let message = &mut self.matching.messages[id];
        let own = message.parcel.as_ref().expect("it is an active message");
        if !matches!(message.body, Body::Enclosed) {
            let mut copy = self.parcels.head_of(own, &mut self.recycler);
            (copy.claim, message.claimed) = (Some(id), true);
            return copy;
        }
        self.settle_up(id).expect("it is an active message")
    }

    /// Gives a slot after all to a wait that ended at once.
    pub fn restore_active_wait(&mut self, parcel: Box<Parcel>) -> Id {
        let op = Op::Receive(Receive::Claimed(self.lodge(parcel)));
        let id = self.start(Verb::ActiveClaim, None, Held::NOTHING, op);
        self.finish(id);
        id
    }

    /// Receives in a slot. So does a receive that ended at once, if it needs one after all.
    #[inline(never)]
    pub fn receive_parcel(&mut self, parcel: Box<Parcel>, data: Held) -> Id {
        let message = self.lodge(parcel);
        self.receive_claimed(message, data)
    }

    /// Consumes the message of a receive that ended at once.
    #[inline(always)]
    pub fn consume_active(&mut self, parcel: Box<Parcel>) -> Envelope {
        let envelope = parcel.envelope;
        self.parcels.recycle(parcel);
        envelope
    }

    /// A receive that has no room for its message.
    pub fn refuse_active(&mut self, parcel: Box<Parcel>, error: Error) -> Id {
        let message = self.lodge(parcel);
        self.refuse_claimed(message, error)
    }

    pub fn give_back_active(&mut self, parcel: Box<Parcel>) {
        let message = self.lodge(parcel);
        self.match_again(message);
    }

    pub fn reject_active(&mut self, parcel: Box<Parcel>) {
        parcel.claim.into_iter().for_each(|message| self.release_claim(message));
        self.parcels.recycle(parcel);
    }

    /// The claimed message of a parcel, which gets a place in the table if it has none.
    fn lodge(&mut self, parcel: Box<Parcel>) -> Id {
        if let Some(message) = parcel.claim {
            self.parcels.recycle(parcel);
            return message;
        }
        let head = self.parcels.head_of(&parcel, &mut self.recycler);
        let body = Body::Here(Payload::copy_of(Span::new(parcel.parts()), &mut self.recycler));
        let message =
            Message { parcel: Some(head), claimed: true, ..Message::new(parcel.envelope, body) };
        self.matching.messages.insert_as(parcel.order, message)
    }
}
