//! P1.3, P1.4: a request could be forgotten and outlive a borrow, so it takes none.

use ucp::{Endpoint, Source};

/// Keeps the library's own source out of the expected error.
fn send(peer: &Endpoint, source: impl Source) {
    peer.tag_send(1, source).detach();
}

fn send_a_local_array(peer: &Endpoint) {
    let bytes = [0; 8];
    send(peer, bytes.as_slice());
}

fn main() {}
