//! Waiting for a revoked window to be quiet.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;

use super::request::Op;
use super::timers::Timer;
use super::{Deferred, Id, Protocol, Verb};
use crate::memory::{Held, Region};
use crate::{Error, WindowRange};

pub(super) struct Revoking {
    region: Arc<Region>,
    /// How long until the next look. A writer gives no sign when it leaves.
    pause: Duration,
    /// Where the buffer goes, if the user's request has ended without it.
    reclaim: Option<oneshot::Sender<Held>>,
}

impl Protocol {
    /// `region` has been taken out of the key table.
    pub fn revoke(&mut self, region: Arc<Region>) -> Id {
        if region.is_pinned() {
            self.end_revoked_requests();
            if region.is_pinned() {
                self.context.announce_revoke();
            }
        }
        self.await_quiet(Revoking { region, pause: FIRST_PAUSE, reclaim: None })
    }

    fn await_quiet(&mut self, revoking: Revoking) -> Id {
        let id = self.start(Verb::Revoke, None, Held::Nothing, Op::Revoking(Box::new(revoking)));
        self.revoking += 1;
        self.check_revoke(id);
        id
    }

    pub(super) fn check_revoke(&mut self, id: Id) {
        if !self.finish_if_quiet(id)
            && let Some(Op::Revoking(revoking)) = self.requests.pending(id).map(|slot| &mut slot.op)
        {
            let pause = revoking.pause;
            revoking.pause = LONGEST_PAUSE.min(2 * pause);
            self.add_timer(Timer::Revoke(id), pause);
        }
    }

    fn finish_if_quiet(&mut self, id: Id) -> bool {
        let Some(Op::Revoking(revoking)) = self.requests.pending(id).map(|slot| &slot.op) else {
            return true;
        };
        let Some(buffer) = revoking.region.take_if_quiet() else { return false };
        match self.stop_revoking(id, Op::Waiting).and_then(|revoking| revoking.reclaim) {
            Some(sender) => self.deferred.push(Deferred::Deliver(sender, Held::Buffer(buffer))),
            None => self.requests[id].data = Held::Buffer(buffer),
        }
        self.finish(id);
        true
    }

    /// The window stays revoked, and its buffer follows when it is quiet.
    pub(super) fn cancel_revoke(&mut self, id: Id, error: Error) {
        if self.finish_if_quiet(id) {
            return;
        }
        let (sender, receiver) = oneshot::channel();
        if let Some(revoking) = self.stop_revoking(id, Op::Reclaiming(receiver)) {
            let heir = self.await_quiet(Revoking { reclaim: Some(sender), ..revoking });
            self.detach(heir);
        }
        self.fail(id, error.because("the window was still being written"));
    }

    fn stop_revoking(&mut self, id: Id, next: Op) -> Option<Revoking> {
        self.revoking -= 1;
        let op = std::mem::replace(&mut self.requests[id].op, next);
        if let Op::Revoking(revoking) = op { Some(*revoking) } else { None }
    }

    /// Makes this worker's requests let go of the ranges of revoked windows.
    pub fn end_revoked_requests(&mut self) {
        let in_the_way = |data: &Held| matches!(data, Held::Range(range) if range.delays_revoke());
        let requests = self.requests.iter().filter(|(_, slot)| in_the_way(&slot.data));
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
            if let Held::Range(range) = &mut self.requests[id].data {
                range.unpin();
            }
        }
    }
}

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
