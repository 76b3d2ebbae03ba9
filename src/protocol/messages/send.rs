//! Sends: from posting until they have gone or been announced, and how they end.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use ucp_transport::{Registrations, Sent, Span};

use super::lend::Offer;
use super::serve::{Announced, Frames};
use super::{Shape, Verdict};
use crate::memory::Held;
use crate::protocol::credit::{Class, active_cost, eager_cost};
use crate::protocol::outlet::{Lender, Outlet};
use crate::protocol::peer::Peer;
use crate::protocol::request::Op;
use crate::protocol::table::enqueue;
use crate::protocol::wire::Frame;
use crate::protocol::{Deferred, Id, Posted, Protocol, Verb};
use crate::{Error, ErrorKind, Outcome};

/// One peer's sends that have not ended.
#[derive(Default)]
pub(in crate::protocol) struct Outbound {
    /// Tagged and active, each in the order in which they must be matched.
    queues: [VecDeque<Id>; 2],
    /// Those of the queued active messages, unless they are empty.
    headers: HashMap<Id, Vec<u8>>,
    pub(super) announced: HashMap<u64, Id>,
    /// The registrations of bytes on loan that have no memory handle.
    pub(super) one_offs: BTreeMap<u64, Box<Registrations>>,
    next_seq: u64,
    /// A flush is waiting for an announced message, and the peer has not been told.
    hasten: bool,
}

/// The sort of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Tagged,
    /// A tagged one whose send ends only once it has been matched.
    Sync,
    Active,
}

#[derive(Clone, Copy)]
pub(in crate::protocol) enum Send {
    /// With how much of an active message's head has gone.
    Queued {
        tag: u64,
        kind: Kind,
        sent: usize,
    },
    Announced(Announced),
}

/// What became of the send at the front of a queue.
enum Departure {
    Waits,
    Gone,
    Announced(Announced),
}

impl Kind {
    fn queue(self) -> usize {
        usize::from(self == Self::Active)
    }
}

impl Outbound {
    /// A flush has been posted.
    pub fn hasten(&mut self) {
        self.hasten |= !self.announced.is_empty();
    }

    /// Notes a send that has gone with the next number.
    fn add(&mut self, id: Id) {
        self.announced.insert(self.next_seq, id);
        self.next_seq += 1;
    }

    #[inline(always)]
    pub(super) fn is_idle(&self, kind: Kind) -> bool {
        self.queues[kind.queue()].is_empty()
    }
}

impl Peer {
    #[inline(always)]
    fn send_eager_now(&mut self, frame: Frame, bytes: Span<'_>) -> bool {
        bytes.len() <= self.out.traits.eager
            && self.is_clear()
            && self.messages_out.is_idle(Kind::Tagged)
            && self.send_on_credit(
                (Class::Tagged, eager_cost(bytes.len())),
                #[inline(always)]
                |out| out.send(frame, bytes),
            )
    }

    /// Has `send` send a whole message, and returns whether there was credit and room.
    #[inline(always)]
    pub(super) fn send_on_credit(
        &mut self,
        (class, cost): (Class, usize),
        send: impl FnOnce(&mut Outlet) -> bool,
    ) -> bool {
        let credit = &mut self.credits[class].available;
        let sent = cost <= *credit && send(&mut self.out);
        if sent {
            *credit -= cost;
            self.out.sent += 1;
        }
        sent
    }
}

impl Protocol {
    #[inline(always)]
    pub fn tag_send(&mut self, peer: Id, tag: u64, data: Held) -> Posted<()> {
        match data.whole().map_or(Sent::Full, |bytes| self.send_tagged_now(peer, tag, bytes)) {
            Sent::Gone => Posted::Ended(()),
            Sent::Held => Posted::Slot(self.await_flush(Verb::TagSend, peer, data.alias())),
            Sent::Full => {
                Posted::Slot(self.queue_send(peer, (tag, Kind::Tagged), &[], data.alias()))
            }
        }
    }

    #[inline(never)]
    fn send_tagged_now(&mut self, peer: Id, tag: u64, bytes: Span<'_>) -> Sent {
        let state = &mut *self.peers[peer];
        let taken = state.send_eager_now(Frame::Eager { tag }, bytes);
        state.sent_now(taken, Verb::TagSend, bytes.len())
    }

    pub fn tag_send_sync(&mut self, peer: Id, tag: u64, data: Held) -> Id {
        let state = &mut *self.peers[peer];
        let seq = state.messages_out.next_seq;
        if !data.whole().is_some_and(|bytes| state.send_eager_now(Frame::Sync { seq, tag }, bytes))
        {
            return self.queue_send(peer, (tag, Kind::Sync), &[], data);
        }
        let op = Op::Send(Send::Announced(Announced::new(seq, Frames::Gone)));
        let id = self.start(Verb::TagSend, Some(peer), data, op);
        let state = &mut *self.peers[peer];
        state.messages_out.add(id);
        if state.out.held {
            self.activate(peer);
        }
        id
    }

    /// Returns whether the message was sent.
    pub fn try_tag_send(&mut self, peer: Id, tag: u64, bytes: &[u8]) -> Result<bool, Error> {
        self.try_now(Verb::TagSend, peer, bytes.len(), |this| {
            Ok(this.peers[peer].send_eager_now(Frame::Eager { tag }, Span::new(bytes)))
        })
    }

    #[inline(never)]
    pub(super) fn queue_send(
        &mut self,
        peer: Id,
        (tag, kind): (u64, Kind),
        header: &[u8],
        data: Held,
    ) -> Id {
        let verb = if kind == Kind::Active { Verb::ActiveSend } else { Verb::TagSend };
        if let Some(error) = self.peers[peer].refusal.clone() {
            return self.refuse(verb, Some(peer), data, error);
        }
        let id = self.start(verb, Some(peer), data, Op::Send(Send::Queued { tag, kind, sent: 0 }));
        let outbound = &mut self.peers[peer].messages_out;
        if !header.is_empty() {
            outbound.headers.insert(id, header.to_vec());
        }
        enqueue(&mut outbound.queues[kind.queue()], id, |id| self.requests.is_pending(*id));
        self.kick(peer);
        id
    }

    /// Queues the tagged send that ends a batch, ahead of those that a fence holds for that batch.
    pub(in crate::protocol) fn queue_notice(&mut self, peer: Id, id: Id, tag: u64) {
        self.requests[id].op = Op::Send(Send::Queued { tag, kind: Kind::Tagged, sent: 0 });
        let Peer { messages_out, fences, .. } = &mut *self.peers[peer];
        let queue = &mut messages_out.queues[Kind::Tagged.queue()];
        let is_held =
            |id: &&Id| self.requests.get(**id).is_none_or(|slot| fences.holds(**id, slot));
        let passed = if is_held(&&id) { 0 } else { queue.iter().rev().take_while(is_held).count() };
        queue.insert(queue.len() - passed, id);
        self.kick(peer);
    }

    /// Sends or announces the queued messages: the active ones, or else the others.
    pub(in crate::protocol) fn transmit_messages(&mut self, peer: Id, kind: Kind) {
        while let Some(&id) = self.peers[peer].messages_out.queues[kind.queue()].front() {
            let departure = self.requests.is_pending(id).then(|| self.depart(peer, id));
            if let Some(Departure::Waits) = departure {
                break;
            }
            let state = &mut *self.peers[peer];
            let outbound = &mut state.messages_out;
            outbound.queues[kind.queue()].pop_front();
            match departure {
                Some(Departure::Announced(announced)) => {
                    let slot = &mut self.requests[id];
                    outbound.add(id);
                    outbound.hasten |= slot.epoch < state.epochs.current();
                    slot.op = Op::Send(Send::Announced(announced));
                }
                Some(_) => self.finish_when_gone(peer, id),
                None => {}
            }
        }
        let Peer { messages_out, out, .. } = &mut *self.peers[peer];
        if messages_out.hasten && !out.blocked {
            messages_out.hasten = !out.signal(Frame::Hasten { below: messages_out.next_seq });
        }
    }

    fn depart(&mut self, peer: Id, id: Id) -> Departure {
        let (state, slot) = (&mut *self.peers[peer], &self.requests[id]);
        let Op::Send(Send::Queued { tag, kind, sent }) = slot.op else {
            unreachable!("it is queued")
        };
        if state.fences.holds(id, slot) {
            return Departure::Waits;
        }
        if kind == Kind::Active {
            return self.depart_active(peer, id, tag, sent);
        }
        let (seq, len) = (state.messages_out.next_seq, slot.data.len());
        if len <= state.out.traits.eager {
            let (frame, departure) = match kind {
                Kind::Sync => (
                    Frame::Sync { seq, tag },
                    Departure::Announced(Announced::new(seq, Frames::Gone)),
                ),
                _ => (Frame::Eager { tag }, Departure::Gone),
            };
            let cost = (Class::Tagged, eager_cost(len));
            if state.send_on_credit(cost, |out| {
                out.send_spans(frame, slot.data.spans(0..len)).is_some()
            }) {
                return departure;
            }
            if !state.credits[Class::Tagged].exhausted {
                return Departure::Waits;
            }
        }
        self.announce(peer, id, (tag, kind), (Class::Announced, 1))
    }

    fn depart_active(&mut self, peer: Id, id: Id, tag: u64, mut sent: usize) -> Departure {
        let (state, data) = (&mut *self.peers[peer], &self.requests[id].data);
        let header = state.messages_out.headers.remove(&id).unwrap_or_default();
        let (shape, kind) = (Shape::of(&header, data), Kind::Active);
        let cost = active_cost(shape.size());
        let departure = if state.is_short_active(shape, data) {
            if state.send_active(tag, &header, data) { Departure::Gone } else { Departure::Waits }
        } else if cost <= state.credits[Class::Active].available
            && state.send_head(&header, data, &mut sent)
        {
            self.announce(peer, id, (tag, kind), (Class::Active, cost))
        } else {
            Departure::Waits
        };
        if let Departure::Waits = departure {
            self.requests[id].op = Op::Send(Send::Queued { tag, kind, sent });
            self.peers[peer]
                .messages_out
                .headers
                .extend((!header.is_empty()).then_some((id, header)));
        }
        departure
    }

    fn announce(
        &mut self,
        peer: Id,
        id: Id,
        (tag, kind): (u64, Kind),
        (class, cost): (Class, usize),
    ) -> Departure {
        let (state, slot) = (&mut *self.peers[peer], &mut self.requests[id]);
        if state.out.blocked || state.credits[class].available < cost {
            return Departure::Waits;
        }
        let (seq, len) = (state.messages_out.next_seq, slot.data.len());
        let long = len > state.out.traits.eager;
        let lender = Lender { context: &self.context, has_thread: self.has_thread };
        let offer = if long { state.offer(&slot.data, lender) } else { Offer::default() };
        let announce = Frame::Announce { seq, tag, len, kind, ticket: offer.ticket() };
        if !state.out.send(announce, Span::new(&offer.reaches.encode())) {
            return Departure::Waits;
        }
        state.credits[class].available -= cost;
        slot.grant = offer.grant;
        Departure::Announced(Announced::new(seq, Frames::Unasked))
    }

    pub(in crate::protocol) fn on_done(&mut self, peer: Id, seq: u64, verdict: Verdict) {
        let Some(id) = self.forget_sent(peer, seq) else { return };
        let (kind, cause) = match verdict {
            Verdict::Taken => return self.finish(id),
            Verdict::TooLarge => (
                ErrorKind::TooLarge,
                "the peer's library-sized receive had no room for the message",
            ),
            Verdict::Rejected => (ErrorKind::Rejected, "the peer rejected the message"),
            Verdict::Recalled => (ErrorKind::Aborted, "it was aborted before it was matched"),
        };
        self.fail(id, Error::new(kind, cause));
    }

    /// Asks the receiver of an announced message to forget it, unless it has been matched.
    pub(in crate::protocol) fn recall_send(&mut self, peer: Id, send: Announced) {
        self.queue_control(peer, Frame::Recall { seq: send.seq });
        self.kick(peer);
    }

    pub(in crate::protocol) fn cancel_send(&mut self, peer: Id, id: Id, error: Error) {
        let slot = &mut self.requests[id];
        let Op::Send(Send::Announced(send)) = slot.op else {
            self.peers[peer].messages_out.headers.remove(&id);
            // Those behind it may have the credit that it lacked.
            self.activate(peer);
            return self.fail(id, error);
        };
        // Only a loan of the last bytes can make the message whole.
        let (start, len) = (send.lent_from, slot.data.len());
        let is_last = start + slot.data.part_at(start).1.len() == len;
        let mut grant = slot.grant.take().filter(|_| is_last);
        let claimed = grant.as_mut().is_some_and(|grant| grant.revoke() == (len - start) as u64);
        let in_doubt = grant.is_some_and(|grant| grant.is_in_doubt());
        self.forget_sent(peer, send.seq);
        if claimed {
            return self.finish(id);
        }
        let state = &mut self.peers[peer];
        if state.is_open() {
            state.out.queue_counted(Frame::Withdraw { seq: send.seq });
            self.activate(peer);
            self.peers[peer].out.send_control();
        }
        let unknown = in_doubt || send.frames == Frames::Gone;
        self.fail(id, error.having(if unknown { Outcome::Unknown } else { Outcome::Withdrawn }));
    }

    /// Returns the request of an announced message that is ending.
    fn forget_sent(&mut self, peer: Id, seq: u64) -> Option<Id> {
        self.end_one_off(peer, seq);
        self.peers[peer].messages_out.announced.remove(&seq)
    }

    pub(super) fn end_one_off(&mut self, peer: Id, seq: u64) {
        let one_off = self.peers[peer].messages_out.one_offs.remove(&seq);
        self.deferred.extend(one_off.map(Deferred::Deregister));
    }
}
