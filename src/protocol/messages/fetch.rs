//! The receiving side of an announced message: where its bytes go, and asking for them in frames.

use std::collections::BTreeMap;

use ucp_transport::{Incoming, SpanMut};

use super::lists::Pattern;
use super::matching::{Body, Matching, Message};
use super::{Kind, Loan, Parcel, Receive};
use crate::memory::{Lodging, Payload};
use crate::protocol::credit::{Class, MESSAGE_OVERHEAD, active_cost};
use crate::protocol::request::Op;
use crate::protocol::service::Step;
use crate::protocol::slots::Slots;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Protocol, Verb};
use crate::{Buffer, EndpointId, Envelope, Error, ErrorKind};

/// One peer's messages that it is waiting to hear of.
#[derive(Default)]
pub(in crate::protocol) struct Inbound {
    pub(super) announced: BTreeMap<u64, Id>,
    pub(super) next_seq: u64,
    /// That of the next active message to be announced, and how much of it has come.
    pub(super) head: Option<(Box<Parcel>, usize)>,
    /// Those in this range are awaited by the sender's flush, and may not be moving yet.
    hastened: std::ops::Range<u64>,
}

/// How a send ends that has waited for its receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) enum Verdict {
    Taken,
    TooLarge,
    Rejected,
    Recalled,
}

/// A message whose bytes are still with its sender.
pub(super) struct Remote {
    pub seq: u64,
    /// Where they go, if not to the matching receive's buffer.
    pub storage: Option<Buffer>,
    /// How to read them, unless they must come in frames.
    pub loan: Option<Loan>,
    /// Whether a fetch may be answered with a loan. It may not once one has failed.
    pub may_borrow: bool,
    /// The haul that is reading them.
    pub haul: Option<Id>,
    /// How many have come, if they are coming.
    pub done: Option<usize>,
    /// Tells this transfer's frames from those of one that was abandoned.
    pub attempt: u64,
}

impl Remote {
    pub fn is_moving(&self) -> bool {
        self.done.is_some()
    }

    /// The frame that asks for the bytes `from` an offset on.
    pub fn fetch(&mut self, from: usize) -> Frame {
        self.done = Some(from);
        Frame::Fetch { seq: self.seq, attempt: self.attempt, from, lend: self.may_borrow }
    }
}

impl Inbound {
    pub(super) fn check_turn(&self, seq: u64) -> Result<(), Error> {
        let due = seq == self.next_seq;
        if due { Ok(()) } else { Err(Error::protocol("an announcement out of sequence")) }
    }

    /// Notes the message whose turn it is.
    pub(super) fn add(&mut self, message: Id) {
        self.announced.insert(self.next_seq, message);
        self.next_seq += 1;
    }
}

impl Matching {
    /// Where a message's bytes go, if not to a receive's buffer.
    pub fn storage(&mut self, message: Id) -> Option<Lodging<'_>> {
        self.messages[message].remote()?.storage.as_mut().map(Lodging::from)
    }
}

impl Message {
    pub(super) fn remote(&mut self) -> Option<&mut Remote> {
        if let Body::Remote(remote) = &mut self.body { Some(remote) } else { None }
    }

    /// The transfer's state and its destination, if one is under way.
    pub(super) fn transfer<'a>(
        &'a mut self,
        requests: &'a Slots,
    ) -> Option<(&'a mut usize, Option<&'a Loan>, u64, Lodging<'a>)> {
        let Body::Remote(remote) = &mut self.body else { return None };
        let done = remote.done.as_mut()?;
        let into = match &mut remote.storage {
            Some(storage) => storage.into(),
            None => (&requests[self.receive?].data).into(),
        };
        Some((done, remote.loan.as_ref(), remote.attempt, into))
    }
}

impl Protocol {
    pub(in crate::protocol) fn on_announce(
        &mut self,
        peer: Id,
        seq: u64,
        (tag, kind): (u64, Kind),
        len: usize,
        loan: Option<Loan>,
    ) -> Result<(), Error> {
        self.peers[peer].messages_in.check_turn(seq)?;
        let envelope = Envelope { tag, len, sender: EndpointId(peer) };
        let parcel = (kind == Kind::Active).then(|| self.take_head(envelope)).transpose()?;
        let credit = parcel.as_ref().map_or(0, |parcel| active_cost(parcel.shape.size()));
        let (class, cost) =
            if parcel.is_some() { (Class::Active, credit) } else { (Class::Announced, 1) };
        self.check_credit(peer, class, cost)?;
        self.spend(peer, class, cost, true);
        let remote = Remote {
            seq,
            storage: None,
            loan,
            may_borrow: true,
            haul: None,
            done: None,
            attempt: 0,
        };
        let sync = (kind == Kind::Sync).then_some(seq);
        let message =
            Message { parcel, sync, credit, ..Message::new(envelope, Body::Remote(remote)) };
        let message = self.matching.messages.insert(message);
        self.peers[peer].messages_in.add(message);
        self.offer(message);
        Ok(())
    }

    /// Starts moving a message to `storage`, or else to its receive's buffer.
    pub(super) fn start_fetch(&mut self, id: Id, storage: Option<Buffer>) {
        if let Some(remote) = self.matching.messages[id].remote() {
            remote.storage = storage;
        }
        self.restart_fetch(id);
    }

    pub(super) fn restart_fetch(&mut self, id: Id) {
        let message = &mut self.matching.messages[id];
        let Envelope { len, sender: EndpointId(peer), .. } = message.envelope;
        let Some(remote) = message.remote() else { return };
        remote.attempt += 1;
        remote.loan.take_if(|loan| loan.range != (0..len));
        if remote.loan.is_some() {
            remote.done = Some(0);
            self.start_pull(peer, id);
        } else {
            let fetch = remote.fetch(0);
            self.queue_control(peer, fetch);
        }
    }

    /// Takes a transfer off a receive's buffer. It goes on elsewhere if the receive was dropped
    /// (`for_good`), and otherwise stops, to start again for the next receive.
    pub(super) fn divert_fetch(&mut self, id: Id, receive: Id, for_good: bool) {
        let message = &mut self.matching.messages[id];
        let Envelope { len, sender: EndpointId(peer), .. } = message.envelope;
        let Some(remote @ &mut Remote { seq, storage: None, done: Some(done), .. }) =
            message.remote()
        else {
            return;
        };
        let (haul, by_rail) = (remote.haul, remote.loan.as_ref().is_some_and(Loan::is_by_rail));
        let kept = for_good.then(|| self.keep_buffer(receive, len)).flatten();
        // Pieces on rails arrive in any order, and go on arriving where they were sent.
        let restarts = by_rail && kept.is_none();
        match haul {
            Some(haul) if restarts => drop(self.abandon_haul(peer, haul, None)),
            Some(haul) => self.evict_lodger(peer, haul),
            None => {}
        }
        let storage = kept.or_else(|| {
            let mut storage = for_good.then(|| self.context.allocate(len, false).ok())??;
            self.requests[receive].data.copy_to(SpanMut::new(&mut storage[..done]));
            Some(storage)
        });
        let Some(remote) = self.matching.messages[id].remote() else { return };
        remote.storage = storage;
        remote.haul.take_if(|_| restarts);
        if remote.storage.is_none() {
            let fetch = remote.fetch(0);
            remote.done = None;
            let unsent = self.peers[peer].out.control.pop_back_if(|last| *last == fetch).is_some();
            if remote.loan.is_none() && !unsent {
                self.queue_control(peer, Frame::Stop { seq });
            }
        } else if restarts {
            self.restart_fetch(id);
        }
    }

    pub(in crate::protocol) fn on_data(
        &mut self,
        peer: Id,
        seq: u64,
        attempt: u64,
        offset: usize,
        incoming: &Incoming,
    ) -> Result<Step, Error> {
        let state = &mut *self.peers[peer];
        let id = state.messages_in.announced.get(&seq).copied();
        let len = id.map_or(0, |id| self.matching.messages[id].envelope.len);
        let transfer = id.and_then(|id| self.matching.messages[id].transfer(&self.requests));
        let current = transfer.filter(|(_, loan, now, _)| loan.is_none() && *now == attempt);
        let (Some(id), Some((done, _, _, into))) = (id, current) else {
            state.out.lane.skip();
            return Ok(Step::Took(incoming.left()));
        };
        if offset.checked_add(incoming.done) != Some(*done) || incoming.left() > len - *done {
            return Err(Error::protocol("a piece of a message that does not fit it"));
        }
        let moved = state.out.read_rooms(into.rooms(*done..*done + incoming.left()));
        *done += moved;
        if *done == len {
            self.arrived(id);
        }
        Ok(Step::Took(moved))
    }

    /// The last byte is here, and the sender can no longer take the message back.
    pub(super) fn arrived(&mut self, id: Id) {
        let message = &mut self.matching.messages[id];
        let (Envelope { len, sender: EndpointId(peer), .. }, receive) =
            (message.envelope, message.receive);
        let Some(remote) = message.remote() else { return };
        let (seq, storage) = (remote.seq, remote.storage.take());
        self.strip(id, storage.map_or(Body::Landed, |it| Body::Here(Payload::Memory(it))));
        self.peers[peer].counts.add(Verb::TagReceive, len);
        self.queue_control(peer, Frame::Done { seq, verdict: Verdict::Taken });
        if let Some(receive) = receive.filter(|receive| self.requests.is_pending(*receive)) {
            self.requests[receive].op = Op::Receive(Receive::Claimed(id));
            self.finish(receive);
        }
    }

    /// Tells the sender that a message was consumed without its bytes.
    pub(super) fn decline(&mut self, id: Id, verdict: Verdict) {
        let message = &mut self.matching.messages[id];
        let peer = message.envelope.sender.0;
        if let Some(&mut Remote { seq, .. }) = message.remote() {
            self.signal(peer, Frame::Done { seq, verdict });
        }
    }

    pub(super) fn end_announcement(&mut self, peer: Id, seq: u64, active: bool) {
        let inbound = &mut self.peers[peer].messages_in;
        inbound.announced.remove(&seq);
        if inbound.hastened.contains(&seq) {
            // Those behind it may have been waiting for it to fit.
            self.activate(peer);
        }
        self.refund(peer, Class::Announced, usize::from(!active));
    }

    pub(in crate::protocol) fn on_withdraw(&mut self, peer: Id, seq: u64) {
        let state = &mut self.peers[peer];
        state.closing.received += 1;
        let Some(&id) = state.messages_in.announced.get(&seq) else { return };
        let error =
            state.blame(Error::new(ErrorKind::AbortedByPeer, "the sender aborted the message"));
        if let Some((receive, _)) = self.forget_announced(id, &error) {
            self.fail(receive, error);
        }
    }

    pub(in crate::protocol) fn on_recall(&mut self, peer: Id, seq: u64) {
        if let Some(&id) = self.peers[peer].messages_in.announced.get(&seq)
            && self.matching.messages[id].is_unexpected()
        {
            self.matching.remove_unexpected(id);
            self.drop_message(id);
            self.queue_control(peer, Frame::Done { seq, verdict: Verdict::Recalled });
        }
    }

    /// Forgets what a peer that has gone had announced. Receives from any peer look for another
    /// message, and those that are bound to the endpoint fail with it, to keep its order.
    pub(in crate::protocol) fn forget_all_announced(&mut self, peer: Id, reason: &Error) {
        let mut parted = Vec::new();
        for id in std::mem::take(&mut self.peers[peer].messages_in.announced).into_values() {
            match &mut self.matching.messages[id] {
                Message { body: Body::Here(_), sync, .. } => *sync = None,
                _ => parted.extend(self.forget_announced(id, reason)),
            }
        }
        parted.sort_unstable_by_key(|(receive, _)| *receive);
        for (receive, pattern) in parted {
            if let Some(pattern) = pattern.filter(|pattern| pattern.sender == 0) {
                self.requests[receive].op = Op::Receive(Receive::Posted(pattern));
                self.post(receive, pattern);
            } else {
                self.fail(receive, reason.clone());
            }
        }
    }

    /// Returns the receive that was waiting for the message, which now has nothing to do. A claim
    /// keeps the reason for its receive.
    fn forget_announced(&mut self, id: Id, reason: &Error) -> Option<(Id, Option<Pattern>)> {
        let Message { receive, claimed, .. } = self.matching.messages[id];
        if claimed {
            let payload = self.strip(id, Body::Gone(reason.clone()));
            self.drop_payload(payload);
            return None;
        }
        if receive.is_none() {
            self.matching.remove_unexpected(id);
        }
        self.drop_message(id);
        let slot = self.requests.pending(receive?)?;
        match std::mem::replace(&mut slot.op, Op::Waiting) {
            Op::Receive(Receive::Matched(pattern, _)) => Some((receive?, pattern)),
            _ => None,
        }
    }

    pub(in crate::protocol) fn on_hasten(&mut self, peer: Id, below: u64) {
        let inbound = &mut self.peers[peer].messages_in;
        inbound.hastened.end = below.min(inbound.next_seq).max(inbound.hastened.end);
        self.activate(peer);
    }

    /// A message that was given back may be one that a flush is waiting for.
    pub(super) fn hasten_again(&mut self, id: Id) {
        let message = &mut self.matching.messages[id];
        let peer = message.envelope.sender.0;
        if let Some(&mut Remote { seq, done: None, .. }) = message.remote()
            && let hastened = &mut self.peers[peer].messages_in.hastened
            && seq < hastened.end
        {
            hastened.start = hastened.start.min(seq);
            self.activate(peer);
        }
    }

    /// Brings the messages that a flush is waiting for into library memory, as the budget allows. A
    /// synchronous one must wait for its receive.
    #[inline]
    pub(in crate::protocol) fn fetch_hastened(&mut self, peer: Id) {
        while let inbound = &mut self.peers[peer].messages_in
            && !inbound.hastened.is_empty()
        {
            let Some((&seq, &id)) = inbound.announced.range(inbound.hastened.clone()).next() else {
                inbound.hastened.start = inbound.hastened.end;
                return;
            };
            let message = &mut self.matching.messages[id];
            // One that a library-sized receive has matched and is not fetching is being refused.
            let refused = message.receive.is_some_and(|it| self.requests[it].data.is_nothing());
            if !refused
                && message.sync.is_none()
                && message.remote().is_some_and(|remote| !remote.is_moving())
            {
                let len = message.envelope.len;
                let cost = len.saturating_add(MESSAGE_OVERHEAD);
                let fits = cost <= self.budget.free_bytes();
                let Some(Ok(storage)) = fits.then(|| self.context.allocate(len, false)) else {
                    return self.await_bytes(peer, cost);
                };
                message.charged = cost;
                self.budget.charge_bytes(cost);
                self.start_fetch(id, Some(storage));
            }
            self.peers[peer].messages_in.hastened.start = seq + 1;
        }
    }
}
