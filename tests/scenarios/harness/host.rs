//! The peer that most tests need: a process that exposes a window, and echoes all that it is sent.

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::thread;
use std::time::Duration;

use ucp::{Access, Endpoint, GenericWorker, Key, Mode, Shared, TagPattern};

use super::case::{ANY_PORT, Case};
use super::child::{self, Child};
use super::pattern;

pub struct Host {
    child: Child,
    pub case: Case,
    pub address: SocketAddr,
    /// Of a window that starts out as the pattern for [`Host::SEED`].
    pub key: Key,
}

impl Host {
    pub const SEED: u64 = 1;
    /// The id of the active messages that it echoes.
    pub const ACTIVE: u64 = 1;

    pub fn start(case: &Case, window_len: usize) -> Self {
        Self::start_at(case, window_len, ANY_PORT.parse().unwrap())
    }

    pub fn start_at(case: &Case, window_len: usize, address: SocketAddr) -> Self {
        let child = Child::spawn(case, serve);
        child.tell(window_len);
        child.tell(address);
        Self { case: case.peer(), address: child.hear(), key: child.hear_key(), child }
    }

    pub fn connect<M: Mode>(&self, worker: &GenericWorker<M>) -> Endpoint<M> {
        let endpoint = worker.connect(self.address).wait().unwrap();
        ping(&endpoint);
        endpoint
    }
}

impl Deref for Host {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.child
    }
}

impl DerefMut for Host {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.child
    }
}

/// One round trip to a [`Host`].
#[track_caller]
pub fn ping<M: Mode>(endpoint: &Endpoint<M>) {
    let seed = fastrand::u64(..);
    endpoint.tag_send(seed, pattern::bytes(16, seed)).wait().unwrap();
    assert_eq!(endpoint.tag_recv(seed).wait().unwrap()[..], pattern::bytes(16, seed));
}

/// Starts a child that calls [`accept_parent`], and connects to it.
pub fn connect_child<M: Mode>(
    case: &Case,
    worker: &GenericWorker<M>,
    role: child::Role,
) -> (Child, Endpoint<M>) {
    let child = Child::spawn(case, role);
    let endpoint = worker.connect(child.hear::<SocketAddr>()).wait().unwrap();
    (child, endpoint)
}

pub fn accept_parent<M: Mode>(worker: &GenericWorker<M>) -> Endpoint<M> {
    let listener = worker.listen(ANY_PORT).unwrap();
    child::tell(listener.local_addr());
    listener.accept().wait().unwrap()
}

fn serve(case: &Case) {
    // It sleeps whenever it can, so that every test depends on wake-ups.
    let worker = case.builder().spin(Duration::ZERO).build().unwrap();
    let window = worker.expose(case.filled(&worker, child::hear(), Host::SEED), Access::ReadWrite);
    let (window, listener) = (window.unwrap(), worker.listen(child::hear::<SocketAddr>()).unwrap());
    child::tell(listener.local_addr());
    child::tell_key(window.key());
    thread::spawn(move || echo_active(&worker));
    loop {
        let endpoint = listener.accept().wait().unwrap();
        let twin = endpoint.clone();
        thread::spawn(move || echo_messages(&endpoint));
        thread::spawn(move || echo_stream(&twin));
    }
}

fn echo_messages(endpoint: &Endpoint<Shared>) {
    loop {
        match endpoint.tag_recv(TagPattern::ANY).wait() {
            Ok(message) => endpoint.tag_send(message.tag(), message.into_buffer()).detach(),
            Err(error) if error.kind() == ucp::ErrorKind::AbortedByPeer => {}
            Err(_) => return,
        }
    }
}

fn echo_active(worker: &GenericWorker<Shared>) {
    loop {
        let message = worker.am_recv(Host::ACTIVE).wait().unwrap();
        let Some(sender) = worker.endpoint(message.sender()) else { continue };
        // A sender that never moves must not hold up the others.
        thread::spawn(move || {
            if let Ok(parts) = message.recv().wait() {
                sender.am_send(Host::ACTIVE, b"echo", parts).detach();
            }
        });
    }
}

fn echo_stream(endpoint: &Endpoint<Shared>) {
    while let Ok((mut bytes, len @ 1..)) = endpoint.stream_recv(vec![0; 64 << 10]).wait() {
        bytes.truncate(len);
        if endpoint.stream_send(bytes).wait().is_err() {
            return;
        }
    }
}
