//! The kinds of request that take and receive an active message.

use std::marker::PhantomData;

use super::sealed::{Conclude, Restorer, Taker};
use super::{Operation, ReceiveInto, Yields, error, received};
use crate::engine::Handle;
use crate::protocol::{Ending, Landing, Posted};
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

impl<D: Destination> Operation for ActiveInto<D> {}

impl<D> Yields for ActiveInto<D> {
    type Buffer = D;
    type Brief = usize;
    type Output<M: Mode> = Result<Received<D>, Failure<D>>;
}

impl<D: Destination> Conclude for ActiveInto<D> {
    const RECEIVES: bool = true;

    fn restore(Restorer(protocol, data): Restorer<'_>, parked: usize) -> Posted<usize> {
        let parcel = protocol.unpark_active(parked);
        Posted::Slot(protocol.receive_parcel(parcel, data))
    }

    #[inline(always)]
    fn succeed<M: Mode>(buffer: D, parked: usize, worker: Option<Handle<M>>) -> Self::Output<M> {
        match worker.expect("it receives").enter(|engine| engine.protocol.consume_active(parked)) {
            Some(envelope) => Ok(received(buffer, envelope)),
            None => Err(Failure::new(Error::forked(), Ok(buffer))),
        }
    }

    fn conclude<M: Mode>(
        buffer: Option<D>,
        ending: Ending,
        _: Option<&Handle<M>>,
    ) -> Self::Output<M> {
        ReceiveInto::conclude::<M>(buffer, ending, None)
    }
}

/// The receive of an active message's parts: `Result<Vec<Buffer>, Error>`.
#[derive(Debug)]
pub enum Parts {}

impl Operation for Parts {}

impl Yields for Parts {
    type Buffer = Vec<Buffer>;
    type Brief = Landing;
    type Output<M: Mode> = Result<Vec<Buffer>, Error>;
}

impl Conclude for Parts {
    #[inline]
    fn take(Taker(protocol, id): Taker<'_>) -> Option<Landing> {
        protocol.take_landed(id)
    }

    fn succeed<M: Mode>(parts: Vec<Buffer>, _: Landing, _: Option<Handle<M>>) -> Self::Output<M> {
        Ok(parts)
    }

    fn conclude<M: Mode>(
        parts: Option<Vec<Buffer>>,
        ending: Ending,
        _: Option<&Handle<M>>,
    ) -> Self::Output<M> {
        Ok(ReceiveInto::conclude::<M>(parts, ending, None)?.buffer)
    }
}
