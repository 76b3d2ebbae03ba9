//! The kinds of request that take and receive an active message.

use std::marker::PhantomData;

use super::sealed::{Conclude, Restorer, Taker};
use super::{Operation, ReceiveInto, Yields, error};
use crate::engine::Handle;
use crate::protocol::{ActiveLanding, Claimed, Ending, Head, Posted, ShortHead, Value};
use crate::{ActiveMessage, Buffer, Destination, Error, Failure, Mode, Received};

/// A wait for an active message: `Result<ActiveMessage, Error>`.
#[derive(Debug)]
pub enum Active {}

impl Operation for Active {}

impl Yields for Active {
    type Buffer = ();
    type Brief = Claimed<ShortHead>;
    type Output<M: Mode> = Result<ActiveMessage<M>, Error>;
}

impl Conclude for Active {
    const RECEIVES: bool = true;

    fn restore(Restorer(protocol, _): Restorer<'_>, claimed: Self::Brief) -> Posted<Self::Brief> {
        Posted::Slot(protocol.restore_claim(claimed.id))
    }

    #[inline(always)]
    fn take(Taker(protocol, id): Taker<'_>) -> Option<Self::Brief> {
        protocol.take_claim(id)
    }

    #[inline(always)]
    fn hurry(Taker(protocol, id): Taker<'_>) -> Option<Self::Brief> {
        protocol.watch_for_active(id)
    }

    #[inline(always)]
    fn succeed<M: Mode>(
        (): (),
        claimed: Self::Brief,
        worker: Option<Handle<M>>,
    ) -> Self::Output<M> {
        let Claimed { id, envelope, head } = claimed;
        let worker = worker.expect("it receives");
        Ok(ActiveMessage::new(worker, Claimed { id, envelope, head: Head::Short(head) }))
    }

    fn conclude<M: Mode>(
        _: Option<()>,
        ending: Ending,
        worker: Option<&Handle<M>>,
    ) -> Self::Output<M> {
        match (ending.value, worker) {
            (Value::Claim(claimed), Some(worker)) => {
                Ok(ActiveMessage::new(worker.clone(), claimed))
            }
            _ => Err(error(ending.error)),
        }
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
            type Brief = ActiveLanding;
            type Output<M: Mode> = $output;
        }

        impl$(<$d: Destination>)? Conclude for $name {
            const RECEIVES: bool = true;

            fn restore(Restorer(protocol, data): Restorer<'_>, brief: Self::Brief) -> Posted<Self::Brief> {
                Posted::Slot(protocol.restore_active(data, brief))
            }

            #[inline(always)]
            fn take(Taker(protocol, id): Taker<'_>) -> Option<Self::Brief> {
                protocol.take_landed(id).map(|landing| (landing, ShortHead::EMPTY))
            }

            #[inline(always)]
            fn succeed<M: Mode>(buffer: $buffer, brief: Self::Brief, _: Option<Handle<M>>) -> Self::Output<M> {
                let $result = ReceiveInto::succeed::<M>(buffer, brief.0, None);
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
