//! How the protocol holds a request's bytes.
//!
//! The buffer itself stays in the user's `Request`, with its type, and the protocol has its address.
//! Only if the request is dropped or detached does the buffer move, into the request's slot. Moving
//! it there and back every time would cost as much as the rest of a small message.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::ptr::NonNull;

use bytes::Bytes;
use ucp_transport::{Registrations, Span, SpanMut};

use crate::{Buffer, Error, ErrorKind, WindowRange};

/// The address of a request's bytes, which are valid until the request's slot is vacated. Those of
/// a list count as one run, part after part.
pub struct Held {
    /// Of the bytes, or of a list's parts.
    ptr: *mut u8,
    len: usize,
    /// How many a list has, or else [`PLAIN`].
    parts: u32,
    writable: bool,
    /// Those of the memory handle, if the type of the buffer tells which that is.
    registrations: Option<NonNull<Registrations>>,
}

// SAFETY: it stands for a `Source`, which is `Send`.
unsafe impl Send for Held {}

/// One buffer of a list.
struct Part {
    start: usize,
    bytes: Held,
}

impl Held {
    /// For a request without a buffer.
    pub(crate) const NOTHING: Self = Self {
        ptr: std::ptr::null_mut(),
        len: 0,
        parts: PLAIN,
        writable: false,
        registrations: None,
    };

    #[inline(always)]
    pub(super) fn shared(bytes: &[u8]) -> Self {
        Self { ptr: bytes.as_ptr().cast_mut(), len: bytes.len(), ..Self::NOTHING }
    }

    #[inline(always)]
    pub(super) fn exclusive((ptr, len): (*mut u8, usize)) -> Self {
        Self { ptr, len, writable: true, ..Self::NOTHING }
    }

    #[inline(always)]
    pub(super) fn of(buffer: &mut Buffer) -> Self {
        let (ptr, len) = buffer.raw_parts();
        Self::exclusive((ptr.as_ptr(), len))
            .registered(buffer.memory().map(|memory| memory.registrations().into()))
    }

    #[inline(always)]
    pub(super) fn registered(self, registrations: Option<NonNull<Registrations>>) -> Self {
        Self { registrations, ..self }
    }

    /// Bytes that the library sends by itself. The owner must go into their slot.
    pub(crate) fn owning(bytes: Bytes) -> (Self, Owner) {
        (Self::shared(&bytes), Owner::Bytes(bytes))
    }

    /// The same bytes, for a slot that is vacated before this one's is vacated or unpinned. Inlined code
    /// also passes one to its slow path, so that only that path puts them in memory.
    #[inline(always)]
    pub(crate) fn alias(&self) -> Self {
        Self { ..*self }
    }

    /// Runs `work` on the registrations of the bytes' memory handle, if they have one. A list has none.
    pub(crate) fn with_registrations<R>(
        &self,
        work: impl FnOnce(&Registrations) -> R,
    ) -> Option<R> {
        match self.registrations {
            // SAFETY: they are part of the memory handle that keeps the bytes valid.
            Some(registrations) => Some(work(unsafe { registrations.as_ref() })),
            None if self.writable => None,
            None => {
                super::origin::memory_of(self.whole()?).map(|memory| work(memory.registrations()))
            }
        }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn is_nothing(&self) -> bool {
        self.ptr.is_null()
    }

    #[inline(always)]
    pub(crate) fn is_list(&self) -> bool {
        self.parts != PLAIN
    }

    /// All the bytes, unless they are a list's.
    #[inline(always)]
    pub(crate) fn whole(&self) -> Option<Span<'_>> {
        // SAFETY: the maker of `self` keeps the bytes valid and unused while it is in use.
        (!self.is_list()).then(|| unsafe { Span::from_raw(self.ptr, self.len) })
    }

    /// The buffer that has the byte at `offset`, and where it starts. Past the end it has no such byte.
    #[inline(always)]
    pub(crate) fn part_at(&self, offset: usize) -> (usize, &Self) {
        if self.is_list() { self.search(offset) } else { (0, self) }
    }

    /// Up to `max` bytes from `offset` on, as far as they lie in one buffer.
    #[inline(always)]
    pub(crate) fn span_at(&self, offset: usize, max: usize) -> Span<'_> {
        let (start, part) = self.part_at(offset);
        // SAFETY: as in `whole`. No part is a list.
        unsafe { Span::from_raw(part.ptr, part.len) }.part(offset - start, max)
    }

    /// The same, to write. It is empty for what is not a destination.
    #[inline(always)]
    pub(crate) fn room_at(&self, offset: usize, max: usize) -> SpanMut<'_> {
        let (start, part) = self.part_at(offset);
        let len = if part.writable { part.len } else { 0 };
        // SAFETY: as in `span_at`, and only exclusive bytes, or a window's, are writable. Spans may
        // overlap.
        unsafe { SpanMut::from_raw(part.ptr, len) }.part(offset - start, max)
    }

    /// The bytes in `range`, buffer by buffer.
    pub(crate) fn spans(&self, mut range: Range<usize>) -> impl Iterator<Item = Span<'_>> {
        std::iter::from_fn(move || {
            let span = self.span_at(range.start, range.len());
            range.start += span.len();
            (!span.is_empty()).then_some(span)
        })
    }

    /// The same, to write.
    pub(crate) fn rooms(&self, mut range: Range<usize>) -> impl Iterator<Item = SpanMut<'_>> {
        std::iter::from_fn(move || {
            let room = self.room_at(range.start, range.len());
            range.start += room.len();
            (!room.is_empty()).then_some(room)
        })
    }

    /// Copies `from` to the front.
    #[inline(always)]
    pub(crate) fn fill(&self, from: Span<'_>) {
        if self.is_list() { self.scatter(from) } else { _ = self.room_at(0, usize::MAX).fill(from) }
    }

    fn scatter(&self, mut from: Span<'_>) {
        for mut room in self.rooms(0..from.len()) {
            from = from.part(room.fill(from), usize::MAX);
        }
    }

    /// Fills `into` from the front.
    pub(crate) fn copy_to(&self, mut into: SpanMut<'_>) {
        for span in self.spans(0..into.len()) {
            let len = into.fill(span);
            into = into.part(len, usize::MAX);
        }
    }

    /// How many buffers there are, empty ones too.
    #[inline]
    pub(crate) fn count(&self) -> usize {
        if self.is_list() { self.parts as usize } else { 1 }
    }

    /// Where one of them lies in the whole.
    #[inline]
    pub(crate) fn range_of(&self, index: usize) -> Option<Range<usize>> {
        if !self.is_list() {
            return (index == 0).then_some(0..self.len);
        }
        self.list().get(index).map(|part| part.start..part.start + part.bytes.len)
    }

    /// Leaves nothing in its place.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::NOTHING)
    }

    #[inline(never)]
    fn search(&self, offset: usize) -> (usize, &Self) {
        let parts = self.list();
        // An empty part starts where the next one does, so this finds one only at the end.
        let after = parts.partition_point(|part| part.start <= offset);
        parts[..after].last().map_or((0, &Self::NOTHING), |part| (part.start, &part.bytes))
    }

    fn list(&self) -> &[Part] {
        assert!(self.is_list());
        // SAFETY: they are those of a `List`, which is the slot's owner and does not change them.
        unsafe { std::slice::from_raw_parts(self.ptr.cast(), self.parts as usize) }
    }
}

/// Any bytes, held for as long as they are borrowed.
pub(crate) struct Lodging<'a>(Held, PhantomData<&'a mut [u8]>);

/// It makes no reference to the bytes, since a device may be writing some of them.
impl<'a> From<&'a mut Buffer> for Lodging<'a> {
    #[inline]
    fn from(buffer: &'a mut Buffer) -> Self {
        Self(Held::of(buffer), PhantomData)
    }
}

impl<'a> From<&'a Held> for Lodging<'a> {
    #[inline]
    fn from(held: &'a Held) -> Self {
        Self(held.alias(), PhantomData)
    }
}

impl<'a> From<&'a [u8]> for Lodging<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(Held::shared(bytes), PhantomData)
    }
}

impl Deref for Lodging<'_> {
    type Target = Held;

    #[inline]
    fn deref(&self) -> &Held {
        &self.0
    }
}

/// What a request keeps in its slot for a list of buffers.
#[derive(Default)]
pub struct List {
    parts: Vec<Part>,
    len: usize,
    /// A range of each window, at least.
    pins: Vec<WindowRange>,
    /// The list itself, once the user's request is gone.
    buffers: Option<Box<dyn Send>>,
}

impl List {
    pub(super) fn reserve(&mut self, parts: usize) {
        self.parts.reserve(parts);
    }

    pub(super) fn push(&mut self, bytes: Held) -> Result<(), Error> {
        let end = self.len.checked_add(bytes.len).filter(|_| self.parts.len() + 1 < PLAIN as usize);
        let end = end.ok_or_else(|| Error::new(ErrorKind::TooLarge, "the list is too long"))?;
        self.parts.push(Part { start: std::mem::replace(&mut self.len, end), bytes });
        Ok(())
    }

    /// Whether the last range that was pinned keeps the bytes of `range` too.
    pub(super) fn has_pinned(&self, range: &WindowRange) -> bool {
        self.pins.last().is_some_and(|last| last.shares_window(range))
    }

    pub(super) fn add_pin(&mut self, pin: WindowRange) {
        self.pins.push(pin);
    }

    /// The address is valid for as long as the owner and the buffers are.
    pub(super) fn finish(self) -> (Held, Owner) {
        let held = match &self.parts[..] {
            [only] => only.bytes.alias(),
            parts => Held {
                ptr: self.parts.as_ptr().cast_mut().cast(),
                len: self.len,
                parts: parts.len() as u32,
                ..Held::NOTHING
            },
        };
        (held, Owner::List(Box::new(self)))
    }
}

/// What keeps a slot's bytes valid.
#[derive(Default)]
pub enum Owner {
    /// The user's request, or nothing if they are static.
    #[default]
    Caller,
    Buffer(Buffer),
    Vec(Vec<u8>),
    Bytes(Bytes),
    /// Pinned, until a revoke ends the request.
    Range(WindowRange),
    List(Box<List>),
    /// The buffers of a list, on their way to its slot.
    Buffers(Box<dyn Send>),
}

impl Owner {
    #[inline(always)]
    pub(crate) fn is_caller(&self) -> bool {
        matches!(self, Self::Caller)
    }

    /// Adds what the user's request held.
    pub(crate) fn adopt(&mut self, owner: Self) {
        match (self, owner) {
            (_, Self::Caller) => {}
            (Self::List(list), Self::Buffers(buffers)) => list.buffers = Some(buffers),
            (this, owner) => *this = owner,
        }
    }

    /// Gives up the bytes as a buffer that the library may keep, if nobody else can reach them.
    pub(crate) fn take_buffer(&mut self, held: &mut Held) -> Option<Buffer> {
        let buffer = match std::mem::take(self) {
            Self::Buffer(buffer) if buffer.memory().is_some() => buffer,
            Self::Vec(vec) => vec.into(),
            other => {
                *self = other;
                return None;
            }
        };
        held.take();
        Some(buffer)
    }

    /// Whether a revoke is waiting for it.
    pub(crate) fn delays_revoke(&self) -> bool {
        match self {
            Self::Range(range) => range.delays_revoke(),
            Self::List(list) => list.pins.iter().any(WindowRange::delays_revoke),
            _ => false,
        }
    }

    /// Lets go of ranges of which one's window is waiting to be revoked.
    pub(crate) fn unpin(&mut self, held: &mut Held) {
        let pins = match self {
            Self::Range(range) => std::slice::from_mut(range),
            Self::List(list) => &mut list.pins[..],
            _ => return,
        };
        *held = Held::shared(&[]);
        pins.iter_mut().for_each(WindowRange::unpin);
    }
}

const PLAIN: u32 = u32::MAX;
