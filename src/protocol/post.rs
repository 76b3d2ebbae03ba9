//! What all outbound operations do when they are posted.

use ucp_transport::Sent;

use super::peer::Peer;
use super::request::Op;
use super::wire::Frame;
use super::{Id, Posted, Protocol, Verb};
use crate::memory::Held;
use crate::{Error, ErrorKind};

impl Peer {
    /// What became of an operation of `len` bytes, if the lane has `taken` it. It is counted once gone.
    #[inline(always)]
    pub fn sent_now(&mut self, taken: bool, verb: Verb, len: usize) -> Sent {
        if !taken {
            Sent::Full
        } else if self.out.held {
            Sent::Held
        } else {
            self.counts.add(verb, len);
            Sent::Gone
        }
    }
}

impl Protocol {
    /// Concludes an operation that went straight to the lane. It takes a slot only if
    /// its frame is waiting for a flush.
    #[inline(always)]
    pub(super) fn leave(&mut self, verb: Verb, peer: Id, data: Held) -> Posted<()> {
        match self.peers[peer].sent_now(true, verb, data.len()) {
            Sent::Gone => Posted::Ended(()),
            _ => Posted::Slot(self.await_flush(verb, peer, data.alias())),
        }
    }

    /// A request that ends when the lane has been flushed.
    #[inline(never)]
    pub(super) fn await_flush(&mut self, verb: Verb, peer: Id, data: Held) -> Id {
        let id = self.start(verb, Some(peer), data, Op::Leaving);
        self.peers[peer].leaving.push(id);
        self.activate(peer);
        id
    }

    /// The frame of a `try_` call: `attempt` either sends `len` bytes in one frame, or nothing.
    pub(super) fn try_now(
        &mut self,
        verb: Verb,
        peer: Id,
        len: usize,
        attempt: impl FnOnce(&mut Self) -> Result<bool, Error>,
    ) -> Result<bool, Error> {
        let state = &self.peers[peer];
        let max = state.out.traits.eager;
        let result = match &state.refusal {
            Some(refusal) => Err(refusal.clone()),
            None if !state.is_open() => Ok(false),
            None if len > max => {
                let cause = format!("{len} bytes is over the {max} that can be sent at once");
                Err(Error::new(ErrorKind::TooLarge, cause))
            }
            None if !state.takes_work() => Ok(false),
            None => attempt(self),
        };
        let state = &mut self.peers[peer];
        if let Ok(true) = result {
            state.counts.add(verb, len);
        }
        let result = result.map_err(|error| state.blame(error).during(verb.name()));
        if state.out.held || state.out.blocked {
            state.out.flush();
            self.activate(peer);
        }
        result
    }

    /// Sends a control frame now if it can go, so that it does not wait for the user's next call.
    pub(super) fn signal(&mut self, peer: Id, frame: Frame) {
        let out = &mut self.peers[peer].out;
        if !(out.control.is_empty() && out.signal(frame)) {
            self.queue_control(peer, frame);
        } else if out.held {
            self.activate(peer);
        }
    }

    /// Queues a control frame for the next turn.
    pub(super) fn queue_control(&mut self, peer: Id, frame: Frame) {
        self.peers[peer].out.control.push_back(frame);
        self.activate(peer);
    }
}
