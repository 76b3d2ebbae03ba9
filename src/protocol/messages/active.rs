//! Sending an active message's head, and taking it in.

use ucp_transport::{Span, SpanMut};

use super::matching::{Body, Message};
use super::{Head, Kind};
use crate::memory::{Held, Payload};
use crate::protocol::credit::{Class, active_cost};
use crate::protocol::peer::Peer;
use crate::protocol::service::Step;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Posted, Protocol, Verb};
use crate::{EndpointId, Envelope, Error};

impl Peer {
    /// Whether the message goes in one frame.
    #[inline]
    pub(super) fn is_short_active(&self, head: &Head, data: &Held) -> bool {
        head.bytes().len().saturating_add(data.len()) <= self.out.traits.eager
    }

    /// Sends a short one, and returns whether there was credit and room.
    #[inline]
    pub(super) fn send_active(&mut self, id: u64, head: &Head, data: &Held) -> bool {
        let frame = Frame::Active { id, header: head.header().len(), parts: data.count() };
        let cost = (Class::Active, active_cost(head.bytes().len(), data.len()));
        let spans = [Span::new(head.bytes())].into_iter().chain(data.spans(0..data.len()));
        self.send_on_credit(frame, cost, spans)
    }

    /// Sends the head of a long one from `sent` bytes on, and returns whether all of it has gone.
    pub(super) fn send_head(&mut self, head: &Head, sent: &mut usize) -> bool {
        let (header, parts) = (head.header().len(), head.lens().len());
        while *sent < head.bytes().len() {
            let piece = Span::new(head.bytes()).part(*sent, self.out.traits.eager);
            if !self.out.send(Frame::Head { offset: *sent, header, parts }, piece) {
                return false;
            }
            *sent += piece.len();
        }
        true
    }
}

impl Protocol {
    #[inline]
    pub fn am_send(&mut self, peer: Id, id: u64, header: &[u8], data: Held) -> Posted<()> {
        let head = match Head::of(header, &data) {
            Ok(head) => head,
            Err(error) => {
                return Posted::Slot(self.refuse(Verb::ActiveSend, Some(peer), data, error));
            }
        };
        let state = &mut self.peers[peer];
        if state.is_short_active(&head, &data)
            && state.is_clear()
            && state.messages_out.is_idle(Kind::Active)
            && state.send_active(id, &head, &data)
        {
            return self.leave(Verb::ActiveSend, peer, data);
        }
        Posted::Slot(self.queue_send(peer, (id, Kind::Active), Some(head), data))
    }

    pub(in crate::protocol) fn on_active(
        &mut self,
        peer: Id,
        id: u64,
        (header, parts): (usize, usize),
        whole: usize,
    ) -> Result<Step, Error> {
        let message = self.store_active(peer, id, (header, parts), whole)?;
        self.offer(message);
        Ok(Step::Took(whole))
    }

    /// Reads an eager message, whose frame has `whole` bytes, into the table.
    #[inline]
    pub(super) fn store_active(
        &mut self,
        peer: Id,
        id: u64,
        (header, parts): (usize, usize),
        whole: usize,
    ) -> Result<Id, Error> {
        let fits =
            |head: &Head| (head.bytes().len()..=self.peers[peer].out.traits.eager).contains(&whole);
        let mut head = Head::blank(header, parts).filter(fits).ok_or_else(bad)?;
        let len = whole - head.bytes().len();
        let credit = active_cost(head.bytes().len(), len);
        self.check_credit(peer, Class::Active, credit)?;
        let (state, mut payload) = (&mut *self.peers[peer], Payload::new(len, &mut self.recycler));
        state.out.lane.read(SpanMut::new(head.bytes_mut()));
        if len > 0 {
            state.out.lane.read(payload.span_mut());
        }
        if !head.describes(len) {
            return Err(bad());
        }
        state.closing.received += 1;
        state.counts.add(Verb::TagReceive, len);
        self.spend(peer, Class::Active, credit, true);
        let envelope = Envelope { tag: id, len, sender: EndpointId(peer) };
        let message =
            Message { head: Some(head), credit, ..Message::new(envelope, Body::Here(payload)) };
        Ok(self.matching.messages.insert(message))
    }

    /// A piece of the head of the next active message that is announced.
    pub(in crate::protocol) fn on_head(
        &mut self,
        peer: Id,
        offset: usize,
        (header, parts): (usize, usize),
        len: usize,
    ) -> Result<Step, Error> {
        let Peer { messages_in, out, .. } = &mut *self.peers[peer];
        if offset == 0 {
            messages_in.head = Head::blank(header, parts).map(|head| (head, 0));
        }
        let follows = |(head, done): &&mut (Head, usize)| {
            *done == offset && len <= out.traits.eager.min(head.bytes().len() - offset)
        };
        let (head, done) = messages_in.head.as_mut().filter(follows).ok_or_else(bad)?;
        *done += out.lane.read(SpanMut::new(&mut head.bytes_mut()[offset..offset + len]));
        Ok(Step::Took(len))
    }

    /// The head of an active message of `len` bytes that is being announced.
    pub(super) fn take_head(&mut self, peer: Id, len: usize) -> Result<Head, Error> {
        let whole =
            |(head, done): &(Head, usize)| head.bytes().len() == *done && head.describes(len);
        self.peers[peer].messages_in.head.take().filter(whole).map(|(head, _)| head).ok_or_else(bad)
    }
}

#[cold]
fn bad() -> Error {
    Error::protocol("an active message whose head does not fit it")
}
