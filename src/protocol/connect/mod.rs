//! Making endpoints. Each starts on a socket, exchanges versions, proves the key if there is one,
//! and tries the transports in the connecting side's order. Nothing reaches matching before the
//! listening side has accepted.

mod dial;
mod greet;
mod listener;
mod port;
mod proof;
mod race;
mod routes;

use std::time::Duration;

pub(super) use listener::Listeners;
pub(crate) use routes::Routes;
use ucp_transport::{Header, Incoming, Lane, Opening, Sent, Span, SpanMut};

use self::greet::Challenged;
use self::race::{Goal, Race, Scouting};
use super::peer::{Peer, Role, State};
use super::rails::Rails;
use super::trace::Event;
use super::wire::{Frame, MAGIC, VERSION};
use super::{Id, Protocol, Verb};
use crate::{Error, ErrorKind, PassedOver};

pub(super) struct Handshake {
    stage: Stage,
    /// The listener that the connection came to, on that side.
    listener: Option<Id>,
    /// Proves that a lane belongs to this handshake.
    secret: u128,
    /// The transports that both sides have, each as often as it may still be tried.
    untried: Vec<&'static str>,
    /// The one that is being tried.
    trying: Option<&'static str>,
}

enum Stage {
    /// Connecting side: the name is being looked up.
    Resolving(Goal),
    /// Connecting side: no address has said `Welcome` yet.
    Racing(Race),
    /// Connecting side: this peer only tries one address for that endpoint.
    Scouting(Id, Scouting),
    /// Connecting side: waiting for an offer.
    Welcomed,
    Answered(Box<dyn Opening>),
    /// Connecting side: the new lane has not made its first round trip, at this many looks. Counting
    /// those rather than time spares a path whose worker was not running.
    Probing(u8),
    /// Connecting side: the lane is open, and the listener's user must accept.
    Joined,
    /// Listening side: the socket has not said what it is.
    Anonymous,
    /// Listening side: waiting for the proof of the key.
    Challenged(Challenged),
    /// Listening side: waiting for an answer, or with no opening, for a second socket.
    Offered(Option<Box<dyn Opening>>),
    /// Listening side: this reply goes once the new lane can be used.
    Confirming(Vec<u8>),
    /// Listening side: waiting for `Join` on the new lane.
    Confirmed,
    /// Listening side: waiting for the user.
    Proved,
}

impl Handshake {
    fn new(stage: Stage, listener: Option<Id>) -> Self {
        Self { stage, listener, secret: 0, untried: Vec::new(), trying: None }
    }

    /// The transport that is being tried has failed before its answer, so no other path will help.
    fn give_up(&mut self) {
        self.untried.retain(|name| Some(*name) != self.trying);
    }

    pub fn is_incoming(&self) -> bool {
        self.listener.is_some()
    }
}

impl Peer {
    fn handshake(&mut self) -> &mut Handshake {
        let State::Connecting(handshake) = &mut self.state else {
            unreachable!("it is connecting")
        };
        handshake
    }

    /// Sends a handshake frame on the first socket.
    fn say(&mut self, frame: Frame, payload: &[u8]) -> Result<(), Error> {
        self.socket.as_mut().map_or(Ok(()), |socket| say(&mut **socket, frame, payload))
    }

    /// Records why the transport that was being tried will not do.
    fn pass_over(&mut self, reason: String) {
        self.out.replace(None);
        let Some(name) = self.handshake().trying.take() else { return };
        match self.info.passed_over.iter_mut().find(|it| it.transport == name) {
            Some(earlier) if earlier.reason.contains(&reason) => {}
            Some(earlier) => earlier.reason = format!("{}; {reason}", earlier.reason),
            None => self.info.passed_over.push(PassedOver::new(name, reason)),
        }
    }

    /// Gives a new lane its place.
    fn install(&mut self, id: Id, mut lane: Box<dyn Lane>) -> std::io::Result<()> {
        lane.watch(Role::Lane.token(id))?;
        self.out.replace(Some(lane));
        Ok(())
    }
}

impl Protocol {
    fn add_peer(&mut self, handshake: Handshake) -> Id {
        self.on_network += 1;
        self.peers.insert(Peer::new(handshake))
    }

    fn unguessable(&self) -> Result<u128, Error> {
        (self.random)().map_err(|error| Error::system(ErrorKind::Io, &error))
    }

    /// Handles a connecting endpoint's frames, and returns whether there were any.
    pub(super) fn shake_hands(&mut self, id: Id) -> Result<bool, Error> {
        self.peers[id].chores = false;
        for handled in 0..FRAMES_PER_TURN {
            let peer = &mut *self.peers[id];
            let State::Connecting(handshake) = &peer.state else { return Ok(true) };
            let incoming = handshake.is_incoming();
            if matches!(handshake.stage, Stage::Probing(_) | Stage::Confirming(_))
                && peer.out.lane.drain()
            {
                if incoming { peer.confirm() } else { self.join(id) }?;
                continue;
            }
            // The lane is looked at first: it may hold an `Accept` from a peer that has left since.
            let on_lane = hear(&mut *peer.out.lane);
            let via_lane = matches!(on_lane, Ok(Some(_)));
            let heard = match (on_lane, &mut peer.socket) {
                (Ok(None), Some(socket)) => hear(&mut **socket),
                (Err(error), Some(socket)) => {
                    hear(&mut **socket).ok().flatten().ok_or(error).map(Some)
                }
                (heard, _) => heard,
            };
            let (header, payload) = match heard {
                Ok(Some(heard)) => heard,
                Ok(None) => return Ok(handled > 0),
                Err(error) => return Err(error),
            };
            let frame = self.decode_greeting(id, &header)?;
            if incoming {
                self.greet(id, frame, &payload, via_lane)?;
            } else if let Stage::Scouting(endpoint, _) = self.peers[id].handshake().stage {
                self.scout(endpoint, id, frame, &payload)?;
            } else {
                self.follow_up(id, frame, &payload, via_lane)?;
            }
        }
        Ok(true)
    }

    /// Checks the version before all else, since another version's frames may differ in any way.
    fn decode_greeting(&mut self, id: Id, header: &Header) -> Result<Frame, Error> {
        if let &[MAGIC, version, ..] = header.words()
            && version != VERSION
        {
            let welcome = Frame::Welcome { magic: MAGIC, version: VERSION, worker: 0, secret: 0 };
            self.peers[id].say(welcome, &[])?;
            let cause = format!(
                "the peer speaks version {version} of the protocol, and this side {VERSION}"
            );
            return Err(Error::new(ErrorKind::Incompatible, cause));
        }
        Frame::decode(header).ok_or_else(out_of_place)
    }

    /// Takes the peer's introduction: its transports, a zero byte, and its process's identity.
    fn meet(&mut self, id: Id, worker: u128, introduction: &[u8], peer_chooses: bool) {
        let (names, identity) = split(introduction);
        let peer = &mut *self.peers[id];
        peer.info.worker = Some(worker);
        peer.handshake().untried =
            self.routes.in_common(names, peer_chooses, &mut peer.info.passed_over);
        if let Some(socket) = &mut peer.socket {
            socket.follow(identity);
        }
    }

    /// Turns a connecting endpoint into an open one.
    fn open(&mut self, id: Id) {
        self.set_peer_timer(id, None);
        let peer = &mut *self.peers[id];
        let State::Connecting(handshake) = std::mem::replace(&mut peer.state, State::Open) else {
            return;
        };
        peer.info.transport = handshake.trying;
        peer.info.eager = Some(peer.out.traits.eager);
        let passed_over = &mut peer.info.passed_over;
        for name in &handshake.untried {
            if passed_over.iter().all(|it| it.transport != *name) {
                passed_over.push(PassedOver::new(name, "an earlier choice worked"));
            }
        }
        passed_over.retain(|it| Some(it.transport) != handshake.trying);
        let mut rails = peer.out.lane.take_rails();
        rails.iter_mut().for_each(|rail| rail.watch(Role::Lane.token(id)));
        peer.rails = Rails::new(rails);
        peer.info.rails = peer.rails.names();
        self.on_network += usize::from(handshake.trying == Some(self.routes.network.name()));
        self.leave_handshake(id, &handshake);
        for request in self.pending(id, |verb| verb == Verb::Connect) {
            self.finish(request);
        }
        let info = self.peers[id].info.clone();
        self.trace(|| Event::Opened(info));
        self.open_credits(id);
        self.send_now(id);
        self.check_socket(id);
    }

    pub(super) fn leave_handshake(&mut self, id: Id, handshake: &Handshake) {
        self.on_network -= 1;
        self.listeners.forget(id, handshake);
        if let Stage::Racing(race) = &handshake.stage {
            self.recall(&race.scouts);
        }
    }

    pub(super) fn handshake_expired(&mut self, id: Id) {
        let cause = match &mut self.peers[id].handshake().stage {
            Stage::Racing(_) => return self.widen_race(id),
            Stage::Probing(looks @ ..PROBE_LOOKS) => {
                *looks += 1;
                return self.set_peer_timer(id, Some(PROBE_LOOK));
            }
            Stage::Probing(_) => "nothing came back over the path that was chosen",
            _ => "the handshake took too long",
        };
        let error = Error::new(ErrorKind::TimedOut, cause);
        if self.peers[id].handshake().is_incoming() {
            self.tear_down(id, error)
        } else {
            self.handshake_failed(id, error)
        }
    }

    /// Ends an endpoint whose connect request was aborted, or ran out of time.
    pub(super) fn cancel_connect(&mut self, id: Id, error: Error) {
        let context = match &self.peers[id].handshake().stage {
            Stage::Resolving(_) => "the name had not been resolved",
            Stage::Racing(race) => &race.standing(),
            Stage::Joined => "the listener had not accepted",
            _ => "the handshake had not finished",
        };
        self.tear_down(id, error.because(context));
    }

    pub(super) fn handshake_failed(&mut self, id: Id, error: Error) {
        match &mut self.peers[id].handshake().stage {
            &mut Stage::Scouting(endpoint, Scouting::Dialled)
                if error.kind() == ErrorKind::Protocol =>
            {
                self.scout_failed(endpoint, id, error.because("check the port"));
            }
            &mut Stage::Scouting(endpoint, _) => self.scout_failed(endpoint, id, error),
            // If it is the first socket that has failed, the next step finds that again.
            stage @ (Stage::Probing(_) | Stage::Confirming(_))
                if error.kind() != ErrorKind::Protocol =>
            {
                let declined = if let Stage::Probing(_) = stage {
                    self.set_peer_timer(id, None);
                    self.peers[id].decline(&error)
                } else {
                    self.decline_transport(id, &error).and_then(|()| self.offer_next(id))
                };
                self.activate(id);
                declined.unwrap_or_else(|error| self.tear_down(id, error));
            }
            _ => self.tear_down(id, error),
        }
    }
}

/// A fresh lane has room for all the frames of a handshake, so one that has none is broken.
fn say(lane: &mut dyn Lane, frame: Frame, payload: &[u8]) -> Result<(), Error> {
    let payload = Span::new(payload).part(0, MAX_PAYLOAD);
    if lane.send(&frame.encode(), payload, false) == Sent::Full {
        hear(lane)?;
        return Err(Error::new(ErrorKind::PeerLost, "the peer is not reading the handshake"));
    }
    lane.flush();
    Ok(())
}

fn hear(lane: &mut dyn Lane) -> Result<Option<(Header, Vec<u8>)>, Error> {
    lane.flush();
    let mut incoming = Incoming::default();
    if !lane.peek(&mut incoming).map_err(|error| Error::system(ErrorKind::PeerLost, &error))? {
        return Ok(None);
    }
    if incoming.len > MAX_PAYLOAD {
        return Err(out_of_place());
    }
    let mut payload = vec![0; incoming.len];
    lane.read(SpanMut::new(&mut payload));
    Ok(Some((incoming.header, payload)))
}

/// The parts before and after the first zero byte.
fn split(payload: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = payload.splitn(2, |byte| *byte == 0);
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

/// A peer's text, made safe to print.
fn quote(text: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(text))
}

/// What a `Reject` means to the connecting side.
fn rejection(incompatible: bool, reason: &[u8], passed_over: &[PassedOver]) -> Error {
    if incompatible {
        let reasons: Vec<_> = passed_over.iter().map(PassedOver::to_string).collect();
        let cause = format!("no transport works for both sides ({})", reasons.join("; "));
        return Error::new(ErrorKind::Incompatible, cause);
    }
    Error::new(ErrorKind::Rejected, format!("the listener rejected it, saying {}", quote(reason)))
}

fn out_of_place() -> Error {
    Error::protocol("something other than the next step of a handshake")
}

/// A lane has 2.5 s for its first round trip: enough to resend a packet twice, and to try three paths
/// within the listening side's default `handshake_timeout`.
const PROBE_LOOK: Duration = Duration::from_millis(250);
const PROBE_LOOKS: u8 = 10;
const MAX_PAYLOAD: usize = 1 << 10;
const FRAMES_PER_TURN: usize = 16;
