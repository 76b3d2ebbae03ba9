//! Stream sends. They end in order, and one that is cut short ends the direction, so the receiver
//! never sees bytes spliced together.

use std::collections::VecDeque;

use ucp_transport::{Grant, Span};

use crate::memory::Held;
use crate::protocol::credit::Class;
use crate::protocol::jobs::COPY_CHUNK;
use crate::protocol::peer::Peer;
use crate::protocol::request::Op;
use crate::protocol::service::BYTES_PER_TURN;
use crate::protocol::table::enqueue;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Protocol, Verb};
use crate::{Error, ErrorKind, Outcome};

#[derive(Default)]
pub(in crate::protocol) struct Outbound {
    /// Sends, and at most one shutdown, that have not been wholly transmitted.
    queue: VecDeque<Id>,
    /// Those that have, each with the count of lent pieces that must be taken before it ends.
    waiting: VecDeque<(Id, u64)>,
    lent: u64,
    taken: u64,
    /// Why nothing more can be sent.
    ended: Option<Error>,
}

#[derive(Default)]
pub(in crate::protocol) struct Send {
    sent: usize,
    grant: Option<Box<dyn Grant>>,
    /// Every frame has gone to the lane.
    transmitted: bool,
}

impl Send {
    pub fn has_begun(&self) -> bool {
        self.sent > 0 || self.transmitted
    }
}

impl Peer {
    #[inline(always)]
    fn send_stream_now(&mut self, bytes: Span<'_>) -> bool {
        let (stream, len) = (&self.stream_out, bytes.len());
        let sent = len <= self.out.traits.eager
            && len <= self.credits[Class::Stream].available
            && stream.queue.is_empty()
            && stream.waiting.is_empty()
            && stream.ended.is_none()
            && self.is_clear()
            && self.out.send_counted(Frame::Stream {}, bytes);
        if sent {
            self.credits[Class::Stream].available -= len;
        }
        sent
    }
}

impl Protocol {
    /// Returns the request, which has taken `data`, unless the send has ended already.
    #[inline]
    pub fn stream_send(&mut self, peer: Id, data: &mut Held) -> Option<Id> {
        if data.pin().is_ok() && self.peers[peer].send_stream_now(data.span()) {
            return self.leave(Verb::StreamSend, peer, data);
        }
        Some(self.queue_stream(Verb::StreamSend, peer, std::mem::take(data)))
    }

    /// Returns whether the bytes were sent.
    pub fn try_stream_send(&mut self, peer: Id, bytes: &[u8]) -> Result<bool, Error> {
        self.try_now(Verb::StreamSend, peer, bytes.len(), |this| {
            let state = &mut this.peers[peer];
            state.stream_out.ended.clone().map_or(Ok(state.send_stream_now(Span::new(bytes))), Err)
        })
    }

    pub fn stream_shutdown(&mut self, peer: Id) -> Id {
        self.queue_stream(Verb::StreamShutdown, peer, Held::Nothing)
    }

    #[inline(never)]
    fn queue_stream(&mut self, verb: Verb, peer: Id, mut data: Held) -> Id {
        let ended = self.peers[peer].stream_out.ended.clone();
        if let Some(error) = self.admit(peer, &mut data).err().or(ended) {
            return self.refuse(verb, Some(peer), data, error);
        }
        let id = self.start(verb, Some(peer), data, Op::StreamSend(Send::default()));
        let stream = &mut self.peers[peer].stream_out;
        if verb == Verb::StreamShutdown {
            stream.ended = Some(Error::new(ErrorKind::Closed, "this stream has been shut down"));
        }
        enqueue(&mut stream.queue, id, |id| self.requests.is_pending(*id));
        self.kick(peer);
        id
    }

    /// Sends or lends what there is credit for. Returns false if the lane is full.
    pub(in crate::protocol) fn transmit_stream(&mut self, peer: Id) -> bool {
        let mut copied = 0;
        while let state = &mut *self.peers[peer]
            && let Some(&id) = state.stream_out.queue.front()
        {
            let Some(slot) = self.requests.pending(id) else {
                state.stream_out.queue.pop_front();
                continue;
            };
            let Op::StreamSend(send) = &mut slot.op else { unreachable!("it is queued") };
            let Peer { out, stream_out: stream, credits, .. } = state;
            let (bytes, credit) = (slot.data.span(), &mut credits[Class::Stream].available);
            if *credit == 0 && send.sent < bytes.len() {
                break;
            }
            if copied >= BYTES_PER_TURN {
                self.activate(peer);
                break;
            }
            let long = out.traits.direct && bytes.len() > out.traits.eager;
            if long && send.sent == 0 && send.grant.is_none() {
                send.grant = out.lane.lend(bytes, self.context.pool().arena_of(bytes).as_ref());
            }
            let max = if send.grant.is_some() { COPY_CHUNK } else { out.traits.chunk };
            let piece = bytes.part(send.sent, max.min(*credit));
            let (from, len) = (send.sent, piece.len());
            let taken = match &send.grant {
                _ if slot.verb == Verb::StreamShutdown => {
                    out.send_counted(Frame::StreamEnd { cut: false }, Span::EMPTY)
                }
                Some(grant) => {
                    let ticket = grant.ticket().after(from as u64);
                    out.signal(Frame::StreamLent { from, len, ticket })
                }
                None => out.send_counted(Frame::Stream {}, piece),
            };
            if !taken {
                break;
            }
            *credit -= len;
            send.sent += len;
            stream.lent += u64::from(send.grant.is_some());
            copied += if send.grant.is_some() { 0 } else { len };
            if send.sent == bytes.len() {
                send.transmitted = true;
                stream.queue.pop_front();
                let is_live = |(id, _): &(Id, u64)| self.requests.is_pending(*id);
                enqueue(&mut stream.waiting, (id, stream.lent), is_live);
                self.end_taken_sends(peer);
            }
        }
        !self.peers[peer].out.blocked
    }

    pub(in crate::protocol) fn on_stream_taken(
        &mut self,
        peer: Id,
        pieces: u64,
    ) -> Result<(), Error> {
        let stream = &mut self.peers[peer].stream_out;
        if !(stream.taken..=stream.lent).contains(&pieces) {
            return Err(Error::protocol("an acknowledgement of stream bytes that were not lent"));
        }
        stream.taken = pieces;
        self.end_taken_sends(peer);
        Ok(())
    }

    fn end_taken_sends(&mut self, peer: Id) {
        while let stream = &mut self.peers[peer].stream_out
            && let Some((id, _)) = stream.waiting.pop_front_if(|(_, lent)| *lent <= stream.taken)
        {
            if let Some(slot) = self.requests.pending(id) {
                slot.op = Op::Waiting;
                self.finish_when_gone(peer, id);
            }
        }
    }

    pub(in crate::protocol) fn cancel_stream_send(&mut self, peer: Id, id: Id, error: Error) {
        let slot = &mut self.requests[id];
        let Op::StreamSend(send) = std::mem::replace(&mut slot.op, Op::Waiting) else { return };
        let (state, lent) = (&mut self.peers[peer], send.grant.is_some());
        let sent = send.grant.map_or(send.sent, |mut grant| grant.revoke() as usize);
        if send.transmitted && sent == slot.data.len() {
            // Unless it was claimed, it may be stuck behind a send that will never be.
            let arrives = lent || state.is_open();
            return if arrives {
                self.finish(id)
            } else {
                self.fail(id, error.having(Outcome::Unknown))
            };
        }
        if slot.verb == Verb::StreamShutdown {
            state.stream_out.ended = None;
        }
        if sent == 0 {
            self.activate(peer);
            return self.fail(id, error);
        }
        let behind = if state.is_open() {
            Error::new(ErrorKind::Closed, "an earlier send on this stream was cut short")
        } else {
            error.clone()
        };
        self.fail(id, error.having(Outcome::Partial(sent)));
        self.cut_stream(peer, Some(id), &behind);
    }

    /// Ends the direction, and fails the sends that are `behind` a given one.
    fn cut_stream(&mut self, peer: Id, behind: Option<Id>, error: &Error) {
        let stream = &mut self.peers[peer].stream_out;
        stream.ended = Some(error.clone());
        let sends = stream.waiting.iter().map(|(id, _)| *id).chain(stream.queue.iter().copied());
        for id in sends.filter(|id| Some(*id) > behind).collect::<Vec<_>>() {
            if let Some(slot) = self.requests.pending(id) {
                slot.op = Op::Waiting;
                self.fail(id, error.clone());
            }
        }
        let state = &mut self.peers[peer];
        if state.is_open() {
            state.out.queue_counted(Frame::StreamEnd { cut: true });
            self.activate(peer);
        }
    }

    /// Stops the sends of a stream whose reader has closed, without letting it seem complete.
    pub(in crate::protocol) fn abandon_stream(&mut self, peer: Id, error: &Error) {
        let stream = &self.peers[peer].stream_out;
        let sends = stream.waiting.iter().map(|(id, _)| *id).chain(stream.queue.iter().copied());
        for id in sends.collect::<Vec<_>>() {
            if self.requests.is_pending(id) {
                self.cancel_stream_send(peer, id, error.clone());
                let slot = &self.requests[id];
                if slot.verb == Verb::StreamSend && matches!(slot.end, Some(Err(_))) {
                    return self.cut_stream(peer, None, error);
                }
            }
        }
    }
}
