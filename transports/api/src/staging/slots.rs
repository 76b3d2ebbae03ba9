//! Registered buffers of one size.

use std::io;
use std::time::{Duration, Instant};

use crate::{Span, SpanMut};

/// Memory that a device can read and write for this process.
pub trait Block: Sized {
    /// What it is registered with.
    type Device;

    /// Maps and registers `len` bytes.
    fn for_slots(device: &Self::Device, len: usize) -> io::Result<Self>;

    /// All of its bytes.
    fn span(&self) -> Span<'_>;

    /// The same, to write.
    fn span_mut(&mut self) -> SpanMut<'_>;
}

/// The use of one buffer, by its number, until it is given back.
#[derive(Debug)]
pub struct Slot(pub usize);

/// A pool of buffers, which grows a block at a time.
pub struct Slots<B: Block> {
    /// The bytes that inboxes and outboxes have copied to or from them.
    pub copied: u64,
    device: B::Device,
    size: usize,
    blocks: Vec<B>,
    free: Vec<Slot>,
    /// When growing last failed. Trying again for each message would be slow.
    failed: Option<Instant>,
}

impl<B: Block> Slots<B> {
    /// Each has `size` bytes.
    pub fn new(device: B::Device, size: usize) -> Self {
        let (blocks, free) = (Vec::new(), Vec::new());
        Self { copied: 0, device, size, blocks, free, failed: None }
    }

    /// How many there are, free or not.
    pub fn total(&self) -> usize {
        self.blocks.len() * PER_BLOCK
    }

    /// Whether [`take`](Self::take) would give one.
    #[inline]
    pub fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    /// Whether growing has failed in the last second.
    pub fn is_stunted(&self) -> bool {
        self.failed.is_some_and(|at| at.elapsed() < Duration::from_secs(1))
    }

    /// Adds a block.
    pub fn grow(&mut self) -> io::Result<()> {
        let (first, block) = (self.total(), B::for_slots(&self.device, PER_BLOCK * self.size));
        self.failed = block.is_err().then(Instant::now);
        self.blocks.push(block?);
        self.free.extend((first..first + PER_BLOCK).rev().map(Slot));
        Ok(())
    }

    /// The one that was given back last, whose bytes may still be in the cache.
    #[inline]
    pub fn take(&mut self) -> Option<Slot> {
        self.free.pop()
    }

    /// The same, after growing if none is free.
    #[inline]
    pub fn take_or_grow(&mut self) -> Option<Slot> {
        if self.free.is_empty() && !self.is_stunted() {
            self.grow().ok()?;
        }
        self.take()
    }

    /// Frees one that no device is using.
    #[inline]
    pub fn give(&mut self, slot: Slot) {
        self.free.push(slot);
    }

    /// A slot's block, and its offset there.
    #[inline]
    pub fn locate(&self, slot: &Slot) -> (&B, usize) {
        (&self.blocks[slot.0 / PER_BLOCK], slot.0 % PER_BLOCK * self.size)
    }

    /// All of a slot's bytes.
    #[inline]
    pub fn span(&self, slot: &Slot) -> Span<'_> {
        let (block, offset) = self.locate(slot);
        block.span().part(offset, self.size)
    }

    /// The same, to write.
    #[inline]
    pub fn span_mut(&mut self, slot: &Slot) -> SpanMut<'_> {
        self.blocks[slot.0 / PER_BLOCK].span_mut().part(slot.0 % PER_BLOCK * self.size, self.size)
    }
}

const PER_BLOCK: usize = 32;
