//! Tagged and active messages. A short one is sent eagerly, in one frame. A long one, or a tagged one
//! when the receiver has no credit to give, is announced, and moves when it is matched or a flush
//! needs it.
//!
//! An active message is one with a head. It is matched by its id, apart from the tagged ones, and is
//! always claimed before it is received.

mod active;
mod claim;
mod early;
mod early_active;
mod fetch;
mod give_back;
mod head;
mod lend;
mod lists;
mod matching;
mod pull;
mod receive;
mod send;
mod serve;

pub use claim::Claimed;
pub use early_active::ActiveLanding;
pub(super) use fetch::{Inbound, Verdict};
pub(crate) use head::Head;
pub use head::ShortHead;
pub(super) use matching::Matching;
pub(super) use pull::Loan;
pub use receive::Landing;
pub(super) use receive::Receive;
pub(super) use send::{Kind, Outbound, Send};
