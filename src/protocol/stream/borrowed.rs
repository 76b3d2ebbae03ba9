//! Reads and writes of bytes that are only borrowed. They do what can be done at once, and leave
//! waiting and failing to a request.

use std::io::IoSlice;

use ucp_transport::{Incoming, Span, SpanMut};

use crate::memory::Held;
use crate::protocol::credit::Class;
use crate::protocol::service::BYTES_PER_TURN;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Protocol, Verb};

impl Protocol {
    /// Sends as much as the credit and the lane take. Returns how much that was, and whether the lane
    /// is still holding some.
    pub fn write_stream(&mut self, peer: Id, slices: &[IoSlice<'_>]) -> (usize, bool) {
        let state = &mut *self.peers[peer];
        if !state.stream_is_free() {
            return (0, false);
        }
        let (out, credit) = (&mut state.out, &mut state.credits[Class::Stream].available);
        let offered = slices.iter().fold(0, |sum, slice| slice.len().saturating_add(sum));
        let (allowed, chunk) = (offered.min(*credit).min(BYTES_PER_TURN), out.traits.chunk);
        let mut sent = 0;
        for piece in slices.iter().flat_map(|slice| slice.chunks(chunk)) {
            let piece = Span::new(piece).part(0, allowed - sent);
            out.batching = sent + piece.len() < allowed;
            if piece.is_empty() || !out.send_counted(Frame::Stream {}, piece) {
                break;
            }
            sent += piece.len();
        }
        out.batching = false;
        *credit -= sent;
        state.counts.add(Verb::StreamSend, sent);
        let held = !out.flush();
        if held || out.blocked || !state.leaving.is_empty() {
            self.activate(peer);
        }
        (sent, held)
    }

    /// A request that ends when the lane has let go of what it was holding.
    pub fn see_stream_off(&mut self, peer: Id) -> Id {
        if self.is_closed(peer) {
            return self.conclude(Verb::StreamSend, peer);
        }
        if self.peers[peer].out.held {
            self.await_flush(Verb::StreamSend, peer, Held::NOTHING)
        } else {
            self.succeed(Verb::StreamSend, Some(peer))
        }
    }

    /// Takes bytes that have arrived, unless a receive comes first, and returns their number. `room`
    /// is told of how many at least, so that it need not initialise much more.
    pub fn read_stream<'a>(&mut self, peer: Id, room: impl FnOnce(usize) -> &'a mut [u8]) -> usize {
        let inbound = &self.peers[peer].stream_in;
        if !inbound.is_free() {
            return 0;
        }
        let known = match inbound.backlog.len() {
            0 => self.arriving(peer).map_or(0, |incoming| incoming.left()),
            stored => stored,
        };
        if known == 0 {
            return 0;
        }
        let mut room = SpanMut::new(room(known.min(BYTES_PER_TURN))).part(0, BYTES_PER_TURN);
        let mut filled = self.read_early(peer, room.reborrow());
        while filled < room.len()
            && let Some(incoming) = self.arriving(peer)
            && let state = &mut *self.peers[peer]
            // A short one was left because a turn is due.
            && incoming.len > state.out.traits.eager
            && let moved @ 1.. = state.out.lane.read(room.reborrow().part(filled, usize::MAX))
        {
            state.closing.received += u64::from(moved == incoming.left());
            self.spend(peer, Class::Stream, moved, false);
            filled += moved;
        }
        filled
    }

    /// The lane's front frame, if it has the stream's next bytes and no chore is waiting for a turn.
    fn arriving(&mut self, peer: Id) -> Option<Incoming> {
        let front = self.peers[peer].front(false);
        let incoming = front.unwrap_or_else(|error| self.lost_early(peer, &error))?;
        self.peers[peer].continues_stream(&incoming).then_some(incoming)
    }

    /// Puts bytes that were read back at the front of the stream.
    pub fn unread_stream(&mut self, peer: Id, bytes: &[u8]) {
        let backlog = &mut self.peers[peer].stream_in.backlog;
        backlog.unpop(bytes.len(), &mut self.recycler).fill(Span::new(bytes));
        self.store_again(peer, Class::Stream, bytes.len());
        self.fill_stream(peer);
    }
}
