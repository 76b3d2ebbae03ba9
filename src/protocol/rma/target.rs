//! Serving a peer's puts, gets and atomics. The key is looked up afresh for every piece, so none
//! moves after a revoke.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Weak;

use bytes::Buf;
use smallvec::SmallVec;
use ucp_transport::{Incoming, SpanMut, Update};

use super::resolve::Resolving;
use super::{CHECKED, LISTED, SLOTS, atomic};
use crate::memory::{Entry, Grants, Refusal};
use crate::protocol::jobs::{Job, Progress};
use crate::protocol::outlet::{MAX_SPANS, Outlet};
use crate::protocol::peer::Peer;
use crate::protocol::service::Step;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Protocol};
use crate::{Access, Error};

#[derive(Default)]
pub(in crate::protocol) struct Target {
    /// By the peer's slot numbers, each with the number of ranges that it listed.
    replies: Vec<Option<(Reply, usize)>>,
    /// The sum of those.
    listed: usize,
    /// Those of the windows and leases to which the peer has direct access.
    granted: VecDeque<Weak<Grants>>,
}

enum Reply {
    Bytes(Reading),
    Route(Resolving),
    Word(u64),
    Refused(Option<Refusal>),
}

struct Reading {
    name: u128,
    /// The ranges that are left, last first.
    ranges: SmallVec<Range<usize>, 1>,
    end: usize,
    sent: usize,
}

impl Reading {
    /// Sends the next frame, and returns its length.
    fn send(&mut self, entry: &Entry, slot: usize, out: &mut Outlet) -> Option<usize> {
        let (mut ranges, mut range, mut room) = (self.ranges.iter().rev(), 0..0, out.traits.chunk);
        let spans = std::iter::from_fn(|| {
            while range.is_empty() {
                range = ranges.next()?.clone();
            }
            let span = entry.span_at(range.start, range.len().min(room));
            (range.start, room) = (range.start + span.len(), room - span.len());
            (!span.is_empty()).then_some(span)
        });
        let moved =
            out.send_spans(Frame::GetData { slot, offset: self.sent }, spans.take(MAX_SPANS))?;
        let mut left = moved;
        while let Some(range) = self.ranges.last_mut() {
            if range.len() > left {
                range.start += left;
                break;
            }
            left -= range.len();
            self.ranges.pop();
        }
        self.sent = self.sent.wrapping_add(moved);
        Some(moved)
    }
}

impl Protocol {
    /// `range` runs from this frame's first byte to the whole put's last, so that a put which does
    /// not fit touches nothing.
    #[inline]
    pub(in crate::protocol) fn on_put(
        &mut self,
        peer: Id,
        name: u128,
        range: Range<usize>,
        epoch: u64,
        incoming: &Incoming,
    ) -> Step {
        let state = &mut *self.peers[peer];
        let end = range.end.max(range.start.saturating_add(incoming.len));
        let written = self.context.keys().open(name, (Access::Write, end), |entry| {
            state.out.lane.read(entry.room_at(range.start + incoming.done, incoming.left()))
        });
        let moved = written.unwrap_or_else(|refusal| {
            state.out.lane.skip();
            if epoch != CHECKED {
                state.closing.refuse_put(refusal, epoch);
            }
            incoming.left()
        });
        state.closing.received += u64::from(moved == incoming.left());
        Step::Took(moved)
    }

    pub(in crate::protocol) fn on_update(
        &mut self,
        peer: Id,
        word: (u128, usize),
        update: &Update,
        epoch: u64,
    ) {
        let result = self.apply(word, update, false);
        let closing = &mut self.peers[peer].closing;
        closing.received += 1;
        if let Err(refusal) = result {
            closing.refuse_put(refusal, epoch);
        }
    }

    pub(in crate::protocol) fn on_try_update(
        &mut self,
        peer: Id,
        slot: usize,
        word: (u128, usize),
        update: &Update,
    ) -> Result<(), Error> {
        let reply =
            self.apply(word, update, true).map_or_else(|it| Reply::Refused(Some(it)), Reply::Word);
        self.owe(peer, slot, 0, (reply, 0))
    }

    fn apply(
        &self,
        (name, offset): (u128, usize),
        update: &Update,
        fetches: bool,
    ) -> Result<u64, Refusal> {
        let needs = (atomic::access(fetches), offset.saturating_add(update.size()));
        let apply = |entry: &Entry| entry.room_at(offset, update.size()).update(update);
        self.context.keys().open(name, needs, apply)?.ok_or(Refusal::Alignment)
    }

    pub(in crate::protocol) fn on_get(
        &mut self,
        peer: Id,
        slot: usize,
        name: u128,
        offset: usize,
        len: usize,
    ) -> Result<(), Error> {
        let end = offset.saturating_add(len);
        let reading = Reading {
            name,
            ranges: SmallVec::from_iter(std::iter::once(offset..end)),
            end,
            sent: 0,
        };
        self.owe(peer, slot, len, (Reply::Bytes(reading), 0))
    }

    /// The payload of `len` bytes has each range's offset and length.
    pub(in crate::protocol) fn on_get_list(
        &mut self,
        peer: Id,
        slot: usize,
        name: u128,
        len: usize,
    ) -> Result<Step, Error> {
        let Peer { target, out, .. } = &mut *self.peers[peer];
        if len > out.traits.eager || !len.is_multiple_of(16) || target.listed + len / 16 > LISTED {
            return Err(Error::protocol("a list of ranges that is malformed, or one too many"));
        }
        let mut bytes = vec![0; len];
        out.lane.read(SpanMut::new(&mut bytes));
        let range = |mut entry: &[u8]| {
            let start = entry.get_u64_le() as usize;
            start..start.saturating_add(entry.get_u64_le() as usize)
        };
        let ranges: SmallVec<_, 1> = bytes.chunks(16).rev().map(range).collect();
        let end = ranges.iter().map(|range| range.end).max().unwrap_or(0);
        let total = ranges.iter().map(Range::len).fold(0, usize::saturating_add);
        let reply = Reply::Bytes(Reading { name, ranges, end, sent: 0 });
        self.owe(peer, slot, total, (reply, len / 16)).map(|()| Step::Took(len))
    }

    pub(in crate::protocol) fn on_check(
        &mut self,
        peer: Id,
        slot: usize,
        name: u128,
        end: usize,
    ) -> Result<(), Error> {
        let refusal = self.context.keys().open(name, (Access::Write, end), |_| ()).err();
        self.owe(peer, slot, 0, (Reply::Refused(refusal), 0))
    }

    pub(in crate::protocol) fn on_resolve(
        &mut self,
        peer: Id,
        slot: usize,
        name: u128,
    ) -> Result<(), Error> {
        self.owe(peer, slot, 0, (Reply::Route(Resolving::new(name)), 0))
    }

    pub(in crate::protocol) fn on_get_cancel(&mut self, peer: Id, slot: usize) {
        if let Some(Some((reply @ Reply::Bytes(_), _))) =
            self.peers[peer].target.replies.get_mut(slot)
        {
            *reply = Reply::Refused(None);
        }
    }

    fn owe(
        &mut self,
        peer: Id,
        slot: usize,
        len: usize,
        reply: (Reply, usize),
    ) -> Result<(), Error> {
        let Target { replies, listed, .. } = &mut self.peers[peer].target;
        if (replies.len()..SLOTS).contains(&slot) {
            replies.resize_with(slot + 1, || None);
        }
        let Some(vacant @ None) = replies.get_mut(slot) else {
            return Err(Error::protocol("a request for a slot that is not free"));
        };
        *listed += vacant.insert(reply).1;
        self.add_send_job(peer, len, Job::Reply(slot));
        Ok(())
    }

    pub(in crate::protocol) fn send_reply(&mut self, peer: Id, slot: usize) -> Progress {
        let Peer { target, out, rails, .. } = &mut *self.peers[peer];
        let Some((reply, ranges)) = &mut target.replies[slot] else { return Progress::Done(0) };
        let signal = |out: &mut Outlet, frame| {
            if out.signal(frame) { Progress::Done(0) } else { Progress::Blocked }
        };
        let keys = self.context.keys();
        let progress = match reply {
            Reply::Bytes(it) => keys.open(it.name, (Access::Read, it.end), |entry| {
                match it.send(entry, slot, out) {
                    None => Progress::Blocked,
                    Some(moved) if it.ranges.is_empty() => Progress::Done(moved),
                    Some(moved) => Progress::More(moved),
                }
            }),
            Reply::Route(it) => keys.find(it.name, |entry| {
                it.send(entry, (peer, slot), (out, rails), &mut target.granted, &self.context)
            }),
            Reply::Word(old) => Ok(signal(out, Frame::Fetched { slot, old: *old })),
            Reply::Refused(refusal) => Ok(signal(out, Frame::Refused { slot, refusal: *refusal })),
        };
        let progress =
            progress.unwrap_or_else(|why| signal(out, Frame::Refused { slot, refusal: Some(why) }));
        if let Progress::Done(_) = progress {
            target.listed -= *ranges;
            target.replies[slot] = None;
        }
        progress
    }

    /// Takes back the direct access of a peer that has gone.
    pub(in crate::protocol) fn end_grants(&mut self, peer: Id) {
        let target = std::mem::take(&mut self.peers[peer].target);
        for grants in target.granted.iter().filter_map(Weak::upgrade) {
            grants.end(peer.serial.get());
        }
    }
}
