//! For a transport whose device sends and receives only registered buffers: it packs frames into a
//! stream of *segments*, each of at most one slot, and unpacks them at the other end.

mod inbox;
mod outbox;
mod slots;

pub use inbox::{Inbox, Segment};
pub use outbox::{Outbox, Packing};
pub use slots::{Block, Slot, Slots};
