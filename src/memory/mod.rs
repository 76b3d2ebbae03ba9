//! The safe types over raw memory. Apart from the blocks in `request/mod.rs`, all of this crate's
//! `unsafe` is here.

mod buffer;
mod coverage;
mod flight;
mod grants;
mod held;
mod key;
mod keys;
mod layout;
mod leased;
mod origin;
mod payload;
mod range;
mod region;
mod source;

pub use buffer::Buffer;
pub(crate) use flight::post;
pub(crate) use grants::Grants;
pub(crate) use held::{Held, Lodging, Owner};
pub(crate) use key::Refusal;
pub use key::{Access, Key};
pub(crate) use keys::{Entry, Keys};
pub(crate) use layout::{Extent, Layout};
pub(crate) use leased::Leased;
pub(crate) use payload::{Payload, Recycler};
pub(crate) use range::View;
pub use range::WindowRange;
pub(crate) use region::Region;
pub(crate) use source::Hold;
pub use source::{Destination, Source};
