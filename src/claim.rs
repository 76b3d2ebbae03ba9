//! Looking at a tagged message before receiving it.

use std::fmt;

use crate::engine::{Engine, Handle};
use crate::memory::Held;
use crate::op::Operation;
use crate::protocol::{Id, Posted, Protocol, Verb};
use crate::{
    Destination, Endpoint, Envelope, GenericWorker, Mode, Request, Shared, TagPattern, op,
};

/// A tagged message that no other receive can match. Its bytes may still be with its sender.
///
/// Dropping it gives the message back, to be matched again.
#[must_use = "dropping a claim gives its message back"]
pub struct Claim<M: Mode = Shared> {
    worker: Handle<M>,
    /// None once a receive has it.
    message: Option<Id>,
    envelope: Envelope,
}

impl<M: Mode> Claim<M> {
    /// The message's tag, length and sender.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }

    /// Receives it in memory that the library sizes. It fails if the sender has aborted the message
    /// or gone before its bytes came.
    ///
    /// # Cancel safety
    /// As [`Endpoint::tag_recv`]: the message is given back.
    pub fn recv(self) -> Request<op::Receive, M> {
        self.receive(())
    }

    /// Receives it into `buffer`.
    ///
    /// # Cancel safety
    /// As [`Endpoint::tag_recv_into`]: the message is given back.
    pub fn recv_into<D: Destination>(self, buffer: D) -> Request<op::ReceiveInto<D>, M> {
        self.receive(buffer)
    }

    pub(crate) fn new(worker: Handle<M>, message: Id, envelope: Envelope) -> Self {
        Self { worker, message: Some(message), envelope }
    }

    fn receive<O: Operation>(mut self, buffer: O::Buffer) -> Request<O, M> {
        // If the buffer cannot be used, the claim is dropped with its message.
        Request::post(&self.worker, (Verb::TagReceive, None), buffer, |engine, data| {
            let message = self.message.take().expect("a claim is received once");
            Posted::Slot(engine.protocol.receive_claimed(message, data))
        })
    }
}

impl<M: Mode> Drop for Claim<M> {
    #[inline]
    fn drop(&mut self) {
        if let Some(message) = self.message {
            self.worker.enter(|engine| engine.protocol.release_claim(message));
        }
    }
}

impl<M: Mode> fmt::Debug for Claim<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.envelope).finish()
    }
}

macro_rules! probes {
    ($owner:ident, $whom:literal) => {
        #[doc = concat!("Probes and claims of tagged messages from ", $whom, ".")]
        impl<M: Mode> $owner<M> {
            /// Waits until a matching message is here that no receive has taken, and describes the
            /// oldest. Any receive may still take it.
            ///
            /// # Cancel safety
            /// It has no effect.
            pub fn tag_probe(&self, tag: impl Into<TagPattern>) -> Request<op::Probe, M> {
                await_message(self.scope(), Verb::Probe, tag.into())
            }

            /// The same without waiting, after one turn of progress if there is none.
            pub fn try_tag_probe(&self, tag: impl Into<TagPattern>) -> Option<Envelope> {
                look::<_, M>(self.scope(), tag.into(), Protocol::try_probe)
            }

            /// Matches a message as a receive does, and leaves it to be received later. That is not
            /// yet a match for a [synchronous send](Endpoint::tag_send_sync).
            ///
            /// # Cancel safety
            /// The message is given back.
            pub fn tag_claim(&self, tag: impl Into<TagPattern>) -> Request<op::Claim, M> {
                await_message(self.scope(), Verb::Claim, tag.into())
            }

            /// The same without waiting, after one turn of progress if there is none.
            pub fn try_tag_claim(&self, tag: impl Into<TagPattern>) -> Option<Claim<M>> {
                let (message, envelope) =
                    look::<_, M>(self.scope(), tag.into(), Protocol::try_claim)?;
                Some(Claim::new(self.scope().0.clone(), message, envelope))
            }
        }
    };
}

probes!(GenericWorker, "any peer");
probes!(Endpoint, "this peer");

/// A worker, and the one endpoint whose messages are wanted, if any.
pub(crate) type Scope<'a, M> = (&'a Handle<M>, Option<Id>);

#[inline]
fn await_message<O: Operation<Buffer = ()>, M: Mode>(
    (worker, from): Scope<'_, M>,
    verb: Verb,
    tag: TagPattern,
) -> Request<O, M> {
    Request::start(worker, |engine| engine.protocol.start_receive(verb, from, tag, Held::NOTHING))
}

fn look<T, M: Mode>(
    (worker, from): Scope<'_, M>,
    tag: TagPattern,
    find: fn(&mut Protocol, Option<Id>, TagPattern) -> Option<T>,
) -> Option<T> {
    let find = |engine: &mut Engine| find(&mut engine.protocol, from, tag);
    worker.enter(find)?.or_else(|| {
        worker.progress();
        worker.enter(find)?
    })
}
