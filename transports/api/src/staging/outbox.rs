//! Packs frames into segments. A payload may span several, and a header never does.

use std::collections::VecDeque;

use super::{Block, Slot, Slots};
use crate::{Header, Span};

/// The segments that have not been posted.
#[derive(Default)]
pub struct Outbox {
    /// The first segments, each with its length.
    staged: VecDeque<(Slot, usize)>,
    /// Those that have no slot yet.
    waiting: VecDeque<Vec<u8>>,
    bytes: usize,
}

/// How a frame is added to an [`Outbox`].
#[derive(Clone, Copy, Debug)]
pub struct Packing {
    /// It makes no segment longer than this, which is no more than a slot.
    pub segment: usize,
    /// Only this many segments are built where the device can read them, which limits the slots that
    /// a frozen peer can keep.
    pub in_slots: usize,
}

impl Outbox {
    /// How many there are.
    #[inline]
    pub fn segments(&self) -> usize {
        self.staged.len() + self.waiting.len()
    }

    /// Their length.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a frame.
    #[inline]
    pub fn append<B: Block>(
        &mut self,
        header: &Header,
        payload: &[Span<'_>],
        packing: Packing,
        slots: &mut Slots<B>,
    ) {
        let len = payload.iter().map(|span| span.len()).sum();
        let mut head = [[0; 8]; 1 + Header::MAX_WORDS];
        head[0] = header.lead(len).to_le_bytes();
        for (to, word) in head[1..].iter_mut().zip(header.words()) {
            *to = word.to_le_bytes();
        }
        let head = Span::new(head[..1 + header.words().len()].as_flattened());
        if self.room(packing) < head.len() {
            self.start_segment(packing, slots);
        }
        self.extend(head, packing, slots);
        for span in payload {
            let mut done = self.extend(*span, packing, slots);
            while done < span.len() {
                self.start_segment(packing, slots);
                done += self.extend(span.part(done, usize::MAX), packing, slots);
            }
        }
        slots.copied += len as u64;
        self.bytes += head.len() + len;
    }

    /// Takes the oldest segment and its length, unless there is no slot for it.
    #[inline]
    pub fn pop<B: Block>(&mut self, slots: &mut Slots<B>) -> Option<(Slot, usize)> {
        let popped = self.staged.pop_front().or_else(|| {
            let bytes = self.waiting.front()?;
            let slot = slots.take_or_grow()?;
            let len = slots.span_mut(&slot).fill(Span::new(bytes));
            slots.copied += len as u64;
            self.waiting.pop_front();
            Some((slot, len))
        });
        popped.inspect(|(_, len)| self.bytes -= len)
    }

    /// Undoes a [`pop`](Self::pop), for a segment that the device has not taken.
    pub fn put_back(&mut self, slot: Slot, len: usize) {
        self.staged.push_front((slot, len));
        self.bytes += len;
    }

    /// Gives back the slots.
    pub fn clear<B: Block>(self, slots: &mut Slots<B>) {
        self.staged.into_iter().for_each(|(slot, _)| slots.give(slot));
    }

    /// What the last segment can still take.
    #[inline]
    fn room(&self, packing: Packing) -> usize {
        let len = self.waiting.back().map(Vec::len).or(self.staged.back().map(|(_, len)| *len));
        len.map_or(0, |len| packing.segment.saturating_sub(len))
    }

    #[inline]
    fn start_segment<B: Block>(&mut self, packing: Packing, slots: &mut Slots<B>) {
        let staged = self.waiting.is_empty() && self.staged.len() < packing.in_slots;
        match staged.then(|| slots.take_or_grow()).flatten() {
            Some(slot) => self.staged.push_back((slot, 0)),
            None => self.waiting.push_back(Vec::with_capacity(packing.segment)),
        }
    }

    /// Adds what fits to the last segment, and returns how much that is.
    #[inline]
    fn extend<B: Block>(
        &mut self,
        bytes: Span<'_>,
        packing: Packing,
        slots: &mut Slots<B>,
    ) -> usize {
        let bytes = bytes.part(0, self.room(packing));
        if let Some(segment) = self.waiting.back_mut() {
            bytes.append_to(segment);
        } else if let Some((slot, len)) = self.staged.back_mut() {
            *len += slots.span_mut(slot).part(*len, usize::MAX).fill(bytes);
        }
        bytes.len()
    }
}
