//! Receives that take their message from the lane themselves, without waiting for a turn. They do so
//! only when no other receive or message could come first.

use ucp_transport::{Incoming, SpanMut};

use super::{Landing, Receive};
use crate::TagPattern;
use crate::memory::Held;
use crate::protocol::credit::{Class, eager_cost};
use crate::protocol::request::Op;
use crate::protocol::slots::Slot;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Posted, Protocol, Verb};

impl Protocol {
    /// Receives into `data`, at once if the very next frame is the message.
    #[inline(always)]
    pub fn tag_recv_into(
        &mut self,
        from: Option<Id>,
        wanted: TagPattern,
        data: Held,
    ) -> Posted<Landing> {
        if self.matching.is_idle()
            && let Some(peer) = from.or_else(|| self.sole_active())
            && let (tag, len @ ..usize::MAX) =
                self.land_next(peer, wanted, data.room_at(0, usize::MAX))
        {
            return Posted::Ended(self.landing(peer, tag, len));
        }
        Posted::Slot(self.start_receive(Verb::TagReceive, from, wanted, data))
    }

    /// The tag and length of the message that it has read, or else a length of `usize::MAX`. Unlike
    /// an option that comes back in registers, which saves a tenth of a small receive's time.
    #[inline(never)]
    fn land_next(&mut self, peer: Id, wanted: TagPattern, room: SpanMut<'_>) -> (u64, usize) {
        let Some((tag, len)) = self.next_eager(peer, wanted, room.len(), 1) else {
            return (0, usize::MAX);
        };
        self.peers[peer].out.lane.read(room);
        self.count_landed(peer, len);
        (tag, len)
    }

    /// Watches the lane for a moment on behalf of the only receive that is posted, and takes that
    /// receive if its message comes. A turn would add a third to the latency between local peers.
    #[inline(always)]
    pub fn watch_for(&mut self, id: Id) -> Option<Landing> {
        let Slot { op: Op::Receive(Receive::Posted(pattern)), peer: from, ref data, .. } =
            self.requests[id]
        else {
            return None;
        };
        if self.matching.count_posted(false) != 1 {
            return None;
        }
        let wanted = TagPattern { tag: pattern.tag, mask: pattern.mask };
        let peer = from.or_else(|| self.sole_active())?;
        let room = data.room_at(0, usize::MAX).len();
        let (tag, len) = self.next_eager(peer, wanted, room, WATCH_TRIES)?;
        self.peers[peer].out.lane.read(self.requests[id].data.room_at(0, len));
        self.matching.unpost_the_one(false);
        self.finish(id);
        self.vacate(id);
        self.count_landed(peer, len);
        Some(self.landing(peer, tag, len))
    }

    /// The tag and length of the front frame, if that is an eager message which fits. The caller
    /// must then receive it.
    #[inline(always)]
    fn next_eager(
        &mut self,
        peer: Id,
        wanted: TagPattern,
        room: usize,
        tries: u32,
    ) -> Option<(u64, usize)> {
        let mut incoming = Incoming::default();
        if !self.peek_early(peer, &mut incoming, tries) {
            return None;
        }
        let (tag, sync) = match Frame::decode(&incoming.header)? {
            Frame::Eager { tag } => (tag, None),
            Frame::Sync { seq, tag } if seq == self.peers[peer].messages_in.next_seq => {
                (tag, Some(seq))
            }
            _ => return None,
        };
        let fits = tag & wanted.mask == wanted.tag && incoming.len <= room;
        if !(fits && self.has_credit(peer, Class::Tagged, eager_cost(incoming.len))) {
            return None;
        }
        if let Some(seq) = sync {
            self.match_sync(peer, seq);
        }
        Some((tag, incoming.len))
    }

    /// Gives a slot after all to a receive that ended at once.
    pub fn restore_landed(&mut self, data: Held, landing: Landing) -> Id {
        let id = self.start(Verb::TagReceive, None, data, Op::Receive(Receive::Landed(landing)));
        self.finish(id);
        id
    }

    /// Posts a library-sized receive, and ends it if the very next frame is the message.
    pub fn tag_recv(&mut self, from: Option<Id>, wanted: TagPattern) -> Id {
        if self.matching.is_idle()
            && let Some(peer) = from.or_else(|| self.sole_active())
            && let Some((tag, len)) = self.next_eager(peer, wanted, usize::MAX, 1)
        {
            self.store_eager(peer, tag, len, (None, None));
        }
        self.start_receive(Verb::TagReceive, from, wanted, Held::NOTHING)
    }
}

/// About a tenth of a microsecond.
pub(super) const WATCH_TRIES: u32 = 32;
