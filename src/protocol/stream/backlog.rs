//! Stream bytes that no receive has taken yet.

use std::collections::VecDeque;

use ucp_transport::{Span, SpanMut};

use crate::memory::Recycler;

#[derive(Default)]
pub(super) struct Backlog {
    blocks: VecDeque<Block>,
    len: usize,
}

struct Block {
    bytes: Vec<u8>,
    /// The unread part of `bytes`.
    start: usize,
    end: usize,
}

impl Backlog {
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Offers `write` room for some of `wanted` bytes at the back. It returns how many it wrote.
    #[inline]
    pub fn push(
        &mut self,
        wanted: usize,
        recycler: &mut Recycler,
        write: impl FnOnce(SpanMut<'_>) -> usize,
    ) -> usize {
        let last = match self.blocks.back_mut().filter(|last| last.end < last.bytes.len()) {
            Some(last) => last,
            None => {
                let size = wanted.max(self.len).clamp(MIN_BLOCK, Recycler::MAX_BLOCK);
                self.blocks.push_back_mut(Block { bytes: recycler.take(size), start: 0, end: 0 })
            }
        };
        let written = write(SpanMut::new(&mut last.bytes).part(last.end, wanted));
        last.end += written;
        self.len += written;
        written
    }

    /// Moves bytes from the front, and returns their number.
    #[inline]
    pub fn pop(&mut self, mut into: SpanMut<'_>, recycler: &mut Recycler) -> usize {
        let mut moved = 0;
        while !into.is_empty()
            && let Some(first) = self.blocks.front_mut()
        {
            let len = into.fill(Span::new(&first.bytes[first.start..first.end]));
            first.start += len;
            moved += len;
            into = into.part(len, usize::MAX);
            if let Some(used) = self.blocks.pop_front_if(|first| first.start == first.end) {
                recycler.give(used.bytes);
            }
        }
        self.len -= moved;
        moved
    }

    /// Makes room for `len` bytes at the front, which the caller must fill.
    pub fn unpop(&mut self, len: usize, recycler: &mut Recycler) -> SpanMut<'_> {
        self.len += len;
        if self.blocks.front().is_none_or(|first| first.start < len) {
            let bytes = recycler.take(len);
            self.blocks.push_front(Block { start: bytes.len(), end: bytes.len(), bytes });
        }
        let first = &mut self.blocks[0];
        first.start -= len;
        SpanMut::new(&mut first.bytes).part(first.start, len)
    }

    /// Drops everything, and returns how much that was.
    pub fn clear(&mut self) -> usize {
        std::mem::take(self).len
    }
}

const MIN_BLOCK: usize = 4 << 10;
