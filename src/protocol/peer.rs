//! One endpoint's state, and the handles that keep it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Instant;

use ucp_transport::{Socket, Token};

use super::close::Closing;
use super::connect::Handshake;
use super::counts::Counts;
use super::credit::Credits;
use super::fence::Fences;
use super::flush::Epochs;
use super::jobs::Jobs;
use super::outlet::Outlet;
use super::rails::Rails;
use super::{Id, Protocol, messages, rma, stream};
use crate::{Error, ErrorKind, PassedOver};

pub(super) struct Peer {
    pub state: State,
    pub out: Outlet,
    /// The first socket. After the handshake it only tells whether the peer is alive.
    pub socket: Option<Box<dyn Socket>>,
    pub info: Info,
    /// Why nothing new can be sent.
    pub refusal: Option<Error>,
    /// The user's handles and requests, which keep the endpoint open.
    pub holds: usize,
    /// Every request of this endpoint that has not ended, among some that have; oldest first.
    pub requests: VecDeque<Id>,
    /// Requests that will end when the lane has been flushed.
    pub leaving: Vec<Id>,
    pub attention: Attention,
    /// There may be something to send.
    pub chores: bool,
    /// This turn leaves the transfers that are under way for the next.
    pub paused: bool,
    /// Something has moved since the last tick.
    pub warm: bool,
    /// A frame has come since a closing timer last looked.
    pub heard: bool,
    /// A flush of the whole worker has told that it ended with something unconfirmed.
    pub loss_reported: bool,
    /// Which class of frames has the first go at the lane.
    pub first_sender: u8,
    pub timer: Option<Instant>,
    pub credits: Credits,
    pub epochs: Epochs,
    pub fences: Fences,
    pub closing: Closing,
    pub counts: Counts,
    pub jobs: Jobs,
    pub rails: Rails,
    pub messages_out: messages::Outbound,
    pub messages_in: messages::Inbound,
    pub stream_out: stream::Outbound,
    pub stream_in: stream::Inbound,
    pub initiator: rma::Initiator,
    pub target: rma::Target,
}

pub(super) enum State {
    Connecting(Box<Handshake>),
    Open,
    Closed(Error),
}

/// Whether turns look at a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Attention {
    Active,
    /// Its lane is parked, and the next turn looks one last time.
    Parking,
    Idle,
}

/// What an endpoint can tell its user.
#[derive(Clone, Default)]
pub(crate) struct Info {
    pub local: Option<SocketAddr>,
    pub remote: Option<SocketAddr>,
    pub worker: Option<u128>,
    pub transport: Option<&'static str>,
    pub eager: Option<usize>,
    pub rails: Vec<String>,
    pub passed_over: Vec<PassedOver>,
}

/// What a [`Token`] stands for.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Lane,
    Socket,
    Listener,
}

impl Role {
    pub fn token(self, id: Id) -> Token {
        Token((id.index as u64) << 2 | self as u64)
    }

    pub fn of(token: Token) -> Option<(Self, usize)> {
        let role = [Self::Lane, Self::Socket, Self::Listener].get(token.0 as usize & 3).copied();
        role.map(|role| (role, token.0 as usize >> 2))
    }
}

impl Peer {
    pub fn new(handshake: Handshake) -> Box<Self> {
        Box::new(Self {
            state: State::Connecting(Box::new(handshake)),
            out: Outlet::new(),
            socket: None,
            info: Info::default(),
            refusal: None,
            holds: 0,
            requests: VecDeque::new(),
            leaving: Vec::new(),
            attention: Attention::Idle,
            chores: false,
            paused: false,
            warm: false,
            heard: false,
            loss_reported: false,
            first_sender: 0,
            timer: None,
            credits: Credits::default(),
            epochs: Epochs::default(),
            fences: Fences::default(),
            closing: Closing::default(),
            counts: Counts::default(),
            jobs: Jobs::default(),
            rails: Rails::default(),
            messages_out: messages::Outbound::default(),
            messages_in: messages::Inbound::default(),
            stream_out: stream::Outbound::default(),
            stream_in: stream::Inbound::default(),
            initiator: rma::Initiator::default(),
            target: rma::Target::default(),
        })
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Open)
    }

    /// Why the endpoint ended, if it has.
    #[inline]
    pub fn reason(&self) -> Option<&Error> {
        if let State::Closed(reason) = &self.state { Some(reason) } else { None }
    }

    /// Whether it is open, not closing, and has no fence up. A handshake has its lane before that.
    #[inline]
    pub fn takes_work(&self) -> bool {
        self.is_open() && self.refusal.is_none() && self.fences.is_empty()
    }

    /// Whether a new frame may go straight to the lane.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.takes_work() && self.out.control.is_empty()
    }

    /// Whether a flush of the whole worker concerns it.
    pub fn needs_flush(&self) -> bool {
        let lost = || {
            self.epochs.confirmed < self.closing.owed(&self.out) || self.epochs.fault().is_some()
        };
        match self.state {
            State::Open => true,
            State::Connecting(_) => !self.epochs.is_drained(),
            State::Closed(_) => !self.loss_reported && lost(),
        }
    }

    /// Says in `error` which peer it concerns.
    pub fn blame(&self, error: Error) -> Error {
        error.with(self.info.remote, self.info.transport)
    }
}

impl Protocol {
    pub fn info(&self, peer: Id) -> &Info {
        &self.peers[peer].info
    }

    pub fn is_closed(&self, peer: Id) -> bool {
        self.peers[peer].reason().is_some()
    }

    pub fn open_peers(&self) -> impl Iterator<Item = Id> {
        self.peers.iter().filter(|(_, peer)| peer.is_open()).map(|(id, _)| id)
    }

    /// Counts a new handle, and returns whether the endpoint still exists.
    pub fn hold(&mut self, peer: Id) -> bool {
        self.peers.get_mut(peer).map(|peer| peer.holds += 1).is_some()
    }

    #[inline]
    pub fn release(&mut self, id: Id) {
        let peer = &mut self.peers[id];
        peer.holds -= 1;
        if peer.holds == 0 {
            self.released.push(id);
        }
    }

    /// Closes an endpoint that has no handle left, and forgets it once it has closed.
    pub(super) fn retire_if_unused(&mut self, id: Id) {
        let Some(peer) = self.peers.get(id).filter(|peer| peer.holds == 0) else { return };
        match &peer.state {
            State::Closed(_) => {
                self.discard_stream(id);
                self.stop_keeping(id);
                self.retired_counts.merge(&self.peers.remove(id).counts);
            }
            State::Open if self.is_kept(id) => {}
            State::Connecting(handshake) if self.is_queued(id, handshake) => {}
            State::Connecting(handshake) if handshake.is_incoming() => {
                self.reject(id, "the connection request was dropped");
            }
            State::Connecting(_) if peer.epochs.is_drained() => {
                self.tear_down(id, Error::new(ErrorKind::Closed, "the endpoint was dropped"));
            }
            _ => self.begin_close(id),
        }
    }
}
