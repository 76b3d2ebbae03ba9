//! The shape of a frame: a kind, a few words and a payload.

use std::io;

/// The part of a frame that comes before its payload. Only the protocol gives it a meaning.
#[derive(Clone, Copy, Debug, Default)]
pub struct Header {
    /// What sort of frame this is.
    pub kind: u8,
    /// How many of `words` are in use: at most [`Header::MAX_WORDS`].
    pub count: u8,
    /// The frame's fields.
    pub words: [u64; Self::MAX_WORDS],
}

impl Header {
    /// The most words in a header. With its lead word, a header fills one cache line.
    pub const MAX_WORDS: usize = 7;

    /// The bits of a lead word that are zero, unless a lane has its own use for them.
    pub const SPARE_BITS: u64 = 0xffff_f800;

    /// The words in use.
    #[inline]
    pub fn words(&self) -> &[u64] {
        &self.words[..usize::from(self.count) & Self::MAX_WORDS]
    }

    /// Packs the kind, the word count and the payload's length into the word that leads a frame.
    #[inline]
    pub fn lead(&self, payload: usize) -> u64 {
        debug_assert!(u32::try_from(payload).is_ok());
        u64::from(self.kind) | u64::from(self.count) << 8 | (payload as u64) << 32
    }
}

/// The frame at the front of a lane.
#[derive(Clone, Copy, Debug, Default)]
pub struct Incoming {
    /// A private copy of the header.
    pub header: Header,
    /// The length of the whole payload.
    pub len: usize,
    /// How much of the payload has been read.
    pub done: usize,
}

impl Incoming {
    /// Sets the kind, the word count and the length from a lead word, and `done` to zero. The lane then
    /// checks the length, and fills in at least `header.count` words.
    #[inline]
    pub fn start(&mut self, lead: u64) {
        self.header.kind = lead as u8;
        self.header.count = (lead >> 8) as u8 & Header::MAX_WORDS as u8;
        self.len = (lead >> 32) as usize;
        self.done = 0;
    }

    /// How much of the payload is still to be read.
    #[inline]
    pub fn left(&self) -> usize {
        self.len - self.done
    }
}

/// The error for input that no correct peer sends.
#[cold]
pub fn malformed(what: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}
