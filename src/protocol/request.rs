//! A request's life: it starts, ends exactly once, and is then taken or discarded.

use std::sync::Arc;
use std::task::Waker;

use futures_channel::oneshot;
use ucp_transport::{Registrations, Span};

use super::table::enqueue;
use super::timers::Timer;
use super::trace::Event;
use super::{Id, Protocol, Verb, messages, rma, stream};
use crate::memory::{Held, Owner, Payload, Region};
use crate::{Buffer, Envelope, Error, ErrorKind};

/// What a request is doing.
#[derive(Clone, Copy)]
pub(super) enum Op {
    /// Nothing that has to be undone.
    Waiting,
    /// The lane has all of it, and has not been flushed.
    Leaving,
    /// A flush that has ended with an earlier operation's failure.
    Reporting,
    Send(messages::Send),
    Receive(messages::Receive),
    StreamSend(stream::Send),
    StreamReceive(stream::Receive),
    Transfer(rma::Transfer),
    Atomic(rma::Atomic),
    /// An atomic that has found this value.
    Fetched(u64),
    /// Waiting for its parts.
    Group,
    /// A batch whose bytes have all arrived, and whose notice is this send.
    Notifying(Id),
    /// Waiting on this listener.
    Accepting(Id),
}

/// What posting came to.
pub enum Posted<T> {
    Slot(Id),
    /// It succeeded at once.
    Ended(T),
}

/// All that an ended request hands to its caller.
pub struct Ending {
    /// Valid while the caller has the buffer, or `owner` does.
    data: Held,
    pub(crate) owner: Owner,
    pub(crate) error: Option<Error>,
    pub(crate) value: Value,
}

pub(crate) enum Value {
    Nothing,
    /// This many stream bytes are in the buffer.
    Count(usize),
    /// This message is in the buffer, or has been seen.
    Landed(Envelope),
    /// This message is not in the buffer yet, or there is no buffer.
    Message(Envelope, Payload),
    /// This message has been claimed.
    Claim(Id, Envelope),
    /// An endpoint, with a hold on it.
    Peer(Id),
    /// The buffer will come this way.
    Later(oneshot::Receiver<Buffer>),
}

impl Ending {
    pub(crate) fn into_value(self) -> Result<Value, Error> {
        self.error.map_or(Ok(self.value), Err)
    }

    /// Copies a message that waited in library memory to the buffer. This can take long, so it is
    /// left until the worker's lock has been released.
    #[inline]
    pub(crate) fn land(&mut self) -> Option<Envelope> {
        match &self.value {
            Value::Landed(envelope) => Some(*envelope),
            Value::Message(envelope, payload) => {
                self.data.fill(Span::new(payload.bytes()));
                Some(*envelope)
            }
            _ => None,
        }
    }
}

/// Work that may run user code, or take long.
pub(crate) enum Deferred {
    Wake(Waker),
    DropWaker(Waker),
    DropData(Owner),
    DropRegions(Vec<Arc<Region>>),
    Deregister(Box<Registrations>),
    Land(Box<Ending>),
    Deliver(oneshot::Sender<Buffer>, Buffer),
    Trace(Box<Event>),
}

impl Deferred {
    pub fn run(self) {
        match self {
            Self::Wake(waker) => waker.wake(),
            Self::DropWaker(waker) => drop(waker),
            Self::DropData(data) => drop(data),
            Self::DropRegions(regions) => drop(regions),
            Self::Deregister(registrations) => drop(registrations),
            Self::Land(mut ending) => drop(ending.land()),
            Self::Deliver(sender, data) => drop(sender.send(data)),
            Self::Trace(event) => event.emit(),
        }
    }
}

impl Protocol {
    #[inline(always)]
    pub(super) fn start(&mut self, verb: Verb, peer: Option<Id>, data: Held, op: Op) -> Id {
        let len = data.len();
        let (id, slot) = self.requests.occupy();
        (slot.verb, slot.peer, slot.data, slot.op, slot.weight) = (verb, peer, data, op, len);
        if let Some(peer) = peer {
            let peer = &mut *self.peers[peer];
            peer.holds += usize::from(verb != Verb::Closed);
            if verb.is_outbound() {
                slot.epoch = peer.epochs.begin(len);
            }
            enqueue(&mut peer.requests, id, |id| self.requests.is_pending(*id));
        }
        id
    }

    /// Gives a slot what keeps its bytes valid, unless that is still the caller.
    pub fn entrust(&mut self, id: Id, owner: Owner) {
        if !owner.is_caller() {
            self.requests[id].owner.adopt(owner);
        }
    }

    /// A request that fails at once. It takes a slot so that, if it is detached, a flush tells.
    #[cold]
    pub fn refuse(&mut self, verb: Verb, peer: Option<Id>, data: Held, error: Error) -> Id {
        let id = self.start(verb, peer, data, Op::Waiting);
        self.fail(id, error);
        id
    }

    /// A request that has nothing to wait for.
    pub(super) fn succeed(&mut self, verb: Verb, peer: Option<Id>) -> Id {
        let id = self.start(verb, peer, Held::NOTHING, Op::Waiting);
        self.finish(id);
        id
    }

    /// Ends an outbound request whose last frame the lane has taken, once that frame is on its way.
    #[inline]
    pub(super) fn finish_when_gone(&mut self, peer: Id, id: Id) {
        let peer = &mut self.peers[peer];
        if peer.out.held {
            self.requests[id].op = Op::Leaving;
            peer.leaving.push(id);
        } else {
            self.finish(id);
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, id: Id, mut error: Error) {
        let slot = &self.requests[id];
        if let Some(peer) = slot.peer {
            error = self.peers[peer].blame(error);
        }
        if slot.verb != Verb::Closed && error.operation().is_none() {
            error = error.during(slot.verb.name());
        }
        if !matches!(slot.verb, Verb::Closed | Verb::Part) {
            let counts =
                slot.peer.map_or(&mut self.retired_counts, |peer| &mut self.peers[peer].counts);
            counts.failed += 1;
            self.trace(|| Event::Failed(error.clone()));
        }
        self.requests[id].error = Some(error);
        self.finish(id);
    }

    /// Ends a request: with success, unless `fail` has given it an error.
    #[inline(always)]
    pub(super) fn finish(&mut self, id: Id) {
        let slot = &mut self.requests[id];
        debug_assert!(!slot.ended, "a request ends exactly once");
        (slot.ended, self.stirred, self.has_news) = (true, true, true);
        let receives = matches!(slot.verb, Verb::TagReceive | Verb::StreamReceive);
        if !receives || !slot.observed || slot.waker.is_some() || slot.deadline.is_some() {
            self.announce_end(id);
        }
    }

    fn count_end(&mut self, id: Id, request: Id) {
        let (slot, peer) = (&self.requests[request], &mut *self.peers[id]);
        // A flush that is already waiting must not report success for what the user wanted sent.
        let flushed = slot.epoch < peer.epochs.current();
        let recalled =
            |error: &Error| matches!(error.kind(), ErrorKind::Aborted | ErrorKind::TimedOut);
        let fault = slot.error.as_ref().filter(|it| !slot.observed || (flushed && !recalled(it)));
        if slot.error.is_none() {
            peer.counts.add(slot.verb, slot.weight);
        }
        if peer.epochs.end(slot.epoch, slot.weight, peer.out.sent, fault) || !peer.fences.is_empty()
        {
            self.activate(id);
        }
    }

    #[inline(never)]
    fn announce_end(&mut self, id: Id) {
        let slot = &mut self.requests[id];
        (slot.grant, slot.course) = (None, None);
        if !slot.busy {
            self.deferred.extend(slot.waker.take().map(Deferred::Wake));
        }
        if let Some(deadline) = slot.deadline.take() {
            self.timers.remove(&(deadline, Timer::Deadline(id)));
        }
        if slot.is_unobserved() && !slot.busy {
            self.unobserved.push(id);
        }
        match slot.peer {
            Some(peer) if slot.verb.is_outbound() => self.count_end(peer, id),
            // It has no hold, so the peer may be gone by the time that it is taken.
            Some(_) if slot.verb == Verb::Closed => slot.peer = None,
            _ => {}
        }
    }

    /// No device or part is using a request's bytes any more.
    pub(super) fn quieten(&mut self, id: Id) {
        let slot = &mut self.requests[id];
        slot.busy = false;
        if slot.ended {
            (self.stirred, self.has_news) = (true, true);
            slot.unpin();
            self.deferred.extend(slot.waker.take().map(Deferred::Wake));
            if slot.is_unobserved() {
                self.unobserved.push(id);
            }
        }
    }

    /// Whether the request's result can be taken.
    #[inline]
    pub fn has_ended(&self, id: Id) -> bool {
        self.requests[id].is_over()
    }

    /// Hands over an ended request's result. This is the moment at which a receive consumes.
    ///
    /// The `take_` methods do the same for the commonest results, at a fraction of the cost,
    /// and leave any other where it is.
    pub fn take(&mut self, id: Id) -> Ending {
        let slot = &mut self.requests[id];
        let (op, error) = (std::mem::replace(&mut slot.op, Op::Waiting), slot.error.take());
        let verb = slot.verb;
        let connects = matches!(verb, Verb::Connect | Verb::Accept) && error.is_none();
        let value = match (op, slot.peer) {
            (Op::Receive(receive), _) => self.consume(receive, error.as_ref()),
            (Op::StreamReceive(receive), Some(peer)) => {
                self.fill_stream(peer);
                Value::Count(receive.filled)
            }
            _ if verb == Verb::Revoke => {
                self.revokes.take_reclaim(id).map_or(Value::Nothing, Value::Later)
            }
            (_, Some(peer)) if connects => {
                self.hold(peer);
                Value::Peer(peer)
            }
            _ => Value::Nothing,
        };
        let slot = &mut self.requests[id];
        let ending =
            Ending { data: slot.data.take(), owner: std::mem::take(&mut slot.owner), error, value };
        self.vacate(id);
        ending
    }

    /// Takes a send, a put or a get if it has succeeded.
    #[inline]
    pub fn take_success(&mut self, id: Id) -> bool {
        let succeeded = self.requests[id].error.is_none();
        if succeeded {
            self.vacate(id);
        }
        succeeded
    }

    /// Frees a slot that has no error left in it.
    #[inline(always)]
    pub(super) fn vacate(&mut self, id: Id) {
        let slot = self.requests.vacate(id);
        let (peer, observed) = (slot.peer, slot.observed);
        if !slot.owner.is_caller() {
            let owner = std::mem::take(&mut slot.owner);
            self.drop_later(owner);
        }
        if let (Some(peer), true) = (peer, observed) {
            self.release(peer);
        }
    }

    /// Lets a request finish unobserved.
    pub fn detach(&mut self, id: Id) {
        let slot = &mut self.requests[id];
        slot.observed = false;
        self.deferred.extend(slot.waker.take().map(Deferred::DropWaker));
        if slot.is_over() {
            self.unobserved.push(id);
        }
        let Some(peer) = slot.peer.filter(|_| slot.verb != Verb::Closed) else { return };
        if let Some(error) = &slot.error
            && (slot.verb.is_outbound() || matches!(slot.op, Op::Reporting))
        {
            let state = &mut self.peers[peer];
            state.epochs.add_fault(error);
            state.loss_reported = false;
        }
        self.release(peer);
    }

    /// Has `waker` woken when the request ends, or returns false if it has.
    pub fn set_waker(&mut self, id: Id, waker: Waker) -> bool {
        let slot = self.requests.awaited(id);
        let pending = slot.is_some();
        let spare = if let Some(slot) = slot { slot.waker.replace(waker) } else { Some(waker) };
        self.deferred.extend(spare.map(Deferred::DropWaker));
        pending
    }

    /// Wakes whoever waits for a request that has not ended, and returns whether anyone did.
    pub fn wake_early(&mut self, id: Id) -> bool {
        let waker = self.requests.awaited(id).and_then(|slot| slot.waker.take());
        waker.map(|waker| self.deferred.push(Deferred::Wake(waker))).is_some()
    }

    /// Gets rid of a result that nobody wants.
    pub(super) fn dispose(&mut self, ending: Ending) {
        match ending.value {
            Value::Peer(peer) => self.release(peer),
            Value::Claim(id, _) => self.release_claim(id),
            Value::Message(..) | Value::Later(_) => {
                return self.deferred.push(Deferred::Land(Box::new(ending)));
            }
            _ => {}
        }
        self.drop_later(ending.owner);
    }

    #[inline(never)]
    pub(super) fn drop_later(&mut self, owner: Owner) {
        if !owner.is_caller() {
            self.deferred.push(Deferred::DropData(owner));
        }
    }
}
