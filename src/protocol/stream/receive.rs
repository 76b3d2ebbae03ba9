//! Stream receives. Only the oldest is filled, and the next waits until its result has been
//! taken, so that bytes can always go back to the front.

use std::collections::VecDeque;

use ucp_transport::{Denied, Incoming, Lane, SpanMut, Ticket};

use super::backlog::Backlog;
use crate::memory::Held;
use crate::protocol::credit::Class;
use crate::protocol::outlet::Outlet;
use crate::protocol::peer::Peer;
use crate::protocol::request::Op;
use crate::protocol::service::{BYTES_PER_TURN, Step};
use crate::protocol::slots::Slot;
use crate::protocol::table::enqueue;
use crate::protocol::wire::{Frame, kind};
use crate::protocol::{Id, Posted, Protocol, Verb};
use crate::{Error, ErrorKind, Outcome};

#[derive(Default)]
pub(in crate::protocol) struct Inbound {
    pub(super) receives: VecDeque<Id>,
    /// Before them is one that ended at once, and has a hold but no slot.
    pub(super) untaken: bool,
    pub(super) backlog: Backlog,
    /// How the stream ends, after the backlog.
    pub(super) end: Option<Result<(), Error>>,
    /// Much has been given back. If the next receive wants more still, it leaves everything in the
    /// backlog until that is enough, or a loop that keeps dropping it would copy it all each time.
    pub(super) hoarding: bool,
    /// How much that receive wants.
    pub awaited: usize,
    /// How much of the lent piece in front has been taken.
    taken: usize,
    /// The pieces that are arriving belong to a send that was withdrawn.
    withdrawn: bool,
    /// The sender's memory cannot be read, so lent pieces are skipped and must come again in frames.
    unreadable: bool,
    /// How many lent pieces have been dealt with, and how many the sender knows of.
    pieces: u64,
    acknowledged: u64,
}

/// The bytes in a stream receive's buffer.
#[derive(Clone, Copy)]
pub struct Reading {
    pub(crate) len: usize,
    /// The endpoint whose next receive is waiting for this one to be handed over.
    pub(crate) untaken: Option<Id>,
}

#[derive(Clone, Copy)]
pub(in crate::protocol) struct Receive {
    pub filled: usize,
    /// Whether it waits for a full buffer.
    all: bool,
}

impl Inbound {
    /// Whether the next bytes may be taken now, with no receive before.
    #[inline(always)]
    pub(super) fn is_free(&self) -> bool {
        self.receives.is_empty() && !self.untaken && !self.hoarding
    }

    /// Returns false if the lane is full.
    #[inline]
    pub fn acknowledge(&mut self, out: &mut Outlet) -> bool {
        let Self { pieces, unreadable, .. } = *self;
        if self.acknowledged < pieces && out.signal(Frame::StreamTaken { pieces, unreadable }) {
            self.acknowledged = self.pieces;
        }
        self.acknowledged == self.pieces
    }
}

impl Peer {
    /// Whether a frame has the stream's next bytes, and the credit for them.
    #[inline(always)]
    pub(super) fn continues_stream(&self, incoming: &Incoming) -> bool {
        Frame::decode_if(&incoming.header, kind::Stream).is_some()
            && self.credits[Class::Stream].covers(incoming.left())
            && self.stream_in.end.is_none()
    }
}

impl Slot {
    /// A stream receive's state, and its buffers.
    #[inline]
    fn stream_receive(&mut self) -> Option<(&mut Receive, &Held)> {
        let Op::StreamReceive(receive) = &mut self.op else { return None };
        Some((receive, &self.data))
    }

    /// Whether it is a stream receive that is waiting for bytes, or holds some.
    fn is_in_line(&self) -> bool {
        matches!(&self.op, Op::StreamReceive(it) if !self.ended || it.filled > 0)
    }
}

impl Protocol {
    #[inline(always)]
    pub fn stream_recv(&mut self, peer: Id, data: Held, all: bool) -> Posted<Reading> {
        let early = self.peers[peer].stream_in.is_free() && !data.is_list();
        let filled = if early { self.read_early(peer, data.room_at(0, usize::MAX)) } else { 0 };
        if filled > 0 && (!all || filled == data.len()) {
            let state = &mut *self.peers[peer];
            (state.stream_in.untaken, state.holds) = (true, state.holds + 1);
            return Posted::Ended(Reading { len: filled, untaken: Some(peer) });
        }
        Posted::Slot(self.queue_receive(peer, data.alias(), Receive { filled, all }))
    }

    /// Takes the bytes that are there, from the backlog and then from short frames in the lane.
    #[inline(never)]
    pub(super) fn read_early(&mut self, peer: Id, mut room: SpanMut<'_>) -> usize {
        let wanted = room.len();
        if !self.peers[peer].stream_in.backlog.is_empty() {
            room = self.read_backlog(peer, room);
        }
        while !room.is_empty() {
            let state = &mut *self.peers[peer];
            let left = match state.peek_early(&mut self.shortcuts, false) {
                Ok(Some(incoming)) if state.continues_stream(&incoming) => incoming.left(),
                Ok(_) => break,
                Err(error) => {
                    self.lost_early::<()>(peer, &error);
                    break;
                }
            };
            let moved = state.out.lane.read(room.reborrow());
            state.closing.received += u64::from(moved == left);
            if state.spend(&mut self.budget, Class::Stream, moved, false) {
                self.settle_credit(peer, Class::Stream);
            }
            room = room.part(moved, usize::MAX);
        }
        wanted - room.len()
    }

    /// Returns the room that is left.
    #[inline(never)]
    fn read_backlog<'a>(&mut self, peer: Id, mut room: SpanMut<'a>) -> SpanMut<'a> {
        let moved = self.peers[peer].stream_in.backlog.pop(room.reborrow(), &mut self.recycler);
        self.refund(peer, Class::Stream, moved);
        room.part(moved, usize::MAX)
    }

    #[inline(never)]
    fn queue_receive(&mut self, peer: Id, data: Held, receive: Receive) -> Id {
        let id = self.start(Verb::StreamReceive, Some(peer), data, Op::StreamReceive(receive));
        let is_in_line = |id: &Id| self.requests.get(*id).is_some_and(Slot::is_in_line);
        enqueue(&mut self.peers[peer].stream_in.receives, id, is_in_line);
        self.fill_stream(peer);
        id
    }

    /// The result of a receive that ended at once has been taken, so the next may be filled.
    #[inline(always)]
    pub fn hand_over_read(&mut self, peer: Id) {
        let state = &mut *self.peers[peer];
        state.stream_in.untaken = false;
        if !state.stream_in.receives.is_empty() {
            self.fill_stream(peer);
        }
        self.release(peer);
    }

    /// Gives a slot after all to a receive that ended at once.
    pub fn restore_read(&mut self, data: Held, Reading { len, untaken }: Reading) -> Id {
        let peer = untaken.expect("it ended at once");
        let op = Op::StreamReceive(Receive { filled: len, all: false });
        let id = self.start(Verb::StreamReceive, Some(peer), data, op);
        self.finish(id);
        self.peers[peer].stream_in.receives.push_front(id);
        self.hand_over_read(peer);
        id
    }

    /// Takes a stream receive that has succeeded.
    #[inline(always)]
    pub fn take_read(&mut self, id: Id) -> Option<Reading> {
        let Slot {
            op: Op::StreamReceive(Receive { filled, .. }),
            peer: Some(peer),
            error: None,
            ..
        } = self.requests[id]
        else {
            return None;
        };
        self.vacate(id);
        self.fill_stream(peer);
        Some(Reading { len: filled, untaken: None })
    }

    /// Watches the lane for a moment on behalf of the receive whose turn it is, and takes that receive if
    /// one short frame ends it.
    #[inline]
    pub fn watch_stream(&mut self, id: Id) -> Option<Reading> {
        let Slot { op: Op::StreamReceive(Receive { filled: 0, all }), peer: Some(peer), .. } =
            self.requests[id]
        else {
            return None;
        };
        let inbound = &self.peers[peer].stream_in;
        if inbound.hoarding || !inbound.backlog.is_empty() || self.next_reader(peer) != Some(id) {
            return None;
        }
        let front = self.peers[peer].peek_early(&mut self.shortcuts, true);
        let incoming = front.unwrap_or_else(|error| self.lost_early(peer, &error))?;
        let (state, data) = (&mut *self.peers[peer], &self.requests[id].data);
        let least = if all { data.len() } else { 1 };
        if data.is_list() || incoming.left() < least || !state.continues_stream(&incoming) {
            return None;
        }
        let len = state.out.lane.read(data.room_at(0, usize::MAX));
        state.closing.received += u64::from(len == incoming.left());
        self.spend(peer, Class::Stream, len, false);
        self.finish(id);
        self.vacate(id);
        self.fill_stream(peer);
        Some(Reading { len, untaken: None })
    }

    /// The receive whose turn it is, unless the one before it has not been taken.
    #[inline]
    fn next_reader(&mut self, peer: Id) -> Option<Id> {
        let Inbound { receives, untaken: false, .. } = &mut self.peers[peer].stream_in else {
            return None;
        };
        while let Some(&id) = receives.front() {
            match self.requests.get(id).filter(|slot| slot.is_in_line()) {
                Some(slot) => return (!slot.ended).then_some(id),
                None => receives.pop_front(),
            };
        }
        None
    }

    /// Gives the backlog, or the stream's end, to the receives whose turn it is.
    pub(in crate::protocol) fn fill_stream(&mut self, peer: Id) {
        while self.next_reader(peer).is_some_and(|id| self.fill_receive(peer, id)) {}
    }

    /// Returns whether the receive has ended.
    fn fill_receive(&mut self, peer: Id, id: Id) -> bool {
        let inbound = &mut self.peers[peer].stream_in;
        let Some((receive, data)) = self.requests[id].stream_receive() else { return false };
        let wanted = data.len() - receive.filled;
        if inbound.hoarding {
            inbound.hoarding =
                receive.all && inbound.end.is_none() && inbound.backlog.len() < wanted;
            inbound.awaited = if inbound.hoarding { wanted } else { 0 };
            if inbound.hoarding {
                self.top_up_if_low(peer, Class::Stream);
                return false;
            }
        }
        let end = receive.filled + wanted.min(inbound.backlog.len());
        let pop = |room| inbound.backlog.pop(room, &mut self.recycler);
        let moved = data.rooms(receive.filled..end).map(pop).sum();
        receive.filled += moved;
        let Receive { filled, all } = *receive;
        let failure = match &inbound.end {
            _ if moved == wanted || (!all && filled > 0) => None,
            None if moved == 0 => return false,
            None => {
                self.refund(peer, Class::Stream, moved);
                return false;
            }
            Some(Ok(())) => all.then(|| {
                let cause = format!("the stream ended after {filled} of the bytes");
                Error::new(ErrorKind::UnexpectedEof, cause)
            }),
            Some(Err(error)) => Some(error.clone()),
        };
        self.refund(peer, Class::Stream, moved);
        match failure {
            None => self.finish(id),
            Some(error) => self.fail(id, error.having(outcome(filled))),
        }
        true
    }

    /// Has `write` put up to `len` arriving bytes where they belong, and returns how many it wrote. It is
    /// also told how many their receive is waiting for in all.
    #[inline(always)]
    fn place(
        &mut self,
        peer: Id,
        len: usize,
        write: impl FnOnce(&mut dyn Lane, SpanMut<'_>, usize) -> usize,
    ) -> Option<usize> {
        let reader = self.next_reader(peer);
        let state = &mut *self.peers[peer];
        let (lane, backlog) = (&mut *state.out.lane, &mut state.stream_in.backlog);
        let Some((id, (receive, data))) = reader
            .filter(|_| backlog.is_empty())
            .and_then(|id| Some((id, self.requests[id].stream_receive()?)))
        else {
            if self.delivered && backlog.is_empty() {
                return None;
            }
            let moved = backlog.push(len, &mut self.recycler, |room| write(lane, room, 0));
            self.spend(peer, Class::Stream, moved, true);
            if reader.is_some() {
                self.fill_stream(peer);
            }
            return Some(moved);
        };
        let room = data.room_at(receive.filled, len);
        let offered = room.len();
        let moved = write(lane, room, if receive.all { data.len() } else { 0 });
        receive.filled += moved;
        // The next buffer of a list takes the rest of what is arriving.
        let goes_on = receive.all || (moved == offered && moved < len) || receive.filled == 0;
        if receive.filled == data.len() || !goes_on {
            self.finish(id);
            self.delivered = true;
        }
        self.spend(peer, Class::Stream, moved, false);
        Some(moved)
    }

    #[inline]
    pub(in crate::protocol) fn on_stream(
        &mut self,
        peer: Id,
        incoming: &Incoming,
    ) -> Result<Step, Error> {
        let left = incoming.left();
        let moved = if self.wants_stream(peer, left)? {
            let Some(moved) = self.place(peer, left, |lane, room, _| lane.read(room)) else {
                return Ok(Step::Later);
            };
            moved
        } else {
            self.skip_stream(peer, left)
        };
        self.peers[peer].closing.received += u64::from(moved == left);
        Ok(Step::Took(moved))
    }

    /// `len` bytes of the sender's buffer are on offer, which start `from` bytes into its send.
    pub(in crate::protocol) fn on_stream_lent(
        &mut self,
        peer: Id,
        from: usize,
        len: usize,
        ticket: Ticket,
    ) -> Result<Step, Error> {
        if self.peers[peer].out.traits.direct.is_none() {
            return Err(Error::protocol("lent bytes on a lane without direct access"));
        }
        let inbound = &mut self.peers[peer].stream_in;
        let taken = inbound.taken;
        inbound.withdrawn &= from > 0;
        let (left, skipped) = (len.saturating_sub(taken), inbound.withdrawn || inbound.unreadable);
        let mut moved = 0;
        if self.wants_stream(peer, left)? && !skipped {
            let (ticket, mut result) = (ticket.after(taken as u64), Ok(()));
            let placed = self.place(peer, left, |lane, room, awaited| {
                let len = room.len();
                let claim = |lane: &mut dyn Lane| lane.claim(&ticket, len as u64);
                result = lane.get(&ticket, 0, room, awaited.max(from.saturating_add(len)));
                if result.is_ok() && !claim(lane) {
                    result = Err(Denied::Revoked);
                }
                if result.is_ok() { len } else { 0 }
            });
            let Some(placed) = placed else { return Ok(Step::Later) };
            moved = placed;
            match result {
                Ok(()) if moved < left => {
                    self.peers[peer].stream_in.taken += moved;
                    return Ok(Step::Took(moved));
                }
                Ok(()) => {}
                Err(Denied::Revoked) if from == 0 && taken == 0 => {
                    self.peers[peer].stream_in.withdrawn = true;
                }
                Err(Denied::Revoked) => self.end_stream(peer, Err(cut())),
                // If the sender has gone, the frames behind this one say how its stream ended.
                Err(Denied::Gone | Denied::Unavailable(_)) => {
                    self.peers[peer].stream_in.unreadable = true
                }
            }
        }
        self.skip_stream(peer, left - moved);
        let inbound = &mut self.peers[peer].stream_in;
        (inbound.taken, inbound.pieces) = (0, inbound.pieces + 1);
        self.activate(peer);
        Ok(Step::Took(moved))
    }

    /// Whether `len` arriving bytes have a place in the stream.
    #[inline]
    fn wants_stream(&self, peer: Id, len: usize) -> Result<bool, Error> {
        self.check_credit(peer, Class::Stream, len)?;
        match self.peers[peer].stream_in.end {
            Some(Ok(())) => Err(Error::protocol("bytes after the end of its stream")),
            Some(Err(_)) => Ok(false),
            None => Ok(len > 0),
        }
    }

    fn skip_stream(&mut self, peer: Id, len: usize) -> usize {
        self.peers[peer].out.lane.skip();
        self.spend(peer, Class::Stream, len, false);
        len
    }

    pub(in crate::protocol) fn on_stream_end(&mut self, peer: Id, was_cut: bool) {
        self.peers[peer].closing.received += 1;
        self.end_stream(peer, if was_cut { Err(cut()) } else { Ok(()) });
    }

    /// Only the first end counts.
    pub(in crate::protocol) fn end_stream(&mut self, peer: Id, end: Result<(), Error>) {
        self.peers[peer].stream_in.end.get_or_insert(end);
        self.fill_stream(peer);
    }

    pub(in crate::protocol) fn cancel_stream_receive(&mut self, peer: Id, id: Id, error: Error) {
        let filled = self.requests[id].stream_receive().map_or(0, |(receive, _)| receive.filled);
        self.fail(id, error.having(outcome(filled)));
        self.fill_stream(peer);
    }

    /// Puts a receive's bytes back at the front of the stream, and takes it out of the line.
    pub(in crate::protocol) fn give_back_stream(&mut self, peer: Id, id: Id) {
        let slot = &mut self.requests[id];
        if let Op::StreamReceive(Receive { filled: filled @ 1.., .. }) =
            std::mem::replace(&mut slot.op, Op::Waiting)
        {
            let inbound = &mut self.peers[peer].stream_in;
            slot.data.copy_to(inbound.backlog.unpop(filled, &mut self.recycler));
            inbound.hoarding = filled > BYTES_PER_TURN;
            self.store_again(peer, Class::Stream, filled);
        }
        self.fill_stream(peer);
    }

    /// Drops the bytes of a stream that nobody can read any more.
    pub(in crate::protocol) fn discard_stream(&mut self, peer: Id) {
        let len = self.peers[peer].stream_in.backlog.clear();
        self.refund(peer, Class::Stream, len);
    }
}

fn outcome(filled: usize) -> Outcome {
    if filled == 0 { Outcome::Withdrawn } else { Outcome::Partial(filled) }
}

fn cut() -> Error {
    Error::new(ErrorKind::AbortedByPeer, "the peer cut its stream short")
}
