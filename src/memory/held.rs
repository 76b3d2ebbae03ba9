//! What a request holds, with its type erased.

use bytes::Bytes;
use ucp_transport::{Span, SpanMut};

use crate::{Buffer, Error, WindowRange};

/// Bytes that a send or a put can own: [`Buffer`], `Vec<u8>`, `Box<[u8]>`, [`Bytes`], a static
/// slice, array or string, or a [`WindowRange`]. The request gives back the type that it was given.
pub trait Source: Hold + Send + 'static {}

/// Bytes that a receive or a get can own and write: [`Buffer`], `Vec<u8>`, `Box<[u8]>` or a
/// [`WindowRange`]. A `Vec` offers its length, not its capacity, and keeps that length.
pub trait Destination: Source {}

/// Converts to and from [`Held`]. Other crates cannot name it, which seals the traits above.
pub trait Hold: Sized {
    fn into_held(self) -> Held;

    /// None if `held` did not come from this type.
    fn from_held(held: Held) -> Option<Self>;
}

/// Owns a request's bytes, whose address stays the same when this moves.
#[derive(Default)]
pub enum Held {
    #[default]
    Nothing,
    Buffer(Buffer),
    Vec(Vec<u8>),
    Bytes(Bytes),
    Static(&'static [u8]),
    Range(WindowRange),
}

impl Held {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Range(range) => range.len(),
            other => other.span().len(),
        }
    }

    #[inline]
    pub(crate) fn is_nothing(&self) -> bool {
        matches!(self, Self::Nothing)
    }

    /// Empty for a window range that is not pinned.
    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        match self {
            Self::Nothing => Span::EMPTY,
            Self::Buffer(buffer) => Span::new(buffer),
            Self::Vec(vec) => Span::new(vec),
            Self::Bytes(bytes) => Span::new(bytes),
            Self::Static(bytes) => Span::new(bytes),
            Self::Range(range) => range.span(),
        }
    }

    /// Empty for what is not a [`Destination`].
    #[inline]
    pub(crate) fn span_mut(&mut self) -> SpanMut<'_> {
        match self {
            Self::Buffer(buffer) => SpanMut::new(buffer),
            Self::Vec(vec) => SpanMut::new(vec),
            Self::Range(range) => range.span_mut(),
            Self::Nothing | Self::Bytes(_) | Self::Static(_) => SpanMut::new(&mut []),
        }
    }

    /// Keeps a window range's revoke from ending until the range has been let go.
    #[inline]
    pub(crate) fn pin(&mut self) -> Result<(), Error> {
        if let Self::Range(range) = self { range.pin() } else { Ok(()) }
    }

    /// The bytes as a buffer that the library may keep, if nobody else can reach them.
    pub(crate) fn take_buffer(&mut self) -> Option<Buffer> {
        match std::mem::take(self) {
            Self::Buffer(buffer) if buffer.memory().is_some() => return Some(buffer),
            Self::Vec(vec) => return Some(vec.into()),
            other => *self = other,
        }
        None
    }
}

macro_rules! sources {
    ($($(<const $n:ident>)? for $source:ty: $variant:ident($into:expr, $from:expr);)*) => {$(
        impl$(<const $n: usize>)? Source for $source {}

        impl$(<const $n: usize>)? Hold for $source {
            #[inline]
            fn into_held(self) -> Held {
                Held::$variant($into(self))
            }

            #[inline]
            fn from_held(held: Held) -> Option<Self> {
                if let Held::$variant(inner) = held { $from(inner) } else { None }
            }
        }
    )*};
}

sources! {
    for Buffer: Buffer(std::convert::identity, Some);
    for Vec<u8>: Vec(std::convert::identity, Some);
    for Box<[u8]>: Vec(Vec::from, |vec: Vec<u8>| Some(vec.into()));
    for Bytes: Bytes(std::convert::identity, Some);
    for &'static [u8]: Static(std::convert::identity, Some);
    for &'static str: Static(str::as_bytes, |bytes| str::from_utf8(bytes).ok());
    <const N> for &'static [u8; N]: Static(<[u8; N]>::as_slice, <[u8]>::as_array);
    for WindowRange: Range(std::convert::identity, |range: WindowRange| Some(range.unpinned()));
}

impl Destination for Buffer {}
impl Destination for Vec<u8> {}
impl Destination for Box<[u8]> {}
impl Destination for WindowRange {}
