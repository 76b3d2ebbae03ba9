//! What each fuzz target does with an input. One that finds a fault panics, aborts or hangs.

mod frames;
mod handshake;
mod keys;
#[path = "../../tests/bad_input/requests.rs"]
mod requests;
mod rings;
mod script;

use ucp_simulation::Peers;

pub use self::frames::frames;
pub use self::handshake::handshake;
pub use self::keys::keys;
pub use self::rings::rings;

/// Calls and network events in any order, checked against the simulation's books.
pub fn machine(input: &[u8]) {
    ucp_simulation::follow(input, Peers::Honest);
}

/// The same, while accepted peers change, repeat, lose and make up frames.
pub fn peer(input: &[u8]) {
    ucp_simulation::follow(input, Peers::Lying);
}
