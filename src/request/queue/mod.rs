//! Many requests, yielded as they end.

mod bell;
mod contents;
mod inbox;
mod pending;

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_core::Stream;

use self::bell::Bell;
use self::contents::Erased;
pub use self::contents::{Contents, Mixed, Queued};
use self::inbox::Inbox;
use self::pending::Pending;
use crate::engine::{Handle, News};
use crate::op::Operation;
use crate::protocol::Id;
use crate::{Error, ErrorKind, Failure, GenericWorker, Mode, Request, Shared};

/// Holds any number of one worker's requests, and yields each one's token and result once it has
/// ended. The cost of that does not grow with their number.
///
/// ```
/// use ucp::{CompletionQueue, ErrorKind, Worker};
///
/// let worker = Worker::new()?;
/// let mut queue = CompletionQueue::new(&worker)?;
/// for tag in 0..1000 {
///     queue.push(tag, worker.tag_recv_into(tag, vec![0; 64]))?;
/// }
/// queue.abort(7);
/// let (token, result) = queue.wait().expect("the queue is not empty");
/// assert_eq!((token, result.unwrap_err().kind()), (7, ErrorKind::Aborted));
/// # Ok::<(), ucp::Error>(())
/// ```
///
/// `O` is the requests' [kind](crate::op), or [`Mixed`] for several. Results come from
/// [`test`](Self::test), [`wait`](Self::wait) or [`next`](Self::next), each of which drives
/// progress, and [`arm`](Self::arm) puts the queue in an event loop. A buffer stays in the queue
/// until its result is yielded, so it is the draining thread that drops it.
///
/// # Cancel safety
/// Dropping the queue drops its requests, the newest first. A receive consumes only when its result
/// is yielded, so no message is lost.
pub struct CompletionQueue<O: Contents, M: Mode = Shared> {
    pending: Pending<O::Entry<M>>,
    ended: VecDeque<(u64, O::Entry<M>)>,
    inbox: Inbox,
    bell: Bell,
    /// The request in whose name a task has been driving progress.
    lead: Option<Id>,
    /// How many results have been yielded since the last turn.
    streak: u32,
    /// The last turn moved something.
    busy: bool,
    worker: Handle<M>,
}

impl<O: Operation, M: Mode> CompletionQueue<O, M> {
    /// Adds a request, which may have ended already. Requests may share a token.
    ///
    /// # Errors
    /// The queue could not drive a request that needs another worker. It comes back untouched, as
    /// the buffer of an [`InvalidInput`](ErrorKind::InvalidInput) failure.
    pub fn push(
        &mut self,
        token: u64,
        request: Request<O, M>,
    ) -> Result<(), Failure<Request<O, M>>> {
        self.admit(token, request, |request| request)
    }
}

impl<T, M: Mode> CompletionQueue<Mixed<T>, M> {
    /// Adds a request of any kind, at the cost of one allocation. `convert` runs when its result is
    /// yielded, on that thread. [`Mixed`] has an example.
    ///
    /// # Errors
    /// As [`push`](CompletionQueue::push).
    pub fn push_with<O: Operation<Buffer: Send> + 'static>(
        &mut self,
        token: u64,
        request: Request<O, M>,
        convert: impl FnOnce(O::Output<M>) -> T + Send + 'static,
    ) -> Result<(), Failure<Request<O, M>>> {
        self.admit(token, request, |request| Erased::new(request, convert))
    }
}

impl<O: Queued, M: Mode> CompletionQueue<O, M> {
    /// An empty queue for `worker`'s requests. It keeps the worker running.
    ///
    /// # Errors
    /// Descriptors have run out, or the worker was inherited through `fork`.
    pub fn new(worker: &GenericWorker<M>) -> Result<Self, Error> {
        let work = worker.handle.loop_descriptor().ok_or_else(Error::forked)?;
        let bell = work.and_then(Bell::new).map_err(|error| {
            Error::system(ErrorKind::Io, &error).because("a completion queue could not be made")
        })?;
        Ok(Self {
            pending: Pending::default(),
            ended: VecDeque::new(),
            inbox: Inbox::default(),
            bell,
            lead: None,
            streak: 0,
            busy: false,
            worker: worker.handle.clone(),
        })
    }

    /// How many requests have not been yielded.
    pub fn len(&self) -> usize {
        self.pending.len() + self.ended.len()
    }

    /// Whether every request has been yielded.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// [Aborts](Request::abort) the requests that have this token, if any. They are yielded like the
    /// others, with their buffers.
    pub fn abort(&self, token: u64) {
        self.abort_each(self.pending.with_token(token));
    }

    /// [Aborts](Request::abort) every request. Draining the queue then gives all the buffers back.
    pub fn abort_all(&self) {
        self.abort_each(self.pending.newest_first().into_iter().map(|(id, _)| id));
    }

    /// A result if there is one, after one turn of progress if there was none. It never blocks.
    pub fn test(&mut self) -> Option<(u64, O::Output<M>)> {
        self.pop().or_else(|| {
            self.turn();
            self.pop()
        })
    }

    /// Blocks until a request has ended, driving progress meanwhile. None if the queue is empty.
    pub fn wait(&mut self) -> Option<(u64, O::Output<M>)> {
        self.wait_until(None)
    }

    /// As [`wait`](Self::wait), but also None once `timeout` has passed. The requests go on.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<(u64, O::Output<M>)> {
        self.pop().or_else(|| {
            let deadline = self.worker.enter(|engine| engine.now().checked_add(timeout));
            self.wait_until(deadline.flatten())
        })
    }

    /// Waits as a task until a request has ended. None if the queue is empty. It drives progress as
    /// awaiting a [`Request`] does. The queue is also a [`Stream`] of the same results.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), ucp::Error> {
    /// # let worker = ucp::Worker::new()?;
    /// let mut queue = ucp::CompletionQueue::new(&worker)?;
    /// queue.push(1, worker.tag_recv(7).timeout(Duration::from_millis(1)))?;
    /// while let Some((token, result)) = queue.next().await {
    ///     println!("{token}: {result:?}");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    /// Dropping the future loses nothing: the requests stay in the queue.
    pub async fn next(&mut self) -> Option<(u64, O::Output<M>)> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    /// Prepares for a sleep on the queue's descriptor, and returns false if it must be
    /// [tested](Self::test) first. After true, the descriptor becomes readable when there is a
    /// result, or work for a worker with no thread. A `wait` or a `next` undoes that.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use rustix::event::{PollFd, PollFlags, poll};
    /// # let wait_until_readable = |fd: &dyn std::os::fd::AsFd| {
    /// #     _ = poll(&mut [PollFd::new(&fd, PollFlags::IN)], None);
    /// # };
    /// let worker = ucp::LocalWorker::new()?;
    /// let mut queue = ucp::CompletionQueue::new(&worker)?;
    /// queue.push(1, worker.tag_recv(7).timeout(Duration::from_millis(1)))?;
    /// while !queue.is_empty() {
    ///     if let Some((token, result)) = queue.test() {
    ///         println!("{token}: {result:?}");
    ///     } else if queue.arm() {
    ///         wait_until_readable(&queue);
    ///     }
    /// }
    /// # Ok::<(), ucp::Error>(())
    /// ```
    ///
    /// On a worker with no thread, tasks rely on the loop from then on. Each queue, and the worker
    /// itself, may be armed by a thread of its own. A loop that also tests requests outside its
    /// queues must [arm the worker](GenericWorker::arm) too, and watch its descriptor.
    #[must_use = "after false, sleeping misses results"]
    pub fn arm(&mut self) -> bool {
        // A forked child shares the descriptor with its parent, and must not silence it.
        if std::mem::take(&mut self.busy) || !self.ended.is_empty() || self.worker.is_inherited() {
            return false;
        }
        self.worker.arm_loop() == Some(true) && self.inbox.listen(self.bell.reset())
    }

    fn admit<P: Operation>(
        &mut self,
        token: u64,
        request: Request<P, M>,
        store: impl FnOnce(Request<P, M>) -> O::Entry<M>,
    ) -> Result<(), Failure<Request<P, M>>> {
        if request.worker.as_ref().is_some_and(|worker| worker.id != self.worker.id) {
            let cause = "the request is another worker's than the completion queue's";
            return Err(Failure::new(Error::new(ErrorKind::InvalidInput, cause), Ok(request)));
        }
        let watched = request.slot().map(|(_, id)| id).filter(|id| {
            let waker = self.inbox.reporter(self.pending.next_place());
            let watch = self.worker.enter(|engine| {
                engine.stop_driving(*id);
                engine.protocol.set_waker(*id, waker)
            });
            watch == Some(true)
        });
        if let Some(id) = watched {
            self.pending.insert(token, id, store(request));
        } else {
            self.ended.push_back((token, store(request)));
            if !self.worker.is_inherited() {
                self.inbox.wake_listener();
            }
        }
        Ok(())
    }

    /// The newest must come first, or an older receive would give its message to a newer one.
    fn abort_each(&self, ids: impl Iterator<Item = Id>) {
        self.worker.enter(|engine| ids.for_each(|id| engine.protocol.abort(id)));
    }

    fn wait_until(&mut self, deadline: Option<Instant>) -> Option<(u64, O::Output<M>)> {
        loop {
            if let Some(completion) = self.pop() {
                return Some(completion);
            }
            if self.is_empty() || !self.worker.wait_for(&self.inbox, deadline)? {
                return None;
            }
        }
    }

    fn pop(&mut self) -> Option<(u64, O::Output<M>)> {
        // Requests that end at once must not starve those that need progress.
        if self.streak == MAX_STREAK {
            self.turn();
            self.collect();
        } else if self.ended.is_empty() {
            self.collect();
        }
        let (token, entry) = self.ended.pop_front()?;
        self.streak += 1;
        if let Some(lead) = self.lead.take() {
            self.worker.enter(|engine| engine.stop_driving(lead));
        }
        Some((token, O::finish(entry)))
    }

    fn turn(&mut self) {
        (self.streak, self.busy) = (0, self.worker.turn_loop() == Some(true));
    }

    /// Moves the requests that have ended out of `pending`.
    fn collect(&mut self) {
        let Self { pending, ended, inbox, worker, .. } = self;
        if worker.is_inherited() {
            // They all fail at once here, and the inbox may be locked for ever.
            let places = pending.newest_first().into_iter().rev();
            return ended.extend(places.filter_map(|(_, place)| pending.remove(place)));
        }
        let Some((places, reporters)) = inbox.take() else { return };
        // A request is also woken for its task to take over progress, and a report may be late.
        worker.enter(|engine| {
            places.retain(|&place| {
                let Some(id) = pending.id_at(place) else { return false };
                let reporter = || Waker::clone(&reporters[place]);
                engine.protocol.has_ended(id) || !engine.protocol.set_waker(id, reporter())
            });
        });
        ended.extend(places.drain(..).filter_map(|place| pending.remove(place)));
    }
}

/// It ends whenever the queue is empty, and goes on after another push.
impl<O: Queued, M: Mode> Stream for CompletionQueue<O, M> {
    type Item = (u64, O::Output<M>);

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            if let Some(completion) = this.pop() {
                return Poll::Ready(Some(completion));
            }
            let Some(lead) = this.lead.or_else(|| this.pending.any()) else {
                return Poll::Ready(None);
            };
            let first = this.lead.replace(lead).is_none();
            let driving = this.worker.poll_for(lead, first) == Some(true);
            if driving && !this.inbox.has_come() {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            if !driving && this.inbox.listen(cx.waker()) {
                return Poll::Pending;
            }
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len(), Some(self.len()))
    }
}

impl<O: Contents, M: Mode> Drop for CompletionQueue<O, M> {
    fn drop(&mut self) {
        // Otherwise a stream send could begin after the one before it had been withdrawn.
        for (_, place) in self.pending.newest_first() {
            self.pending.remove(place);
        }
        while self.ended.pop_back().is_some() {}
    }
}

impl<O: Contents, M: Mode> Unpin for CompletionQueue<O, M> {}

/// The descriptor for [`arm`](CompletionQueue::arm).
impl<O: Contents, M: Mode> AsFd for CompletionQueue<O, M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl<O: Contents, M: Mode> AsRawFd for CompletionQueue<O, M> {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl<O: Queued, M: Mode> fmt::Debug for CompletionQueue<O, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// The most results that are yielded between two turns.
const MAX_STREAK: u32 = 64;
