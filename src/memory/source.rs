//! The types that a request can have as its buffer.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytes::Bytes;

use super::held::{Held, List, Owner};
use crate::engine::Mailbox;
use crate::{Buffer, Error, WindowRange};

/// Bytes that a send or a put can own: [`Buffer`], `Vec<u8>`, `String`, [`Bytes`], a static slice, array or
/// string, or a [`WindowRange`]. A `Vec`, an array or a tuple of sources is a list, whose bytes are
/// gathered in order. The request gives back the type that it was given. The trait is sealed: any
/// other owner of bytes goes through [`Buffer::adopt`] or [`Bytes::from_owner`].
pub trait Source: Hold + Send + 'static {}

/// Bytes that a receive or a get can own and write: [`Buffer`], `Vec<u8>` or a [`WindowRange`], or a
/// list of them, which is filled in order. A `Vec<u8>` offers its length, not its capacity, and
/// keeps that length.
pub trait Destination: Source {}

/// What a request can have as its buffer. Other crates cannot name it, which seals the traits above.
///
/// # Safety
/// The bytes that it describes must stay where they are, and stay valid, while the value or its
/// `into_owner` exists and is not otherwise used, and what was pinned for it stays pinned.
pub unsafe trait Hold: Sized {
    /// Whether its slot needs an owner from the start. It is then described by `anchor`, not `held`.
    const ANCHORED: bool = false;

    /// # Safety
    /// The result may be used only for as long as the trait's rule keeps the bytes valid.
    #[inline(always)]
    unsafe fn held(&mut self) -> Held {
        Held::NOTHING
    }

    /// # Safety
    /// As for `held`, and only while the owner exists.
    unsafe fn anchor(&mut self, worker: &Arc<Mailbox>) -> Result<(Held, Owner), Error> {
        let mut list = List::default();
        // SAFETY: the caller's promise is the same.
        unsafe { self.gather(&mut list, worker) }.map(|()| list.finish())
    }

    /// Adds its buffers to a list.
    ///
    /// # Safety
    /// As for `held`, of the list.
    unsafe fn gather(&mut self, list: &mut List, _worker: &Arc<Mailbox>) -> Result<(), Error> {
        // SAFETY: the caller's promise is the same.
        list.push(unsafe { self.held() })
    }

    fn into_owner(self) -> Owner {
        Owner::Caller
    }
}

macro_rules! sources {
    ($($(<const $n:ident>)? for $source:ty: |$it:ident| $held:expr $(, $owner:ident)?;)*) => {$(
        impl$(<const $n: usize>)? Source for $source {}

        // SAFETY: each of these keeps its bytes on the heap, in a mapping or in a static, where they
        // do not move with it; and none is a `Box`, whose moves would invalidate the pointer.
        unsafe impl$(<const $n: usize>)? Hold for $source {
            #[inline(always)]
            unsafe fn held(&mut self) -> Held {
                let $it = self;
                $held
            }

            $(#[allow(clippy::useless_conversion, reason = "a string needs it")]
            fn into_owner(self) -> Owner {
                Owner::$owner(self.into())
            })?
        }
    )*};
}

sources! {
    for Buffer: |it| Held::of(it), Buffer;
    for Vec<u8>: |it| Held::exclusive((it.as_mut_ptr(), it.len())), Vec;
    for String: |it| Held::shared(it.as_bytes()), Vec;
    for Bytes: |it| Held::shared(it), Bytes;
    for &'static [u8]: |it| Held::shared(it);
    for &'static str: |it| Held::shared(it.as_bytes());
    <const N> for &'static [u8; N]: |it| Held::shared(*it);
}

impl Source for WindowRange {}

// SAFETY: a pinned range keeps its window's bytes, and keeps the window from giving out a slice.
unsafe impl Hold for WindowRange {
    const ANCHORED: bool = true;

    unsafe fn anchor(&mut self, worker: &Arc<Mailbox>) -> Result<(Held, Owner), Error> {
        Ok((self.bytes(), Owner::Range(self.pinned(worker)?)))
    }

    unsafe fn gather(&mut self, list: &mut List, worker: &Arc<Mailbox>) -> Result<(), Error> {
        if !list.has_pinned(self) {
            list.add_pin(self.pinned(worker)?);
        }
        list.push(self.bytes())
    }
}

// SAFETY: there are no bytes.
unsafe impl Hold for () {}

impl Destination for Buffer {}
impl Destination for Vec<u8> {}
impl Destination for WindowRange {}

macro_rules! lists {
    ($(<$($part:ident),* $(; $n:ident)?> for $list:ty: |$it:ident, $to:ident, $worker:ident| $gather:expr;)*) => {$(
        impl<$($part: Source),* $(, const $n: usize)?> Source for $list {}
        impl<$($part: Destination),* $(, const $n: usize)?> Destination for $list {}

        // SAFETY: it owns its parts, and no part's bytes move with that part.
        unsafe impl<$($part: Source),* $(, const $n: usize)?> Hold for $list {
            const ANCHORED: bool = true;

            unsafe fn gather(&mut self, $to: &mut List, $worker: &Arc<Mailbox>) -> Result<(), Error> {
                let $it = self;
                // SAFETY: the caller's promise is the same.
                unsafe { $gather }
            }

            fn into_owner(self) -> Owner {
                Owner::Buffers(Box::new(self))
            }
        }
    )*};
}

lists! {
    <A> for Vec<A>: |it, list, worker| {
        list.reserve(it.len());
        it.iter_mut().try_for_each(|part| part.gather(list, worker))
    };
    <A; N> for [A; N]: |it, list, worker| it.iter_mut().try_for_each(|part| part.gather(list, worker));
    <A, B> for (A, B): |it, list, worker| {
        it.0.gather(list, worker)?;
        it.1.gather(list, worker)
    };
    <A, B, C> for (A, B, C): |it, list, worker| {
        it.0.gather(list, worker)?;
        it.1.gather(list, worker)?;
        it.2.gather(list, worker)
    };
}
