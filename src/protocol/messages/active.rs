//! Sending an active message's head, and taking it in.

use smallvec::SmallVec;
use ucp_transport::{Span, SpanMut};

use super::matching::{Body, Message};
use super::{Kind, Parcel, Shape};
use crate::memory::Held;
use crate::protocol::credit::{Class, active_cost};
use crate::protocol::peer::Peer;
use crate::protocol::service::Step;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Posted, Protocol, Verb};
use crate::{EndpointId, Envelope, Error, ErrorKind};

impl Shape {
    #[inline(always)]
    pub(super) fn of(header: &[u8], data: &Held) -> Self {
        Self { header: header.len(), parts: data.count() }
    }
}

impl Peer {
    /// Whether the message goes in one frame.
    #[inline(always)]
    pub(super) fn is_short_active(&self, shape: Shape, data: &Held) -> bool {
        shape.size().saturating_add(data.len()) <= self.out.traits.eager
    }

    /// Sends a short one, and returns whether there was credit and room.
    #[inline(always)]
    pub(super) fn send_active(&mut self, id: u64, header: &[u8], data: &Held) -> bool {
        let (shape, header) = (Shape::of(header, data), Span::new(header));
        let (frame, cost) = (Frame::Active { id, shape }, active_cost(shape.size() + data.len()));
        self.send_on_credit(
            (Class::Active, cost),
            #[inline(always)]
            |out| match data.whole() {
                Some(part) => {
                    out.send_list(frame, &[header, Span::new(&part.len().to_le_bytes()), part])
                }
                None => {
                    let lens = lens(data);
                    let spans =
                        [header, Span::new(&lens)].into_iter().chain(data.spans(0..data.len()));
                    out.send_spans(frame, spans).is_some()
                }
            },
        )
    }

    /// Sends the head of a long one from `sent` bytes on, and returns whether all of it has gone.
    pub(super) fn send_head(&mut self, header: &[u8], data: &Held, sent: &mut usize) -> bool {
        let (shape, head) = (Shape::of(header, data), [header, &lens(data)].concat());
        for piece in head[*sent..].chunks(self.out.traits.eager) {
            if !self.out.send(Frame::Head { offset: *sent, shape }, Span::new(piece)) {
                return false;
            }
            *sent += piece.len();
        }
        true
    }
}

fn lens(data: &Held) -> SmallVec<u8, 128> {
    (0..)
        .map_while(|index| data.range_of(index))
        .flat_map(|part| part.len().to_le_bytes())
        .collect()
}

impl Protocol {
    #[inline(always)]
    pub fn am_send(&mut self, peer: Id, id: u64, header: &[u8], data: Held) -> Posted<()> {
        let (state, shape) = (&mut self.peers[peer], Shape::of(header, &data));
        if shape.is_allowed()
            && state.is_short_active(shape, &data)
            && state.is_clear()
            && state.messages_out.is_idle(Kind::Active)
            && state.send_active(id, header, &data)
        {
            return self.leave(Verb::ActiveSend, peer, data);
        }
        Posted::Slot(if shape.is_allowed() {
            self.queue_send(peer, (id, Kind::Active), header, data)
        } else {
            self.refuse(Verb::ActiveSend, Some(peer), data, too_large(shape))
        })
    }

    pub(in crate::protocol) fn on_active(
        &mut self,
        peer: Id,
        id: u64,
        shape: Shape,
        size: usize,
    ) -> Result<Step, Error> {
        let parcel = self.read_active(peer, id, shape, size, true)?;
        let (envelope, order, credit) = (parcel.envelope, parcel.order, active_cost(size));
        let message =
            Message { parcel: Some(parcel), credit, ..Message::new(envelope, Body::Enclosed) };
        let message = self.matching.messages.insert_as(order, message);
        self.offer(message);
        Ok(Step::Took(size))
    }

    /// Reads an eager message whose frame has `size` bytes. Its credit is spent, or else `kept`.
    #[inline(always)]
    pub(super) fn read_active(
        &mut self,
        peer: Id,
        id: u64,
        shape: Shape,
        size: usize,
        kept: bool,
    ) -> Result<Box<Parcel>, Error> {
        let (state, cost) = (&mut *self.peers[peer], active_cost(size));
        if !shape.is_allowed() || !(shape.size()..=state.out.traits.eager).contains(&size) {
            return Err(bad());
        }
        state.credits[Class::Active].check(cost)?;
        let len = size - shape.size();
        let mut parcel = self.parcels.blank(shape, size, &mut self.recycler);
        parcel.envelope = Envelope { tag: id, len, sender: EndpointId(peer) };
        parcel.order = self.matching.messages.next_serial();
        state.out.lane.read(SpanMut::new(&mut parcel.bytes));
        if !parcel.adds_up() {
            return Err(bad());
        }
        state.closing.received += 1;
        state.counts.add(Verb::TagReceive, len);
        if state.spend(&mut self.budget, Class::Active, cost, kept) {
            self.settle_credit(peer, Class::Active);
        }
        Ok(parcel)
    }

    /// A piece of the head of the next active message that is announced.
    pub(in crate::protocol) fn on_head(
        &mut self,
        peer: Id,
        offset: usize,
        shape: Shape,
        len: usize,
    ) -> Result<Step, Error> {
        let Peer { messages_in, out, .. } = &mut *self.peers[peer];
        if offset == 0 {
            let blank = || (self.parcels.blank(shape, shape.size(), &mut self.recycler), 0);
            messages_in.head = shape.is_allowed().then(blank);
        }
        let follows = |(parcel, done): &&mut (Box<Parcel>, usize)| {
            *done == offset && len <= out.traits.eager.min(parcel.shape.size() - offset)
        };
        let (parcel, done) = messages_in.head.as_mut().filter(follows).ok_or_else(bad)?;
        *done += out.lane.read(SpanMut::new(&mut parcel.bytes[offset..]));
        Ok(Step::Took(len))
    }

    /// The head of an active message that is being announced.
    pub(super) fn take_head(&mut self, envelope: Envelope) -> Result<Box<Parcel>, Error> {
        let (mut parcel, done) =
            self.peers[envelope.sender.0].messages_in.head.take().ok_or_else(bad)?;
        parcel.envelope = envelope;
        if done == parcel.shape.size() && parcel.adds_up() { Ok(parcel) } else { Err(bad()) }
    }
}

#[cold]
fn bad() -> Error {
    Error::protocol("an active message whose head does not fit it")
}

#[cold]
fn too_large(Shape { header, parts }: Shape) -> Error {
    let Shape { header: max_header, parts: max_parts } = Shape::MAX;
    let cause = format!(
        "it has a header of {header} bytes and {parts} parts, where the most is {max_header} and {max_parts}"
    );
    Error::new(ErrorKind::TooLarge, cause)
}
