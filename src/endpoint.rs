//! A connection to one peer, and its operations.

use std::fmt;
use std::net::SocketAddr;

use crate::claim::Scope;
use crate::engine::{Engine, Handle};
use crate::memory::Held;
use crate::op::{self, Operation};
use crate::protocol::{Direction, Id, Info, Posted, Protocol, Verb};
use crate::{Destination, Error, Key, Mode, Request, Result, Shared, Source, TagPattern, WorkerId};

/// A connection to one peer.
///
/// It stays open while a clone or one of its requests exists, and then closes gracefully. If the
/// peer fails, so do all its requests; what had arrived whole can still be received.
pub struct Endpoint<M: Mode = Shared> {
    pub(crate) worker: Handle<M>,
    pub(crate) peer: Id,
}

/// Names an endpoint without keeping it open. No other endpoint of its worker ever has the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointId(pub(crate) Id);

/// A transport that an endpoint does not use, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassedOver {
    /// The transport's name.
    pub transport: &'static str,
    /// Why it was not chosen.
    pub reason: String,
}

/// Tagged messages.
impl<M: Mode> Endpoint<M> {
    /// Sends a message, which arrives whole or not at all. Messages on one endpoint are matched in
    /// the order in which they were posted.
    ///
    /// It ends when `source` is free and the message will go out with no further call; only a
    /// [`flush`](Self::flush) tells that it arrived. A message longer than
    /// [`max_eager`](Self::max_eager), or any when the peer's budget is full, stays in `source` until
    /// a receive matches it or a flush needs it.
    ///
    /// # Cancel safety
    /// Aborting and dropping do the same. An unmatched message is withdrawn, and a matched one fails
    /// its receive. If it was too late the send succeeds, or its outcome is
    /// [`Unknown`](crate::Outcome::Unknown) when only the peer can tell.
    #[inline(always)]
    pub fn tag_send<S: Source>(&self, tag: u64, source: S) -> Request<op::Transfer<S>, M> {
        self.post(
            Verb::TagSend,
            source,
            #[inline(always)]
            |engine, data| engine.protocol.tag_send(self.peer, tag, data),
        )
    }

    /// As [`tag_send`](Self::tag_send), but it ends only once a receive has matched the message. A flush
    /// or a close waits for that.
    ///
    /// # Cancel safety
    /// As [`tag_send`](Self::tag_send).
    pub fn tag_send_sync<S: Source>(&self, tag: u64, source: S) -> Request<op::Transfer<S>, M> {
        self.post(Verb::TagSend, source, |engine, data| {
            Posted::Slot(engine.protocol.tag_send_sync(self.peer, tag, data))
        })
    }

    /// Sends a copy of `bytes` at once and returns true, or sends nothing and returns false. More
    /// than [`max_eager`](Self::max_eager) bytes is an error. What a full socket does not take of
    /// the copy leaves with the worker's next progress.
    pub fn try_tag_send(&self, tag: u64, bytes: &[u8]) -> Result<bool> {
        self.try_now(|protocol, peer| protocol.try_tag_send(peer, tag, bytes))
    }

    /// Receives the oldest matching message from this peer, in memory that the library sizes. One
    /// over [`max_message`](crate::Builder::max_message) is refused, which fails its send too.
    ///
    /// # Cancel safety
    /// No message is lost: one is consumed only when the result is handed over. Otherwise it is
    /// matched again, and a transfer that is under way goes on.
    #[inline(always)]
    pub fn tag_recv(&self, tag: impl Into<TagPattern>) -> Request<op::Receive, M> {
        let tag = tag.into();
        self.post(
            Verb::TagReceive,
            (),
            #[inline(always)]
            |engine, _| engine.protocol.tag_recv(Some(self.peer), tag),
        )
    }

    /// Receives the oldest matching message from this peer into `buffer`. A longer message is
    /// consumed, and fails the receive as [`Truncated`](crate::ErrorKind::Truncated).
    ///
    /// # Cancel safety
    /// No message is lost: one is consumed only when the result is handed over, and is otherwise
    /// matched again. After a drop a transfer that is under way goes on; after an abort it starts
    /// again.
    #[inline(always)]
    pub fn tag_recv_into<D: Destination>(
        &self,
        tag: impl Into<TagPattern>,
        buffer: D,
    ) -> Request<op::ReceiveInto<D>, M> {
        let tag = tag.into();
        self.post(
            Verb::TagReceive,
            buffer,
            #[inline(always)]
            |engine, data| engine.protocol.tag_recv_into(Some(self.peer), tag, data),
        )
    }
}

/// The stream: ordered bytes in each direction, with no boundaries.
impl<M: Mode> Endpoint<M> {
    /// Appends `source` to the stream. It waits while the peer has 8 MiB unread.
    ///
    /// # Cancel safety
    /// A send that has not begun sends nothing. Once it has, dropping it lets it finish. An abort
    /// cuts it short: its outcome gives the bytes sent, the sends behind it fail, and the peer
    /// reads an error after those bytes.
    #[inline(always)]
    pub fn stream_send<S: Source>(&self, source: S) -> Request<op::Transfer<S>, M> {
        self.post(
            Verb::StreamSend,
            source,
            #[inline(always)]
            |engine, data| engine.protocol.stream_send(self.peer, data),
        )
    }

    /// Appends a copy of all of `bytes` at once and returns true, or sends nothing and returns
    /// false. More than [`max_eager`](Self::max_eager) bytes is an error.
    pub fn try_stream_send(&self, bytes: &[u8]) -> Result<bool> {
        self.try_now(|protocol, peer| protocol.try_stream_send(peer, bytes))
    }

    /// Ends this direction of the stream after the sends before it. The other stays open.
    ///
    /// # Cancel safety
    /// If the end has not been sent yet, the stream stays open.
    pub fn stream_shutdown(&self) -> Request<op::Done, M> {
        self.start(Protocol::stream_shutdown)
    }

    /// Receives what is there, waiting for at least a byte, and yields the buffer and the count.
    /// The count is 0 at the end of the stream; a peer that failed is an error instead.
    ///
    /// Receives are filled one at a time: each waits until the result of the one before it has been
    /// handed over.
    ///
    /// # Cancel safety
    /// No byte is lost. Dropping it puts its bytes back at the front of the stream.
    #[inline(always)]
    pub fn stream_recv<D: Destination>(&self, buffer: D) -> Request<op::Read<D>, M> {
        self.read(buffer, false)
    }

    /// As [`stream_recv`](Self::stream_recv), but waits until the buffer is full.
    ///
    /// # Cancel safety
    /// Dropping it puts its bytes back at the front of the stream. If it is aborted, or the stream
    /// ends, [`Outcome::Partial`](crate::Outcome::Partial) counts the bytes that the buffer has.
    #[inline(always)]
    pub fn stream_recv_exact<D: Destination>(&self, buffer: D) -> Request<op::Read<D>, M> {
        self.read(buffer, true)
    }

    #[inline(always)]
    fn read<D: Destination>(&self, buffer: D, all: bool) -> Request<op::Read<D>, M> {
        self.post(
            Verb::StreamReceive,
            buffer,
            #[inline(always)]
            |engine, data| engine.protocol.stream_recv(self.peer, data, all),
        )
    }
}

/// Remote memory access. Puts and gets have no order, among themselves or with messages, unless a
/// flush or a fence comes between.
impl<M: Mode> Endpoint<M> {
    /// Writes `source` to the peer's window at `offset`. It ends when `source` is free. A
    /// [`flush`](Self::flush) tells that the bytes have landed, or that the key was stale.
    ///
    /// # Cancel safety
    /// Aborting and dropping do the same: `source` is not read again, but bytes that were sent may
    /// still land, until a flush or the target's revoke.
    #[inline(always)]
    pub fn put<S: Source>(
        &self,
        key: &Key,
        offset: usize,
        source: S,
    ) -> Request<op::Transfer<S>, M> {
        self.transfer(Direction::Put, key, offset, source)
    }

    /// Puts a copy of `bytes` at once and returns true, or puts nothing and returns false. More than
    /// [`max_eager`](Self::max_eager) bytes is an error.
    pub fn try_put(&self, key: &Key, offset: usize, bytes: &[u8]) -> Result<bool> {
        self.try_now(|protocol, peer| protocol.try_put(peer, key, offset, bytes))
    }

    /// Fills `buffer` from the peer's window at `offset`. A `Vec<u8>` takes as many bytes as its length,
    /// whatever its capacity.
    ///
    /// # Cancel safety
    /// Aborting and dropping do the same: `buffer` is not written again, and holds unspecified bytes.
    #[inline(always)]
    pub fn get<D: Destination>(
        &self,
        key: &Key,
        offset: usize,
        buffer: D,
    ) -> Request<op::Transfer<D>, M> {
        self.transfer(Direction::Get, key, offset, buffer)
    }

    #[inline(always)]
    fn transfer<B: Source>(
        &self,
        direction: Direction,
        key: &Key,
        offset: usize,
        buffer: B,
    ) -> Request<op::Transfer<B>, M> {
        self.post(
            direction.verb(),
            buffer,
            #[inline(always)]
            |engine, data| engine.protocol.transfer(direction, self.peer, key, offset, data),
        )
    }
}

/// Completion and closing.
impl<M: Mode> Endpoint<M> {
    /// Ends when every earlier send, put, get and atomic has reached the peer's worker or memory. It fails
    /// with the error of one that did not, unless that was aborted or had been reported already.
    ///
    /// Large messages are brought into the peer's budget for it. One that does not fit makes the
    /// flush wait until it is received.
    ///
    /// # Cancel safety
    /// The earlier operations go on, and the next flush reports what this one would have.
    pub fn flush(&self) -> Request<op::Done, M> {
        Request::start(&self.worker, |engine| {
            engine.keep_up();
            engine.protocol.flush(self.peer)
        })
    }

    /// Holds back every later send, put, get and atomic until the earlier puts, gets and atomics have had
    /// their whole effect, or have failed. It does not wait for messages, and reports nothing.
    pub fn fence(&self) {
        self.with_protocol(Protocol::fence);
    }

    /// Back-pressure: ends when the endpoint is connected and its sends, puts and gets that have not
    /// ended hold less than 8 MiB. It paces a sender that detaches them:
    ///
    /// ```
    /// # async fn send(peer: ucp::Endpoint, messages: Vec<Vec<u8>>) -> ucp::Result<()> {
    /// for message in messages {
    ///     peer.ready().await?;
    ///     peer.tag_send(7, message).detach();
    /// }
    /// peer.flush().await
    /// # }
    /// ```
    ///
    /// # Cancel safety
    /// It has no effect.
    pub fn ready(&self) -> Request<op::Done, M> {
        self.start(Protocol::ready)
    }

    /// Closes the endpoint for all its clones: new sends fail, earlier ones are flushed, and the peer
    /// acknowledges. Both sides may close at once.
    ///
    /// # Cancel safety
    /// Dropping it lets the close go on. An abort or a timeout closes by force.
    pub fn close(&self) -> Request<op::Done, M> {
        self.start(Protocol::close)
    }

    /// Closes the endpoint now. Its requests fail, and the peer sees it as lost.
    pub fn force_close(&self) {
        self.with_protocol(Protocol::force_close);
    }

    /// Yields the reason when the endpoint ends, or at once if it has: the kind is
    /// [`Closed`](crate::ErrorKind::Closed) after a graceful close. It does not keep the endpoint open.
    ///
    /// # Cancel safety
    /// It has no effect.
    pub fn closed(&self) -> Request<op::Closed, M> {
        self.start(Protocol::closed)
    }
}

/// What is known of the connection. The options are None until the handshake has got that far.
impl<M: Mode> Endpoint<M> {
    /// The id that this endpoint's messages carry.
    pub fn id(&self) -> EndpointId {
        EndpointId(self.peer)
    }

    /// This side's address.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.info(|info| info.local)
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.info(|info| info.remote)
    }

    /// The peer's worker.
    pub fn peer_id(&self) -> Option<WorkerId> {
        self.info(|info| info.worker.map(WorkerId))
    }

    /// The name of the transport that was chosen.
    pub fn transport(&self) -> Option<&'static str> {
        self.info(|info| info.transport)
    }

    /// Why each of the other transports was not.
    pub fn passed_over(&self) -> Vec<PassedOver> {
        self.info(|info| info.passed_over.clone())
    }

    /// The RDMA ports of this side over which transfers are striped. Messages take the first.
    pub fn rails(&self) -> Vec<String> {
        self.info(|info| info.rails.clone())
    }

    /// The longest message that goes without waiting for a matching receive.
    pub fn max_eager(&self) -> Option<usize> {
        self.info(|info| info.eager)
    }

    /// Whether the endpoint has ended.
    pub fn is_closed(&self) -> bool {
        self.with_protocol(|protocol, peer| protocol.is_closed(peer)).unwrap_or(true)
    }

    /// Takes over a hold that the caller has counted.
    pub(crate) fn with_hold(worker: Handle<M>, peer: Id) -> Self {
        Self { worker, peer }
    }

    #[inline]
    pub(crate) fn with_protocol<R>(&self, work: impl FnOnce(&mut Protocol, Id) -> R) -> Option<R> {
        self.worker.enter(|engine| work(&mut engine.protocol, self.peer))
    }

    #[inline]
    pub(crate) fn scope(&self) -> Scope<'_, M> {
        (&self.worker, Some(self.peer))
    }

    #[inline(always)]
    pub(crate) fn post<O: Operation>(
        &self,
        verb: Verb,
        buffer: O::Buffer,
        post: impl FnOnce(&mut Engine, Held) -> Posted<O::Brief>,
    ) -> Request<O, M> {
        Request::post(&self.worker, (verb, Some(self.peer)), buffer, post)
    }

    #[inline]
    fn start<O: Operation<Buffer = ()>>(
        &self,
        start: impl FnOnce(&mut Protocol, Id) -> Id,
    ) -> Request<O, M> {
        Request::start(&self.worker, |engine| start(&mut engine.protocol, self.peer))
    }

    #[inline]
    fn try_now(&self, attempt: impl FnOnce(&mut Protocol, Id) -> Result<bool>) -> Result<bool> {
        let result = self.worker.enter(|engine| {
            engine.keep_up();
            engine.count_post();
            attempt(&mut engine.protocol, self.peer)
        });
        result.unwrap_or_else(|| Err(Error::forked()))
    }

    fn info<T: Default>(&self, pick: impl FnOnce(&Info) -> T) -> T {
        self.with_protocol(|protocol, peer| pick(protocol.info(peer))).unwrap_or_default()
    }
}

impl<M: Mode> Clone for Endpoint<M> {
    fn clone(&self) -> Self {
        self.with_protocol(Protocol::hold);
        Self::with_hold(self.worker.clone(), self.peer)
    }
}

impl<M: Mode> Drop for Endpoint<M> {
    fn drop(&mut self) {
        self.with_protocol(Protocol::release);
    }
}

impl<M: Mode> fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("peer", &self.peer_addr())
            .field("transport", &self.transport())
            .finish_non_exhaustive()
    }
}

impl PassedOver {
    pub(crate) fn new(transport: &'static str, reason: impl Into<String>) -> Self {
        Self { transport, reason: reason.into() }
    }
}

impl fmt::Display for PassedOver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.transport, self.reason)
    }
}
