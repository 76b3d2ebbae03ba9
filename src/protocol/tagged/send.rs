//! Tagged sends.

use std::collections::{BTreeMap, VecDeque};

use ucp_transport::{Span, Ticket};

use crate::memory::Held;
use crate::protocol::credit::{Class, eager_cost};
use crate::protocol::jobs::{Job, Progress, Queue};
use crate::protocol::peer::Peer;
use crate::protocol::request::Op;
use crate::protocol::table::enqueue;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Posted, Protocol, Verb};
use crate::{Error, ErrorKind, Outcome};

/// One peer's tagged sends that have not ended.
#[derive(Default)]
pub(in crate::protocol) struct Outbound {
    /// In the order in which they must be matched.
    queue: VecDeque<Id>,
    announced: BTreeMap<u64, Id>,
    next_seq: u64,
    /// A flush is waiting for an announced message, and the peer has not been told.
    hasten: bool,
}

#[derive(Clone, Copy)]
pub(in crate::protocol) enum Send {
    Queued { tag: u64 },
    Announced(Announced),
}

#[derive(Clone, Copy)]
pub(in crate::protocol) struct Announced {
    seq: u64,
    frames: Frames,
    /// Whether a job for it is queued.
    has_job: bool,
}

/// How far an announced message has been sent in frames.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Frames {
    Unasked,
    Going { attempt: u64, offset: usize },
    Gone,
}

impl Outbound {
    /// A flush has been posted.
    pub fn hasten(&mut self) {
        self.hasten |= !self.announced.is_empty();
    }
}

impl Peer {
    /// Returns whether there was credit and room.
    #[inline(always)]
    fn send_eager(&mut self, tag: u64, bytes: Span<'_>) -> bool {
        let (credit, cost) = (&mut self.credits[Class::Tagged], eager_cost(bytes.len()));
        let sent = cost <= credit.available && self.out.send_counted(Frame::Eager { tag }, bytes);
        if sent {
            credit.available -= cost;
        }
        sent
    }

    #[inline(always)]
    fn send_eager_now(&mut self, tag: u64, bytes: Span<'_>) -> bool {
        bytes.len() <= self.out.traits.eager
            && self.is_clear()
            && self.tagged_out.queue.is_empty()
            && self.send_eager(tag, bytes)
    }
}

impl Protocol {
    #[inline]
    pub fn tag_send(&mut self, peer: Id, tag: u64, data: Held) -> Posted<()> {
        let state = &mut self.peers[peer];
        if state.send_eager_now(tag, data.span()) {
            return self.leave(Verb::TagSend, peer, data);
        }
        Posted::Slot(self.queue_send(peer, tag, data))
    }

    /// Returns whether the message was sent.
    pub fn try_tag_send(&mut self, peer: Id, tag: u64, bytes: &[u8]) -> Result<bool, Error> {
        self.try_now(Verb::TagSend, peer, bytes.len(), |this| {
            Ok(this.peers[peer].send_eager_now(tag, Span::new(bytes)))
        })
    }

    #[inline(never)]
    fn queue_send(&mut self, peer: Id, tag: u64, data: Held) -> Id {
        if let Some(error) = self.peers[peer].refusal.clone() {
            return self.refuse(Verb::TagSend, Some(peer), data, error);
        }
        let id = self.start(Verb::TagSend, Some(peer), data, Op::Send(Send::Queued { tag }));
        enqueue(&mut self.peers[peer].tagged_out.queue, id, |id| self.requests.is_pending(*id));
        self.kick(peer);
        id
    }

    /// Sends or announces the queued messages.
    pub(in crate::protocol) fn transmit_tagged(&mut self, peer: Id) {
        while let state = &mut *self.peers[peer]
            && let Some(&id) = state.tagged_out.queue.front()
        {
            let Some(slot) = self.requests.pending(id) else {
                state.tagged_out.queue.pop_front();
                continue;
            };
            let Op::Send(Send::Queued { tag }) = slot.op else { unreachable!("it is queued") };
            let bytes = slot.data.span();
            let short = bytes.len() <= state.out.traits.eager;
            if short && state.send_eager(tag, bytes) {
                state.tagged_out.queue.pop_front();
                self.finish_when_gone(peer, id);
                continue;
            }
            let waits = short && !state.credits[Class::Tagged].exhausted;
            if waits || state.out.blocked || state.credits[Class::Announced].available == 0 {
                break;
            }
            let grant = (!short && state.out.traits.direct.is_some())
                .then(|| state.out.lane.lend(bytes, self.context.pool().arena_of(bytes).as_ref()))
                .flatten();
            let ticket = grant.as_ref().map_or(Ticket::default(), |grant| grant.ticket());
            let seq = state.tagged_out.next_seq;
            if !state.out.signal(Frame::Announce { seq, tag, len: bytes.len(), ticket }) {
                break;
            }
            state.credits[Class::Announced].available -= 1;
            let outbound = &mut state.tagged_out;
            outbound.queue.pop_front();
            outbound.next_seq += 1;
            outbound.announced.insert(seq, id);
            outbound.hasten |= slot.epoch < state.epochs.current();
            slot.grant = grant;
            let announced = Announced { seq, frames: Frames::Unasked, has_job: false };
            slot.op = Op::Send(Send::Announced(announced));
        }
        let Peer { tagged_out, out, .. } = &mut *self.peers[peer];
        if tagged_out.hasten && !out.blocked {
            tagged_out.hasten = !out.signal(Frame::Hasten { below: tagged_out.next_seq });
        }
    }

    /// The receiver wants a message in frames from its start, or with no attempt, wants no more.
    pub(in crate::protocol) fn on_fetch(&mut self, peer: Id, seq: u64, attempt: Option<u64>) {
        let Some(&id) = self.peers[peer].tagged_out.announced.get(&seq) else { return };
        let Op::Send(Send::Announced(send)) = &mut self.requests[id].op else { return };
        send.frames =
            attempt.map_or(Frames::Unasked, |attempt| Frames::Going { attempt, offset: 0 });
        if !std::mem::replace(&mut send.has_job, true) {
            self.add_job(peer, Queue::Long, Job::Data(id));
        }
    }

    pub(in crate::protocol) fn send_data(&mut self, peer: Id, id: Id) -> Progress {
        let Some(slot) = self.requests.pending(id) else { return Progress::Done(0) };
        let Op::Send(Send::Announced(send)) = &mut slot.op else { return Progress::Done(0) };
        let mut moved = 0;
        if let Frames::Going { attempt, offset } = send.frames {
            let out = &mut self.peers[peer].out;
            let piece = slot.data.span().part(offset, out.traits.chunk);
            if !out.send(Frame::Data { seq: send.seq, attempt, offset }, piece) {
                return Progress::Blocked;
            }
            moved = piece.len();
            if offset + moved < slot.data.len() {
                send.frames = Frames::Going { attempt, offset: offset + moved };
                return Progress::More(moved);
            }
            send.frames = Frames::Gone;
        }
        send.has_job = false;
        Progress::Done(moved)
    }

    pub(in crate::protocol) fn on_done(&mut self, peer: Id, seq: u64, refused: bool) {
        let Some(id) = self.peers[peer].tagged_out.announced.remove(&seq) else { return };
        if refused {
            let cause = "the peer's library-sized receive had no room for the message";
            self.fail(id, Error::new(ErrorKind::TooLarge, cause));
        } else {
            self.finish(id);
        }
    }

    pub(in crate::protocol) fn cancel_send(&mut self, peer: Id, id: Id, error: Error) {
        let slot = &mut self.requests[id];
        let Op::Send(Send::Announced(send)) = slot.op else {
            // Those behind it may have the credit that it lacked.
            self.activate(peer);
            return self.fail(id, error);
        };
        let state = &mut self.peers[peer];
        state.tagged_out.announced.remove(&send.seq);
        if slot.grant.take().is_some_and(|mut grant| grant.revoke() == slot.data.len() as u64) {
            return self.finish(id);
        }
        if state.is_open() {
            state.out.queue_counted(Frame::Withdraw { seq: send.seq });
            self.activate(peer);
            self.peers[peer].out.send_control();
        }
        let outcome =
            if send.frames == Frames::Gone { Outcome::Unknown } else { Outcome::Withdrawn };
        self.fail(id, error.having(outcome));
    }
}
