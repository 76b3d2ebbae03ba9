//! Handing a request's bytes to a device.
#![allow(unsafe_code)]

use ucp_transport::{Piece, Rail};

/// Posts a piece of a haul, and returns whether there was room. Only a haul may call it.
///
/// Unless the rail copies them at once, the bytes are a request's or a message's. The request is busy
/// while the haul exists, and so is neither vacated nor unpinned: both assert that. A message gives
/// its buffer to the haul if it ends first, and a haul ends only when no piece is in flight.
#[inline]
pub(crate) fn post(rail: &mut dyn Rail, piece: Piece<'_>) -> bool {
    // SAFETY: as above. `local` comes from registrations that have checked the range.
    unsafe { rail.post(piece) }
}
