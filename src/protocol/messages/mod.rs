//! Tagged and active messages. A short one is sent eagerly, in one frame. A long one, or a tagged one
//! when the receiver has no credit to give, is announced, and moves when it is matched or a flush
//! needs it.
//!
//! An active message is one with a parcel. It is matched by its id, apart from the tagged ones, and is
//! always claimed before it is received.

mod active;
mod claim;
mod early;
mod fetch;
mod give_back;
mod lend;
mod lists;
mod matching;
mod parcel;
mod pull;
mod receive;
mod send;
mod serve;
mod take_active;

pub(super) use fetch::{Inbound, Verdict};
pub(super) use matching::Matching;
pub use parcel::Parcel;
pub(super) use parcel::Parcels;
pub(crate) use parcel::Shape;
pub(super) use pull::Loan;
pub(super) use receive::Receive;
pub use receive::{Arrival, Landing};
pub(super) use send::{Kind, Outbound, Send};
