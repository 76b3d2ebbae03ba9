//! The workers.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use crate::claim::Scope;
use crate::engine::{Handle, Owner};
use crate::protocol::{Posted, Verb};
use crate::{
    Access, Buffer, Builder, Context, Destination, Endpoint, EndpointId, Failure, Local, Mode,
    PassedOver, Request, Result, Shared, TagPattern, Window, op,
};

/// A worker for any threads and any executor.
///
/// Its progress thread sleeps when there is nothing to do. A thread or a task that waits for a
/// request drives progress too, so a busy program needs no hand-over.
pub type Worker = GenericWorker<Shared>;

/// A worker for one thread, with no thread, lock or atomic count of its own. It moves only while
/// its owner waits for a request, tests one, or calls [`progress`](GenericWorker::progress).
pub type LocalWorker = GenericWorker<Local>;

/// What [`Worker`] and [`LocalWorker`] have in common: endpoints, and the messages that arrive on
/// them.
///
/// A worker runs for as long as any handle that came from it exists, requests included. Dropping the
/// last one closes the endpoints gracefully. That blocks only while something sent is unconfirmed,
/// and for at most the [linger](Builder::linger) time.
pub struct GenericWorker<M: Mode> {
    pub(crate) handle: Handle<M>,
}

/// Names one run of a worker. A process that restarts has a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub(crate) u128);

impl Worker {
    /// Starts a worker with the default settings. [`Builder`] has the others.
    pub fn new() -> Result<Self> {
        Builder::new().build()
    }
}

impl LocalWorker {
    /// Starts a worker with the default settings. [`Builder`] has the others.
    pub fn new() -> Result<Self> {
        Builder::new().build_local()
    }
}

impl<M: Mode> GenericWorker<M> {
    /// Receives the oldest matching message from any peer, in memory that the library sizes. The
    /// failure of one peer does not end it.
    ///
    /// # Cancel safety
    /// As [`Endpoint::tag_recv`].
    #[inline(always)]
    pub fn tag_recv(&self, tag: impl Into<TagPattern>) -> Request<op::Receive, M> {
        let tag = tag.into();
        Request::post(
            &self.handle,
            (Verb::TagReceive, None),
            (),
            #[inline(always)]
            |engine, _| engine.protocol.tag_recv(None, tag),
        )
    }

    /// Receives the oldest matching message from any peer into `buffer`.
    ///
    /// # Cancel safety
    /// As [`Endpoint::tag_recv_into`].
    #[inline(always)]
    pub fn tag_recv_into<D: Destination>(
        &self,
        tag: impl Into<TagPattern>,
        buffer: D,
    ) -> Request<op::ReceiveInto<D>, M> {
        let tag = tag.into();
        Request::post(
            &self.handle,
            (Verb::TagReceive, None),
            buffer,
            #[inline(always)]
            |engine, data| engine.protocol.tag_recv_into(None, tag, data),
        )
    }

    /// [Flushes](Endpoint::flush) every endpoint, and fails as the first of those flushes does. An endpoint
    /// that has ended with something unconfirmed fails one such flush, if it still has a handle.
    ///
    /// # Cancel safety
    /// As [`Endpoint::flush`].
    pub fn flush(&self) -> Request<op::Done, M> {
        Request::start(&self.handle, |engine| {
            engine.keep_up();
            engine.protocol.flush_all()
        })
    }

    /// A handle to one of this worker's endpoints, such as a message's sender. None once the
    /// endpoint has closed and lost its last handle.
    pub fn endpoint(&self, id: EndpointId) -> Option<Endpoint<M>> {
        let held = self.handle.enter(|engine| engine.protocol.hold(id.0))?;
        held.then(|| Endpoint::with_hold(self.handle.clone(), id.0))
    }

    /// A handle to each open endpoint, those that came by the worker's address among them.
    pub fn endpoints(&self) -> Vec<Endpoint<M>> {
        let ids = self.handle.enter(|engine| engine.protocol.open_peers().collect::<Vec<_>>());
        ids.into_iter().flatten().filter_map(|id| self.endpoint(EndpointId(id))).collect()
    }

    /// As [`Context::alloc`].
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        self.context().alloc(len)
    }

    /// Registers the whole of the buffer's [`Memory`](crate::Memory) with the worker's RDMA devices,
    /// if it has any, for as long as that memory exists. Transfers do so by themselves, but copy
    /// meanwhile, and go on copying if it fails. This fails instead, and names the limit.
    ///
    /// # Cancel safety
    /// The registration goes on.
    pub fn register(&self, buffer: Buffer) -> Request<op::Transfer<Buffer>, M> {
        Request::post(&self.handle, (Verb::Register, None), buffer, |engine, data| {
            engine.now();
            let id = engine.protocol.register(data);
            engine.watch_deadlines();
            Posted::Slot(id)
        })
    }

    /// Lets peers that have the window's [key](Window::key) get from `buffer`, put to it, or both.
    ///
    /// # Errors
    /// The system has no randomness for a key, or the worker was inherited through `fork`.
    pub fn expose(
        &self,
        buffer: impl Into<Buffer>,
        access: Access,
    ) -> Result<Window<M>, Failure<Buffer>> {
        Window::expose(&self.handle, buffer.into(), access)
    }

    /// The names of the transports that this worker may use, best first.
    pub fn transports(&self) -> Vec<&'static str> {
        self.handle.enter(|engine| engine.protocol.routes.order.clone()).unwrap_or_default()
    }

    /// The transports that this worker may not use, and why.
    pub fn unused_transports(&self) -> Vec<PassedOver> {
        self.handle.enter(|engine| engine.protocol.routes.unused.clone()).unwrap_or_default()
    }

    /// The context, with which more workers can be built.
    pub fn context(&self) -> &Context {
        &self.handle.context
    }

    /// The id by which peers know this worker.
    pub fn id(&self) -> WorkerId {
        WorkerId(self.handle.id)
    }

    /// Does a bounded amount of work without blocking, and returns whether anything moved.
    #[inline]
    pub fn progress(&self) -> bool {
        self.handle.progress().unwrap_or(false)
    }

    /// Prepares a worker with no thread for a sleep on its descriptor, and returns false if there is
    /// work to do first, or a request has ended since the last call. After true, the descriptor becomes readable when there is work again.
    ///
    /// ```no_run
    /// # let worker = ucp::LocalWorker::new()?;
    /// # fn wait_until_readable(_: impl std::os::fd::AsFd) {}
    /// # fn check_requests() {}
    /// loop {
    ///     while worker.progress() {}
    ///     check_requests();
    ///     if worker.arm() {
    ///         wait_until_readable(&worker);
    ///     }
    /// }
    /// # Ok::<(), ucp::Error>(())
    /// ```
    ///
    /// From the first call on, tasks that await requests rely on such a loop, and sleep.
    #[must_use = "after false, sleeping misses work"]
    pub fn arm(&self) -> bool {
        self.handle.arm().unwrap_or(false)
    }

    #[inline]
    pub(crate) fn scope(&self) -> Scope<'_, M> {
        (&self.handle, None)
    }

    pub(crate) fn from_owner(owner: Owner<M>) -> Self {
        Self { handle: owner.into() }
    }
}

impl<M: Mode> Clone for GenericWorker<M> {
    fn clone(&self) -> Self {
        Self { handle: self.handle.clone() }
    }
}

/// The descriptor for [`arm`](GenericWorker::arm).
impl<M: Mode> AsFd for GenericWorker<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

impl<M: Mode> AsRawFd for GenericWorker<M> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl<M: Mode> fmt::Debug for GenericWorker<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("id", &format_args!("{}", self.id())).finish_non_exhaustive()
    }
}

impl fmt::Display for WorkerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}
