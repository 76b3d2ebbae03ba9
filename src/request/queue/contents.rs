//! What a queue holds: requests of one kind as they are, or of any kind behind a pointer.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use crate::engine::Handle;
use crate::op::{Operation, Yields};
use crate::request::State;
use crate::{Mode, Request};

/// What a [`CompletionQueue`](crate::CompletionQueue) can be for: any [`Operation`], or [`Mixed`].
pub trait Queued: Contents {
    /// The result of a request that has ended.
    #[doc(hidden)]
    fn finish<M: Mode>(entry: Self::Entry<M>) -> Self::Output<M>;
}

/// What such a queue holds and yields. It stands apart from [`Queued`] as [`Yields`] does.
pub trait Contents {
    /// What the queue yields with each token.
    type Output<M: Mode>;
    #[doc(hidden)]
    type Entry<M: Mode>;
}

impl<O: Operation> Queued for O {
    #[inline]
    fn finish<M: Mode>(request: Request<O, M>) -> <O as Yields>::Output<M> {
        request.wait()
    }
}

impl<O: Yields> Contents for O {
    type Output<M: Mode> = O::Output<M>;
    type Entry<M: Mode> = Request<O, M>;
}

/// Requests of any kinds in one [`CompletionQueue`](crate::CompletionQueue), each of whose results
/// is turned into a `T`.
///
/// ```
/// use ucp::{CompletionQueue, Endpoint, Error, Failure, Message, Worker};
///
/// enum Event {
///     Connected(Result<Endpoint, Error>),
///     Sent(Result<Vec<u8>, Failure<Vec<u8>>>),
///     Received(Result<Message, Error>),
/// }
///
/// let worker = Worker::new()?;
/// let listener = worker.listen("127.0.0.1:0")?;
/// let mut queue = CompletionQueue::new(&worker)?;
/// queue.push_with(0, listener.accept(), Event::Connected)?;
/// queue.push_with(1, worker.connect(listener.local_addr()), Event::Connected)?;
/// let mut peers = Vec::new();
/// while let Some((token, event)) = queue.wait() {
///     match event {
///         Event::Connected(peer) => {
///             let peer = peer?;
///             queue.push_with(token, peer.tag_send(7, b"hello".to_vec()), Event::Sent)?;
///             queue.push_with(token, peer.tag_recv(7), Event::Received)?;
///             peers.push(peer);
///         }
///         Event::Sent(buffer) => assert_eq!(buffer?, b"hello"),
///         Event::Received(message) => assert_eq!(&message?[..], b"hello"),
///     }
/// }
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Mixed<T>(PhantomData<fn() -> T>);

impl<T> Queued for Mixed<T> {
    fn finish<M: Mode>(mut entry: Erased<T, M>) -> T {
        entry.rest.take().expect("only this and the drop take it").finish(entry.worker.take())
    }
}

impl<T> Contents for Mixed<T> {
    type Output<M: Mode> = T;
    type Entry<M: Mode> = Erased<T, M>;
}

/// A request of any kind. Its worker is kept outside the box, so that it is `Send` just when that is.
pub struct Erased<T, M: Mode> {
    worker: Option<Handle<M>>,
    rest: Option<Box<dyn Rest<T, M> + Send>>,
}

trait Rest<T, M: Mode> {
    fn finish(self: Box<Self>, worker: Option<Handle<M>>) -> T;
    fn discard(self: Box<Self>, worker: Option<Handle<M>>);
}

/// A request without its worker. It must be made whole again to be taken or dropped.
struct Parts<O: Yields> {
    state: State<O::Brief>,
    buffer: ManuallyDrop<Option<O::Buffer>>,
}

impl<T, M: Mode> Erased<T, M> {
    pub(super) fn new<O: Operation<Buffer: Send> + 'static>(
        mut request: Request<O, M>,
        convert: impl FnOnce(O::Output<M>) -> T + Send + 'static,
    ) -> Self {
        let (worker, buffer) = (request.worker.take(), ManuallyDrop::new(request.buffer.take()));
        let parts = Parts::<O> { state: request.state.take(), buffer };
        Self { worker, rest: Some(Box::new((parts, convert))) }
    }
}

impl<T, M: Mode> Drop for Erased<T, M> {
    fn drop(&mut self) {
        if let Some(rest) = self.rest.take() {
            rest.discard(self.worker.take());
        }
    }
}

impl<O: Operation, M: Mode, T, F: FnOnce(O::Output<M>) -> T> Rest<T, M> for (Parts<O>, F) {
    fn finish(self: Box<Self>, worker: Option<Handle<M>>) -> T {
        let (parts, convert) = *self;
        convert(parts.join::<M>(worker).wait())
    }

    fn discard(self: Box<Self>, worker: Option<Handle<M>>) {
        drop(self.0.join::<M>(worker));
    }
}

impl<O: Operation> Parts<O> {
    fn join<M: Mode>(self, worker: Option<Handle<M>>) -> Request<O, M> {
        let Self { state, buffer } = self;
        Request::assemble(worker, state, ManuallyDrop::into_inner(buffer))
    }
}
