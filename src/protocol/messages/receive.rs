//! Receives. A message is consumed only when a result is taken, so until then it can always
//! be given back.

use std::num::NonZeroU64;

use ucp_transport::{Span, SpanMut, Traits};

use super::lists::Pattern;
use super::matching::{Body, Message};
use super::{Parcel, Verdict};
use crate::memory::{Held, Owner, Payload};
use crate::protocol::credit::{Budget, Class, eager_cost};
use crate::protocol::peer::Peer;
use crate::protocol::request::Op;
use crate::protocol::service::Step;
use crate::protocol::slots::Slot;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Protocol, Value, Verb};
use crate::{Buffer, EndpointId, Envelope, Error, ErrorKind, Outcome, TagPattern};

#[derive(Clone, Copy)]
pub(in crate::protocol) enum Receive {
    Posted(Pattern),
    /// This message is on its way. Without a pattern it had been claimed, and no other will do.
    Matched(Option<Pattern>, Id),
    /// Ended, with an eager message in the buffer.
    Landed(Landing),
    /// Ended, with this message still in the table.
    Claimed(Id),
    /// A probe that has ended.
    Seen(Envelope),
}

/// A message that is in a receive's buffer.
#[derive(Clone, Copy)]
pub struct Landing {
    pub(crate) envelope: Envelope,
    /// Its place in the order of arrival, should it be given back.
    pub(super) order: NonZeroU64,
}

impl Landing {
    /// For a message that can no longer be given back.
    pub(crate) fn consumed(envelope: Envelope) -> Self {
        Self { envelope, order: NonZeroU64::MIN }
    }
}

/// The message of a library-sized receive.
pub struct Arrival {
    pub(crate) landing: Landing,
    pub(crate) payload: Payload,
}

impl Receive {
    /// Its message's place in the order of arrival, if it has one.
    pub fn message_order(&self) -> Option<NonZeroU64> {
        match *self {
            Self::Posted(_) | Self::Seen(_) => None,
            Self::Matched(_, message) | Self::Claimed(message) => Some(message.serial),
            Self::Landed(landing) => Some(landing.order),
        }
    }
}

impl Peer {
    /// Reads an eager message straight into `room`. It returns what [`Peer::spend`] does.
    #[inline(always)]
    #[must_use]
    pub(super) fn land(&mut self, budget: &mut Budget, room: SpanMut<'_>, len: usize) -> bool {
        self.out.lane.read(room);
        self.closing.received += 1;
        self.counts.add(Verb::TagReceive, len);
        self.spend(budget, Class::Tagged, eager_cost(len), false)
    }
}

impl Protocol {
    #[inline(always)]
    pub(super) fn landing(&mut self, peer: Id, tag: u64, len: usize) -> Landing {
        let envelope = Envelope { tag, len, sender: EndpointId(peer) };
        Landing { envelope, order: self.matching.messages.next_serial() }
    }

    /// Posts a receive, a claim or a probe.
    #[inline(never)]
    pub fn start_receive(
        &mut self,
        verb: Verb,
        from: Option<Id>,
        wanted: TagPattern,
        data: Held,
    ) -> Id {
        let pattern = Pattern::new(from, wanted);
        let id = self.start(verb, from, data, Op::Receive(Receive::Posted(pattern)));
        self.post(id, pattern);
        id
    }

    #[inline]
    pub(super) fn post(&mut self, id: Id, pattern: Pattern) {
        let Slot { verb, peer: from, .. } = self.requests[id];
        if let Some(message) = self.matching.find_message(verb == Verb::ActiveClaim, &pattern) {
            self.find(id, message);
        } else if let Some(reason) = from.and_then(|peer| self.peers[peer].reason()).cloned() {
            self.requests[id].op = Op::Waiting;
            self.fail(id, reason);
        } else {
            self.matching.post(verb, pattern, id);
        }
    }

    /// A new request has found an unexpected message.
    #[inline(never)]
    fn find(&mut self, id: Id, message: Id) {
        if self.requests[id].verb == Verb::Probe {
            self.requests[id].op =
                Op::Receive(Receive::Seen(self.matching.messages[message].envelope));
            return self.finish(id);
        }
        self.matching.remove_unexpected(message);
        self.pair(id, message);
    }

    #[inline]
    pub(in crate::protocol) fn on_eager(
        &mut self,
        peer: Id,
        tag: u64,
        len: usize,
        sync: Option<u64>,
    ) -> Result<Step, Error> {
        if len > self.peers[peer].out.traits.eager {
            return Err(Error::protocol("an eager message that is too long"));
        }
        let cost = eager_cost(len);
        self.check_credit(peer, Class::Tagged, cost)?;
        sync.map_or(Ok(()), |seq| self.peers[peer].messages_in.check_turn(seq))?;
        let envelope = Envelope { tag, len, sender: EndpointId(peer) };
        let found = self.matching.take_receive(false, &envelope);
        if let Some(id) = found
            && let room = self.requests[id].data.room_at(0, usize::MAX)
            && room.len() >= len.max(1)
        {
            let due = self.peers[peer].land(&mut self.budget, room, len);
            self.requests[id].op = Op::Receive(Receive::Landed(self.landing(peer, tag, len)));
            self.finish(id);
            self.delivered = true;
            self.after_landing(peer, due, sync);
        } else if found.is_none() && self.delivered {
            return Ok(Step::Later);
        } else {
            self.store_eager(peer, tag, len, (found, sync));
        }
        Ok(Step::Took(len))
    }

    /// What follows [`Peer::land`]. `sync` is the message's number, if its sender is waiting for the match.
    #[inline(always)]
    pub(super) fn after_landing(&mut self, peer: Id, credit_is_due: bool, sync: Option<u64>) {
        if let Some(seq) = sync {
            self.match_sync(peer, seq);
        }
        if credit_is_due {
            self.settle_credit(peer, Class::Tagged);
        }
    }

    /// Answers the synchronous message whose turn it is, which a receive takes from the lane.
    #[inline(never)]
    fn match_sync(&mut self, peer: Id, seq: u64) {
        self.peers[peer].messages_in.next_seq += 1;
        self.signal(peer, Frame::Done { seq, verdict: Verdict::Taken });
    }

    #[inline(never)]
    fn store_eager(
        &mut self,
        peer: Id,
        tag: u64,
        len: usize,
        (found, sync): (Option<Id>, Option<u64>),
    ) {
        let (state, envelope) =
            (&mut *self.peers[peer], Envelope { tag, len, sender: EndpointId(peer) });
        state.closing.received += 1;
        state.counts.add(Verb::TagReceive, len);
        let mut payload = Payload::new(len, &mut self.recycler);
        state.out.lane.read(payload.span_mut());
        let credit = eager_cost(len);
        let message = Message { sync, credit, ..Message::new(envelope, Body::Here(payload)) };
        let message = self.matching.messages.insert(message);
        if sync.is_some() {
            state.messages_in.add(message);
        }
        self.spend(peer, Class::Tagged, credit, true);
        self.deliver(message, found);
    }

    /// Matches a message that is new, or has been given back.
    pub(super) fn offer(&mut self, id: Id) {
        let message = &self.matching.messages[id];
        let (active, envelope) = (message.is_active(), message.envelope);
        let found = self.matching.take_receive(active, &envelope);
        self.deliver(id, found);
    }

    fn deliver(&mut self, id: Id, found: Option<Id>) {
        let message = &self.matching.messages[id];
        let (tagged, envelope) = (!message.is_active(), message.envelope);
        if let Some(receive) = found {
            self.pair(receive, id);
            self.delivered = true;
        } else {
            self.matching.add_unexpected(id);
            if tagged {
                self.show_to_probes(envelope);
            }
        }
    }

    fn pair(&mut self, id: Id, message: Id) {
        let slot = &mut self.requests[id];
        let Op::Receive(Receive::Posted(pattern)) = slot.op else { unreachable!("it is posted") };
        if slot.verb == Verb::TagReceive {
            return self.take_up(id, message, Some(pattern));
        }
        slot.op = Op::Receive(Receive::Claimed(message));
        self.matching.messages[message].claimed = true;
        self.finish(id);
    }

    /// Makes a message a receive's. That is the match for which a synchronous send waits.
    pub(super) fn bind(&mut self, id: Id, message_id: Id) {
        let message = &mut self.matching.messages[message_id];
        (message.receive, message.claimed) = (Some(id), false);
        self.requests[id].op = Op::Receive(Receive::Claimed(message_id));
        if let Some(seq) = message.sync.take_if(|_| matches!(message.body, Body::Here(_))) {
            let peer = message.envelope.sender.0;
            self.peers[peer].messages_in.announced.remove(&seq);
            self.signal(peer, Frame::Done { seq, verdict: Verdict::Taken });
        }
    }

    /// Starts a receive on its message.
    #[inline(never)]
    pub(super) fn take_up(&mut self, id: Id, message_id: Id, pattern: Option<Pattern>) {
        self.bind(id, message_id);
        let (data, message) = (&self.requests[id].data, &self.matching.messages[message_id]);
        let (sized, room, len) = (data.is_nothing(), data.len(), message.envelope.len);
        let started = match &message.body {
            Body::Gone(error) => return self.fail(id, error.clone()),
            _ if !sized && len > room => {
                let cause = format!("the message has {len} bytes, and the buffer only {room}");
                Err(Error::new(ErrorKind::Truncated, cause))
            }
            Body::Here(_) => return self.finish(id),
            Body::Enclosed | Body::Landed => unreachable!("no receive meets such a message"),
            Body::Remote(remote) if remote.is_moving() => Ok(()),
            Body::Remote(_) => (sized.then(|| self.make_room(len, len)).transpose())
                .map(|storage| self.start_fetch(message_id, storage)),
        };
        match started {
            Ok(()) => self.requests[id].op = Op::Receive(Receive::Matched(pattern, message_id)),
            Err(problem) => self.fail_with(id, message_id, problem),
        }
    }

    /// Fails a receive, which consumes its message all the same.
    pub(super) fn fail_with(&mut self, id: Id, message: Id, problem: Error) {
        let envelope = self.matching.messages[message].envelope;
        let problem = match self.peers.get(envelope.sender.0) {
            Some(sender) => sender.blame(problem),
            None => problem,
        };
        self.fail(id, problem.having(Outcome::Consumed(envelope)));
    }

    /// Allocates `size` bytes for a message of `len`.
    pub fn make_room(&self, len: usize, size: usize) -> Result<Buffer, Error> {
        let max = self.limits.max_message;
        if len > max {
            let cause = format!(
                "the message has {len} bytes, and a library-sized receive takes at most {max}; \
                 receive into a buffer, or raise max_message"
            );
            return Err(Error::new(ErrorKind::TooLarge, cause));
        }
        self.context.allocate(size, false)
    }

    /// Takes a receive that has succeeded with a short message, or with one
    /// that is in the buffer already.
    #[inline(always)]
    pub fn take_landed(&mut self, id: Id) -> Option<Landing> {
        let Slot { op: Op::Receive(receive), error: None, .. } = &self.requests[id] else {
            return None;
        };
        let landing = match *receive {
            Receive::Landed(landing) => landing,
            Receive::Claimed(message) => {
                Landing { envelope: self.land_short(id, message)?, order: message.serial }
            }
            _ => return None,
        };
        self.vacate(id);
        Some(landing)
    }

    /// Consumes a message by copying it, unless that would hold the lock for long.
    #[inline(never)]
    fn land_short(&mut self, id: Id, message: Id) -> Option<Envelope> {
        let Message { envelope, ref body, .. } = self.matching.messages[message];
        match body {
            Body::Here(payload) if envelope.len <= Traits::MAX_EAGER => {
                self.requests[id].data.fill(Span::new(payload.bytes()));
            }
            Body::Landed => {}
            _ => return None,
        }
        self.drop_message(message);
        Some(envelope)
    }

    /// Consumes the message of a receive whose result is being handed over.
    pub(in crate::protocol) fn consume(
        &mut self,
        receive: Receive,
        error: Option<&Error>,
    ) -> Value {
        let id = match receive {
            Receive::Landed(Landing { envelope, .. }) | Receive::Seen(envelope) => {
                return Value::Landed(envelope);
            }
            Receive::Claimed(message) => message,
            Receive::Posted(_) | Receive::Matched(..) => return Value::Nothing,
        };
        // A message that did not fit may have been withdrawn since.
        let Some(&Message { envelope, claimed, .. }) = self.matching.messages.get(id) else {
            return Value::Nothing;
        };
        if claimed {
            return Value::Claim(id, envelope);
        }
        if let Some(error) = error {
            let truncated = error.kind() == ErrorKind::Truncated;
            self.decline(id, if truncated { Verdict::Taken } else { Verdict::TooLarge });
            self.drop_message(id);
            return Value::Nothing;
        }
        self.remove_message(id).map_or(Value::Landed(envelope), |it| Value::Message(envelope, it))
    }

    pub(super) fn drop_message(&mut self, id: Id) {
        let payload = self.remove_message(id);
        self.drop_payload(payload);
    }

    pub(super) fn drop_payload(&mut self, payload: Option<Payload>) {
        match payload {
            Some(Payload::Heap { block, .. }) => self.recycler.give(block),
            Some(Payload::Memory(buffer)) => self.drop_later(Owner::Buffer(buffer)),
            Some(Payload::Inline { .. }) | None => {}
        }
    }

    /// Forgets a message that is in no index, and returns its bytes if the library has them all.
    pub(super) fn remove_message(&mut self, id: Id) -> Option<Payload> {
        let payload = self.strip(id, Body::Landed);
        if let Some(parcel) = self.settle_up(id) {
            self.parcels.recycle(parcel);
        }
        payload
    }

    /// Takes a message that has been stripped out of the table and the budget, and returns its parcel.
    #[inline]
    pub(super) fn settle_up(&mut self, id: Id) -> Option<Box<Parcel>> {
        let Message { envelope, parcel, credit, charged, .. } = self.matching.messages.remove(id);
        let class = if parcel.is_some() { Class::Active } else { Class::Tagged };
        self.refund(envelope.sender.0, class, credit);
        self.refund_bytes(charged);
        parcel
    }

    /// Gives a message another body, and parts it from its sender. Returns the bytes that it had.
    #[inline]
    pub(super) fn strip(&mut self, id: Id, body: Body) -> Option<Payload> {
        let message = &mut self.matching.messages[id];
        let (peer, active, sync) =
            (message.envelope.sender.0, message.is_active(), message.sync.take());
        match std::mem::replace(&mut message.body, body) {
            Body::Here(payload) => {
                sync.map(|seq| self.peers[peer].messages_in.announced.remove(&seq));
                return Some(payload);
            }
            Body::Remote(remote) => {
                self.end_announcement(peer, remote.seq, active);
                match remote.haul {
                    Some(haul) => drop(self.abandon_haul(peer, haul, remote.storage)),
                    None => self.drop_later(remote.storage.map_or(Owner::Caller, Owner::Buffer)),
                }
            }
            Body::Enclosed | Body::Landed | Body::Gone(_) => {}
        }
        None
    }
}
