//! Atomics. A processor does every one: this side's where it has the word mapped, and otherwise the
//! target's.

use ucp_transport::{Denied, Span, Update};

use super::Direction;
use super::replies::Awaited;
use super::routes::Route;
use crate::memory::{Held, Refusal};
use crate::protocol::peer::Peer;
use crate::protocol::request::Op;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Posted, Protocol, Verb};
use crate::{Access, Error, Key, Outcome};

#[derive(Clone, Copy)]
pub(in crate::protocol) struct Atomic {
    pub(super) name: u128,
    offset: usize,
    update: Update,
    fetches: bool,
    /// The target has been asked.
    asked: bool,
}

impl Atomic {
    #[inline(always)]
    fn check(&self, key: &Key) -> Result<(), Refusal> {
        key.check(access(self.fetches), self.offset, self.update.size())
    }

    #[inline(always)]
    fn frame(&self, epoch: u64) -> Frame {
        Frame::Update { name: self.name, offset: self.offset, update: self.update, epoch }
    }
}

#[inline(always)]
pub(super) fn access(fetches: bool) -> Access {
    if fetches { Access::ReadWrite } else { Access::Write }
}

impl Protocol {
    /// One that does not fetch ends with any value.
    #[inline(always)]
    pub fn atomic(
        &mut self,
        peer: Id,
        (key, offset): (&Key, usize),
        update: Update,
        fetches: bool,
    ) -> Posted<u64> {
        let atomic = Atomic { name: key.name, offset, update, fetches, asked: false };
        let state = &mut *self.peers[peer];
        if state.takes_work() && atomic.check(key).is_ok() {
            if state.out.traits.direct.is_some() {
                if let Some(route) = state.initiator.routes.get(key.name)
                    && atomic.check(&route.key).is_ok()
                    && let Some((ticket, at)) = route.direct(Direction::Put, offset, update.size())
                    && let Ok(Some(old)) = state.out.lane.update(ticket, at, &update)
                {
                    state.counts.add(Verb::Atomic, 0);
                    return Posted::Ended(old);
                }
            } else if !fetches
                && state.is_clear()
                && state.out.send_write(atomic.frame(state.epochs.current()), Span::EMPTY)
            {
                return match self.leave(Verb::Atomic, peer, Held::NOTHING) {
                    Posted::Ended(()) => Posted::Ended(0),
                    Posted::Slot(id) => Posted::Slot(id),
                };
            }
        }
        Posted::Slot(self.queue_atomic(peer, key, atomic))
    }

    #[inline(never)]
    fn queue_atomic(&mut self, peer: Id, key: &Key, atomic: Atomic) -> Id {
        let refusal = atomic.check(key).err().map(Error::from);
        if let Some(error) = refusal.or_else(|| self.peers[peer].refusal.clone()) {
            return self.refuse(Verb::Atomic, Some(peer), Held::NOTHING, error);
        }
        let id = self.start(Verb::Atomic, Some(peer), Held::NOTHING, Op::Atomic(atomic));
        self.route(peer, id);
        self.kick(peer);
        id
    }

    pub(super) fn start_atomic(&mut self, peer: Id, id: Id, atomic: &Atomic, route: &Route) {
        if let Err(refusal) = atomic.check(&route.key) {
            return self.fail(id, refusal.into());
        }
        let Peer { initiator, out, .. } = &mut *self.peers[peer];
        let direct = route.direct(Direction::Put, atomic.offset, atomic.update.size());
        match direct.map(|(ticket, at)| out.lane.update(ticket, at, &atomic.update)) {
            Some(Ok(Some(old))) => self.finish_atomic(id, old),
            Some(Ok(None)) => self.fail(id, Refusal::Alignment.into()),
            Some(Err(Denied::Revoked)) => {
                initiator.routes.forget(atomic.name);
                self.fail(id, Refusal::Key.into());
            }
            Some(Err(Denied::Gone | Denied::Unavailable(_))) => {
                initiator.routes.demote(atomic.name);
                self.use_frames(peer, id);
            }
            None => self.use_frames(peer, id),
        }
    }

    /// Returns whether there was room, and a slot if it needs one.
    pub(super) fn send_atomic(&mut self, peer: Id, id: Id) -> bool {
        let (request, Peer { initiator, out, .. }) =
            (&mut self.requests[id], &mut *self.peers[peer]);
        let Op::Atomic(atomic) = &mut request.op else { unreachable!("it is one") };
        let Atomic { name, offset, update, .. } = *atomic;
        if atomic.fetches {
            let frame = |slot| Frame::FetchUpdate { slot, name, offset, update };
            atomic.asked = initiator.ask(out, Awaited::Word(id), frame, &[]).is_some();
            return atomic.asked;
        }
        let sent = out.send_write(atomic.frame(request.epoch), Span::EMPTY);
        if sent {
            self.finish_when_gone(peer, id);
        }
        sent
    }

    pub(super) fn finish_atomic(&mut self, id: Id, old: u64) {
        self.requests[id].op = Op::Fetched(old);
        self.finish(id);
    }

    pub(in crate::protocol) fn cancel_atomic(
        &mut self,
        peer: Id,
        id: Id,
        atomic: Atomic,
        error: Error,
    ) {
        if atomic.asked && self.peers[peer].is_open() {
            // No reply is awaited any more, so a flush or a fence waits for this instead. It is counted,
            // and names no message.
            self.queue_control(peer, Frame::Withdraw { seq: u64::MAX });
            self.peers[peer].out.count_write();
        }
        self.fail(
            id,
            error.having(if atomic.asked { Outcome::Unknown } else { Outcome::Withdrawn }),
        );
    }

    /// Takes an atomic that has succeeded.
    #[inline]
    pub fn take_fetched(&mut self, id: Id) -> Option<u64> {
        let old = if let Op::Fetched(old) = self.requests[id].op { old } else { 0 };
        self.take_success(id).then_some(old)
    }
}
