//! Ending a request early: by abort, by deadline, by dropping it, or with its endpoint.

use super::messages::{Receive, Send};
use super::request::Op;
use super::{Id, Protocol, Verb};
use crate::{Error, ErrorKind, Outcome};

impl Protocol {
    /// Ends a request, unless it has ended. It succeeds if it was too late to stop.
    pub fn abort(&mut self, id: Id) {
        if self.requests.is_pending(id) {
            self.cancel(id, Error::new(ErrorKind::Aborted, "it was aborted"));
        }
    }

    /// Aborts a receive or a send that has met no counterpart, and leaves any other request alone.
    pub fn abort_if_unmatched(&mut self, id: Id) {
        match self.requests.pending(id).map(|slot| (slot.op, slot.peer)) {
            Some((Op::Receive(Receive::Posted(_)) | Op::Send(Send::Queued { .. }), _)) => {
                self.abort(id)
            }
            Some((Op::Send(Send::Announced(send)), Some(peer))) => self.recall_send(peer, send),
            _ => {}
        }
    }

    /// Ends a pending request, with `error` unless it has already had its whole effect.
    pub(super) fn cancel(&mut self, id: Id, error: Error) {
        let slot = &self.requests[id];
        match (&slot.op, slot.verb, slot.peer) {
            (Op::Send(_), _, Some(peer)) => self.cancel_send(peer, id, error),
            (Op::Receive(_), ..) => self.cancel_receive(id, error),
            (Op::StreamSend(_), _, Some(peer)) => self.cancel_stream_send(peer, id, error),
            (Op::StreamReceive(_), _, Some(peer)) => self.cancel_stream_receive(peer, id, error),
            (Op::Transfer(_), _, Some(peer)) => self.cancel_transfer(peer, id, error),
            (&Op::Atomic(atomic), _, Some(peer)) => self.cancel_atomic(peer, id, atomic, error),
            (Op::Group, ..) => self.cancel_group(id, error),
            (&Op::Notifying(notice), _, Some(peer)) => {
                self.cancel_notifying(peer, (id, notice), error)
            }
            (_, Verb::Revoke, _) => self.cancel_revoke(id, error),
            (Op::Leaving, _, Some(peer)) if self.peers[peer].is_open() => self.finish(id),
            (Op::Leaving, ..) | (_, Verb::Flush, _) => {
                self.fail(id, error.having(Outcome::Unknown))
            }
            (_, Verb::Connect, Some(peer)) if !self.is_closed(peer) => {
                self.cancel_connect(peer, error)
            }
            (_, Verb::Close, Some(peer)) => {
                self.tear_down(peer, error.because("the close had not finished"));
            }
            _ => self.fail(id, error),
        }
    }

    /// The user dropped the request.
    pub fn discard(&mut self, id: Id) {
        let slot = &self.requests[id];
        let pending = !slot.ended;
        let goes_on = match (&slot.op, slot.verb) {
            (Op::StreamSend(send), _) => pending && send.has_begun(),
            // The next flush must report the fault that this one did not.
            (Op::Reporting, _) => true,
            (_, verb) => matches!(verb, Verb::Connect | Verb::Close | Verb::Revoke),
        };
        if goes_on {
            return self.detach(id);
        }
        self.give_back(id);
        self.abort(id);
        if self.requests[id].busy {
            // Nobody wanted it, so no flush must report it.
            self.requests[id].error = None;
            return self.detach(id);
        }
        let ending = self.take(id);
        self.dispose(ending);
    }

    /// Returns what a receive or an accept has taken to where the next one will find it.
    pub(super) fn give_back(&mut self, id: Id) {
        let slot = &self.requests[id];
        match (&slot.op, slot.peer) {
            (Op::Receive(_), _) => self.give_back_message(id, true),
            (Op::StreamReceive(_), Some(peer)) => self.give_back_stream(peer, id),
            (&Op::Accepting(listener), Some(peer)) => self.give_back_connection(listener, peer),
            _ => {}
        }
    }
}
