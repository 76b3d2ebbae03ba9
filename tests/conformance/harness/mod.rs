//! What the tests have in common. Importing all of it gives a test file its vocabulary.

#[macro_use]
pub mod setup;

mod bytes;
mod interrupt;
mod lab;
mod link;
#[path = "../../simulation/same.rs"]
mod same;

pub use std::time::Duration;

pub use ucp::{Access, ErrorKind, Mode, Outcome, TagPattern};

pub use self::bytes::*;
pub use self::interrupt::*;
pub use self::lab::*;
pub use self::link::*;
pub use self::same::assert_same;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// A timeout that is meant to pass.
pub const SOON: Duration = Duration::from_millis(5);
/// A timeout that is not.
pub const NEVER: Duration = Duration::from_secs(3600);
