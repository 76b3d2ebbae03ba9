//! The kinds of request that take and receive an active message.

use std::marker::PhantomData;

use super::sealed::{Conclude, Restorer, Taker};
use super::{Operation, ReceiveInto, Yields, fails, received};
use crate::engine::Handle;
use crate::protocol::{Ending, Landing, Parcel, Posted};
use crate::{ActiveMessage, Buffer, Destination, Envelope, Error, Failure, Mode, Received};

/// A wait for an active message: `Result<ActiveMessage, Error>`.
#[derive(Debug)]
pub enum Active {}

impl Operation for Active {}

impl Yields for Active {
    type Buffer = ();
    type Brief = Box<Parcel>;
    type Output<M: Mode> = Result<ActiveMessage<M>, Error>;
}

impl Conclude for Active {
    const RECEIVES: bool = true;

    fn restore(Restorer(protocol, _): Restorer<'_>, parcel: Box<Parcel>) -> Posted<Self::Brief> {
        Posted::Slot(protocol.restore_active_wait(parcel))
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
    fn succeed<M: Mode>(
        unit: impl FnOnce(),
        parcel: Box<Parcel>,
        worker: Option<Handle<M>>,
    ) -> Self::Output<M> {
        unit();
        let worker = worker.expect("it receives");
        if worker.is_inherited() {
            Err(Error::forked())
        } else {
            Ok(ActiveMessage::new(worker, parcel))
        }
    }

    fn settle(ending: Ending) -> Result<Box<Parcel>, Error> {
        Err(ending.error.expect("`take` takes every success"))
    }

    fails!();
}

/// The receive of an active message into buffers: `Result<Received<D>, Failure<D>>`.
#[derive(Debug)]
pub struct ActiveInto<D>(PhantomData<fn() -> D>);

impl<D: Destination> Operation for ActiveInto<D> {}

impl<D> Yields for ActiveInto<D> {
    type Buffer = D;
    type Brief = Opened;
    type Output<M: Mode> = Result<Received<D>, Failure<D>>;
}

impl<D: Destination> Conclude for ActiveInto<D> {
    const RECEIVES: bool = true;

    fn restore(Restorer(protocol, data): Restorer<'_>, opened: Opened) -> Posted<Opened> {
        let Opened::AtOnce(parcel) = opened else { unreachable!("it has just been posted") };
        Posted::Slot(protocol.receive_parcel(parcel, data))
    }

    #[inline(always)]
    fn succeed<M: Mode>(
        buffer: impl FnOnce() -> D,
        opened: Opened,
        worker: Option<Handle<M>>,
    ) -> Self::Output<M> {
        let envelope = match opened {
            Opened::AtOnce(parcel) => worker.expect("it receives").enter(
                #[inline(always)]
                |engine| engine.protocol.consume_active(parcel),
            ),
            Opened::Later(envelope) => {
                drop(worker);
                Some(envelope)
            }
        };
        match envelope {
            Some(envelope) => Ok(received(buffer(), envelope)),
            None => Self::fail::<M>(Some(buffer()), Error::forked()),
        }
    }

    fn settle(ending: Ending) -> Result<Opened, Error> {
        ReceiveInto::<D>::settle(ending).map(|landing| Opened::Later(landing.envelope))
    }

    fails!(with buffer);
}

/// An active message whose parts are in its receive's buffers.
pub enum Opened {
    /// It keeps its parcel until it is handed over, in case it is given back.
    AtOnce(Box<Parcel>),
    Later(Envelope),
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

    fn succeed<M: Mode>(
        parts: impl FnOnce() -> Vec<Buffer>,
        _: Landing,
        _: Option<Handle<M>>,
    ) -> Self::Output<M> {
        Ok(parts())
    }

    fn settle(ending: Ending) -> Result<Landing, Error> {
        ReceiveInto::<Buffer>::settle(ending)
    }

    fails!();
}
