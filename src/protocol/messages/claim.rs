//! Probes, and messages that are out of matching and have no receive yet.

use super::lists::Pattern;
use super::{Receive, Verdict};
use crate::memory::Held;
use crate::protocol::request::Op;
use crate::protocol::{Id, Protocol, Verb};
use crate::{Envelope, Error, TagPattern};

impl Protocol {
    /// The oldest tagged message that fits, if one is waiting.
    pub fn try_probe(&mut self, from: Option<Id>, wanted: TagPattern) -> Option<Envelope> {
        let message = self.matching.find_message(false, &Pattern::new(from, wanted))?;
        Some(self.matching.messages[message].envelope)
    }

    /// Claims that message.
    pub fn try_claim(&mut self, from: Option<Id>, wanted: TagPattern) -> Option<(Id, Envelope)> {
        let id = self.matching.take_message(false, &Pattern::new(from, wanted))?;
        let message = &mut self.matching.messages[id];
        message.claimed = true;
        Some((id, message.envelope))
    }

    /// Ends the probes that a message which no receive has taken fits.
    #[inline]
    pub(super) fn show_to_probes(&mut self, envelope: Envelope) {
        while let Some(probe) = self.matching.take_probe(&envelope) {
            self.requests[probe].op = Op::Receive(Receive::Seen(envelope));
            self.finish(probe);
        }
    }

    /// Receives a claimed message into `data`, or with no bytes, into memory that the library sizes.
    pub fn receive_claimed(&mut self, message: Id, data: Held) -> Id {
        let id = self.start_claimed(message, data);
        self.take_up(id, message, None);
        id
    }

    /// A receive of a claimed message that has no room for it.
    pub(super) fn refuse_claimed(&mut self, message: Id, error: Error) -> Id {
        let id = self.start_claimed(message, Held::NOTHING);
        self.bind(id, message);
        self.fail_with(id, message, error);
        id
    }

    /// Only one peer can serve such a receive, so it is a request of that endpoint, if that exists.
    fn start_claimed(&mut self, message: Id, data: Held) -> Id {
        let message = &self.matching.messages[message];
        let verb = if message.is_active() { Verb::ActiveReceive } else { Verb::TagReceive };
        let peer = Some(message.envelope.sender.0).filter(|peer| self.peers.get(*peer).is_some());
        self.start(verb, peer, data, Op::Waiting)
    }

    /// Gives up a claim. A tagged message is matched again, and an active one is rejected.
    pub fn release_claim(&mut self, message: Id) {
        if self.matching.messages[message].is_active() {
            self.decline(message, Verdict::Rejected);
            self.drop_message(message);
        } else {
            self.match_again(message);
        }
    }
}
