//! Unpacks frames from the segments that have arrived. A frame is shown only once all of it is here.

use std::collections::VecDeque;
use std::io;

use super::{Block, Slot, Slots};
use crate::{Header, Incoming, Span, SpanMut, malformed};

/// The segments that have arrived in order, and have not been read.
#[derive(Default)]
pub struct Inbox {
    segments: VecDeque<Segment>,
    /// How much of the first has been used.
    offset: usize,
    /// The bytes that have not been used.
    unread: usize,
    /// The frame whose header has been used.
    front: Option<Incoming>,
}

/// Bytes that have arrived.
pub enum Segment {
    /// The first so many of a slot.
    Received(Slot, usize),
    /// Copied out of theirs.
    Spilled(Vec<u8>),
}

impl Segment {
    /// How many there are.
    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Received(_, len) => *len,
            Self::Spilled(bytes) => bytes.len(),
        }
    }

    /// A copy that needs no slot.
    #[cold]
    pub fn copy_of<B: Block>(slot: &Slot, len: usize, slots: &mut Slots<B>) -> Self {
        let mut bytes = Vec::new();
        slots.span(slot).part(0, len).append_to(&mut bytes);
        slots.copied += len as u64;
        Self::Spilled(bytes)
    }

    /// Gives back its slot, and returns whether it had one.
    #[inline]
    pub fn free<B: Block>(self, slots: &mut Slots<B>) -> bool {
        let Self::Received(slot, _) = self else { return false };
        slots.give(slot);
        true
    }

    #[inline]
    fn span<'a, B: Block>(&'a self, slots: &'a Slots<B>) -> Span<'a> {
        match self {
            Self::Received(slot, len) => slots.span(slot).part(0, *len),
            Self::Spilled(bytes) => Span::new(bytes),
        }
    }
}

impl Inbox {
    /// Adds a segment that is not empty.
    #[inline]
    pub fn push(&mut self, segment: Segment) {
        self.unread += segment.size();
        self.segments.push_back(segment);
    }

    /// How many segments there are.
    #[inline]
    pub fn segments(&self) -> usize {
        self.segments.len()
    }

    /// How many of their bytes have not been used.
    #[inline]
    pub fn unread(&self) -> usize {
        self.unread
    }

    /// Whether [`peek`](Self::peek) has something to go on.
    #[inline]
    pub fn has_frame(&self) -> bool {
        self.unread >= self.front.as_ref().map_or(1, Incoming::left)
    }

    /// Whether a frame has begun.
    #[inline]
    pub fn is_in_frame(&self) -> bool {
        self.front.is_some()
    }

    /// As [`Lane::peek`](crate::Lane::peek), for payloads of up to `max` bytes.
    #[inline]
    pub fn peek<B: Block>(
        &mut self,
        frame: &mut Incoming,
        max: usize,
        slots: &Slots<B>,
    ) -> io::Result<bool> {
        if let (None, Some(segment)) = (&self.front, self.segments.front()) {
            let mut head = [[0; 8]; 1 + Header::MAX_WORDS];
            let bytes = segment.span(slots).part(self.offset, size_of_val(&head));
            let there = SpanMut::new(head.as_flattened_mut()).fill(bytes);
            let (lead, front) = (u64::from_le_bytes(head[0]), frame as &mut Incoming);
            front.start(lead);
            let size = 8 * (1 + usize::from(front.header.count));
            if there < size || lead & Header::SPARE_BITS != 0 || front.len > max {
                return Err(malformed("a frame with a bad header"));
            }
            front.header.words = std::array::from_fn(|index| u64::from_le_bytes(head[index + 1]));
            (self.offset, self.unread) = (self.offset + size, self.unread - size);
            self.front = Some(*front);
        }
        let Some(front) = self.front.as_ref().filter(|_| self.has_frame()) else {
            return Ok(false);
        };
        *frame = *front;
        Ok(true)
    }

    /// Moves or skips the front frame's next bytes. Returns their number, and the slots freed.
    #[inline]
    pub fn read<B: Block>(
        &mut self,
        mut into: Option<SpanMut<'_>>,
        slots: &mut Slots<B>,
    ) -> (usize, usize) {
        let Some(front) = &mut self.front else { return (0, 0) };
        let wanted = front.left().min(into.as_ref().map_or(usize::MAX, SpanMut::len));
        let (mut moved, mut freed) = (0, 0);
        while let Some(segment) = self.segments.front() {
            let rest = segment.span(slots).part(self.offset, usize::MAX);
            let piece = rest.part(0, wanted - moved);
            if let Some(into) = &mut into {
                into.reborrow().part(moved, wanted).fill(piece);
            }
            (moved, self.offset) = (moved + piece.len(), self.offset + piece.len());
            if piece.len() < rest.len() {
                break;
            }
            self.offset = 0;
            freed += usize::from(self.segments.pop_front().is_some_and(|it| it.free(slots)));
        }
        slots.copied += into.map_or(0, |_| moved as u64);
        self.unread -= moved;
        front.done += moved;
        self.front.take_if(|front| front.left() == 0);
        (moved, freed)
    }

    /// Moves what has come of an incomplete frame out of its slots, and returns how many those were.
    #[cold]
    pub fn spill<B: Block>(&mut self, slots: &mut Slots<B>) -> usize {
        let mut freed = 0;
        for segment in self.segments.iter_mut().rev() {
            let Segment::Received(slot, len) = &*segment else { break };
            let copy = Segment::copy_of(slot, *len, slots);
            freed += usize::from(std::mem::replace(segment, copy).free(slots));
        }
        freed
    }

    /// Gives back the slots.
    pub fn clear<B: Block>(self, slots: &mut Slots<B>) {
        for segment in self.segments {
            segment.free(slots);
        }
    }
}
