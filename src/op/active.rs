//! The kinds of request that take and receive an active message.

use std::marker::PhantomData;

use super::sealed::{Conclude, Restorer, Taker};
use super::{Operation, ReceiveInto, Yields, error, received};
use crate::engine::{Engine, Handle};
use crate::protocol::{Ending, Posted};
use crate::{ActiveMessage, Buffer, Destination, Error, Failure, Mode, Received};

/// A wait for an active message: `Result<ActiveMessage, Error>`.
#[derive(Debug)]
pub enum Active {}

impl Operation for Active {}

impl Yields for Active {
    type Buffer = ();
    type Brief = usize;
    type Output<M: Mode> = Result<ActiveMessage<M>, Error>;
}

impl Conclude for Active {
    const RECEIVES: bool = true;

    fn restore(Restorer(protocol, _): Restorer<'_>, parked: usize) -> Posted<Self::Brief> {
        Posted::Slot(protocol.restore_active_wait(parked))
    }

    #[inline(always)]
    fn take(Taker(protocol, id): Taker<'_>) -> Option<Self::Brief> {
        protocol.take_active(id)
    }

    #[inline(always)]
    fn hurry(Taker(protocol, id): Taker<'_>) -> Option<Self::Brief> {
        protocol.watch_for_active(id)
    }

    #[inline(always)]
    fn succeed<M: Mode>((): (), parked: usize, worker: Option<Handle<M>>) -> Self::Output<M> {
        let worker = worker.expect("it receives");
        let parcel = worker.enter(|engine| engine.protocol.unpark_active(parked));
        Ok(ActiveMessage::new(worker, parcel.ok_or_else(Error::forked)?))
    }

    fn conclude<M: Mode>(_: Option<()>, ending: Ending, _: Option<&Handle<M>>) -> Self::Output<M> {
        Err(error(ending.error))
    }
}

/// The receive of an active message into buffers: `Result<Received<D>, Failure<D>>`.
#[derive(Debug)]
pub struct ActiveInto<D>(PhantomData<fn() -> D>);

/// The receive of an active message's parts: `Result<Vec<Buffer>, Error>`.
#[derive(Debug)]
pub enum Parts {}

/// Each yields what a tagged receive into its buffer would, after `$then`.
macro_rules! receives {
    ($(impl$(<$d:ident>)? for $name:ty: $buffer:ty => $output:ty = |$result:ident| $then:expr;)*) => {$(
        impl$(<$d: Destination>)? Operation for $name {}

        impl$(<$d>)? Yields for $name {
            type Buffer = $buffer;
            type Brief = usize;
            type Output<M: Mode> = $output;
        }

        impl$(<$d: Destination>)? Conclude for $name {
            const RECEIVES: bool = true;

            fn restore(Restorer(protocol, data): Restorer<'_>, parked: usize) -> Posted<Self::Brief> {
                let parcel = protocol.unpark_active(parked);
                Posted::Slot(protocol.receive_parcel(parcel, data))
            }

            #[inline(always)]
            fn succeed<M: Mode>(buffer: $buffer, parked: usize, worker: Option<Handle<M>>) -> Self::Output<M> {
                let consume = |engine: &mut Engine| engine.protocol.consume_active(parked);
                let $result = match worker.expect("it receives").enter(consume) {
                    Some(envelope) => Ok(received(buffer, envelope)),
                    None => Err(Failure::new(Error::forked(), Ok(buffer))),
                };
                $then
            }

            fn conclude<M: Mode>(buffer: Option<$buffer>, ending: Ending, _: Option<&Handle<M>>) -> Self::Output<M> {
                let $result = ReceiveInto::conclude::<M>(buffer, ending, None);
                $then
            }
        }
    )*};
}

receives! {
    impl<D> for ActiveInto<D>: D => Result<Received<D>, Failure<D>> = |result| result;
    impl for Parts: Vec<Buffer> => Result<Vec<Buffer>, Error> = |result| Ok(result?.buffer);
}
