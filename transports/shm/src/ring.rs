//! A single-producer ring of frames, with no locked instruction.
//!
//! A frame takes one slot, whose lead word says on which lap it was written; so the reader polls
//! the very line that brings the frame. A payload that does not fit the slot goes in a separate
//! ring of bytes, where both sides work out its place from the lengths alone. Nothing that the peer
//! writes is used as an address.

use std::io;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ucp_transport::{Header, Incoming, Span, SpanMut, malformed};

use crate::segment::{DATA, Half, SLOTS, Slot};

/// The largest payload.
pub(crate) const MAX_PAYLOAD: usize = 64 << 10;

/// How many slots ahead the writer claims their lines.
const AHEAD: u64 = 8;
/// The longest payload for whose successor it claims lines. Longer copies look ahead by themselves.
const CLAIMED_BYTES: u64 = 512;

/// How often a reader that lingers looks, with a pause after each look.
const LOOKS: u32 = 12;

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

    /// Where in a half the payload of the frame at this position starts, and the position after that
    /// frame. The range is inside the half if `words` fit a header and `len` is at most [`MAX_PAYLOAD`].
    #[inline(always)]
    fn place(self, words: usize, len: usize) -> (usize, Self) {
        let next = Self { slots: self.slots + 1, ..self };
        let header = 8 * (1 + words);
        if header + len <= size_of::<Slot>() {
            let slot = self.slots as usize % SLOTS * size_of::<Slot>();
            return (offset_of!(Half, slots) + slot + header, next);
        }
        let mut start = self.bytes;
        if start as usize % DATA + len > DATA {
            start = start.next_multiple_of(DATA as u64);
        }
        let bytes = start + len.next_multiple_of(64) as u64;
        (offset_of!(Half, data) + start as usize % DATA, Self { bytes, ..next })
    }
}

/// Starts taking a cache line from the reader, so that the store which follows is not held up,
/// and with it all later ones.
#[inline(always)]
fn claim_line(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect that a program can see.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}

#[inline(always)]
fn at(half: &Half, offset: usize) -> *mut u8 {
    std::ptr::from_ref(half).cast::<u8>().cast_mut().wrapping_add(offset)
}

#[derive(Default)]
pub(crate) struct Writer {
    next: Cursor,
    /// The reader's position when it was last looked up.
    consumed: Cursor,
}

impl Writer {
    /// Writes a frame, and returns whether there was room.
    #[inline(always)]
    pub fn write(&mut self, half: &Half, header: &Header, payload: &[Span<'_>]) -> bool {
        let len = payload.iter().map(|span| span.len()).sum();
        assert!(len <= MAX_PAYLOAD);
        let words = header.words();
        let (offset, after) = self.next.place(words.len(), len);
        if !self.has_room(after) {
            // Pairs with the stores in `Reader::advance`.
            let [slots, bytes] = half.consumed.each_ref().map(|count| count.load(Acquire));
            self.consumed = Cursor { slots, bytes };
            if !self.has_room(after) {
                return false;
            }
        }
        // SAFETY: `place` keeps the range inside `half`, where all is atomics and cells.
        let mut room = unsafe { SpanMut::from_raw(at(half, offset), len) };
        for span in payload.iter().filter(|span| !span.is_empty()) {
            let filled = room.fill(*span);
            room = room.part(filled, usize::MAX);
        }
        let [lead, rest @ ..] = &self.next.slot(half).0;
        for (to, &word) in rest.iter().zip(words) {
            to.store(word, Relaxed);
        }
        lead.store(header.lead(len) | self.next.lap(), Release);
        let used = after.bytes - std::mem::replace(&mut self.next, after).bytes;
        claim_line(Cursor { slots: after.slots + AHEAD, ..after }.slot(half).0.as_ptr().cast());
        // The next payload will probably be like this one.
        if (1..=CLAIMED_BYTES).contains(&used)
            && self.has_room(Cursor { bytes: after.bytes + used, ..after })
        {
            for byte in (after.bytes..after.bytes + used).step_by(64) {
                claim_line(at(half, offset_of!(Half, data) + byte as usize % DATA));
            }
        }
        true
    }

    /// A frame has come that was waited for, so the peer is probably polling for an answer. Taking the
    /// line from it now hides the time until that is written.
    #[inline(always)]
    pub fn expect_reply(&self, half: &Half) {
        claim_line(self.next.slot(half).0.as_ptr().cast());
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
    /// The front frame's lead word, as validated, or zero.
    front: u64,
    /// How much of its payload has been read.
    done: usize,
    /// The ring has been found empty since the last frame.
    waited: bool,
}

impl Reader {
    /// Waits for a frame, for a fraction of a microsecond.
    #[inline(always)]
    pub fn linger(&mut self, half: &Half) {
        let (lead, lap) = (&self.next.slot(half).0[0], self.next.lap());
        for _ in 0..LOOKS {
            if lead.load(Relaxed) & Header::SPARE_BITS == lap {
                break;
            }
            self.waited = true;
            std::hint::spin_loop();
        }
    }

    /// Whether the frame that has just been found was waited for.
    #[inline(always)]
    pub fn was_awaited(&mut self) -> bool {
        self.waited && std::mem::take(&mut self.waited)
    }

    #[inline(always)]
    pub fn peek(&mut self, half: &Half, frame: &mut Incoming) -> io::Result<bool> {
        let [lead, rest @ ..] = &self.next.slot(half).0;
        // Pairs with the last store in `Writer::write`.
        let lead = lead.load(Acquire);
        if lead & Header::SPARE_BITS != self.next.lap() {
            self.waited = true;
            return Ok(false);
        }
        frame.start(lead);
        if frame.len > MAX_PAYLOAD || frame.len < self.done {
            return Err(malformed("a corrupt frame in shared memory"));
        }
        (self.front, frame.done) = (lead, self.done);
        let word = |index: usize| rest[index].load(Relaxed);
        let words = &mut frame.header.words;
        words[0] = word(0);
        if frame.header.count > 1 {
            (words[1], words[2]) = (word(1), word(2));
        }
        if frame.header.count > 3 {
            (words[3], words[4], words[5], words[6]) = (word(3), word(4), word(5), word(6));
        }
        Ok(true)
    }

    #[inline(always)]
    pub fn front_len(&self) -> usize {
        self.front().len
    }

    #[inline(always)]
    fn front(&self) -> Incoming {
        let mut frame = Incoming::default();
        frame.start(self.front);
        frame
    }

    /// Copies from the front frame's payload, and moves past the frame at its end. Returns how much it
    /// copied, and whether the writer was told of free space.
    #[inline(always)]
    pub fn read(&mut self, half: &Half, mut into: SpanMut<'_>) -> (usize, bool) {
        let Some((offset, len, after)) = self.locate() else { return (0, false) };
        let left = len - self.done;
        // SAFETY: `peek` bounded the length, so `place` keeps the range inside `half`. It also found that
        // `done` is within that length, as it stays.
        let moved = into.fill(unsafe { Span::from_raw(at(half, offset + self.done), left) });
        if moved < left {
            self.done += moved;
            return (moved, false);
        }
        (moved, self.advance(half, after))
    }

    /// Moves past the front frame, and returns whether the writer was told of free space.
    pub fn skip(&mut self, half: &Half) -> bool {
        self.locate().is_some_and(|(_, _, after)| self.advance(half, after))
    }

    /// Where the front frame's payload starts, its length, and the position after it.
    #[inline(always)]
    fn locate(&self) -> Option<(usize, usize, Cursor)> {
        let frame = self.front();
        let (offset, after) = self.next.place(frame.header.count.into(), frame.len);
        (self.front != 0).then_some((offset, frame.len, after))
    }

    /// Telling the writer less often keeps that cache line still. What is kept back is so little that a
    /// writer with an empty ring always has room for the largest frame.
    #[inline(always)]
    fn advance(&mut self, half: &Half, after: Cursor) -> bool {
        (self.next, self.front, self.done) = (after, 0, 0);
        let due = after.slots - self.published.slots >= SLOTS as u64 / 8
            || after.bytes - self.published.bytes >= DATA as u64 / 8;
        if due {
            self.published = after;
            half.consumed[0].store(after.slots, Release);
            half.consumed[1].store(after.bytes, Release);
        }
        due
    }
}
