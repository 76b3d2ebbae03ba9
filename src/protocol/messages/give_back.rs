//! Giving a message back when its receive is aborted or dropped.

use ucp_transport::Traits;

use super::matching::{Body, Message};
use super::{Landing, Receive};
use crate::memory::Payload;
use crate::protocol::credit::MESSAGE_OVERHEAD;
use crate::protocol::request::Op;
use crate::protocol::slots::Slot;
use crate::protocol::{Id, Protocol};
use crate::{Buffer, Error};

impl Protocol {
    pub(in crate::protocol) fn cancel_receive(&mut self, id: Id, error: Error) {
        self.give_back_message(id, false);
        self.fail(id, error);
    }

    /// Parts a receive from its pattern or its message, which is matched again. With `for_good`
    /// the user will not have the buffer back, so the message may stay in it.
    pub(in crate::protocol) fn give_back_message(&mut self, id: Id, for_good: bool) {
        let slot = &mut self.requests[id];
        let Op::Receive(receive) = std::mem::replace(&mut slot.op, Op::Waiting) else { return };
        let message = match receive {
            Receive::Posted(pattern) => return self.matching.unpost(slot.verb, &pattern, id),
            Receive::Seen(_) => return,
            Receive::Claimed(message) => match self.matching.messages.get(message) {
                None => return,
                Some(&Message { body: Body::Landed, envelope, .. }) => {
                    self.matching.messages[message].body =
                        Body::Here(self.rescue(id, envelope.len));
                    message
                }
                Some(_) => message,
            },
            Receive::Matched(_, message) => {
                self.divert_fetch(message, id, for_good);
                message
            }
            Receive::Landed(Landing { envelope, order }) => {
                let body = Body::Here(self.rescue(id, envelope.len));
                self.matching.messages.insert_as(order, Message::new(envelope, body))
            }
        };
        self.match_again(message);
    }

    /// Offers a message that has lost its receive or its claim.
    pub(super) fn match_again(&mut self, id: Id) {
        let message = &mut self.matching.messages[id];
        (message.receive, message.claimed) = (None, false);
        let kept = match &message.body {
            Body::Here(_) | Body::Enclosed | Body::Landed => true,
            Body::Remote(remote) => remote.storage.is_some(),
            Body::Gone(_) => return self.drop_message(id),
        };
        // An eager message's credit pays for all of it. An announced one's pays only for its head.
        let head = message.parcel.as_ref().map_or(0, |parcel| parcel.shape.size());
        let paid =
            matches!(message.body, Body::Enclosed) || (message.credit > 0 && !message.is_active());
        if kept && !paid && message.charged == 0 {
            let unpaid_head = if message.credit == 0 { head } else { 0 };
            message.charged = MESSAGE_OVERHEAD + unpaid_head + message.envelope.len;
            self.budget.charge_bytes(message.charged);
        }
        self.offer(id);
        self.hasten_again(id);
    }

    /// Moves a whole message out of a receive's buffer.
    fn rescue(&mut self, id: Id, len: usize) -> Payload {
        if let Some(buffer) = self.keep_buffer(id, len) {
            return Payload::Memory(buffer);
        }
        let mut payload = Payload::new(len, &mut self.recycler);
        self.requests[id].data.copy_to(payload.span_mut());
        payload
    }

    /// Takes a dropped receive's buffer to hold `len` bytes, if that beats copying them out.
    pub(super) fn keep_buffer(&mut self, id: Id, len: usize) -> Option<Buffer> {
        let Slot { data, owner, .. } = &mut self.requests[id];
        let worth_it = len > Traits::MAX_EAGER && data.len() / 2 <= len;
        let mut buffer = worth_it.then(|| owner.take_buffer(data))??;
        buffer.truncate(len);
        Some(buffer)
    }
}
