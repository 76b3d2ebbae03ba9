//! What an active message tells before its payload moves.

use crate::memory::Held;
use crate::{Error, ErrorKind};

/// The header, and then each part's length.
#[derive(Clone)]
pub(crate) enum Head {
    Short(ShortHead),
    Long { bytes: Box<[u8]>, header: usize },
}

/// One that needs no allocation.
#[derive(Clone, Copy)]
pub struct ShortHead {
    bytes: [u8; Self::MAX],
    size: u8,
    header: u8,
}

impl ShortHead {
    const MAX: usize = 40;
    pub(crate) const EMPTY: Self = Self { bytes: [0; Self::MAX], size: 0, header: 0 };
}

impl Head {
    pub const MAX_HEADER: usize = 8 << 10;
    pub const MAX_PARTS: usize = 4096;

    /// The sender's.
    #[inline]
    pub(super) fn of(header: &[u8], data: &Held) -> Result<Self, Error> {
        let blank = Self::blank(header.len(), data.count());
        let mut head = blank.ok_or_else(|| too_large(header.len(), data.count()))?;
        let (front, lens) = head.bytes_mut().split_at_mut(header.len());
        front.copy_from_slice(header);
        for (index, len) in lens.as_chunks_mut().0.iter_mut().enumerate() {
            *len = data.range_of(index).map_or(0, |part| part.len()).to_le_bytes();
        }
        Ok(head)
    }

    /// One whose bytes are still to be written, if it is within the limits.
    #[inline]
    pub(super) fn blank(header: usize, parts: usize) -> Option<Self> {
        let size = (header <= Self::MAX_HEADER && parts <= Self::MAX_PARTS)
            .then(|| header + WORD * parts)?;
        Some(if size <= ShortHead::MAX {
            Self::Short(ShortHead { size: size as u8, header: header as u8, ..ShortHead::EMPTY })
        } else {
            Self::Long { bytes: vec![0; size].into(), header }
        })
    }

    #[inline]
    pub fn header(&self) -> &[u8] {
        self.split().0
    }

    #[inline]
    pub fn lens(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.split().1.as_chunks().0.iter().map(|len| usize::from_le_bytes(*len))
    }

    /// Whether the parts have `len` bytes in all.
    #[inline]
    pub(super) fn describes(&self, len: usize) -> bool {
        self.lens().try_fold(0, usize::checked_add) == Some(len)
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Short(head) => &head.bytes[..head.size.into()],
            Self::Long { bytes, .. } => bytes,
        }
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Short(head) => &mut head.bytes[..head.size.into()],
            Self::Long { bytes, .. } => bytes,
        }
    }

    #[inline]
    fn split(&self) -> (&[u8], &[u8]) {
        self.bytes().split_at(match self {
            Self::Short(head) => head.header.into(),
            Self::Long { header, .. } => *header,
        })
    }
}

#[cold]
fn too_large(header: usize, parts: usize) -> Error {
    let cause = format!(
        "it has a header of {header} bytes and {parts} parts, where the most is {} and {}",
        Head::MAX_HEADER,
        Head::MAX_PARTS
    );
    Error::new(ErrorKind::TooLarge, cause)
}

const WORD: usize = size_of::<usize>();
