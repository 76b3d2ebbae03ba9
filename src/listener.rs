//! Taking connections.

use std::fmt;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_core::{FusedStream, Stream};
use parking_lot::Mutex;

use crate::engine::Handle;
use crate::protocol::Id;
use crate::{Endpoint, Mode, Request, Result, Shared, WorkerId, op};

/// A listening address. A handshake that fails does not end it.
///
/// Dropping it rejects the connections that are waiting, and leaves its endpoints working.
///
/// It is also an endless [`Stream`] of what [`accept`](Self::accept) yields:
///
/// ```
/// use futures_lite::StreamExt;
///
/// async fn serve(mut listener: ucp::Listener) {
///     while let Some(accepted) = listener.next().await {
///         match accepted {
///             Ok(peer) => peer.tag_send(1, b"welcome").detach(),
///             Err(error) => eprintln!("{error}"),
///         }
///     }
/// }
/// ```
#[must_use = "dropping a listener stops it"]
pub struct Listener<M: Mode = Shared> {
    worker: Handle<M>,
    id: Id,
    address: SocketAddr,
    /// The accept for which the stream is waiting, and the task that last polled it.
    next: Mutex<Option<(Request<op::Accept, M>, Waker)>>,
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
        self.next_connection()
    }

    /// Waits for the next connection, to look at it before accepting or rejecting it.
    ///
    /// # Cancel safety
    /// As [`accept`](Self::accept).
    pub fn incoming(&self) -> Request<op::Incoming, M> {
        self.next_connection()
    }

    pub(crate) fn new(worker: Handle<M>, id: Id, address: SocketAddr) -> Self {
        Self { worker, id, address, next: Mutex::default() }
    }

    fn next_connection<O: op::Operation<Buffer = ()>>(&self) -> Request<O, M> {
        // The stream may never be polled again, so it must not keep a connection from this request.
        // Whoever else has the lock is seeing to that.
        let next = self.next.try_lock().and_then(|mut next| next.take());
        let task = next.map(|(_accept, task)| task);
        let request =
            Request::start(&self.worker, |engine| engine.protocol.next_connection(self.id));
        if let Some(task) = task {
            task.wake();
        }
        request
    }
}

/// # Cancel safety
/// A connection is accepted only when it is yielded. Until then it is left for the next poll,
/// [`accept`](Listener::accept) or [`incoming`](Listener::incoming).
impl<M: Mode> Stream for Listener<M> {
    type Item = Result<Endpoint<M>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut accept = self.next.get_mut().take().map_or_else(|| self.accept(), |next| next.0);
        let polled = Pin::new(&mut accept).poll(cx);
        if polled.is_pending() {
            *self.next.get_mut() = Some((accept, cx.waker().clone()));
        }
        polled.map(Some)
    }
}

impl<M: Mode> FusedStream for Listener<M> {
    fn is_terminated(&self) -> bool {
        false
    }
}

impl<M: Mode> Unpin for Listener<M> {}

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
