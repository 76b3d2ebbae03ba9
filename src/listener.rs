//! Taking connections.

use std::fmt;
use std::net::SocketAddr;

use crate::engine::Handle;
use crate::protocol::Id;
use crate::{Endpoint, Mode, Request, Shared, WorkerId, op};

/// A listening address. A handshake that fails does not end it.
///
/// Dropping it rejects the connections that are waiting, and leaves its endpoints working.
pub struct Listener<M: Mode = Shared> {
    worker: Handle<M>,
    id: Id,
    address: SocketAddr,
}

impl<M: Mode> Listener<M> {
    /// The address, with the port that was picked if 0 was asked for.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Accepts the next connection. If descriptors run out it fails, and the listener goes on.
    ///
    /// # Cancel safety
    /// The connection is accepted only when the result is handed over. Until then, dropping the
    /// request leaves it for the next one.
    pub fn accept(&self) -> Request<op::Accept, M> {
        Request::start(&self.worker, |engine| engine.protocol.next_connection(self.id))
    }

    /// Waits for the next connection, to look at it before accepting or rejecting it.
    ///
    /// # Cancel safety
    /// As [`accept`](Self::accept).
    pub fn incoming(&self) -> Request<op::Incoming, M> {
        Request::start(&self.worker, |engine| engine.protocol.next_connection(self.id))
    }

    pub(crate) fn new(worker: Handle<M>, id: Id, address: SocketAddr) -> Self {
        Self { worker, id, address }
    }
}

impl<M: Mode> Drop for Listener<M> {
    fn drop(&mut self) {
        self.worker.enter(|engine| engine.protocol.stop_listening(self.id));
    }
}

impl<M: Mode> fmt::Debug for Listener<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("address", &self.address).finish_non_exhaustive()
    }
}

/// A peer that is waiting to be accepted. Nothing that it sends is matched before then. Dropping
/// this rejects it.
#[must_use = "dropping it rejects the connection"]
pub struct ConnectionRequest<M: Mode = Shared>(Endpoint<M>);

impl<M: Mode> ConnectionRequest<M> {
    /// The peer's address.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.peer_addr()
    }

    /// The peer's worker.
    pub fn peer_id(&self) -> Option<WorkerId> {
        self.0.peer_id()
    }

    /// The transport that the endpoint would use.
    pub fn transport(&self) -> Option<&'static str> {
        self.0.transport()
    }

    /// Opens the endpoint. If the peer has left meanwhile, the endpoint's operations say so.
    pub fn accept(self) -> Endpoint<M> {
        self.0.with_protocol(|protocol, peer| protocol.accept(peer));
        self.0
    }

    /// Turns the peer away. Its error quotes up to 1 KiB of `reason`.
    pub fn reject(self, reason: &str) {
        self.0.with_protocol(|protocol, peer| protocol.reject(peer, reason));
    }

    pub(crate) fn new(endpoint: Endpoint<M>) -> Self {
        Self(endpoint)
    }
}

impl<M: Mode> fmt::Debug for ConnectionRequest<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConnectionRequest").field(&self.0).finish()
    }
}
