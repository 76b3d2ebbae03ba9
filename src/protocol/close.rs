//! How an endpoint ends.
//!
//! Each side sends `Close` once its own operations have ended, and confirms the other's. Closing a
//! socket any earlier could discard what it had not yet delivered.

use std::collections::VecDeque;
use std::time::Duration;

use ucp_transport::{Incoming, Span};

use super::outlet::Outlet;
use super::peer::State;
use super::request::Op;
use super::trace::Event;
use super::wire::Frame;
use super::{Id, Protocol, Verb};
use crate::memory::{Held, Refusal};
use crate::{Error, ErrorKind, Outcome};

#[derive(Default)]
pub(super) struct Closing {
    /// How many counted frames have come from the peer.
    pub received: u64,
    /// The peer must be told that number.
    pub owes_count: bool,
    /// The number that it was last told.
    told: u64,
    /// Why puts or atomics of its did not land, each with the first and the last of their epochs.
    refused: VecDeque<(Refusal, u64, u64)>,
    /// How many counted frames went before this side's `Close`, once that has gone.
    sent_before: Option<u64>,
    peer_closed: bool,
    /// The first socket has failed, so the lane has only a moment left.
    doom: Option<Error>,
}

impl Closing {
    /// How many counted frames the peer must confirm for nothing to be lost.
    pub fn owed(&self, out: &Outlet) -> u64 {
        self.sent_before.unwrap_or(out.sent)
    }

    pub fn refuse_put(&mut self, refusal: Refusal, epoch: u64) {
        let full = self.refused.len() == MAX_REFUSALS;
        match self.refused.back_mut() {
            Some((_, first, last)) if full || *last == epoch => {
                (*first, *last) = (epoch.min(*first), epoch.max(*last));
            }
            _ => self.refused.push_back((refusal, epoch, epoch)),
        }
    }

    /// Sends the count if it is owed, after the refusals. Returns false if the lane is full.
    pub fn confirm(&mut self, out: &mut Outlet) -> bool {
        while self.owes_count {
            let front = self.refused.front();
            let (refusal, first, last) =
                front.map_or((None, 0, 0), |&(why, first, last)| (Some(why), first, last));
            let count = if self.refused.len() > 1 { self.told } else { self.received };
            if !out.signal(Frame::Flushed { count, refusal, first, last }) {
                return false;
            }
            self.refused.pop_front();
            (self.told, self.owes_count) = (count, !self.refused.is_empty());
        }
        true
    }
}

impl Protocol {
    pub fn close(&mut self, peer: Id) -> Id {
        if self.is_closed(peer) {
            return self.conclude(Verb::Close, peer);
        }
        let id = self.start(Verb::Close, Some(peer), Held::NOTHING, Op::Waiting);
        self.begin_close(peer);
        id
    }

    pub fn force_close(&mut self, peer: Id) {
        self.tear_down(peer, Error::new(ErrorKind::Aborted, "the endpoint was closed by force"));
    }

    /// Ends with the endpoint's reason as its error.
    pub fn closed(&mut self, peer: Id) -> Id {
        match self.peers[peer].reason().cloned() {
            Some(reason) => self.refuse(Verb::Closed, Some(peer), Held::NOTHING, reason),
            None => self.start(Verb::Closed, Some(peer), Held::NOTHING, Op::Waiting),
        }
    }

    /// A flush or a close of an endpoint that has ended.
    pub(super) fn conclude(&mut self, verb: Verb, peer: Id) -> Id {
        match self.verdict(peer) {
            Ok(()) => self.succeed(verb, Some(peer)),
            Err(error) => self.refuse(verb, Some(peer), Held::NOTHING, error),
        }
    }

    /// Whether an endpoint that has ended did so gracefully, with nothing lost.
    fn verdict(&self, peer: Id) -> Result<(), Error> {
        let state = &self.peers[peer];
        let sent = state.closing.owed(&state.out);
        let lost =
            |reason: &&Error| reason.kind() != ErrorKind::Closed || state.epochs.confirmed < sent;
        match state.reason().filter(lost) {
            Some(reason) => Err(reason.clone().having(Outcome::Unknown)),
            None => state.epochs.fault().cloned().map_or(Ok(()), Err),
        }
    }

    pub(super) fn begin_close(&mut self, peer: Id) {
        let state = &mut self.peers[peer];
        if state.refusal.is_none() {
            state.refusal = Some(Error::new(ErrorKind::Closed, "the endpoint has been closed"));
            self.end_epoch(peer, None);
            self.activate(peer);
        }
    }

    pub(super) fn on_close(&mut self, peer: Id) {
        let state = &mut self.peers[peer];
        state.closing.received += 1;
        (state.closing.peer_closed, state.closing.owes_count) = (true, true);
        if state.refusal.is_none() {
            let error = Error::new(ErrorKind::Closed, "the peer closed the endpoint");
            state.refusal = Some(error.clone());
            self.abandon_stream(peer, &error);
            self.cancel_pending(peer, &error, Verb::is_outbound);
            self.end_epoch(peer, None);
        }
        self.end_stream(peer, Ok(()));
        self.activate(peer);
    }

    /// Takes the next step of a graceful close, if one is under way.
    #[inline]
    pub(super) fn settle_close(&mut self, peer: Id) {
        let state = &mut *self.peers[peer];
        let Some(reason) = &state.refusal else { return };
        let (closing, out) = (&mut state.closing, &mut state.out);
        if closing.sent_before.is_none() && state.epochs.is_drained() && out.send_control() {
            // The count goes first, for a peer whose own `Close` will find this side gone.
            closing.owes_count = true;
            let sent = out.sent;
            if closing.confirm(out) && out.send_counted(Frame::Close {}, Span::EMPTY) {
                closing.sent_before = Some(sent);
            }
            out.flush();
        }
        if closing.sent_before.is_none() || state.epochs.confirmed < out.sent {
            return;
        }
        if !closing.peer_closed {
            if state.timer.is_none() {
                self.set_peer_timer(peer, Some(self.limits.linger));
            }
        } else if !closing.owes_count && !out.held && out.control.is_empty() && out.lane.drain() {
            let reason = reason.clone();
            self.tear_down(peer, reason);
        }
    }

    /// Looks at the first socket, which has nothing to say unless the peer is gone.
    pub(super) fn check_socket(&mut self, peer: Id) {
        let state = &mut *self.peers[peer];
        let (State::Open, Some(socket), None) =
            (&state.state, &mut state.socket, &state.closing.doom)
        else {
            return;
        };
        state.closing.doom = match socket.peek(&mut Incoming::default()) {
            Ok(false) => return,
            Ok(true) => Some(Error::protocol("a frame on the first socket")),
            Err(error) => Some(Error::system(ErrorKind::PeerLost, &error)),
        };
        self.set_peer_timer(peer, Some(DRAIN));
    }

    /// The lane had its moment to deliver what was on its way, or the peer its time to close.
    pub(super) fn close_expired(&mut self, peer: Id) {
        let state = &mut self.peers[peer];
        match state.closing.doom.clone() {
            Some(_) if std::mem::take(&mut state.heard) => self.set_peer_timer(peer, Some(DRAIN)),
            Some(error) => self.lane_failed(peer, error),
            None => {
                self.lane_failed(peer, Error::new(ErrorKind::TimedOut, "the peer did not close"))
            }
        }
    }

    /// The lane can carry nothing more. That is no failure once either side's close has been heard.
    #[cold]
    pub(super) fn lane_failed(&mut self, peer: Id, error: Error) {
        let state = &self.peers[peer];
        if let State::Connecting(_) = state.state {
            return self.handshake_failed(peer, error);
        }
        let heard = state.closing.sent_before.is_some() && state.epochs.confirmed == state.out.sent;
        let graceful = (heard || state.closing.peer_closed) && error.kind() != ErrorKind::Protocol;
        self.tear_down(peer, state.refusal.clone().filter(|_| graceful).unwrap_or(error));
    }

    /// Ends an endpoint and all its requests. What has arrived whole stays receivable.
    #[cold]
    pub(super) fn tear_down(&mut self, peer: Id, reason: Error) {
        if self.is_closed(peer) {
            return;
        }
        self.set_peer_timer(peer, None);
        let state = &mut self.peers[peer];
        let reason = state.blame(reason);
        state.refusal = Some(reason.clone());
        // The lane goes first, so that the peer sees why its grants have ended.
        state.out.replace(None);
        state.socket = None;
        match std::mem::replace(&mut state.state, State::Closed(reason.clone())) {
            State::Connecting(handshake) => {
                self.leave_handshake(peer, &handshake);
                self.trace(|| Event::Unopened(reason.clone()));
            }
            _ => {
                let on_network = state.info.transport == Some(self.routes.network.name());
                self.on_network -= usize::from(on_network);
                self.close_credits(peer);
                self.trace(|| Event::Ended(reason.clone()));
            }
        }
        self.end_rails(peer);
        self.end_grants(peer);
        self.forget_all_announced(peer, &reason);
        self.abandon_stream(peer, &reason);
        self.end_stream(peer, Err(reason.clone()));
        let waits = |verb| matches!(verb, Verb::Flush | Verb::Close);
        // Stream receives still have the backlog to take, each in its turn.
        self.cancel_pending(peer, &reason, |verb| !waits(verb) && verb != Verb::StreamReceive);
        let verdict = self.verdict(peer);
        for id in self.pending(peer, waits) {
            match verdict.clone() {
                Ok(()) => self.finish(id),
                Err(error) => self.fail(id, error),
            }
        }
        self.released.push(peer);
    }

    fn cancel_pending(&mut self, peer: Id, error: &Error, chosen: impl Fn(Verb) -> bool) {
        for id in self.pending(peer, chosen) {
            if self.requests.is_pending(id) {
                self.cancel(id, error.clone());
            }
        }
    }

    /// Some of an endpoint's requests that have not ended, oldest first.
    pub(super) fn pending(&self, peer: Id, chosen: impl Fn(Verb) -> bool) -> Vec<Id> {
        let requests = self.peers[peer].requests.iter().copied();
        requests
            .filter(|id| self.requests.is_pending(*id) && chosen(self.requests[*id].verb))
            .collect()
    }

    /// Whether the worker can end without losing what was sent, or memory that a peer may write.
    pub fn is_settled(&mut self) -> bool {
        self.revokes.is_empty()
            && self.peers.values_mut().all(|peer| {
                let safe = peer.epochs.confirmed >= peer.closing.owed(&peer.out)
                    || (peer.out.traits.durable && peer.closing.sent_before.is_some());
                let idle = peer.out.control.is_empty() && !peer.out.held;
                peer.reason().is_some()
                    || (peer.epochs.is_drained() && safe && idle && peer.out.lane.drain())
            })
    }

    /// Ends every endpoint.
    pub fn shut_down(&mut self) {
        let reason = Error::new(ErrorKind::Closed, "the worker was dropped");
        for peer in self.peers.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.tear_down(peer, reason.clone());
        }
    }
}

/// Past this many epochs with refused puts, the flushes between the later ones fail too.
const MAX_REFUSALS: usize = 256;
/// How long a lane must be silent, after the first socket has failed, to count as drained.
const DRAIN: Duration = Duration::from_millis(20);
