//! What an active message tells before its payload moves.

use smallvec::SmallVec;

use crate::memory::Held;
use crate::{Error, ErrorKind};

/// The header, and then each part's length.
#[derive(Clone, Default)]
pub(crate) struct Head {
    pub(super) bytes: SmallVec<[u8; 48]>,
    header: usize,
}

impl Head {
    pub const MAX_HEADER: usize = 8 << 10;
    pub const MAX_PARTS: usize = 4096;

    /// The sender's.
    #[inline]
    pub(super) fn of(header: &[u8], data: &Held) -> Result<Self, Error> {
        if Self::size(header.len(), data.count()).is_none() {
            return Err(too_large(header.len(), data.count()));
        }
        let mut bytes = SmallVec::from_slice(header);
        for part in (0..).map_while(|index| data.range_of(index)) {
            bytes.extend_from_slice(&part.len().to_le_bytes());
        }
        Ok(Self { bytes, header: header.len() })
    }

    /// One whose bytes are still to come.
    pub(super) fn expecting(header: usize) -> Self {
        Self { bytes: SmallVec::new(), header }
    }

    /// The number of bytes in a head, if it is within the limits.
    pub(super) fn size(header: usize, parts: usize) -> Option<usize> {
        (header <= Self::MAX_HEADER && parts <= Self::MAX_PARTS).then(|| header + WORD * parts)
    }

    pub fn header(&self) -> &[u8] {
        &self.bytes[..self.header]
    }

    pub fn lens(&self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.bytes[self.header..].as_chunks().0.iter().map(|len| usize::from_le_bytes(*len))
    }

    /// Whether the parts have `len` bytes in all.
    pub(super) fn describes(&self, len: usize) -> bool {
        self.lens().try_fold(0, usize::checked_add) == Some(len)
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
