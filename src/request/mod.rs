//! The handle of one operation.

mod queue;

use std::fmt;
use std::mem::{self, ManuallyDrop};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

pub use self::queue::{CompletionQueue, Contents, Mixed, Queued};
use crate::engine::{Core, Engine, Handle};
use crate::memory::{Held, Hold};
use crate::op::sealed::{Restorer, Taker};
use crate::op::{self, Operation, Yields};
use crate::protocol::{Ending, Id, Posted, Protocol, Verb};
use crate::{Endpoint, Error, ErrorKind, Mode, Shared};

/// An operation that has started, and holds its buffer until it ends.
///
/// Await it, [`wait`](Self::wait) for it or [`test`](Self::test) it. It starts when it is created,
/// so the order of creation is the order of messages. It ends exactly once.
///
/// # Cancel safety
/// Dropping a request is always safe, on any thread. Each operation says what that does; most are
/// aborted. To let one finish instead, [`detach`](Self::detach) it.
#[must_use = "dropping a request cancels it; await it, wait for it or detach it"]
pub struct Request<O: Yields, M: Mode = Shared> {
    // No function that is not inlined gets the address of a request, and its fields have no drop of
    // their own. One that ends at once then lives in registers.
    /// None if it needs nothing more of its worker.
    link: ManuallyDrop<Option<Link<O, M>>>,
    /// Its result, if it ended when it was posted. Otherwise it has a slot.
    brief: Option<O::Brief>,
    /// None once the result has been taken. While there is a slot the worker may be using the
    /// bytes, so this is neither touched nor dropped.
    buffer: ManuallyDrop<Option<O::Buffer>>,
}

struct Link<O: Yields, M: Mode> {
    worker: Handle<M>,
    /// Its slot. It is not looked at if the request has none, or in a forked child.
    id: Id,
    polls: usize,
    /// `Request::leave`, for which `Drop` cannot have the bounds.
    leave: Leave<O, M>,
}

type Leave<O, M> = fn(Link<O, M>, Option<<O as Yields>::Brief>, <O as Yields>::Buffer, How);
type How = fn(&mut Protocol, Id);

/// What a look at a slot found.
enum Found<T> {
    Pending,
    /// The commonest success, whose slot has been vacated.
    Brief(T),
    Other,
}

impl<O: Yields, M: Mode> Request<O, M> {
    #[inline(always)]
    fn part(&mut self, how: How) {
        #[inline(never)]
        fn part<O: Yields, M: Mode>(
            link: Option<Link<O, M>>,
            brief: Option<O::Brief>,
            buffer: O::Buffer,
            how: How,
        ) {
            if let Some(link) = link {
                (link.leave)(link, brief, buffer, how);
            }
        }
        if let Some(buffer) = self.buffer.take() {
            part(self.link.take(), self.brief, buffer, how);
        }
    }
}

impl<O: Yields, M: Mode> Drop for Request<O, M> {
    #[inline(always)]
    fn drop(&mut self) {
        self.part(Protocol::discard);
    }
}

impl<O: Operation, M: Mode> Request<O, M> {
    /// Posts an operation. If its buffer cannot be used, it fails in the name of `verb` and `peer`.
    #[inline(always)]
    #[expect(unsafe_code)]
    pub(crate) fn post(
        worker: &Handle<M>,
        (verb, peer): (Verb, Option<Id>),
        mut buffer: O::Buffer,
        post: impl FnOnce(&mut Engine, Held) -> Posted<O::Brief>,
    ) -> Self {
        let Some(mut engine) = worker.lock() else {
            return Self::new(worker, Posted::Slot(Id::NONE), buffer);
        };
        if verb.is_access() {
            engine.keep_up();
        }
        // The protocol keeps the address only in a slot that it returns, and only until that is vacated.
        // Until then the anchor is in the slot, and the buffer lies untouched in this request, or is
        // leaked with it, or has been moved to the slot by `leave`. A panic under the lock does not unwind.
        if !O::Buffer::ANCHORED {
            // SAFETY: as above.
            let posted = post(&mut engine, unsafe { buffer.held() });
            engine.unlock();
            return Self::new(worker, posted, buffer);
        }
        // Under the lock and after any turn, so that a pin is in its slot before this worker can hear of
        // a revoke.
        // SAFETY: as above.
        let mut anchored = unsafe { buffer.anchor(&worker.mailbox) };
        let posted = match &mut anchored {
            Ok((held, anchor)) => {
                // A revoke must be able to find a receive whose result has not been taken.
                let posted = match post(&mut engine, held.alias()) {
                    Posted::Ended(brief) => {
                        O::restore(Restorer(&mut engine.protocol, held.take()), brief)
                    }
                    slot => slot,
                };
                if let Posted::Slot(id) = posted {
                    engine.protocol.entrust(id, mem::take(anchor));
                }
                posted
            }
            Err(error) => {
                Posted::Slot(engine.protocol.refuse(verb, peer, Held::NOTHING, error.clone()))
            }
        };
        engine.unlock();
        Self::new(worker, posted, buffer)
    }

    #[inline(always)]
    fn new(worker: &Handle<M>, posted: Posted<O::Brief>, buffer: O::Buffer) -> Self {
        let link = |id| Link { worker: worker.clone(), id, polls: 0, leave: Self::leave };
        let (link, brief) = match posted {
            Posted::Slot(id) => (Some(link(id)), None),
            Posted::Ended(brief) => (O::RECEIVES.then(|| link(Id::NONE)), Some(brief)),
        };
        Self { link: ManuallyDrop::new(link), brief, buffer: ManuallyDrop::new(Some(buffer)) }
    }

    /// Parts with a request whose result will not be taken. The buffer goes to its slot.
    #[inline(never)]
    #[expect(unsafe_code)]
    fn leave(link: Link<O, M>, brief: Option<O::Brief>, mut buffer: O::Buffer, how: How) {
        // SAFETY: the buffer is in the slot, as its owner, before the address is used.
        let ended = brief.map(|brief| (unsafe { buffer.held() }, brief));
        let owner = buffer.into_owner();
        link.worker.enter(|engine| {
            let restored =
                ended.map(|(held, brief)| O::restore(Restorer(&mut engine.protocol, held), brief));
            let id = if let Some(Posted::Slot(id)) = restored { id } else { link.id };
            engine.protocol.entrust(id, owner);
            engine.stop_driving(id);
            how(&mut engine.protocol, id);
        });
    }

    /// Blocks until the request ends, driving progress meanwhile.
    #[inline(always)]
    pub fn wait(mut self) -> O::Output<M> {
        // A local peer often answers before the full wait would have got going.
        for _ in 0..QUICK_TESTS {
            if let Some(output) = self.test() {
                return output;
            }
        }
        if let Some(link) = &*self.link {
            link.worker.wait(link.id);
        }
        self.take_ended()
    }

    /// The result if the request has ended, after one turn of progress if it had not. It never
    /// blocks. The result is returned once, and after that there is None.
    #[inline(always)]
    pub fn test(&mut self) -> Option<O::Output<M>> {
        if self.brief.is_some() { self.take_at_once() } else { self.take_from_slot(true) }
    }

    /// Whether the request has ended. It drives no progress.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.with_slot(|engine, id| engine.protocol.has_ended(id)).unwrap_or(true)
    }

    /// Asks the request to stop. It then ends whatever the peer is doing: with
    /// [`ErrorKind::Aborted`] and its buffer, or as usual if it was too late. That is at once, or on
    /// RDMA as soon as the device has let go of the buffer.
    pub fn abort(&self) {
        self.with_slot(|engine, id| engine.protocol.abort(id));
    }

    /// Aborts a receive, a claim or a probe that has found no message, or the send of a message that no
    /// receive or claim has found. It leaves any other request alone, and the result tells which it was.
    ///
    /// Unlike [`abort`](Self::abort) it never fails a receive of the peer's, and never leaves the outcome
    /// unknown. For that it may have to wait for the peer's worker.
    pub fn abort_if_unmatched(&self) {
        self.with_slot(|engine, id| engine.protocol.abort_if_unmatched(id));
    }

    /// A way to abort the request from elsewhere while it is being awaited.
    pub fn abort_handle(&self) -> AbortHandle<M> {
        AbortHandle(self.slot().map(|link| (link.worker.clone(), link.id)))
    }

    /// Aborts the request with [`ErrorKind::TimedOut`] if it has not ended `after` this long.
    pub fn timeout(self, after: Duration) -> Self {
        self.with_deadline(|now| now.checked_add(after))
    }

    /// Aborts the request with [`ErrorKind::TimedOut`] if it has not ended by then. A later
    /// deadline or timeout replaces this one.
    pub fn deadline(self, at: Instant) -> Self {
        self.with_deadline(|_| Some(at))
    }

    /// Lets the request finish unobserved, and then drops its buffer. If a send, a put or a get
    /// fails, the endpoint's next flush or close reports that.
    pub fn detach(mut self) {
        self.part(Protocol::detach);
    }

    fn with_deadline(self, deadline: impl FnOnce(Instant) -> Option<Instant>) -> Self {
        self.with_slot(|engine, id| {
            let deadline = deadline(engine.now());
            engine.protocol.set_deadline(id, deadline);
            engine.watch_deadlines();
        });
        self
    }

    #[inline(always)]
    fn take_at_once(&mut self) -> Option<O::Output<M>> {
        let brief = self.brief.take()?;
        let worker = if O::RECEIVES { self.link.take().map(|link| link.worker) } else { None };
        if let Some(worker) = &worker {
            O::hand_over::<M>(worker, brief);
        }
        self.buffer.take().map(|buffer| O::succeed::<M>(buffer, brief, worker))
    }

    /// Takes the result if the request has ended, after one turn if it may `drive`.
    #[inline(always)]
    fn take_from_slot(&mut self, drive: bool) -> Option<O::Output<M>> {
        let link = self.link.as_ref()?;
        match Self::look(&link.worker, link.id, drive) {
            Found::Pending => None,
            Found::Brief(brief) => {
                let worker = self.link.take().map(|link| link.worker);
                self.buffer.take().map(|buffer| O::succeed::<M>(buffer, brief, worker))
            }
            Found::Other => Some(Self::conclude(self.link.take(), self.buffer.take())),
        }
    }

    #[inline(always)]
    fn take_ended(&mut self) -> O::Output<M> {
        self.take_from_slot(false).unwrap_or_else(|| Self::conclude(None, None))
    }

    #[inline(never)]
    fn look(worker: &Core<M>, id: Id, drive: bool) -> Found<O::Brief> {
        let Some(mut engine) = worker.lock() else { return Found::Other };
        let mut brief = None;
        if drive {
            brief = O::hurry(Taker(&mut engine.protocol, id));
        }
        if brief.is_some() {
            engine.count_user_turn();
        } else {
            if !(if drive { engine.check(id, M::LOCAL) } else { engine.protocol.has_ended(id) }) {
                engine.make_way();
                return Found::Pending;
            }
            brief = O::take(Taker(&mut engine.protocol, id));
        }
        engine.stop_driving(id);
        engine.unlock();
        brief.map_or(Found::Other, Found::Brief)
    }

    /// Takes any result of a request that has ended, or says why there is none.
    #[inline(never)]
    fn conclude(link: Option<Link<O, M>>, buffer: Option<O::Buffer>) -> O::Output<M> {
        let ending = match &link {
            Some(link) => {
                link.worker.enter(|engine| engine.protocol.take(link.id)).ok_or_else(Error::forked)
            }
            None => Err(Error::new(ErrorKind::InvalidInput, "the result has been taken already")),
        };
        let (ending, worker) =
            (ending.unwrap_or_else(Ending::failed), link.map(|link| link.worker));
        O::conclude::<M>(buffer, ending, worker.as_ref())
    }

    #[inline]
    fn slot(&self) -> Option<&Link<O, M>> {
        self.link.as_ref().filter(|_| self.brief.is_none())
    }

    #[inline]
    fn with_slot<R>(&self, work: impl FnOnce(&mut Engine, Id) -> R) -> Option<R> {
        let link = self.slot()?;
        link.worker.enter(|engine| work(engine, link.id))
    }
}

impl<O: Operation<Buffer = ()>, M: Mode> Request<O, M> {
    /// Posts an operation that has no buffer.
    #[inline(always)]
    pub(crate) fn start(worker: &Handle<M>, start: impl FnOnce(&mut Engine) -> Id) -> Self {
        Self::new(worker, Posted::Slot(worker.enter(start).unwrap_or(Id::NONE)), ())
    }
}

impl<M: Mode> Request<op::Connect, M> {
    /// The endpoint, on which operations can be posted while it is still connecting. They go out in
    /// order once the peer accepts, and fail if the connect does. None once the result is taken.
    pub fn endpoint(&self) -> Option<Endpoint<M>> {
        let peer = self.with_slot(|engine, id| {
            engine.protocol.peer_of(id).filter(|peer| engine.protocol.hold(*peer))
        });
        Some(Endpoint::with_hold(self.slot()?.worker.clone(), peer??))
    }
}

/// On a worker with no thread, a task that awaits a request keeps polling it, unless the worker's
/// owner has taken on progress by calling [`arm`](crate::GenericWorker::arm).
impl<O: Operation, M: Mode> Future for Request<O, M> {
    type Output = O::Output<M>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let output = self.take_at_once();
        if let Some(output) = output.or_else(|| self.take_from_slot(false)) {
            return Poll::Ready(output);
        }
        if let Some(link) = &mut *self.link {
            let first = mem::replace(&mut link.polls, 1) == 0;
            if link.worker.poll(link.id, first, cx.waker()) == Some(false) {
                return Poll::Pending;
            }
        }
        Poll::Ready(self.take_ended())
    }
}

impl<O: Yields, M: Mode> Unpin for Request<O, M> {}

impl<O: Operation, M: Mode> fmt::Debug for Request<O, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("finished", &self.is_finished()).finish_non_exhaustive()
    }
}

/// Aborts one request, from anywhere. It keeps the request's worker running.
pub struct AbortHandle<M: Mode = Shared>(Option<(Handle<M>, Id)>);

impl<M: Mode> AbortHandle<M> {
    /// As [`Request::abort`]. It does nothing once the request has ended.
    pub fn abort(&self) {
        if let Some((worker, id)) = &self.0 {
            worker.enter(|engine| engine.protocol.abort(*id));
        }
    }
}

impl<M: Mode> Clone for AbortHandle<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M: Mode> fmt::Debug for AbortHandle<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AbortHandle").finish_non_exhaustive()
    }
}

const QUICK_TESTS: u32 = 4;
