//! Puts, gets, atomics and the keys that they use.
//!
//! On a lane with direct access, a key is resolved at its first use, and transfers are then plain
//! copies; with rails they are hauls. Otherwise they go in frames, which the target serves. Whatever
//! needs a reply takes one of [`SLOTS`] numbered slots until the last of that has come, which bounds
//! what a target must keep.

mod atomic;
mod batch;
mod course;
mod frames;
mod initiator;
mod replies;
mod resolve;
mod routes;
mod target;
mod transfer;

pub(super) use atomic::Atomic;
pub(super) use course::{Course, Run};
pub(super) use initiator::Initiator;
pub(super) use routes::Gate;
pub(super) use target::Target;
pub(crate) use transfer::Direction;
pub(super) use transfer::Transfer;

/// Stands for the epoch of a put that a check follows, so that no flush reports it again.
const CHECKED: u64 = u64::MAX;
const SLOTS: usize = 1024;
/// The most ranges in the lists of gets that a target has not answered.
const LISTED: usize = 4096;
