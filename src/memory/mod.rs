//! The safe types over raw memory. Apart from two blocks in `request/mod.rs`, all of this crate's
//! `unsafe` is here.

mod buffer;
mod flight;
mod held;
mod key;
mod origin;
mod payload;
mod range;
mod region;

pub use buffer::Buffer;
pub(crate) use flight::{bytes_of, post, room_of};
pub use held::{Destination, Source};
pub(crate) use held::{Held, Hold, Owner};
pub(crate) use key::Refusal;
pub use key::{Access, Key};
pub(crate) use payload::{Payload, Recycler};
pub(crate) use range::View;
pub use range::WindowRange;
pub(crate) use region::{Region, Regions};
