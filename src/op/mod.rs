//! The kinds of [`Request`](crate::Request), by what each yields. They matter only where a
//! request's type has to be written out.

mod active;

use std::marker::PhantomData;

pub use self::active::{Active, ActiveInto, Parts};
use self::sealed::{Conclude, Restorer, Taker};
use crate::engine::Handle;
use crate::memory::Owner;
use crate::protocol::{Ending, Landing, Posted, Reading, Value};
use crate::{
    Buffer, ConnectionRequest, Destination, Endpoint, Envelope, Error, Failure, Message, Mode,
    Received, Reclaim, Source, Word,
};

/// A kind of request.
pub trait Operation: Yields + Conclude {}

/// What a kind of request holds and yields.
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
    /// What the request was given, or `()`.
    type Buffer;
    /// What the commonest success adds to the buffer.
    #[doc(hidden)]
    type Brief: Copy + Send + Sync;
    /// The request's result.
    type Output<M: Mode>;
}

pub(crate) mod sealed {
    use super::{Ending, Handle, Mode, Yields};
    use crate::memory::{Held, Hold};
    use crate::protocol::{Id, Posted, Protocol};

    /// A request, under its worker's lock.
    pub struct Taker<'a>(pub(crate) &'a mut Protocol, pub(crate) Id);

    /// The bytes of a request that has no slot, under its worker's lock.
    pub struct Restorer<'a>(pub(crate) &'a mut Protocol, pub(crate) Held);

    pub trait Conclude: Yields<Buffer: Hold> {
        /// Whether a request that ended at once has something to give back if it is dropped.
        const RECEIVES: bool = false;

        /// Gives such a request a slot.
        fn restore(_restorer: Restorer<'_>, brief: Self::Brief) -> Posted<Self::Brief> {
            Posted::Ended(brief)
        }

        /// Says that its result is being handed over.
        fn hand_over<M: Mode>(_worker: &Handle<M>, _brief: Self::Brief) {}

        /// Vacates the slot if the result is such a success. That is far cheaper than an `Ending`.
        fn take(_taker: Taker<'_>) -> Option<Self::Brief> {
            None
        }

        /// Ends and takes a pending request, if that can be done without a turn.
        fn hurry(_taker: Taker<'_>) -> Option<Self::Brief> {
            None
        }

        /// There is a worker if the request receives, or had a slot.
        fn succeed<M: Mode>(
            buffer: Self::Buffer,
            brief: Self::Brief,
            worker: Option<Handle<M>>,
        ) -> Self::Output<M>;

        /// Makes any result. There is no buffer, and no worker, if the result was taken before.
        fn conclude<M: Mode>(
            buffer: Option<Self::Buffer>,
            ending: Ending,
            worker: Option<&Handle<M>>,
        ) -> Self::Output<M>;
    }
}

/// A send, a put, a get, a batch or a registration: `Result<B, Failure<B>>`.
#[derive(Debug)]
pub struct Transfer<B>(PhantomData<fn() -> B>);

impl<B: Source> Operation for Transfer<B> {}

impl<B> Yields for Transfer<B> {
    type Buffer = B;
    type Brief = ();
    type Output<M: Mode> = Result<B, Failure<B>>;
}

impl<B: Source> Conclude for Transfer<B> {
    #[inline(always)]
    fn take(Taker(protocol, id): Taker<'_>) -> Option<()> {
        protocol.take_success(id).then_some(())
    }

    #[inline(always)]
    fn succeed<M: Mode>(buffer: B, (): (), _: Option<Handle<M>>) -> Self::Output<M> {
        Ok(buffer)
    }

    fn conclude<M: Mode>(
        buffer: Option<B>,
        ending: Ending,
        _: Option<&Handle<M>>,
    ) -> Self::Output<M> {
        or_failure(buffer, ending.error)
    }
}

/// A tagged receive into a buffer: `Result<Received<D>, Failure<D>>`.
#[derive(Debug)]
pub struct ReceiveInto<D>(PhantomData<fn() -> D>);

impl<D: Destination> Operation for ReceiveInto<D> {}

impl<D> Yields for ReceiveInto<D> {
    type Buffer = D;
    type Brief = Landing;
    type Output<M: Mode> = Result<Received<D>, Failure<D>>;
}

impl<D: Destination> Conclude for ReceiveInto<D> {
    const RECEIVES: bool = true;

    fn restore(Restorer(protocol, data): Restorer<'_>, landing: Landing) -> Posted<Landing> {
        Posted::Slot(protocol.restore_landed(data, landing))
    }

    #[inline(always)]
    fn take(Taker(protocol, id): Taker<'_>) -> Option<Landing> {
        protocol.take_landed(id)
    }

    #[inline(always)]
    fn hurry(Taker(protocol, id): Taker<'_>) -> Option<Landing> {
        protocol.watch_for(id)
    }

    #[inline(always)]
    fn succeed<M: Mode>(buffer: D, landing: Landing, _: Option<Handle<M>>) -> Self::Output<M> {
        Ok(received(buffer, landing.envelope))
    }

    fn conclude<M: Mode>(
        buffer: Option<D>,
        mut ending: Ending,
        _: Option<&Handle<M>>,
    ) -> Self::Output<M> {
        let envelope = ending.land();
        let buffer = or_failure(buffer, ending.error)?;
        Ok(received(buffer, envelope.expect("a receive has a message or an error")))
    }
}

/// A stream receive: the buffer and the number of bytes, as `Result<(D, usize), Failure<D>>`.
#[derive(Debug)]
pub struct Read<D>(PhantomData<fn() -> D>);

impl<D: Destination> Operation for Read<D> {}

impl<D> Yields for Read<D> {
    type Buffer = D;
    type Brief = Reading;
    type Output<M: Mode> = Result<(D, usize), Failure<D>>;
}

impl<D: Destination> Conclude for Read<D> {
    const RECEIVES: bool = true;

    fn restore(Restorer(protocol, data): Restorer<'_>, reading: Reading) -> Posted<Reading> {
        Posted::Slot(protocol.restore_read(data, reading))
    }

    #[inline(always)]
    fn hand_over<M: Mode>(worker: &Handle<M>, reading: Reading) {
        worker.enter(|engine| engine.protocol.hand_over_read(reading));
    }

    #[inline(always)]
    fn take(Taker(protocol, id): Taker<'_>) -> Option<Reading> {
        protocol.take_read(id)
    }

    #[inline(always)]
    fn succeed<M: Mode>(buffer: D, reading: Reading, _: Option<Handle<M>>) -> Self::Output<M> {
        Ok((buffer, reading.len))
    }

    fn conclude<M: Mode>(
        buffer: Option<D>,
        ending: Ending,
        _: Option<&Handle<M>>,
    ) -> Self::Output<M> {
        let len = if let Value::Count(len) = ending.value { len } else { 0 };
        Ok((or_failure(buffer, ending.error)?, len))
    }
}

macro_rules! atomics {
    ($(impl$(<$word:ident>)? for $name:ty => $output:ty = $yield:expr;)*) => {$(
        impl$(<$word: Word>)? Operation for $name {}

        impl$(<$word>)? Yields for $name {
            type Buffer = ();
            type Brief = u64;
            type Output<M: Mode> = Result<$output, Error>;
        }

        impl$(<$word: Word>)? Conclude for $name {
            #[inline(always)]
            fn take(Taker(protocol, id): Taker<'_>) -> Option<u64> {
                protocol.take_fetched(id)
            }

            #[inline(always)]
            fn succeed<M: Mode>((): (), old: u64, _: Option<Handle<M>>) -> Self::Output<M> {
                Ok($yield(old))
            }

            fn conclude<M: Mode>(_: Option<()>, ending: Ending, _: Option<&Handle<M>>) -> Self::Output<M> {
                Err(error(ending.error))
            }
        }
    )*};
}

/// An atomic that fetches: `Result<T, Error>`.
#[derive(Debug)]
pub struct Fetch<T>(PhantomData<fn() -> T>);

/// An atomic that does not: `Result<(), Error>`.
#[derive(Debug)]
pub enum Apply {}

atomics! {
    impl<T> for Fetch<T> => T = T::from_low_bits;
    impl for Apply => () = |_| ();
}

macro_rules! without_buffer {
    ($($(#[$doc:meta])* $name:ident -> $output:ty = |$ending:ident, $worker:pat_param| $body:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub enum $name {}

        impl Operation for $name {}

        impl Yields for $name {
            type Buffer = ();
            type Brief = std::convert::Infallible;
            type Output<M: Mode> = $output;
        }

        impl Conclude for $name {
            fn succeed<M: Mode>((): (), brief: Self::Brief, _: Option<Handle<M>>) -> Self::Output<M> {
                match brief {}
            }

            fn conclude<M: Mode>(_: Option<()>, $ending: Ending, $worker: Option<&Handle<M>>) -> Self::Output<M> {
                $body
            }
        }
    )*};
}

without_buffer! {
    /// A library-sized tagged receive: `Result<Message, Error>`.
    Receive -> Result<Message, Error> = |ending, _| match ending.value {
        Value::Message(envelope, payload) => Ok(Message { envelope, payload }),
        _ => Err(error(ending.error)),
    };

    /// A probe: `Result<Envelope, Error>`.
    Probe -> Result<Envelope, Error> = |ending, _| match ending.value {
        Value::Landed(envelope) => Ok(envelope),
        _ => Err(error(ending.error)),
    };

    /// A claim: `Result<Claim, Error>`.
    Claim -> Result<crate::Claim<M>, Error> = |ending, worker| match (ending.value, worker) {
        (Value::Claim(id, envelope), Some(worker)) => Ok(crate::Claim::new(worker.clone(), id, envelope)),
        _ => Err(error(ending.error)),
    };

    /// A window's revoke: `Result<Buffer, Failure<Buffer>>`.
    Revoke -> Result<Buffer, Failure<Buffer>> = |ending, _| match (ending.owner, ending.value) {
        (Owner::Buffer(buffer), _) => Ok(buffer),
        (_, Value::Later(later)) => Err(Failure::new(error(ending.error), Err(Reclaim::new(later)))),
        _ => or_failure(None, ending.error),
    };

    /// A flush, a close, a shutdown, a lease's revoke or a wait for readiness: `Result<(), Error>`.
    Done -> Result<(), Error> = |ending, _| ending.error.map_or(Ok(()), Err);

    /// A wait for an endpoint's end: the `Error` that says why.
    Closed -> Error = |ending, _| error(ending.error);

    /// A connect: `Result<Endpoint, Error>`.
    Connect -> Result<Endpoint<M>, Error> = |ending, worker| match (ending.value, worker) {
        (Value::Peer(peer), Some(worker)) => Ok(Endpoint::with_hold(worker.clone(), peer)),
        _ => Err(error(ending.error)),
    };

    /// A wait for a connection to accept or reject: `Result<ConnectionRequest, Error>`.
    Incoming -> Result<ConnectionRequest<M>, Error> = |ending, worker| {
        Connect::conclude::<M>(None, ending, worker).map(ConnectionRequest::new)
    };

    /// An accept: `Result<Endpoint, Error>`.
    Accept -> Result<Endpoint<M>, Error> = |ending, worker| {
        Incoming::conclude::<M>(None, ending, worker).map(ConnectionRequest::accept)
    };
}

#[inline(always)]
fn received<D>(buffer: D, Envelope { tag, len, sender }: Envelope) -> Received<D> {
    Received { buffer, len, tag, sender }
}

fn or_failure<B>(buffer: Option<B>, failure: Option<Error>) -> Result<B, Failure<B>> {
    match (buffer, failure) {
        (Some(buffer), None) => Ok(buffer),
        (buffer, failure) => Err(Failure::new(error(failure), buffer.ok_or_else(Reclaim::never))),
    }
}

fn error(error: Option<Error>) -> Error {
    error.expect("a request without a value has an error")
}
