//! The handle of one operation.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::engine::{Engine, Handle};
use crate::memory::Held;
use crate::op::sealed::Taker;
use crate::op::{self, Operation, Yields};
use crate::protocol::{Ending, Id, Protocol};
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
    /// Its place in its worker, until the result is taken.
    slot: Option<Slot<M>>,
    /// The result of a request that ended when it was posted, and so has no slot.
    ready: Option<O::Output<M>>,
}

struct Slot<M: Mode> {
    worker: Handle<M>,
    id: Id,
    polled: bool,
}

impl<M: Mode> Slot<M> {
    /// Parts with a request that will not be taken.
    #[inline(never)]
    fn leave(&self, how: fn(&mut Protocol, Id)) {
        self.worker.enter(|engine| {
            engine.stop_driving(self.id);
            how(&mut engine.protocol, self.id);
        });
    }

    /// Takes any result. There is none in a forked child.
    #[inline(never)]
    fn conclude<O: Operation>(self) -> O::Output<M> {
        let ending = self.worker.enter(|engine| engine.protocol.take(self.id));
        O::conclude::<M>(ending.unwrap_or_else(|| forked(Held::Nothing)), Some(&self.worker))
    }
}

impl<O: Yields, M: Mode> Drop for Request<O, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(slot) = &self.slot {
            slot.leave(Protocol::discard);
        }
    }
}

impl<O: Operation, M: Mode> Request<O, M> {
    /// Posts an operation that either takes `data` and returns its slot, or has succeeded.
    #[inline(always)]
    pub(crate) fn post(
        worker: &Handle<M>,
        mut data: Held,
        post: impl FnOnce(&mut Engine, &mut Held) -> Option<Id>,
    ) -> Self {
        let ending = match worker.enter(|engine| post(engine, &mut data)) {
            Some(Some(id)) => {
                // It holds nothing now, and needs no drop.
                std::mem::forget(data);
                return Self {
                    slot: Some(Slot { worker: worker.clone(), id, polled: false }),
                    ready: None,
                };
            }
            Some(None) => O::conclude::<M>(Ending::new(data, None), None),
            None => O::conclude::<M>(forked(data), None),
        };
        Self { slot: None, ready: Some(ending) }
    }

    /// Posts an operation that has no buffer.
    pub(crate) fn start(worker: &Handle<M>, start: impl FnOnce(&mut Engine) -> Id) -> Self {
        Self::post(worker, Held::Nothing, |engine, _| Some(start(engine)))
    }

    /// Blocks until the request ends, driving progress meanwhile.
    #[inline]
    pub fn wait(mut self) -> O::Output<M> {
        if let Some(output) = self.test() {
            return output;
        }
        if let Some(slot) = &self.slot {
            slot.worker.wait(slot.id);
        }
        self.take_ended()
    }

    /// The result if the request has ended, after one turn of progress if it had not. It never
    /// blocks. The result is returned once, and after that there is None.
    #[inline(always)]
    pub fn test(&mut self) -> Option<O::Output<M>> {
        if self.slot.is_none() {
            return self.ready.take();
        }
        self.take_if(|engine, id| engine.check(id, M::LOCAL))
    }

    /// Whether the request has ended. It drives no progress.
    #[inline]
    pub fn is_finished(&self) -> bool {
        self.with_slot(|engine, id| engine.protocol.has_ended(id)).unwrap_or(true)
    }

    /// Asks the request to stop. It then ends at once, whatever the peer is doing: with
    /// [`ErrorKind::Aborted`] and its buffer, or as usual if it was too late.
    pub fn abort(&self) {
        self.with_slot(|engine, id| engine.protocol.abort(id));
    }

    /// A way to abort the request from elsewhere while it is being awaited.
    pub fn abort_handle(&self) -> AbortHandle<M> {
        AbortHandle(self.slot.as_ref().map(|slot| (slot.worker.clone(), slot.id)))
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
        if let Some(slot) = self.slot.take() {
            slot.leave(Protocol::detach);
        }
    }

    fn with_deadline(self, deadline: impl FnOnce(Instant) -> Option<Instant>) -> Self {
        self.with_slot(|engine, id| {
            let deadline = deadline(engine.now());
            engine.protocol.set_deadline(id, deadline);
            engine.watch_deadlines();
        });
        self
    }

    /// Takes the result from the slot, if `has_ended` finds it there.
    #[inline]
    fn take_if(&mut self, has_ended: impl FnOnce(&mut Engine, Id) -> bool) -> Option<O::Output<M>> {
        let Slot { worker, id, .. } = self.slot.as_ref()?;
        let mut output = None;
        let ended = worker.drive(|engine| {
            let ended = has_ended(engine, *id);
            if ended {
                engine.stop_driving(*id);
                output = O::take(Taker(&mut engine.protocol, *id));
            }
            ended
        });
        if ended == Some(false) {
            return None;
        }
        let slot = self.slot.take()?;
        output.or_else(|| Some(slot.conclude::<O>()))
    }

    fn take_ended(&mut self) -> O::Output<M> {
        self.take_if(|_, _| true).unwrap_or_else(taken::<O, M>)
    }

    #[inline]
    fn with_slot<R>(&self, work: impl FnOnce(&mut Engine, Id) -> R) -> Option<R> {
        let slot = self.slot.as_ref()?;
        slot.worker.enter(|engine| work(engine, slot.id))
    }
}

impl<M: Mode> Request<op::Connect, M> {
    /// The endpoint, on which operations can be posted while it is still connecting. They go out in
    /// order once the peer accepts, and fail if the connect does. None once the result is taken.
    pub fn endpoint(&self) -> Option<Endpoint<M>> {
        let peer = self.with_slot(|engine, id| {
            engine.protocol.peer_of(id).filter(|peer| engine.protocol.hold(*peer))
        });
        Some(Endpoint::with_hold(self.slot.as_ref()?.worker.clone(), peer??))
    }
}

/// On a worker with no thread, a task that awaits a request keeps polling it, unless the worker's
/// owner has taken on progress by calling [`arm`](crate::GenericWorker::arm).
impl<O: Operation, M: Mode> Future for Request<O, M> {
    type Output = O::Output<M>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let ready = self.ready.take();
        if let Some(output) =
            ready.or_else(|| self.take_if(|engine, id| engine.protocol.has_ended(id)))
        {
            return Poll::Ready(output);
        }
        if let Some(slot) = &mut self.slot {
            let first = !std::mem::replace(&mut slot.polled, true);
            if slot.worker.poll(slot.id, first, cx.waker()) == Some(false) {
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

#[cold]
fn forked(data: Held) -> Ending {
    Ending::new(data, Some(Error::forked()))
}

#[cold]
fn taken<O: Operation, M: Mode>() -> O::Output<M> {
    let error = Error::new(ErrorKind::InvalidInput, "the request's result has been taken already");
    O::conclude::<M>(Ending::new(Held::Nothing, Some(error)), None)
}
