//! The connecting side of a handshake, before and after its race.

use std::net::SocketAddr;

use ucp_transport::{Lane, Transport};

use super::proof::SharedKey;
use super::race::Goal;
use super::{Handshake, PROBE_LOOK, Stage, out_of_place, quote, rejection, say, split};
use crate::memory::Held;
use crate::protocol::peer::{Peer, State};
use crate::protocol::request::Op;
use crate::protocol::wire::Frame;
use crate::protocol::{Id, Protocol, Verb};
use crate::{Error, ErrorKind, WorkerAddress};

impl Protocol {
    /// Returns a new endpoint, which needs its addresses next, and the request that waits for it.
    pub fn connect(&mut self, key: Option<&[u8]>) -> (Id, Id) {
        let goal = Goal { key: key.map(SharedKey::new), worker: None };
        let peer = self.add_peer(Handshake::new(Stage::Resolving(goal), None));
        let request = self.start(Verb::Connect, Some(peer), Held::NOTHING, Op::Waiting);
        self.set_deadline(request, self.now.checked_add(self.limits.connect_timeout));
        (peer, request)
    }

    /// The endpoint that a connect request is for.
    pub fn peer_of(&self, request: Id) -> Option<Id> {
        self.requests.get(request)?.peer
    }

    pub fn resolved(&mut self, id: Id, addresses: Result<Vec<SocketAddr>, Error>) {
        if let Some(State::Connecting(handshake)) = self.peers.get(id).map(|peer| &peer.state)
            && let Stage::Resolving(goal) = handshake.stage
        {
            match addresses {
                Ok(addresses) => self.start_race(id, goal, addresses),
                Err(error) => self.tear_down(id, error),
            }
        }
    }

    /// Gives a new endpoint a worker's addresses, of which only those that lead to it will do.
    pub fn seek_worker(&mut self, id: Id, address: &WorkerAddress) {
        let key = Some(SharedKey::new(&address.secret));
        let goal = Goal { key, worker: Some(address.worker_id()) };
        self.start_race(id, goal, address.socket_addrs().to_vec());
    }

    pub(super) fn follow_up(
        &mut self,
        id: Id,
        frame: Frame,
        payload: &[u8],
        via_lane: bool,
    ) -> Result<(), Error> {
        let peer = &mut *self.peers[id];
        let stage = std::mem::replace(&mut peer.handshake().stage, Stage::Welcomed);
        match (frame, stage) {
            (Frame::Offer {}, Stage::Welcomed) => self.on_offer(id, payload)?,
            (Frame::Decline {}, stage @ (Stage::Welcomed | Stage::Answered(_))) => {
                let (name, reason) = split(payload);
                if let (Stage::Welcomed, handshake) = (stage, peer.handshake()) {
                    handshake.trying = take_named(&mut handshake.untried, name);
                    handshake.give_up();
                }
                peer.pass_over(format!("the peer said {}", quote(reason)));
            }
            (Frame::Confirm {}, Stage::Answered(opening)) => {
                self.try_lane(id, opening.finish(payload).map(|(lane, _)| lane))?;
            }
            (Frame::Accept {}, Stage::Joined) if via_lane => self.open(id),
            (Frame::Reject { incompatible }, _) => {
                return Err(rejection(incompatible, payload, &peer.info.passed_over));
            }
            _ => return Err(out_of_place()),
        }
        Ok(())
    }

    fn on_offer(&mut self, id: Id, payload: &[u8]) -> Result<(), Error> {
        let (name, offer) = split(payload);
        let peer = &mut *self.peers[id];
        let name = take_named(&mut peer.handshake().untried, name).ok_or_else(out_of_place)?;
        peer.handshake().trying = Some(name);
        let left = peer.handshake().untried.iter().filter(|it| **it == name).count();
        let answer =
            |it: &mut Box<dyn Transport>| it.answer(offer, it.attempts().saturating_sub(1 + left));
        match self.routes.transport(name).map(answer) {
            Some(Ok((opening, answer))) => {
                peer.handshake().stage = Stage::Answered(opening);
                peer.say(Frame::Answer {}, &answer)
            }
            Some(Err(error)) => {
                peer.handshake().give_up();
                self.try_lane(id, Err(error))
            }
            None => {
                let socket = self.routes.network.dial(peer.info.remote.ok_or_else(out_of_place)?);
                self.try_lane(id, socket.map(|socket| socket as Box<dyn Lane>))
            }
        }
    }

    /// Starts to prove a new lane, or tells the listening side why there is none.
    fn try_lane(&mut self, id: Id, lane: std::io::Result<Box<dyn Lane>>) -> Result<(), Error> {
        let peer = &mut *self.peers[id];
        match lane.and_then(|lane| peer.install(id, lane)) {
            Ok(()) if peer.out.lane.drain() => self.join(id),
            Ok(()) => {
                peer.handshake().stage = Stage::Probing(1);
                self.set_peer_timer(id, Some(PROBE_LOOK));
                Ok(())
            }
            Err(error) => {
                let error = Error::system(ErrorKind::Io, &error);
                if error.kind() == ErrorKind::OutOfResources && peer.handshake().untried.is_empty()
                {
                    return Err(error);
                }
                peer.decline(&error)
            }
        }
    }

    /// Shows the listening side that the lane is this handshake's.
    pub(super) fn join(&mut self, id: Id) -> Result<(), Error> {
        self.set_peer_timer(id, None);
        let peer = &mut *self.peers[id];
        let handshake = peer.handshake();
        handshake.stage = Stage::Joined;
        let join = Frame::Join { secret: handshake.secret };
        say(&mut *peer.out.lane, join, &[])
    }
}

impl Peer {
    /// Gives up the lane that was being tried, and waits for the next offer.
    pub(super) fn decline(&mut self, error: &Error) -> Result<(), Error> {
        self.handshake().stage = Stage::Welcomed;
        self.pass_over(error.cause().to_owned());
        self.say(Frame::Decline {}, error.cause().as_bytes())
    }
}

fn take_named(names: &mut Vec<&'static str>, name: &[u8]) -> Option<&'static str> {
    names.extract_if(.., |known| known.as_bytes() == name).next()
}
