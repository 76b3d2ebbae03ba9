//! An active message as its user has it. It is boxed, recycled and filled in place, because moving
//! this much at each step would cost more than all the rest of a short message.

use std::num::NonZeroU64;

use ucp_transport::Span;

use crate::memory::{Held, Recycler};
use crate::protocol::Id;
use crate::{EndpointId, Envelope};

pub struct Parcel {
    pub(crate) envelope: Envelope,
    /// Its place in the order of arrival, should it be given back.
    pub(super) order: NonZeroU64,
    /// The message in the table, unless this has the parts itself.
    pub(super) claim: Option<Id>,
    pub(super) shape: Shape,
    /// The head, which is the header and then each part's length. The parts may follow.
    pub(super) bytes: Vec<u8>,
}

/// The size of a head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub header: usize,
    pub parts: usize,
}

impl Shape {
    pub const MAX: Self = Self { header: 8 << 10, parts: 4096 };

    #[inline]
    pub(super) fn is_allowed(self) -> bool {
        self.header <= Self::MAX.header && self.parts <= Self::MAX.parts
    }

    #[inline]
    pub(super) fn size(self) -> usize {
        self.header + size_of::<usize>() * self.parts
    }
}

impl Parcel {
    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.bytes[..self.shape.header]
    }

    #[inline]
    pub fn lens(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.head()[self.shape.header..].as_chunks().0.iter().map(|len| usize::from_le_bytes(*len))
    }

    #[inline]
    fn head(&self) -> &[u8] {
        &self.bytes[..self.shape.size()]
    }

    /// Only if it has them.
    #[inline]
    pub(super) fn parts(&self) -> &[u8] {
        &self.bytes[self.shape.size()..][..self.envelope.len]
    }

    /// Copies the parts to `data` if it has them and they fit, and returns whether it did.
    #[inline(always)]
    pub(crate) fn unpack(&self, data: &Held) -> bool {
        let can = self.claim.is_none() && self.envelope.len <= data.len();
        if can {
            data.fill(Span::new(self.parts()));
        }
        can
    }

    /// Whether the parts' lengths add up to the message's.
    #[inline]
    pub(super) fn adds_up(&self) -> bool {
        self.lens().try_fold(0, usize::checked_add) == Some(self.envelope.len)
    }
}

#[derive(Default)]
pub(in crate::protocol) struct Parcels {
    #[expect(clippy::vec_box, reason = "it is the boxes that are kept")]
    spare: Vec<Box<Parcel>>,
}

impl Parcels {
    /// One with room for `size` bytes, which the caller must write, as it must the envelope.
    #[inline(always)]
    pub(super) fn blank(
        &mut self,
        shape: Shape,
        size: usize,
        recycler: &mut Recycler,
    ) -> Box<Parcel> {
        let mut parcel = self.spare.pop().unwrap_or_else(|| {
            let envelope = Envelope { tag: 0, len: 0, sender: EndpointId(Id::NONE) };
            Box::new(Parcel {
                envelope,
                order: NonZeroU64::MIN,
                claim: None,
                shape,
                bytes: Vec::new(),
            })
        });
        (parcel.shape, parcel.claim) = (shape, None);
        if parcel.bytes.len() != size.next_power_of_two() {
            parcel.refit(size, recycler);
        }
        parcel
    }

    /// A copy without the parts.
    pub(super) fn head_of(&mut self, parcel: &Parcel, recycler: &mut Recycler) -> Box<Parcel> {
        let mut copy = self.blank(parcel.shape, parcel.shape.size(), recycler);
        copy.bytes[..parcel.shape.size()].copy_from_slice(parcel.head());
        copy.envelope = parcel.envelope;
        copy
    }

    #[inline(always)]
    pub(super) fn recycle(&mut self, parcel: Box<Parcel>) {
        if self.spare.len() < MAX_SPARE {
            self.spare.push(parcel);
        }
    }
}

impl Parcel {
    #[inline(never)]
    fn refit(&mut self, size: usize, recycler: &mut Recycler) {
        let old = std::mem::replace(&mut self.bytes, recycler.take(size));
        if !old.is_empty() {
            recycler.give(old);
        }
    }
}

const MAX_SPARE: usize = 64;
