//! The listening side of a handshake.

use ucp_transport::Lane;

use super::proof::{Party, Prover, SharedKey, Transcript};
use super::{Stage, out_of_place, quote, say};
use crate::protocol::peer::{Peer, State};
use crate::protocol::wire::{Frame, MAGIC, VERSION};
use crate::protocol::{Id, Protocol};
use crate::{Error, ErrorKind};

/// A `Hello` that is not acted on until the key has been proved.
pub(super) struct Challenged {
    key: SharedKey,
    listening: Party,
    worker: u128,
    introduction: Vec<u8>,
}

impl Peer {
    /// Tells the connecting side that the lane is open.
    pub(super) fn confirm(&mut self) -> Result<(), Error> {
        match std::mem::replace(&mut self.handshake().stage, Stage::Confirmed) {
            Stage::Confirming(reply) => self.say(Frame::Confirm {}, &reply),
            _ => Ok(()),
        }
    }
}

impl Protocol {
    pub(super) fn greet(
        &mut self,
        id: Id,
        frame: Frame,
        payload: &[u8],
        via_lane: bool,
    ) -> Result<(), Error> {
        let peer = &mut *self.peers[id];
        let handshake = peer.handshake();
        let expected = handshake.secret;
        match (frame, std::mem::replace(&mut handshake.stage, Stage::Confirmed)) {
            (Frame::Hello { magic: MAGIC, worker, .. }, Stage::Anonymous) => {
                match self.listeners.key(handshake) {
                    Some(key) => self.challenge(id, key, worker, payload),
                    None => self.welcome(id, worker, payload),
                }
            }
            (Frame::Proof {}, Stage::Challenged(hello)) => self.check_proof(id, &hello, payload),
            (Frame::Join { secret }, Stage::Anonymous) => self.adopt_socket(id, secret),
            (Frame::Answer {}, Stage::Offered(Some(opening))) => {
                let install = |(lane, reply)| peer.install(id, lane).map(|()| reply);
                match opening.finish(payload).and_then(install) {
                    Ok(reply) => {
                        peer.handshake().stage = Stage::Confirming(reply);
                        Ok(())
                    }
                    Err(error) => {
                        self.decline_transport(id, &Error::system(ErrorKind::Io, &error))?;
                        self.offer_next(id)
                    }
                }
            }
            (Frame::Decline {}, stage @ (Stage::Offered(_) | Stage::Confirmed)) => {
                if let Stage::Offered(_) = stage {
                    peer.handshake().give_up();
                }
                peer.pass_over(format!("the peer said {}", quote(payload)));
                self.offer_next(id)
            }
            (Frame::Join { secret }, Stage::Confirmed) if via_lane && secret == expected => {
                self.prove(id);
                Ok(())
            }
            _ => Err(out_of_place()),
        }
    }

    fn challenge(
        &mut self,
        id: Id,
        key: SharedKey,
        worker: u128,
        introduction: &[u8],
    ) -> Result<(), Error> {
        let listening = Party { worker: self.id, nonce: self.unguessable()? };
        let hello = Challenged { key, listening, worker, introduction: introduction.to_vec() };
        let handshake = self.peers[id].handshake();
        handshake.stage = Stage::Challenged(hello);
        if let Some(oldest) = self.listeners.await_proof(id, handshake, self.limits.backlog) {
            self.reject(oldest, "too many connections have yet to prove the key");
        }
        self.peers[id].say(Frame::Challenge {}, &listening.to_bytes())
    }

    fn check_proof(&mut self, id: Id, hello: &Challenged, payload: &[u8]) -> Result<(), Error> {
        let &Challenged { key, listening, worker, .. } = hello;
        let (nonce, proof) = payload.split_first_chunk().ok_or_else(out_of_place)?;
        let connecting = Party { worker, nonce: u128::from_le_bytes(*nonce) };
        let transcript = Transcript { key, connecting, listening };
        if !transcript.verify(Prover::Connecting, proof) {
            self.reject(id, "the pre-shared key is wrong");
            return Ok(());
        }
        self.peers[id].say(Frame::Proof {}, &transcript.prove(Prover::Listening))?;
        self.welcome(id, worker, &hello.introduction)
    }

    fn welcome(&mut self, id: Id, worker: u128, introduction: &[u8]) -> Result<(), Error> {
        let peer = &mut *self.peers[id];
        if !self.listeners.admit(id, peer.handshake(), self.limits.backlog) {
            self.reject(id, "too many connections are waiting to be accepted");
            return Ok(());
        }
        let secret = peer.handshake().secret;
        let welcome = Frame::Welcome { magic: MAGIC, version: VERSION, worker: self.id, secret };
        peer.say(welcome, &self.routes.introduction())?;
        self.meet(id, worker, introduction, true);
        self.offer_next(id)
    }

    pub(super) fn offer_next(&mut self, id: Id) -> Result<(), Error> {
        while let peer = &mut *self.peers[id]
            && !peer.handshake().untried.is_empty()
        {
            let name = peer.handshake().untried.remove(0);
            peer.handshake().trying = Some(name);
            match self.routes.transport(name).map(|transport| transport.offer()).transpose() {
                Ok(offered) => {
                    let (opening, offer) = offered.unzip();
                    peer.handshake().stage = Stage::Offered(opening);
                    let payload = [name.as_bytes(), &[0], &offer.unwrap_or_default()].concat();
                    return peer.say(Frame::Offer {}, &payload);
                }
                Err(error) => {
                    peer.handshake().give_up();
                    self.decline_transport(id, &Error::system(ErrorKind::Io, &error))?;
                }
            }
        }
        self.peers[id].say(Frame::Reject { incompatible: true }, &[])?;
        Err(Error::new(ErrorKind::Incompatible, "no transport works for both sides"))
    }

    pub(super) fn decline_transport(&mut self, id: Id, error: &Error) -> Result<(), Error> {
        let peer = &mut *self.peers[id];
        let name = peer.handshake().trying.unwrap_or_default();
        let reason = error.cause().to_owned();
        peer.say(Frame::Decline {}, &[name.as_bytes(), &[0], reason.as_bytes()].concat())?;
        peer.pass_over(reason);
        Ok(())
    }

    /// A socket has turned out to be the lane of another's handshake.
    fn adopt_socket(&mut self, id: Id, secret: u128) -> Result<(), Error> {
        let awaits_socket = |owner: &Id| matches!(&self.peers[*owner].state, State::Connecting(it) if matches!(it.stage, Stage::Offered(None)));
        let owner =
            self.listeners.by_secret(secret).filter(awaits_socket).ok_or_else(out_of_place)?;
        let socket = self.peers[id].socket.take().ok_or_else(out_of_place)?;
        self.tear_down(id, Error::new(ErrorKind::Closed, "it became a lane"));
        match self.peers[owner].install(owner, socket as Box<dyn Lane>) {
            Ok(()) => self.prove(owner),
            Err(error) => self.tear_down(owner, Error::system(ErrorKind::Io, &error)),
        }
        Ok(())
    }

    fn prove(&mut self, id: Id) {
        self.set_peer_timer(id, None);
        let peer = &mut self.peers[id];
        peer.info.transport = peer.handshake().trying;
        peer.handshake().stage = Stage::Proved;
        if let Some(listener) = peer.handshake().listener {
            self.arrive(listener, id);
        }
    }

    /// Opens an endpoint that a listener has yielded, unless its peer has left meanwhile.
    pub fn accept(&mut self, id: Id) {
        if let State::Connecting(_) = self.peers[id].state {
            self.peers[id].out.control.push_back(Frame::Accept {});
            self.open(id);
        }
    }

    pub fn reject(&mut self, id: Id, reason: &str) {
        let (peer, frame) = (&mut *self.peers[id], Frame::Reject { incompatible: false });
        if let State::Connecting(handshake) = &peer.state {
            // It goes both ways, since the peer may see either one end first.
            if matches!(handshake.stage, Stage::Proved) {
                let _ = say(&mut *peer.out.lane, frame, reason.as_bytes());
            }
            let _ = peer.say(frame, reason.as_bytes());
            self.tear_down(id, Error::new(ErrorKind::Rejected, "the connection was rejected"));
        }
    }
}
