//! What is made to go wrong.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    None,
    DecoderAborts,
    PrefillRevokes,
    /// It starts its pull after the lease has expired.
    DecoderIsLate,
    /// It stops in the middle of its pull, and is killed.
    DecoderHangs,
}

impl Mishap {
    pub const ALL: [Self; 5] = [
        Self::None,
        Self::DecoderAborts,
        Self::PrefillRevokes,
        Self::DecoderIsLate,
        Self::DecoderHangs,
    ];
}

/// A time that often falls between a pull's first byte and its last, on any transport.
pub fn moment() -> Duration {
    Duration::from_micros(100 << fastrand::u32(..6))
}
