//! A single-producer ring of frames, with no locked instruction.
//!
//! A frame takes one slot, whose lead word says on which lap it was written; so the reader polls
//! the very line that brings the frame. A payload that does not fit the slot goes in a separate
//! ring of bytes, where both sides work out its place from the lengths alone. Nothing that the peer
//! writes is used as an address.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ucp_transport::{Header, Incoming, Span, SpanMut, malformed};

use crate::segment::{DATA, Half, SLOTS, Slot};

/// The largest payload.
pub(crate) const MAX_PAYLOAD: usize = DATA / 4;

/// A position in both rings, counted from the start of the lane.
#[derive(Clone, Copy, Default)]
struct Cursor {
    slots: u64,
    bytes: u64,
}

impl Cursor {
    #[inline]
    fn slot(self, half: &Half) -> &Slot {
        &half.slots[self.slots as usize % SLOTS]
    }

    /// The spare bits of a lead word on this lap. They differ from the last lap's, and from zero.
    #[inline]
    fn lap(self) -> u64 {
        (1 + (self.slots / SLOTS as u64) % 2) << 16
    }

    /// Where the payload of the frame at this position lies, and the position after that frame.
    /// The range is inside `half` if `len` is at most [`MAX_PAYLOAD`].
    #[inline]
    fn place(self, half: &Half, words: usize, len: usize) -> (*mut u8, Self) {
        let next = Self { slots: self.slots + 1, ..self };
        let header = 8 * (1 + words);
        if header + len <= size_of::<Slot>() {
            return (self.slot(half).0.as_ptr().cast::<u8>().cast_mut().wrapping_add(header), next);
        }
        let mut start = self.bytes;
        if start as usize % DATA + len > DATA {
            start = start.next_multiple_of(DATA as u64);
        }
        let ptr = half.data.get().cast::<u8>().wrapping_add(start as usize % DATA);
        (ptr, Self { bytes: start + len.next_multiple_of(64) as u64, ..next })
    }
}

#[derive(Default)]
pub(crate) struct Writer {
    next: Cursor,
    /// The reader's position when it was last looked up.
    consumed: Cursor,
}

impl Writer {
    /// Writes a frame, and returns whether there was room.
    #[inline]
    pub fn write(&mut self, half: &Half, header: &Header, payload: Span<'_>) -> bool {
        assert!(payload.len() <= MAX_PAYLOAD);
        let words = header.words();
        let (ptr, after) = self.next.place(half, words.len(), payload.len());
        if !self.has_room(after) {
            // Pairs with the stores in `Reader::publish`.
            let [slots, bytes] = half.consumed.each_ref().map(|count| count.load(Acquire));
            self.consumed = Cursor { slots, bytes };
            if !self.has_room(after) {
                return false;
            }
        }
        // SAFETY: `place` keeps the range inside `half`, where all is atomics and cells.
        unsafe { SpanMut::from_raw(ptr, payload.len()) }.fill(payload);
        let [lead, rest @ ..] = &self.next.slot(half).0;
        for (to, &word) in rest.iter().zip(words) {
            to.store(word, Relaxed);
        }
        lead.store(header.lead(payload.len()) | self.next.lap(), Release);
        self.next = after;
        true
    }

    #[inline]
    fn has_room(&self, after: Cursor) -> bool {
        after.slots.wrapping_sub(self.consumed.slots) <= SLOTS as u64
            && after.bytes.wrapping_sub(self.consumed.bytes) <= DATA as u64
    }
}

#[derive(Default)]
pub(crate) struct Reader {
    next: Cursor,
    published: Cursor,
    /// The front frame's word count and length, as validated, and how much has been read.
    words: usize,
    len: usize,
    done: usize,
}

impl Reader {
    #[inline]
    pub fn peek(&mut self, half: &Half, frame: &mut Incoming) -> io::Result<bool> {
        let [lead, rest @ ..] = &self.next.slot(half).0;
        // Pairs with the last store in `Writer::write`.
        let lead = lead.load(Acquire);
        if lead & Header::SPARE_BITS != self.next.lap() {
            return Ok(false);
        }
        frame.start(lead);
        if frame.len > MAX_PAYLOAD || frame.len < self.done {
            return Err(malformed("a corrupt frame in shared memory"));
        }
        (self.words, self.len, frame.done) = (frame.header.count.into(), frame.len, self.done);
        for (word, from) in frame.header.words.iter_mut().zip(rest).take(self.words) {
            *word = from.load(Relaxed);
        }
        Ok(true)
    }

    /// Copies from the front frame's payload. Returns how much, and whether that was the last.
    #[inline]
    pub fn read(&mut self, half: &Half, mut into: SpanMut<'_>) -> (usize, bool) {
        let (ptr, _) = self.next.place(half, self.words, self.len);
        // SAFETY: `peek` bounded the length, so `place` keeps the range inside `half`.
        let payload = unsafe { Span::from_raw(ptr, self.len) };
        let moved = into.fill(payload.part(self.done, usize::MAX));
        self.done += moved;
        (moved, self.done == self.len)
    }

    /// Moves past the front frame, and returns whether the writer was told of free space.
    ///
    /// Telling it less often keeps that cache line still. What is kept back is so little that a
    /// writer with an empty ring always has room for the largest frame.
    #[inline]
    pub fn advance(&mut self, half: &Half) -> bool {
        (_, self.next) = self.next.place(half, self.words, self.len);
        self.done = 0;
        let due = self.next.slots - self.published.slots >= SLOTS as u64 / 8
            || self.next.bytes - self.published.bytes >= DATA as u64 / 8;
        if due {
            self.publish(half);
        }
        due
    }

    fn publish(&mut self, half: &Half) {
        self.published = self.next;
        half.consumed[0].store(self.next.slots, Release);
        half.consumed[1].store(self.next.bytes, Release);
    }
}
