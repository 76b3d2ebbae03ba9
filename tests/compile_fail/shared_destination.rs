//! P1.3: bytes that others can see, or that are only borrowed, are no destination.
//!
//! The compiler's message for a missing impl lists all that exist. These bounds are tested through
//! a method's instead, so that the expected errors do not change with each new destination.

use ucp::Destination;

struct Offer<T>(T);

impl<T: Destination> Offer<T> {
    fn receive(self) {}
}

fn offer(owned: Vec<u8>, shared: bytes::Bytes, fixed: &'static [u8], borrowed: &mut [u8]) {
    Offer(owned).receive();
    Offer(shared).receive();
    Offer(fixed).receive();
    Offer(borrowed).receive();
}

fn main() {}
