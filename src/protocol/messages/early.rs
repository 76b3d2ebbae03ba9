//! Receives that end without a slot or without a turn: they take a message that is waiting, or the
//! lane's front frame. They do the latter only when no other receive or message could come first.

use ucp_transport::{Span, SpanMut, Traits};

use super::lists::Pattern;
use super::matching::{Body, Message};
use super::{Arrival, Landing, Receive};
use crate::memory::{Held, Payload};
use crate::protocol::credit::{Class, eager_cost};
use crate::protocol::peer::Peer;
use crate::protocol::request::Op;
use crate::protocol::slots::Slot;
use crate::protocol::wire::{Frame, kind};
use crate::protocol::{Id, Posted, Protocol, Verb};
use crate::{EndpointId, Envelope, TagPattern};

/// An eager message at the front of a lane.
struct Front {
    tag: u64,
    len: usize,
    /// Its number, if its sender is waiting for the match.
    sync: Option<u64>,
}

impl Peer {
    /// The front frame, if that is an eager message which fits.
    #[inline(always)]
    fn next_eager(
        &mut self,
        shortcuts: &mut usize,
        (wanted, room): (TagPattern, usize),
        patient: bool,
    ) -> std::io::Result<Option<Front>> {
        let Some(incoming) = self.peek_early(shortcuts, patient)? else { return Ok(None) };
        let (header, len) = (&incoming.header, incoming.len);
        let (tag, sync) = match Frame::decode_if(header, kind::Eager) {
            Some(Frame::Eager { tag }) => (tag, None),
            _ if let Some(Frame::Sync { seq, tag }) = Frame::decode_if(header, kind::Sync)
                && seq == self.messages_in.next_seq =>
            {
                (tag, Some(seq))
            }
            _ => return Ok(None),
        };
        let fits = tag & wanted.mask == wanted.tag
            && len <= room
            && self.credits[Class::Tagged].covers(eager_cost(len));
        Ok(fits.then_some(Front { tag, len, sync }))
    }
}

impl Protocol {
    /// Receives into `data`, at once if the message is short and has arrived.
    #[inline(always)]
    pub fn tag_recv_into(
        &mut self,
        from: Option<Id>,
        wanted: TagPattern,
        data: Held,
    ) -> Posted<Landing> {
        let room = data.room_at(0, usize::MAX);
        if !self.matching.is_idle() {
            if let Some(landing) = self.land_among_others(from, wanted, room) {
                return Posted::Ended(landing);
            }
        } else if let Some(peer) = from.or_else(|| self.sole_active())
            && let (tag, len @ ..usize::MAX) = self.land_next::<false>(peer.index, wanted, room)
        {
            return Posted::Ended(self.landing(peer, tag, len));
        }
        Posted::Slot(self.start_receive(Verb::TagReceive, from, wanted, data.alias()))
    }

    /// The same, into memory that the library sizes.
    #[inline(always)]
    pub fn tag_recv(&mut self, from: Option<Id>, wanted: TagPattern) -> Posted<Arrival> {
        let arrival = match self.matching.find_message(false, &Pattern::new(from, wanted)) {
            Some(message) => self.take_waiting(message, usize::MAX),
            None => self.unopposed(from, None).and_then(|peer| self.take_next(peer, wanted, false)),
        };
        match arrival {
            Some(arrival) => Posted::Ended(arrival),
            None => Posted::Slot(self.start_receive(Verb::TagReceive, from, wanted, Held::NOTHING)),
        }
    }

    /// Watches the lane for a moment on behalf of a posted receive, and takes that receive if its
    /// message comes. A turn would add a third to the latency between local peers.
    #[inline(always)]
    pub fn watch_for(&mut self, id: Id) -> Option<Landing> {
        let (peer, pattern, alone) = self.watched(id)?;
        let (data, wanted) = (self.requests[id].data.alias(), pattern.tags());
        let room = data.room_at(0, usize::MAX);
        let (tag, len @ ..usize::MAX) = (if alone {
            self.land_next::<true>(peer.index, wanted, room)
        } else {
            self.land_next::<false>(peer.index, wanted, room)
        }) else {
            return None;
        };
        self.end_watched(id, (!alone).then_some(&pattern), false);
        Some(self.landing(peer, tag, len))
    }

    /// The same for a library-sized receive.
    #[inline(always)]
    pub fn watch_for_any_size(&mut self, id: Id) -> Option<Arrival> {
        let (peer, pattern, alone) = self.watched(id)?;
        let arrival = self.take_next(peer, pattern.tags(), alone)?;
        self.end_watched(id, (!alone).then_some(&pattern), false);
        Some(arrival)
    }

    /// Whose lane to look at for a posted receive, its pattern, and whether it is the only one. Among
    /// many, a turn serves them all at once.
    #[inline(always)]
    fn watched(&mut self, id: Id) -> Option<(Id, Pattern, bool)> {
        let Slot { op: Op::Receive(Receive::Posted(pattern)), peer: from, .. } = self.requests[id]
        else {
            return None;
        };
        match self.matching.count_posted(false) {
            1 => Some((from.or_else(|| self.sole_active())?, pattern, true)),
            ..=FEW => Some((self.unopposed(from, Some(id))?, pattern, false)),
            _ => None,
        }
    }

    /// The peer whose front frame a receive may take, since no other would get it. That receive is
    /// `posted`, or else about to be.
    #[inline(always)]
    fn unopposed(&mut self, from: Option<Id>, posted: Option<Id>) -> Option<Id> {
        let peer = from.or_else(|| self.sole_active())?;
        (self.matching.count_posted(false) == 0 || self.has_no_rival(peer, posted)).then_some(peer)
    }

    #[inline(never)]
    fn has_no_rival(&mut self, peer: Id, posted: Option<Id>) -> bool {
        let any = (TagPattern::ANY, usize::MAX);
        match self.peers[peer].next_eager(&mut self.shortcuts, any, posted.is_some()) {
            Ok(Some(Front { tag, len, .. })) => {
                self.matching.first_receive(Envelope { tag, len, sender: EndpointId(peer) })
                    == posted
            }
            Ok(None) => false,
            Err(error) => self.lost_early(peer, &error).unwrap_or(false),
        }
    }

    /// Ends and takes a request that has its message. Its pattern is needed unless it was the only one.
    #[inline(always)]
    pub(super) fn end_watched(&mut self, id: Id, pattern: Option<&Pattern>, active: bool) {
        match pattern {
            Some(pattern) => self.matching.unpost(Verb::TagReceive, pattern, id),
            None => self.matching.unpost_the_one(active),
        }
        self.finish(id);
        self.vacate(id);
    }

    /// The tag and length of the message that it has read, or else a length of `usize::MAX`. So the
    /// result comes back in registers, as the arguments go with only the peer's index. Each saves a
    /// tenth of a small receive's time.
    #[inline(never)]
    fn land_next<const PATIENT: bool>(
        &mut self,
        index: usize,
        wanted: TagPattern,
        room: SpanMut<'_>,
    ) -> (u64, usize) {
        let (peer, state) = self.peers.at(index);
        let Front { tag, len, sync } =
            match state.next_eager(&mut self.shortcuts, (wanted, room.len()), PATIENT) {
                Ok(Some(front)) => front,
                Ok(None) => return (0, usize::MAX),
                Err(error) => return self.lost_early(peer, &error).unwrap_or((0, usize::MAX)),
            };
        let due = state.land(&mut self.budget, room, len);
        self.after_landing(peer, due, sync);
        (tag, len)
    }

    #[inline(never)]
    fn take_next(&mut self, peer: Id, wanted: TagPattern, patient: bool) -> Option<Arrival> {
        let state = &mut *self.peers[peer];
        let Front { tag, len, sync } =
            match state.next_eager(&mut self.shortcuts, (wanted, usize::MAX), patient) {
                Ok(front) => front?,
                Err(error) => return self.lost_early(peer, &error),
            };
        let mut payload = Payload::new(len, &mut self.recycler);
        let due = state.land(&mut self.budget, payload.span_mut(), len);
        self.after_landing(peer, due, sync);
        Some(Arrival { landing: self.landing(peer, tag, len), payload })
    }

    #[inline(never)]
    fn land_among_others(
        &mut self,
        from: Option<Id>,
        wanted: TagPattern,
        mut room: SpanMut<'_>,
    ) -> Option<Landing> {
        let Some(message) = self.matching.find_message(false, &Pattern::new(from, wanted)) else {
            let peer = self.unopposed(from, None)?;
            let (tag, len) = self.land_next::<false>(peer.index, wanted, room);
            return (len < usize::MAX).then(|| self.landing(peer, tag, len));
        };
        // A longer copy must not be made under the lock.
        let arrival = self.take_waiting(message, room.len().min(Traits::MAX_EAGER))?;
        room.fill(Span::new(arrival.payload.bytes()));
        self.drop_payload(Some(arrival.payload));
        Some(arrival.landing)
    }

    /// Takes an unexpected message, if it is all here, has at most `max` bytes and needs no answer.
    #[inline]
    fn take_waiting(&mut self, id: Id, max: usize) -> Option<Arrival> {
        let Message { envelope, body: Body::Here(_), sync: None, .. } = self.matching.messages[id]
        else {
            return None;
        };
        if envelope.len > max {
            return None;
        }
        self.shortcuts += 1;
        self.matching.remove_unexpected(id);
        let payload = self.remove_message(id).expect("it is here");
        Some(Arrival { landing: Landing { envelope, order: id.serial }, payload })
    }

    /// Gives a slot after all to a receive that ended at once.
    pub fn restore_landed(&mut self, data: Held, landing: Landing) -> Id {
        let id = self.start(Verb::TagReceive, None, data, Op::Receive(Receive::Landed(landing)));
        self.finish(id);
        id
    }

    /// The same for a library-sized one.
    pub fn restore_arrival(&mut self, Arrival { landing, payload }: Arrival) -> Id {
        let message = Message::new(landing.envelope, Body::Here(payload));
        let message = self.matching.messages.insert_as(landing.order, message);
        let id = self.start(Verb::TagReceive, None, Held::NOTHING, Op::Waiting);
        self.bind(id, message);
        self.finish(id);
        id
    }
}

/// The most posted receives among which one watches the lane.
const FEW: usize = 4;
