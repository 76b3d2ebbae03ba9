//! Finding the listening side among several socket addresses.
//!
//! Each address gets a scout: a peer that no user sees, which goes as far as the `Welcome`. The
//! first to get there gives its socket to the endpoint. Scouts start one after another, at once when
//! one fails, and in doubling numbers while none answers.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use super::proof::{Party, Prover, SharedKey, Transcript};
use super::{Handshake, Stage, out_of_place, rejection};
use crate::protocol::peer::Role;
use crate::protocol::wire::{Frame, MAGIC, VERSION};
use crate::protocol::{Id, Protocol};
use crate::{Error, ErrorKind, WorkerId};

/// What the listening side must be.
#[derive(Clone, Copy)]
pub(super) struct Goal {
    pub key: Option<SharedKey>,
    pub worker: Option<WorkerId>,
}

pub(super) struct Race {
    goal: Goal,
    untried: VecDeque<SocketAddr>,
    pub scouts: Vec<(Id, SocketAddr)>,
    failures: Vec<(SocketAddr, Error)>,
}

/// How far a scout has got.
pub(super) enum Scouting {
    /// `Hello` has been sent.
    Dialled,
    /// So has this side's proof.
    Proving(Transcript),
    /// This worker has proved the key.
    Trusting(u128),
}

impl Race {
    /// How it stands, for a connect that gives up.
    pub fn standing(&self) -> String {
        match self.reasons() {
            Some(reasons) => format!("nothing had answered, except in vain ({reasons})"),
            None => "nothing had answered".into(),
        }
    }

    /// Why the addresses that have failed did so.
    fn reasons(&self) -> Option<String> {
        let reasons = self.failures.iter().map(|(at, error)| format!("{at}: {}", error.cause()));
        reasons.reduce(|earlier, reason| earlier + "; " + &reason)
    }

    /// The error of a race that no address has won, and the address to blame.
    fn verdict(&mut self) -> (Option<SocketAddr>, Error) {
        let telling = self.failures.iter().position(|(_, it)| it.kind() != ErrorKind::Unreachable);
        let Some(index) = telling.or(self.failures.len().checked_sub(1)) else {
            return (None, Error::new(ErrorKind::Unreachable, "the name has no address"));
        };
        let (address, mut error) = self.failures.remove(index);
        if let Some(others) = self.reasons() {
            error = error.because(format_args!("{others}; {address}"));
        }
        if let Some(worker) = self.goal.worker {
            error = error.because(format_args!("no connection was made to worker {worker}"));
        }
        (Some(address), error)
    }
}

impl Protocol {
    pub(super) fn start_race(&mut self, id: Id, goal: Goal, addresses: Vec<SocketAddr>) {
        let race = Race { goal, untried: addresses.into(), scouts: vec![], failures: vec![] };
        self.peers[id].handshake().stage = Stage::Racing(race);
        self.send_scouts(id, 1);
    }

    /// An address that swallows packets must not use up the others' time.
    pub(super) fn widen_race(&mut self, id: Id) {
        let running = self.race(id).scouts.len();
        self.send_scouts(id, running);
    }

    pub(super) fn scout_failed(&mut self, id: Id, scout: Id, mut error: Error) {
        let found = self.race(id).scouts.extract_if(.., |it| it.0 == scout).next();
        let Some((_, address)) = found else { return self.tear_down(scout, error) };
        self.dismiss(scout, address, &error);
        let race = self.race(id);
        // Whatever a name leads to is its listener, but a worker's address may lead to a stranger.
        match (race.goal.worker, error.kind()) {
            (None, ErrorKind::Rejected) => {
                self.peers[id].info.remote = Some(address);
                return self.tear_down(id, error);
            }
            (Some(_), ErrorKind::Protocol) => {
                error = Error::new(ErrorKind::Unreachable, "something other than a worker is there")
            }
            _ => {}
        }
        race.failures.push((address, error.unless_lost(ErrorKind::Unreachable)));
        self.send_scouts(id, 1);
    }

    /// Handles a frame that has come to one of the endpoint's scouts.
    pub(super) fn scout(
        &mut self,
        id: Id,
        scout: Id,
        frame: Frame,
        payload: &[u8],
    ) -> Result<(), Error> {
        let goal = self.race(id).goal;
        let Stage::Scouting(_, step) = &mut self.peers[scout].handshake().stage else {
            unreachable!("it is a scout")
        };
        match (frame, &*step) {
            (Frame::Challenge {}, Scouting::Dialled) => {
                let listening = Party::from_bytes(payload).ok_or_else(out_of_place)?;
                if goal.worker.is_some_and(|it| it.0 != listening.worker) {
                    return Err(another_worker());
                }
                let needed = || {
                    rejected(
                        "the listener requires a pre-shared key or its worker's address, and neither was given",
                    )
                };
                self.answer_challenge(id, scout, goal.key.ok_or_else(needed)?, listening)
            }
            (Frame::Proof {}, Scouting::Proving(transcript)) => {
                if !transcript.verify(Prover::Listening, payload) {
                    return Err(rejected("the listener failed to prove that it has the key"));
                }
                *step = Scouting::Trusting(transcript.listening.worker);
                Ok(())
            }
            (Frame::Welcome { magic: MAGIC, worker, secret, .. }, step) => match step {
                Scouting::Dialled if goal.worker.is_some() => Err(another_worker()),
                Scouting::Dialled if goal.key.is_some() => {
                    Err(rejected("a pre-shared key was given, and the listener has none"))
                }
                Scouting::Proving(_) => Err(rejected("the listener did not prove the key")),
                Scouting::Trusting(proved) if *proved != worker => Err(out_of_place()),
                _ => self.win(id, scout, (worker, secret), payload),
            },
            (Frame::Reject { incompatible }, _) => Err(rejection(incompatible, payload, &[])),
            _ => Err(out_of_place()),
        }
    }

    /// Ends the scouts of a race that is over, or that has a likely winner.
    pub(super) fn recall(&mut self, scouts: &[(Id, SocketAddr)]) {
        for (scout, _) in scouts {
            self.tear_down(*scout, Error::new(ErrorKind::Closed, "it is not needed"));
        }
    }

    /// Ends a scout that has failed.
    fn dismiss(&mut self, scout: Id, address: SocketAddr, error: &Error) {
        let cause = format!("{address} was passed over: {}", error.cause());
        self.tear_down(scout, Error::new(ErrorKind::Closed, cause));
    }

    /// Starts up to `count` scouts, and ends the endpoint if none is left.
    fn send_scouts(&mut self, id: Id, mut count: usize) {
        while count > 0
            && let Some(address) = self.race(id).untried.pop_front()
        {
            let scout = self.add_peer(Handshake::new(Stage::Scouting(id, Scouting::Dialled), None));
            match self.dial(id, scout, address) {
                Ok(()) => {
                    self.race(id).scouts.push((scout, address));
                    count -= 1;
                }
                Err(error) => {
                    self.dismiss(scout, address, &error);
                    let error = error.unless_lost(ErrorKind::Unreachable);
                    self.race(id).failures.push((address, error));
                }
            }
        }
        let race = self.race(id);
        if race.scouts.is_empty() {
            let (address, error) = race.verdict();
            self.peers[id].info.remote = address;
            return self.tear_down(id, error);
        }
        let patience = (!race.untried.is_empty()).then_some(HEAD_START);
        self.set_peer_timer(id, patience);
    }

    fn dial(&mut self, id: Id, scout: Id, address: SocketAddr) -> Result<(), Error> {
        let unreachable = |error| Error::system(ErrorKind::Unreachable, &error);
        let mut socket = self.routes.network.dial(address).map_err(unreachable)?;
        socket.watch(Role::Socket.token(scout)).map_err(unreachable)?;
        let info = &mut self.peers[id].info;
        (info.local, info.remote) = (Some(socket.local_address()), Some(address));
        self.peers[scout].socket = Some(socket);
        self.activate(scout);
        let hello = Frame::Hello { magic: MAGIC, version: VERSION, worker: self.id };
        self.peers[scout].say(hello, &self.routes.introduction())
    }

    fn answer_challenge(
        &mut self,
        id: Id,
        scout: Id,
        key: SharedKey,
        listening: Party,
    ) -> Result<(), Error> {
        let connecting = Party { worker: self.id, nonce: self.unguessable()? };
        let transcript = Transcript { key, connecting, listening };
        let proof = [&connecting.nonce.to_le_bytes()[..], &transcript.prove(Prover::Connecting)];
        self.peers[scout].say(Frame::Proof {}, &proof.concat())?;
        self.favour(id, scout);
        self.peers[scout].handshake().stage = Stage::Scouting(id, Scouting::Proving(transcript));
        Ok(())
    }

    /// Has the other addresses wait for the first scout that is challenged. They may well lead to
    /// the same listener, where each would take a place in the backlog.
    fn favour(&mut self, id: Id, scout: Id) {
        for (other, _) in self.race(id).scouts.clone() {
            if !matches!(self.peers[other].handshake().stage, Stage::Scouting(_, Scouting::Dialled))
            {
                return;
            }
        }
        let race = self.race(id);
        let others: Vec<_> = race.scouts.extract_if(.., |it| it.0 != scout).collect();
        others.iter().rev().for_each(|(_, address)| race.untried.push_front(*address));
        let patience = (!race.untried.is_empty()).then_some(PROOF_PATIENCE);
        self.recall(&others);
        self.set_peer_timer(id, patience);
    }

    fn win(
        &mut self,
        id: Id,
        scout: Id,
        (worker, secret): (u128, u128),
        introduction: &[u8],
    ) -> Result<(), Error> {
        let mut socket = self.peers[scout].socket.take().ok_or_else(out_of_place)?;
        let watched = socket.watch(Role::Socket.token(id));
        watched.map_err(|error| Error::system(ErrorKind::Io, &error))?;
        let scouts = std::mem::take(&mut self.race(id).scouts);
        self.recall(&scouts);
        let peer = &mut *self.peers[id];
        (peer.info.local, peer.info.remote) =
            (Some(socket.local_address()), Some(socket.peer_address()));
        peer.socket = Some(socket);
        let handshake = peer.handshake();
        (handshake.stage, handshake.secret) = (Stage::Welcomed, secret);
        self.set_peer_timer(id, None);
        self.meet(id, worker, introduction, false);
        self.activate(id);
        Ok(())
    }

    fn race(&mut self, id: Id) -> &mut Race {
        let Stage::Racing(race) = &mut self.peers[id].handshake().stage else {
            unreachable!("no scout outlives its race")
        };
        race
    }
}

fn another_worker() -> Error {
    Error::new(ErrorKind::Unreachable, "another worker is there")
}

fn rejected(cause: &'static str) -> Error {
    Error::new(ErrorKind::Rejected, cause)
}

/// How long the scouts that are out have to themselves.
const HEAD_START: Duration = Duration::from_millis(100);
/// The same, once one of them has answered a challenge.
const PROOF_PATIENCE: Duration = Duration::from_secs(1);
