//! Stream sends. They end in order, and one that is cut short ends the direction, so the receiver
//! never sees bytes spliced together.

use std::collections::VecDeque;

use ucp_transport::{Sent, Span};

use crate::memory::Held;
use crate::protocol::credit::Class;
use crate::protocol::jobs::COPY_CHUNK;
use crate::protocol::outlet::{Lender, MAX_SPANS};
use crate::protocol::peer::Peer;
use crate::protocol::request::Op;
use crate::protocol::service::BYTES_PER_TURN;
use crate::protocol::slots::Slot;
use crate::protocol::table::enqueue;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Posted, Protocol, Verb};
use crate::{Error, ErrorKind, Outcome};

#[derive(Default)]
pub(in crate::protocol) struct Outbound {
    /// Sends, and at most one shutdown, that have not been wholly transmitted.
    pub(super) queue: VecDeque<Id>,
    /// Those that have been wholly lent, each with the count of pieces that must be taken before it
    /// ends. No bytes follow them in frames until then, in case they must be sent again.
    pub(super) waiting: VecDeque<(Id, u64)>,
    /// The peer cannot read this process's memory.
    unreadable: bool,
    lent: u64,
    taken: u64,
    /// Why nothing more can be sent.
    pub(super) ended: Option<Error>,
    /// That is because bytes were lost.
    cut: bool,
}

#[derive(Clone, Copy, Default)]
pub(in crate::protocol) struct Send {
    sent: usize,
}

impl Send {
    pub fn has_begun(&self) -> bool {
        self.sent > 0
    }
}

impl Slot {
    /// Takes back what a stream send has lent and the peer has not claimed.
    fn recall(&mut self) {
        if let (Op::StreamSend(send), Some(mut grant)) = (&mut self.op, self.grant.take()) {
            send.sent = grant.revoke() as usize;
        }
    }
}

impl Peer {
    /// Whether bytes may go now, with no send or fence to wait for.
    #[inline(always)]
    pub(super) fn stream_is_free(&self) -> bool {
        let stream = &self.stream_out;
        stream.queue.is_empty()
            && stream.waiting.is_empty()
            && stream.ended.is_none()
            && self.is_clear()
    }

    #[inline(always)]
    fn send_stream_now(&mut self, bytes: Span<'_>) -> bool {
        let len = bytes.len();
        let sent = len <= self.out.traits.eager
            && len <= self.credits[Class::Stream].available
            && self.stream_is_free()
            && self.out.send_counted(Frame::Stream {}, bytes);
        if sent {
            self.credits[Class::Stream].available -= len;
        }
        sent
    }
}

impl Protocol {
    #[inline(always)]
    pub fn stream_send(&mut self, peer: Id, data: Held) -> Posted<()> {
        match data.whole().map_or(Sent::Full, |bytes| self.send_bytes_now(peer, bytes)) {
            Sent::Gone => Posted::Ended(()),
            Sent::Held => Posted::Slot(self.await_flush(Verb::StreamSend, peer, data.alias())),
            Sent::Full => Posted::Slot(self.queue_stream(Verb::StreamSend, peer, data.alias())),
        }
    }

    #[inline(never)]
    fn send_bytes_now(&mut self, peer: Id, bytes: Span<'_>) -> Sent {
        let state = &mut *self.peers[peer];
        let taken = state.send_stream_now(bytes);
        state.sent_now(taken, Verb::StreamSend, bytes.len())
    }

    /// Returns whether the bytes were sent.
    pub fn try_stream_send(&mut self, peer: Id, bytes: &[u8]) -> Result<bool, Error> {
        self.try_now(Verb::StreamSend, peer, bytes.len(), |this| {
            let state = &mut this.peers[peer];
            state.stream_out.ended.clone().map_or(Ok(state.send_stream_now(Span::new(bytes))), Err)
        })
    }

    pub fn is_stream_cut(&self, peer: Id) -> bool {
        self.peers[peer].stream_out.cut
    }

    pub fn stream_shutdown(&mut self, peer: Id) -> Id {
        self.queue_stream(Verb::StreamShutdown, peer, Held::NOTHING)
    }

    #[inline(never)]
    fn queue_stream(&mut self, verb: Verb, peer: Id, data: Held) -> Id {
        let ended = self.peers[peer].stream_out.ended.clone();
        if let Some(error) = self.peers[peer].refusal.clone().or(ended) {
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

    /// Sends or lends what there is credit for.
    pub(in crate::protocol) fn transmit_stream(&mut self, peer: Id) {
        let mut copied = 0;
        let waiting = &mut self.peers[peer].stream_out.waiting;
        while waiting.pop_front_if(|(id, _)| !self.requests.is_pending(*id)).is_some() {}
        while let state = &mut *self.peers[peer]
            && let Some(&id) = state.stream_out.queue.front()
        {
            let Some(slot) = self.requests.pending(id) else {
                state.stream_out.queue.pop_front();
                continue;
            };
            if state.fences.holds(id, slot) {
                break;
            }
            let Op::StreamSend(send) = &mut slot.op else { unreachable!("it is queued") };
            let Peer { out, stream_out: stream, credits, .. } = state;
            let (data, credit) = (&slot.data, &mut credits[Class::Stream].available);
            if *credit == 0 && send.sent < data.len() {
                break;
            }
            if copied >= BYTES_PER_TURN {
                self.activate(peer);
                break;
            }
            // One grant counts what has been claimed of a send, so a list is never lent.
            let long = |bytes: &Span<'_>| bytes.len() > out.traits.eager && !stream.unreadable;
            if out.traits.direct.is_some()
                && send.sent == 0
                && slot.grant.is_none()
                && let Some(bytes) = data.whole().filter(long)
            {
                slot.grant =
                    out.lend(bytes, Lender { context: &self.context, has_thread: self.has_thread });
            }
            if slot.grant.is_none() && !stream.waiting.is_empty() {
                break;
            }
            let max = if slot.grant.is_some() { COPY_CHUNK } else { out.traits.chunk };
            let (from, len) = (send.sent, max.min(*credit).min(data.len() - send.sent));
            let taken = match &slot.grant {
                _ if slot.verb == Verb::StreamShutdown => {
                    out.send_counted(Frame::StreamEnd { cut: false }, Span::EMPTY).then_some(0)
                }
                Some(grant) => {
                    let ticket = grant.ticket().after(from as u64);
                    out.signal(Frame::StreamLent { from, len, ticket }).then_some(len)
                }
                None => {
                    let spans = data.spans(from..from + len).take(MAX_SPANS);
                    out.send_spans(Frame::Stream {}, spans).inspect(|_| out.sent += 1)
                }
            };
            let Some(len) = taken else { break };
            *credit -= len;
            send.sent += len;
            stream.lent += u64::from(slot.grant.is_some());
            if slot.grant.is_none() {
                (copied, self.moved) = (copied + len, self.moved + len);
            }
            if send.sent < data.len() {
                continue;
            }
            stream.queue.pop_front();
            if slot.grant.is_some() {
                let is_live = |(id, _): &(Id, u64)| self.requests.is_pending(*id);
                enqueue(&mut stream.waiting, (id, stream.lent), is_live);
            } else {
                self.finish_when_gone(peer, id);
            }
        }
    }

    pub(in crate::protocol) fn on_stream_taken(
        &mut self,
        peer: Id,
        pieces: u64,
        unreadable: bool,
    ) -> Result<(), Error> {
        let stream = &mut self.peers[peer].stream_out;
        if !(stream.taken..=stream.lent).contains(&pieces) {
            return Err(Error::protocol("an acknowledgement of stream bytes that were not lent"));
        }
        stream.taken = pieces;
        if unreadable && !std::mem::replace(&mut stream.unreadable, true) {
            self.recall_lent(peer);
        }
        while let stream = &mut self.peers[peer].stream_out
            && let Some((id, _)) = stream.waiting.pop_front_if(|(_, lent)| *lent <= pieces)
        {
            if self.requests.is_pending(id) {
                self.finish(id);
            }
        }
        if !self.peers[peer].stream_out.queue.is_empty() {
            self.activate(peer);
        }
        Ok(())
    }

    /// Queues again whatever has not been claimed. The newest goes first, or the reader could take an
    /// older send for withdrawn and claim the next.
    #[cold]
    fn recall_lent(&mut self, peer: Id) {
        let stream = &mut self.peers[peer].stream_out;
        for (id, _) in stream.waiting.drain(..).rev() {
            stream.queue.push_front(id);
        }
        for &id in stream.queue.iter().rev() {
            if let Some(slot) = self.requests.pending(id) {
                slot.recall();
            }
        }
    }

    pub(in crate::protocol) fn cancel_stream_send(&mut self, peer: Id, id: Id, error: Error) {
        let slot = &mut self.requests[id];
        slot.recall();
        let Op::StreamSend(send) = slot.op else { return };
        let (len, shutdown) = (slot.data.len(), slot.verb == Verb::StreamShutdown);
        // The sends behind it may have been waiting for it.
        self.activate(peer);
        let state = &mut self.peers[peer];
        if !send.has_begun() {
            state.stream_out.ended.take_if(|_| shutdown);
            return self.fail(id, error);
        }
        if send.sent == len {
            return self.finish(id);
        }
        let behind = if state.is_open() {
            Error::new(ErrorKind::Closed, "an earlier send on this stream was cut short")
        } else {
            error.clone()
        };
        self.fail(id, error.having(Outcome::Partial(send.sent)));
        self.cut_stream(peer, Some(id), &behind);
    }

    /// Ends the direction, and fails the sends that are `behind` a given one.
    fn cut_stream(&mut self, peer: Id, behind: Option<Id>, error: &Error) {
        let stream = &mut self.peers[peer].stream_out;
        (stream.ended, stream.cut) = (Some(error.clone()), true);
        let sends = stream.waiting.iter().map(|(id, _)| *id).chain(stream.queue.iter().copied());
        for id in sends.filter(|id| Some(*id) > behind).collect::<Vec<_>>() {
            if self.requests.is_pending(id) {
                self.fail(id, error.clone());
            }
        }
        let state = &mut self.peers[peer];
        if state.is_open() {
            state.out.queue_counted(Frame::StreamEnd { cut: true });
            self.activate(peer);
        }
    }

    /// Stops the sends of a stream whose reader has closed or gone, without letting it seem complete.
    pub(in crate::protocol) fn abandon_stream(&mut self, peer: Id, error: &Error) {
        self.recall_lent(peer);
        for id in self.peers[peer].stream_out.queue.clone() {
            if self.requests.is_pending(id) {
                self.cancel_stream_send(peer, id, error.clone());
                let slot = &self.requests[id];
                if slot.verb == Verb::StreamSend && slot.error.is_some() {
                    return self.cut_stream(peer, None, error);
                }
            }
        }
    }
}
