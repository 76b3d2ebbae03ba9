//! The kinds of [`Request`](crate::Request), by what each yields. They matter only where a
//! request's type has to be written out.

use std::marker::PhantomData;

use self::sealed::{Conclude, Taker};
use crate::engine::Handle;
use crate::memory::Held;
use crate::protocol::{Ending, Id, Protocol, Value};
use crate::{
    ConnectionRequest, Destination, Endpoint, Envelope, Error, Failure, Message, Mode, Received,
    Reclaim, Source,
};

/// A kind of request.
pub trait Operation: Yields + Conclude {}

/// What a kind of request yields.
///
/// It stands apart from [`Operation`], with no bound on the buffer, because the compiler forgets
/// that a buffer is `'static` when it checks that a task is `Send`:
///
/// ```
/// fn spawn(peer: ucp::Endpoint) {
///     tokio::spawn(async move { peer.tag_send(7, b"hello").await });
/// }
/// ```
pub trait Yields {
    /// The request's result.
    type Output<M: Mode>;
}

pub(crate) mod sealed {
    use super::{Ending, Handle, Id, Mode, Protocol, Yields};

    /// An ended request, under its worker's lock.
    pub struct Taker<'a>(pub(crate) &'a mut Protocol, pub(crate) Id);

    pub trait Conclude: Yields {
        /// `worker` is needed only for an ending that holds an endpoint.
        fn conclude<M: Mode>(ending: Ending, worker: Option<&Handle<M>>) -> Self::Output<M>;

        /// Takes an ended request's result if it is of the common sort, without an `Ending`.
        fn take<M: Mode>(taker: Taker<'_>) -> Option<Self::Output<M>>;
    }
}

macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident$(<$b:ident: $bound:ident>)? -> $output:ty = |$ending:pat_param, $worker:pat_param| $body:expr $(, or |$protocol:ident, $id:ident| $take:expr)?;)*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name$(<$b>)?(PhantomData<fn($($b)?)>);

        impl$(<$b: $bound>)? Operation for $name$(<$b>)? {}

        impl$(<$b>)? Yields for $name$(<$b>)? {
            type Output<M: Mode> = $output;
        }

        impl$(<$b: $bound>)? Conclude for $name$(<$b>)? {
            #[inline(always)]
            fn conclude<M: Mode>($ending: Ending, $worker: Option<&Handle<M>>) -> Self::Output<M> {
                $body
            }

            #[inline(always)]
            fn take<M: Mode>(_taker: Taker<'_>) -> Option<Self::Output<M>> {
                None$(.or_else(|| {
                    let Taker($protocol, $id) = _taker;
                    $take
                }))?
            }
        }
    )*};
}

operations! {
    /// A send, a put, a get or a revoke: `Result<B, Failure<B>>`.
    Transfer<B: Source> -> Result<B, Failure<B>> = |ending, _| buffer(ending),
        or |protocol, id| protocol.take_buffer(id).map(|data| Ok(typed(data)));

    /// A library-sized tagged receive: `Result<Message, Error>`.
    Receive -> Result<Message, Error> = |ending, _| match ending.value {
        Value::Message(envelope, payload) => Ok(Message { envelope, payload }),
        _ => Err(error(ending.error)),
    };

    /// A tagged receive into a buffer: `Result<Received<D>, Failure<D>>`.
    ReceiveInto<D: Destination> -> Result<Received<D>, Failure<D>> = |mut ending, _| {
        match ending.land().filter(|_| ending.error.is_none()) {
            Some(envelope) => Ok(received(ending.data, envelope)),
            None => Err(failure(ending)),
        }
    }, or |protocol, id| protocol.take_landed(id).map(|(data, envelope)| Ok(received(data, envelope)));

    /// A stream receive: the buffer and the number of bytes, as `Result<(D, usize), Failure<D>>`.
    Read<D: Destination> -> Result<(D, usize), Failure<D>> = |ending, _| {
        let len = if let Value::Count(len) = ending.value { len } else { 0 };
        buffer(ending).map(|buffer| (buffer, len))
    }, or |protocol, id| protocol.take_read(id).map(|(data, len)| Ok((typed(data), len)));

    /// A flush, a close, a shutdown or a wait for readiness: `Result<(), Error>`.
    Done -> Result<(), Error> = |ending, _| ending.error.map_or(Ok(()), Err);

    /// A wait for an endpoint's end: the `Error` that says why.
    Closed -> Error = |ending, _| error(ending.error);

    /// A connect: `Result<Endpoint, Error>`.
    Connect -> Result<Endpoint<M>, Error> = |ending, worker| endpoint(ending, worker);

    /// A wait for a connection to accept or reject: `Result<ConnectionRequest, Error>`.
    Incoming -> Result<ConnectionRequest<M>, Error> = |ending, worker| {
        endpoint(ending, worker).map(ConnectionRequest::new)
    };

    /// An accept: `Result<Endpoint, Error>`.
    Accept -> Result<Endpoint<M>, Error> = |ending, worker| {
        Incoming::conclude::<M>(ending, worker).map(ConnectionRequest::accept)
    };
}

#[inline(always)]
fn buffer<B: Source>(ending: Ending) -> Result<B, Failure<B>> {
    if ending.error.is_some() {
        return Err(failure(ending));
    }
    Ok(typed(ending.data))
}

#[inline(always)]
fn received<D: Source>(data: Held, Envelope { tag, len, sender }: Envelope) -> Received<D> {
    Received { buffer: typed(data), len, tag, sender }
}

#[inline(always)]
fn typed<B: Source>(data: Held) -> B {
    B::from_held(data).expect("a request gives back the type that it was given")
}

#[cold]
fn failure<B: Source>(ending: Ending) -> Failure<B> {
    let later = if let Value::Later(receiver) = ending.value { Some(receiver) } else { None };
    Failure::new(error(ending.error), B::from_held(ending.data).ok_or_else(|| Reclaim::new(later)))
}

fn endpoint<M: Mode>(ending: Ending, worker: Option<&Handle<M>>) -> Result<Endpoint<M>, Error> {
    match (ending.value, worker) {
        (Value::Peer(peer), Some(worker)) => Ok(Endpoint::with_hold(worker.clone(), peer)),
        _ => Err(error(ending.error)),
    }
}

fn error(error: Option<Error>) -> Error {
    error.expect("a request without a value has an error")
}
