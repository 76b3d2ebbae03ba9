//! Streams. Bytes go in frames under credit; where the lane allows, a long send is lent instead,
//! and the receiver copies it straight from the sender's buffer.

mod backlog;
mod borrowed;
mod receive;
mod send;

pub use receive::Reading;
pub(super) use receive::{Inbound, Receive};
pub(super) use send::{Outbound, Send};
