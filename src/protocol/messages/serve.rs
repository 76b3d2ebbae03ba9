//! Answering the fetch of an announced message: with frames, or with a loan.
//!
//! A list is served in order. Its short buffers go in frames, and each long one is lent by itself,
//! after which the receiver asks for the rest.

use std::task::Poll;

use ucp_transport::{Span, Traits};

use super::Send;
use crate::Error;
use crate::protocol::jobs::{Job, Progress, Queue};
use crate::protocol::outlet::{Lender, MAX_SPANS};
use crate::protocol::request::Op;
use crate::protocol::wire::Frame;
use crate::protocol::{Deferred, Id, Protocol};

/// A send whose message the receiver knows by a number.
#[derive(Clone, Copy)]
pub(in crate::protocol) struct Announced {
    pub(super) seq: u64,
    pub(super) frames: Frames,
    /// Where the buffer starts that the slot's grant is for.
    pub(super) lent_from: usize,
    /// Whether a job for it is queued.
    has_job: bool,
}

/// How far an announced message has been sent in frames.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Frames {
    Unasked,
    /// With `lend`, the receiver would rather read long buffers itself.
    Going {
        attempt: u64,
        offset: usize,
        lend: bool,
    },
    Gone,
}

impl Announced {
    pub(super) fn new(seq: u64, frames: Frames) -> Self {
        Self { seq, frames, lent_from: 0, has_job: false }
    }
}

impl Protocol {
    pub(in crate::protocol) fn on_fetch(
        &mut self,
        peer: Id,
        (seq, attempt): (u64, u64),
        offset: usize,
        lend: bool,
    ) -> Result<(), Error> {
        let state = &self.peers[peer];
        let Some(&id) = state.messages_out.announced.get(&seq) else { return Ok(()) };
        let slot = &mut self.requests[id];
        let Op::Send(Send::Announced(send)) = &mut slot.op else { return Ok(()) };
        if offset > slot.data.len() {
            return Err(Error::protocol("a fetch from beyond the end of a message"));
        }
        send.frames = Frames::Going { attempt, offset, lend: lend && state.has_direct_access() };
        slot.grant = None;
        if !std::mem::replace(&mut send.has_job, true) {
            self.add_job(peer, Queue::Long, Job::Data(id));
        }
        self.end_one_off(peer, seq);
        Ok(())
    }

    pub(in crate::protocol) fn on_stop(&mut self, peer: Id, seq: u64) {
        if let Some(&id) = self.peers[peer].messages_out.announced.get(&seq)
            && let Op::Send(Send::Announced(send)) = &mut self.requests[id].op
        {
            send.frames = Frames::Unasked;
        }
    }

    pub(in crate::protocol) fn send_data(&mut self, peer: Id, id: Id) -> Progress {
        let Some(slot) = self.requests.pending(id) else { return Progress::Done(0) };
        let Op::Send(Send::Announced(send)) = &mut slot.op else { return Progress::Done(0) };
        let Frames::Going { attempt, offset, lend } = send.frames else {
            send.has_job = false;
            return Progress::Done(0);
        };
        let (state, data, seq) = (&mut *self.peers[peer], &slot.data, send.seq);
        let is_lent_at = |offset| {
            let (start, part) = data.part_at(offset);
            lend && start == offset && part.len() > LENT_ABOVE
        };
        if is_lent_at(offset) {
            let lender = Lender { context: &self.context, has_thread: self.has_thread };
            let Poll::Ready(offer) = state.offer_late(seq, data, offset, lender) else {
                return Progress::Registering;
            };
            if offer.grant.is_some() {
                let len = data.part_at(offset).1.len();
                let lent = Frame::Lent { seq, attempt, len, ticket: offer.ticket() };
                if !state.out.send(lent, Span::new(&offer.reaches.encode())) {
                    return Progress::Blocked;
                }
                slot.grant = offer.grant;
                *send = Announced { lent_from: offset, ..Announced::new(seq, Frames::Unasked) };
                return Progress::Done(COST_OF_LENDING);
            }
            self.deferred
                .extend(state.messages_out.one_offs.remove(&seq).map(Deferred::Deregister));
        }
        let mut end = offset;
        // A reader that polls can start on a short first frame while the next is being written.
        let Traits { eager, chunk, polled, .. } = state.out.traits;
        let max = if polled { offset.clamp((2 * eager).min(chunk), chunk) } else { chunk };
        let spans = data.spans(offset..offset + max).take_while(|span| {
            let start = end;
            end += span.len();
            start == offset || !is_lent_at(start)
        });
        let frame = Frame::Data { seq, attempt, offset };
        let Some(moved) = state.out.send_spans(frame, spans.take(MAX_SPANS)) else {
            return Progress::Blocked;
        };
        if offset + moved < data.len() {
            send.frames = Frames::Going { attempt, offset: offset + moved, lend };
            return Progress::More(moved);
        }
        (send.frames, send.has_job) = (Frames::Gone, false);
        Progress::Done(moved)
    }
}

/// A shorter buffer is not worth the round trip that a loan of its own takes.
pub(super) const LENT_ABOVE: usize = 32 << 10;
/// What registering counts for in a turn, as so many bytes copied.
const COST_OF_LENDING: usize = 256 << 10;
