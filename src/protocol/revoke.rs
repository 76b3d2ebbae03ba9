//! Waiting for a revoked window or lease to be quiet.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::oneshot;

use super::request::Op;
use super::table::enqueue;
use super::timers::Timer;
use super::trace::Event;
use super::{Deferred, Id, Protocol, Verb};
use crate::memory::{Held, Leased, Owner, Region};
use crate::{Buffer, Error, WindowRange};

/// The state of the revokes, by request.
#[derive(Default)]
pub(super) struct Revokes {
    waiting: BTreeMap<Id, Revoking>,
    /// For those that have ended without their buffers.
    reclaims: BTreeMap<Id, oneshot::Receiver<Buffer>>,
    /// The leases that will expire, by name.
    expiring: BTreeMap<u128, (Instant, Arc<Leased>)>,
    /// The requests that are waiting for leases to end, by name.
    watching: BTreeMap<u128, VecDeque<Id>>,
}

impl Revokes {
    /// Whether no window is waiting to be quiet.
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn take_reclaim(&mut self, id: Id) -> Option<oneshot::Receiver<Buffer>> {
        self.reclaims.remove(&id)
    }
}

struct Revoking {
    subject: Subject,
    /// How long until the next look. A writer gives no sign when it leaves.
    pause: Duration,
}

enum Subject {
    /// With where the buffer goes, if the user's request has ended without it.
    Window(Arc<Region>, Option<oneshot::Sender<Buffer>>),
    Lease(Arc<Leased>),
}

impl Protocol {
    /// `region` has been taken out of the key table.
    pub fn revoke(&mut self, region: Arc<Region>) -> Id {
        // Their ranges in other windows must be freed too.
        region.leases().iter().for_each(|lease| self.end_lease_unobserved(lease));
        if region.is_pinned() {
            self.end_revoked_requests();
            if region.is_pinned() {
                region.tell_users();
            }
        }
        self.await_quiet(Revoking { subject: Subject::Window(region, None), pause: FIRST_PAUSE })
    }

    pub fn end_lease(&mut self, lease: &Arc<Leased>) -> Id {
        self.context.keys().end_lease(lease);
        self.set_expiry(lease, None);
        self.await_quiet(Revoking { subject: Subject::Lease(lease.clone()), pause: FIRST_PAUSE })
    }

    fn end_lease_unobserved(&mut self, lease: &Arc<Leased>) {
        let id = self.end_lease(lease);
        self.detach(id);
    }

    /// Ends when a revoke of the lease does, and starts none while its key works.
    pub fn await_lease_end(&mut self, lease: &Arc<Leased>) -> Id {
        let (name, id) =
            (lease.key.name, self.start(Verb::LeaseEnd, None, Held::NOTHING, Op::Waiting));
        enqueue(self.revokes.watching.entry(name).or_default(), id, |id| {
            self.requests.is_pending(*id)
        });
        if self.context.keys().find(name, |_| ()).is_err() {
            self.end_lease_unobserved(lease);
        }
        id
    }

    /// Replaces the time at which a lease ends by itself.
    pub fn set_expiry(&mut self, lease: &Arc<Leased>, at: Option<Instant>) {
        let (name, expiring) = (lease.key.name, &mut self.revokes.expiring);
        let old = expiring.remove(&name).map(|(at, _)| at);
        expiring.extend(at.map(|at| (name, (at, lease.clone()))));
        self.move_timer(Timer::Expiry(name), old, at);
    }

    pub(super) fn expire_lease(&mut self, name: u128) {
        let Some((_, lease)) = self.revokes.expiring.remove(&name) else { return };
        self.trace(|| Event::LeaseExpired { len: lease.key.len });
        self.end_lease_unobserved(&lease);
    }

    fn await_quiet(&mut self, revoking: Revoking) -> Id {
        let id = self.start(Verb::Revoke, None, Held::NOTHING, Op::Waiting);
        self.revokes.waiting.insert(id, revoking);
        self.check_revoke(id);
        id
    }

    pub(super) fn check_revoke(&mut self, id: Id) {
        let Some(mut revoking) = self.still_waiting(id) else { return };
        self.add_timer(Timer::Revoke(id), revoking.pause);
        revoking.pause = LONGEST_PAUSE.min(2 * revoking.pause);
        self.revokes.waiting.insert(id, revoking);
    }

    /// Ends a revoke whose subject is quiet, and otherwise takes out its state.
    fn still_waiting(&mut self, id: Id) -> Option<Revoking> {
        let mut revoking = self.revokes.waiting.remove(&id)?;
        match &mut revoking.subject {
            Subject::Window(region, reclaim) => match (region.take_if_quiet(), reclaim) {
                (None, _) => return Some(revoking),
                (Some(buffer), None) => self.requests[id].owner = Owner::Buffer(buffer),
                (Some(buffer), sender) => {
                    self.deferred.extend(sender.take().map(|it| Deferred::Deliver(it, buffer)))
                }
            },
            Subject::Lease(lease) => match lease.leave_if_quiet() {
                None => return Some(revoking),
                Some(regions) => {
                    self.deferred.push(Deferred::DropRegions(regions));
                    for watcher in
                        self.revokes.watching.remove(&lease.key.name).into_iter().flatten()
                    {
                        if self.requests.is_pending(watcher) {
                            self.finish(watcher);
                        }
                    }
                }
            },
        }
        self.finish(id);
        None
    }

    /// The subject stays revoked, and a window's buffer follows when it is quiet.
    pub(super) fn cancel_revoke(&mut self, id: Id, error: Error) {
        let Some(mut revoking) = self.still_waiting(id) else { return };
        if let Subject::Window(_, reclaim) = &mut revoking.subject {
            let (sender, receiver) = oneshot::channel();
            *reclaim = Some(sender);
            self.revokes.reclaims.insert(id, receiver);
        }
        let heir = self.await_quiet(revoking);
        self.detach(heir);
        self.fail(id, error.because("the bytes were still being written"));
    }

    /// Makes this worker's requests let go of the ranges of revoked windows.
    pub fn end_revoked_requests(&mut self) {
        let requests = self.requests.iter().filter(|(_, slot)| slot.owner.delays_revoke());
        // Those that have no message go first, newest first, so that nothing is offered to a request
        // that must end too. Then the messages are given back in their order.
        let order =
            |op: &Op| if let Op::Receive(receive) = op { receive.message_order() } else { None };
        let mut ids: Vec<_> = requests.map(|(id, slot)| (order(&slot.op), Reverse(id))).collect();
        ids.sort_unstable();
        for (_, Reverse(id)) in ids {
            // A receive whose result has not been taken must be able to give its bytes back.
            if matches!(self.requests[id].op, Op::Receive(_) | Op::StreamReceive(_)) {
                self.give_back(id);
                let slot = &mut self.requests[id];
                if slot.ended {
                    slot.error = Some(WindowRange::revoked().during(slot.verb.name()));
                }
            }
            if self.requests.is_pending(id) {
                self.cancel(id, WindowRange::revoked());
            }
            self.requests[id].unpin();
        }
    }
}

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
