//! Borrowed ranges of bytes that, unlike slices, others may change while they are borrowed.

use std::marker::PhantomData;

use crate::copy;

/// Bytes that can be read for `'a`.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    ptr: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Span<'a> {
    /// No bytes.
    pub const EMPTY: Span<'static> = Span::new(&[]);

    /// Borrows a slice.
    #[inline]
    pub const fn new(bytes: &'a [u8]) -> Self {
        Self { ptr: bytes.as_ptr(), len: bytes.len(), borrow: PhantomData }
    }

    /// Borrows a raw range.
    ///
    /// # Safety
    /// The range must be initialised and readable for `'a`, and no `&mut` may cover it.
    #[inline]
    pub const unsafe fn from_raw(ptr: *const u8, len: usize) -> Self {
        Self { ptr, len, borrow: PhantomData }
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.ptr
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// At most `max` bytes from `offset` on; fewer where the span ends first.
    #[inline]
    pub fn part(self, offset: usize, max: usize) -> Self {
        let offset = offset.min(self.len);
        Self { ptr: self.ptr.wrapping_add(offset), len: max.min(self.len - offset), ..self }
    }

    /// Starts to bring the first bytes into the cache. Begun a piece ahead, that hides the walk of the
    /// page tables, which is a quarter of the time that a cold 4 KiB takes to copy.
    #[inline]
    pub fn prefetch(self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch has no effect that a program can see.
        unsafe {
            std::arch::x86_64::_mm_prefetch(self.ptr.cast(), std::arch::x86_64::_MM_HINT_T0);
        }
    }

    /// Appends a copy of the bytes to `vec`.
    #[inline]
    pub fn append_to(self, vec: &mut Vec<u8>) {
        vec.reserve(self.len);
        // SAFETY: `reserve` made room for `len` more bytes, and the copy initialises them all.
        unsafe {
            copy::racy(self.ptr, vec.as_mut_ptr().add(vec.len()), self.len);
            vec.set_len(vec.len() + self.len);
        }
    }
}

/// Bytes that can be written for `'a`.
#[derive(Debug)]
pub struct SpanMut<'a> {
    ptr: *mut u8,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> SpanMut<'a> {
    /// Borrows a slice.
    #[inline]
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self { ptr: bytes.as_mut_ptr(), len: bytes.len(), borrow: PhantomData }
    }

    /// Borrows a raw range.
    ///
    /// # Safety
    /// The range must be writable for `'a`, and no reference to plain bytes may cover it.
    #[inline]
    pub const unsafe fn from_raw(ptr: *mut u8, len: usize) -> Self {
        Self { ptr, len, borrow: PhantomData }
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.ptr
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// At most `max` bytes from `offset` on; fewer where the span ends first.
    #[inline]
    pub fn part(self, offset: usize, max: usize) -> Self {
        let offset = offset.min(self.len);
        Self { ptr: self.ptr.wrapping_add(offset), len: max.min(self.len - offset), ..self }
    }

    /// The same bytes, to read.
    #[inline]
    pub fn as_span(&self) -> Span<'_> {
        Span { ptr: self.ptr, len: self.len, borrow: PhantomData }
    }

    /// The same bytes, for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> SpanMut<'_> {
        Self { ..*self }
    }

    /// Copies as many bytes as both spans hold, and returns their number.
    #[inline]
    pub fn fill(&mut self, from: Span<'_>) -> usize {
        let len = self.len.min(from.len);
        // SAFETY: both spans are valid for at least `len` bytes.
        unsafe { copy::racy(from.ptr, self.ptr, len) };
        len
    }

    /// As [`fill`](Self::fill), for a piece of a transfer of `whole` bytes. One that is too large to
    /// stay in the cache is written past it, which saves reading the destination first.
    #[inline]
    pub fn fill_piece(&mut self, from: Span<'_>, whole: usize) -> usize {
        const PAST_THE_CACHE: usize = 16 << 20;
        if whole < PAST_THE_CACHE {
            return self.fill(from);
        }
        let len = self.len.min(from.len);
        // SAFETY: as in `fill`.
        unsafe { copy::streaming(from.ptr, self.ptr, len) };
        len
    }
}
