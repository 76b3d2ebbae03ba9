//! The handle of one operation.

mod queue;

use std::fmt;
use std::mem::{self, ManuallyDrop};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

pub use self::queue::{CompletionQueue, Contents, Mixed, Queued};
use crate::engine::{Engine, Handle, Polled};
use crate::memory::{Held, Hold};
use crate::op::sealed::{Restorer, Taker};
use crate::op::{self, Operation, Yields};
use crate::protocol::{Id, Posted, Protocol, Verb};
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
    /// None if it needs nothing more of its worker.
    worker: ManuallyDrop<Option<Handle<M>>>,
    state: ManuallyDrop<State<O::Brief>>,
    /// None once the result has been taken. While there is a slot the worker may be using the
    /// bytes, so this is neither touched nor dropped.
    buffer: ManuallyDrop<Option<O::Buffer>>,
    /// `Request::leave`, for which `Drop` cannot have the bounds.
    leave: fn(&mut Self, How),
}

enum State<B> {
    /// With 1 once a task has polled it: a `bool` would have moves copy odd ranges of bytes, slowly. The
    /// slot is not looked at in a forked child.
    Slot(Id, usize),
    /// It has no slot. Every success is handed over from here, by code that is inlined: returned from
    /// a call, it would be copied through memory twice.
    Succeeded(B),
    Taken,
}

impl<B> State<B> {
    #[inline(always)]
    fn take(&mut self) -> Self {
        mem::replace(self, Self::Taken)
    }

    #[inline(always)]
    fn has_succeeded(&self) -> bool {
        matches!(self, Self::Succeeded(_))
    }
}

type How = fn(&mut Protocol, Id);

impl<O: Yields, M: Mode> Drop for Request<O, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.buffer.is_some() {
            (self.leave)(self, Protocol::discard);
        }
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
            if !M::LOCAL && verb.is_outbound() {
                engine.count_post();
            } else if !M::LOCAL && matches!(posted, Posted::Ended(_)) {
                engine.count_user_turn();
            }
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
        match posted {
            Posted::Slot(id) => {
                Self::assemble(Some(worker.clone()), State::Slot(id, 0), Some(buffer))
            }
            Posted::Ended(brief) => Self::assemble(
                O::RECEIVES.then(|| worker.clone()),
                State::Succeeded(brief),
                Some(buffer),
            ),
        }
    }

    #[inline(always)]
    fn assemble(
        worker: Option<Handle<M>>,
        state: State<O::Brief>,
        buffer: Option<O::Buffer>,
    ) -> Self {
        Self {
            worker: ManuallyDrop::new(worker),
            state: ManuallyDrop::new(state),
            buffer: ManuallyDrop::new(buffer),
            leave: Self::leave,
        }
    }

    /// Parts with a request whose result will not be taken. The buffer goes to its slot.
    #[inline(never)]
    #[expect(unsafe_code)]
    fn leave(&mut self, how: How) {
        let (buffer, state) = (self.buffer.take(), self.state.take());
        let (Some(worker), Some(mut buffer)) = (self.worker.take(), buffer) else { return };
        // SAFETY: the buffer is in the slot, as its owner, before the address is used.
        let held = state.has_succeeded().then(|| unsafe { buffer.held() });
        let owner = buffer.into_owner();
        worker.enter(|engine| {
            let posted = match (state, held) {
                (State::Succeeded(brief), Some(held)) => {
                    O::restore(Restorer(&mut engine.protocol, held), brief)
                }
                (State::Slot(id, _), _) => Posted::Slot(id),
                _ => return,
            };
            let Posted::Slot(id) = posted else {
                unreachable!("one with a worker can be restored")
            };
            engine.protocol.entrust(id, owner);
            engine.stop_driving(id);
            how(&mut engine.protocol, id);
        });
    }

    /// Blocks until the request ends, driving progress meanwhile.
    #[inline(always)]
    pub fn wait(mut self) -> O::Output<M> {
        if !self.state.has_succeeded()
            && let Err(error) = self.block()
        {
            return self.fail(error);
        }
        self.hand_over()
    }

    /// The result if the request has ended, after one turn of progress if it had not. It never
    /// blocks. The result is returned once, and after that there is None.
    #[inline(always)]
    pub fn test(&mut self) -> Option<O::Output<M>> {
        if !self.state.has_succeeded()
            && let Err(error) = self.look()?
        {
            return Some(self.fail(error));
        }
        Some(self.hand_over())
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
        AbortHandle(self.slot().map(|(worker, id)| (worker.clone(), id)))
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
        self.leave(Protocol::detach);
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
    fn hand_over(&mut self) -> O::Output<M> {
        // With the checks first, nothing needs dropping on a path that panics.
        assert!(self.state.has_succeeded() && self.buffer.is_some());
        let State::Succeeded(brief) = self.state.take() else { unreachable!() };
        let worker = self.worker.take();
        O::succeed::<M>(
            #[inline(always)]
            || self.buffer.take().expect("it has been checked"),
            brief,
            worker,
        )
    }

    #[inline(always)]
    fn fail(&mut self, error: Error) -> O::Output<M> {
        #[cold]
        #[inline(never)]
        fn clear<O: Yields, M: Mode>(request: &mut Request<O, M>) {
            drop((request.state.take(), request.worker.take()));
        }
        let buffer = self.buffer.take();
        clear(self);
        O::fail::<M>(buffer, error)
    }

    /// Vacates the slot if the request has ended, after one turn if it had not.
    #[inline(never)]
    fn look(&mut self) -> Option<Ended> {
        self.collect(|engine, id, state| engine.check(id, M::LOCAL, Self::hurrier(id, state)))
    }

    #[inline(never)]
    fn block(&mut self) -> Ended {
        // A local peer often answers before the full wait would have got going.
        (0..QUICK_LOOKS).find_map(|_| self.look()).unwrap_or_else(|| {
            if let Some((worker, id)) = self.slot() {
                worker.wait(id);
            }
            self.look().unwrap_or_else(|| Err(taken()))
        })
    }

    /// As `look`, for a task.
    #[inline(never)]
    fn look_as_task(&mut self, waker: &Waker) -> Option<Ended> {
        let mut polled = Polled::Ended;
        let ended = self.collect(|engine, id, state| {
            let first = matches!(mem::replace(state, State::Slot(id, 1)), State::Slot(_, 0));
            polled = engine.poll_request((id, first), M::LOCAL, Self::hurrier(id, state));
            matches!(polled, Polled::Ended)
        });
        match polled {
            Polled::Ended => ended.or_else(|| Some(Err(taken()))),
            Polled::Driving | Polled::Yielding => {
                if let (Polled::Yielding, Some(worker)) = (polled, &*self.worker) {
                    worker.give_way();
                }
                waker.wake_by_ref();
                None
            }
            Polled::Riding => {
                // Cloning a waker is user code, so it is done outside the lock.
                let waker = waker.clone();
                self.collect(|engine, id, _| !engine.ride(id, waker))
            }
        }
    }

    #[inline(always)]
    fn hurrier(id: Id, state: &mut State<O::Brief>) -> impl FnMut(&mut Protocol) -> bool {
        #[inline(always)]
        move |protocol| {
            O::hurry(Taker(protocol, id)).map(|brief| *state = State::Succeeded(brief)).is_some()
        }
    }

    /// Vacates the slot if `has_ended` says so, which may itself do that and change the state.
    #[inline(always)]
    fn collect(
        &mut self,
        has_ended: impl FnOnce(&mut Engine, Id, &mut State<O::Brief>) -> bool,
    ) -> Option<Ended> {
        let (Some(worker), &mut State::Slot(id, _)) = (&*self.worker, &mut *self.state) else {
            return None;
        };
        let (Some(mut engine), state) = (worker.lock(), &mut *self.state) else {
            return Some(Err(Error::forked()));
        };
        if !has_ended(&mut engine, id, state) {
            engine.unlock();
            return None;
        }
        engine.stop_driving(id);
        if !state.has_succeeded() {
            let Some(brief) = O::take(Taker(&mut engine.protocol, id)) else {
                let ending = engine.protocol.take(id);
                *state = State::Taken;
                engine.unlock();
                return Some(O::settle(ending).map(|brief| *state = State::Succeeded(brief)));
            };
            *state = State::Succeeded(brief);
        }
        engine.unlock();
        Some(Ok(()))
    }

    #[inline]
    fn slot(&self) -> Option<(&Handle<M>, Id)> {
        let State::Slot(id, _) = *self.state else { return None };
        Some((self.worker.as_ref()?, id))
    }

    #[inline]
    fn with_slot<R>(&self, work: impl FnOnce(&mut Engine, Id) -> R) -> Option<R> {
        let (worker, id) = self.slot()?;
        worker.enter(|engine| work(engine, id))
    }
}

/// How a request has ended. After a success its state says so.
type Ended = Result<(), Error>;

#[cold]
fn taken() -> Error {
    Error::new(ErrorKind::InvalidInput, "the result has been taken already")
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
        Some(Endpoint::with_hold(self.slot()?.0.clone(), peer??))
    }
}

/// On a worker with no thread, a task that awaits a request keeps polling it, unless the worker's
/// owner has taken on progress by calling [`arm`](crate::GenericWorker::arm).
impl<O: Operation, M: Mode> Future for Request<O, M> {
    type Output = O::Output<M>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if !self.state.has_succeeded() {
            match self.look_as_task(cx.waker()) {
                None => return Poll::Pending,
                Some(Err(error)) => return Poll::Ready(self.fail(error)),
                Some(Ok(())) => {}
            }
        }
        Poll::Ready(self.hand_over())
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

const QUICK_LOOKS: u32 = 8;
