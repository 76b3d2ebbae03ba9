//! The kinds of [`Request`](crate::Request), by what each yields. They matter only where a
//! request's type has to be written out.

mod active;

use std::convert::Infallible;
use std::marker::PhantomData;

pub(crate) use self::active::Opened;
pub use self::active::{Active, ActiveInto, Parts};
use self::sealed::{Conclude, Restorer, Taker};
use crate::engine::Handle;
use crate::memory::Owner;
use crate::protocol::{Arrival, Ending, Id, Landing, Posted, Reading, Value};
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
    /// What a success adds to the buffer.
    #[doc(hidden)]
    type Brief: Send + Sync;
    /// The request's result.
    type Output<M: Mode>;
}

pub(crate) mod sealed {
    use super::{Ending, Error, Handle, Mode, Yields};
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

        /// Vacates the slot if the result is the commonest success. That is far cheaper than an `Ending`.
        fn take(_taker: Taker<'_>) -> Option<Self::Brief> {
            None
        }

        /// Ends and takes a pending request, if that can be done without a turn.
        fn hurry(_taker: Taker<'_>) -> Option<Self::Brief> {
            None
        }

        /// Finds the result in any ending, while the request still has its buffer.
        fn settle(ending: Ending) -> Result<Self::Brief, Error>;

        /// There is a worker if the request receives, or had a slot. The buffer is best taken last: kept
        /// across a call that may unwind, it is copied through memory.
        fn succeed<M: Mode>(
            buffer: impl FnOnce() -> Self::Buffer,
            brief: Self::Brief,
            worker: Option<Handle<M>>,
        ) -> Self::Output<M>;

        /// There is no buffer if the result was taken before.
        fn fail<M: Mode>(buffer: Option<Self::Buffer>, error: Error) -> Self::Output<M>;
    }
}

/// The `fail` of a kind whose failure has the buffer, or has none.
macro_rules! fails {
    ($buffer:pat_param, $error:ident => $failure:expr) => {
        #[inline(always)]
        fn fail<M: Mode>($buffer: Option<Self::Buffer>, $error: Error) -> Self::Output<M> {
            Err($failure)
        }
    };
    (with buffer) => {
        fails!(buffer, error => Failure::with(error, buffer));
    };
    () => {
        fails!(_, error => error);
    };
}
use fails;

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
    fn succeed<M: Mode>(
        buffer: impl FnOnce() -> B,
        (): (),
        worker: Option<Handle<M>>,
    ) -> Self::Output<M> {
        drop(worker);
        Ok(buffer())
    }

    fn settle(ending: Ending) -> Result<(), Error> {
        ending.into_value().map(drop)
    }

    fails!(with buffer);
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
    fn succeed<M: Mode>(
        buffer: impl FnOnce() -> D,
        landing: Landing,
        worker: Option<Handle<M>>,
    ) -> Self::Output<M> {
        if is_inherited::<M>(worker) {
            return Self::fail::<M>(Some(buffer()), Error::forked());
        }
        Ok(received(buffer(), landing.envelope))
    }

    fn settle(mut ending: Ending) -> Result<Landing, Error> {
        let envelope = ending.land();
        ending.into_value()?;
        Ok(Landing::consumed(envelope.expect("a receive has a message or an error")))
    }

    fails!(with buffer);
}

/// A library-sized tagged receive: `Result<Message, Error>`.
#[derive(Debug)]
pub enum Receive {}

impl Operation for Receive {}

impl Yields for Receive {
    type Buffer = ();
    type Brief = Arrival;
    type Output<M: Mode> = Result<Message, Error>;
}

impl Conclude for Receive {
    const RECEIVES: bool = true;

    fn restore(Restorer(protocol, _): Restorer<'_>, arrival: Arrival) -> Posted<Arrival> {
        Posted::Slot(protocol.restore_arrival(arrival))
    }

    #[inline(always)]
    fn hurry(Taker(protocol, id): Taker<'_>) -> Option<Arrival> {
        protocol.watch_for_any_size(id)
    }

    #[inline(always)]
    fn succeed<M: Mode>(
        unit: impl FnOnce(),
        arrival: Arrival,
        worker: Option<Handle<M>>,
    ) -> Self::Output<M> {
        unit();
        if is_inherited::<M>(worker) {
            return Err(Error::forked());
        }
        Ok(Message { envelope: arrival.landing.envelope, payload: arrival.payload })
    }

    fn settle(ending: Ending) -> Result<Arrival, Error> {
        let Value::Message(envelope, payload) = ending.into_value()? else {
            unreachable!("a receive has a message or an error")
        };
        Ok(Arrival { landing: Landing::consumed(envelope), payload })
    }

    fails!();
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
    fn take(Taker(protocol, id): Taker<'_>) -> Option<Reading> {
        protocol.take_read(id)
    }

    #[inline(always)]
    fn hurry(Taker(protocol, id): Taker<'_>) -> Option<Reading> {
        protocol.watch_stream(id)
    }

    #[inline(always)]
    fn succeed<M: Mode>(
        buffer: impl FnOnce() -> D,
        reading: Reading,
        worker: Option<Handle<M>>,
    ) -> Self::Output<M> {
        if let (Some(worker), Some(peer)) = (worker, reading.untaken) {
            worker.enter(
                #[inline(always)]
                |engine| engine.protocol.hand_over_read(peer),
            );
        }
        Ok((buffer(), reading.len))
    }

    fn settle(ending: Ending) -> Result<Reading, Error> {
        let len = if let Value::Count(len) = ending.into_value()? { len } else { 0 };
        Ok(Reading { len, untaken: None })
    }

    fails!(with buffer);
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
            fn succeed<M: Mode>(unit: impl FnOnce(), old: u64, _: Option<Handle<M>>) -> Self::Output<M> {
                unit();
                Ok($yield(old))
            }

            fn settle(ending: Ending) -> Result<u64, Error> {
                ending.into_value().map(|_| 0)
            }

            fails!();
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

/// Kinds that always take a slot. The first closure makes the brief, and the second the success.
macro_rules! without_buffer {
    ($($(#[$doc:meta])* $name:ident: $brief:ty = |$ending:ident| $settle:expr,
        $success:ty = |$it:pat_param, $worker:pat_param| $succeed:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub enum $name {}

        impl Operation for $name {}

        impl Yields for $name {
            type Buffer = ();
            type Brief = $brief;
            type Output<M: Mode> = Result<$success, Error>;
        }

        impl Conclude for $name {
            fn settle($ending: Ending) -> Result<$brief, Error> {
                $settle
            }

            fn succeed<M: Mode>(unit: impl FnOnce(), $it: $brief, worker: Option<Handle<M>>) -> Self::Output<M> {
                unit();
                let $worker = worker.expect("it had a slot");
                Ok($succeed)
            }

            fails!();
        }
    )*};
}

without_buffer! {
    /// A probe: `Result<Envelope, Error>`.
    Probe: Envelope = |ending| match ending.into_value()? {
        Value::Landed(envelope) => Ok(envelope),
        _ => unreachable!("a probe has seen a message"),
    }, Envelope = |envelope, _| envelope;

    /// A claim: `Result<Claim, Error>`.
    Claim: (Id, Envelope) = |ending| match ending.into_value()? {
        Value::Claim(id, envelope) => Ok((id, envelope)),
        _ => unreachable!("a claim has a message"),
    }, crate::Claim<M> = |(id, envelope), worker| crate::Claim::new(worker, id, envelope);

    /// A flush, a close, a shutdown, a lease's revoke or a wait for readiness: `Result<(), Error>`.
    Done: () = |ending| ending.into_value().map(drop), () = |(), _| ();

    /// A connect: `Result<Endpoint, Error>`.
    Connect: Id = |ending| match ending.into_value()? {
        Value::Peer(peer) => Ok(peer),
        _ => unreachable!("a connection has an endpoint"),
    }, Endpoint<M> = |peer, worker| Endpoint::with_hold(worker, peer);

    /// A wait for a connection to accept or reject: `Result<ConnectionRequest, Error>`.
    Incoming: Id = |ending| Connect::settle(ending),
    ConnectionRequest<M> = |peer, worker| ConnectionRequest::new(Endpoint::with_hold(worker, peer));

    /// An accept: `Result<Endpoint, Error>`.
    Accept: Id = |ending| Connect::settle(ending),
    Endpoint<M> = |peer, worker| ConnectionRequest::new(Endpoint::with_hold(worker, peer)).accept();
}

/// A window's revoke: `Result<Buffer, Failure<Buffer>>`.
#[derive(Debug)]
pub enum Revoke {}

impl Operation for Revoke {}

impl Yields for Revoke {
    type Buffer = ();
    type Brief = Result<Buffer, Failure<Buffer>>;
    type Output<M: Mode> = Result<Buffer, Failure<Buffer>>;
}

impl Conclude for Revoke {
    fn settle(ending: Ending) -> Result<Self::Brief, Error> {
        let error = || ending.error.expect("a revoke has its buffer or an error");
        match (ending.owner, ending.value) {
            (Owner::Buffer(buffer), _) => Ok(Ok(buffer)),
            (_, Value::Later(later)) => Ok(Err(Failure::new(error(), Err(Reclaim::new(later))))),
            _ => Err(error()),
        }
    }

    fn succeed<M: Mode>(
        unit: impl FnOnce(),
        result: Self::Brief,
        _: Option<Handle<M>>,
    ) -> Self::Output<M> {
        unit();
        result
    }

    fails!(_, error => Failure::with(error, None));
}

/// A wait for an endpoint's end: the `Error` that says why.
#[derive(Debug)]
pub enum Closed {}

impl Operation for Closed {}

impl Yields for Closed {
    type Buffer = ();
    type Brief = Infallible;
    type Output<M: Mode> = Error;
}

impl Conclude for Closed {
    fn settle(ending: Ending) -> Result<Infallible, Error> {
        Err(ending.error.expect("an endpoint ends for a reason"))
    }

    fn succeed<M: Mode>(unit: impl FnOnce(), brief: Infallible, _: Option<Handle<M>>) -> Error {
        unit();
        match brief {}
    }

    fn fail<M: Mode>(_: Option<()>, reason: Error) -> Error {
        reason
    }
}

/// A message that a receive had taken before a fork is the parent's, as its memory may be.
#[inline(always)]
fn is_inherited<M: Mode>(worker: Option<Handle<M>>) -> bool {
    worker.is_some_and(|worker| worker.is_inherited())
}

#[inline(always)]
fn received<D>(buffer: D, Envelope { tag, len, sender }: Envelope) -> Received<D> {
    Received { buffer, len, tag, sender }
}
