//! Listeners, and the connections that wait on them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ucp_transport::{Acceptor, Socket};

use super::port::Port;
use super::proof::SharedKey;
use super::{Handshake, Stage};
use crate::memory::Held;
use crate::protocol::peer::{Role, State};
use crate::protocol::request::Op;
use crate::protocol::table::enqueue;
use crate::protocol::timers::Timer;
use crate::protocol::trace::Event;
use crate::protocol::{Id, Protocol, Table, Verb};
use crate::{Error, ErrorKind};

#[derive(Default)]
pub(in crate::protocol) struct Listeners {
    table: Table<Listener>,
    /// The handshakes that a second socket may join.
    secrets: BTreeMap<u128, Id>,
    pub(super) port: Option<Port>,
}

#[derive(Default)]
struct Listener {
    acceptor: Option<Box<dyn Acceptor>>,
    /// What a connection must prove.
    key: Option<SharedKey>,
    /// Sockets that have not said what they are.
    anonymous: BTreeSet<Id>,
    /// Connections that have yet to prove the key.
    challenged: BTreeSet<Id>,
    /// Connections from their `Welcome` until the user takes them.
    greeted: BTreeSet<Id>,
    /// Those of them that the user can take.
    proved: BTreeSet<Id>,
    accepts: VecDeque<Id>,
    /// A timer will resume accepting.
    paused: bool,
}

impl Listeners {
    pub(super) fn key(&self, handshake: &Handshake) -> Option<SharedKey> {
        self.table.get(handshake.listener?)?.key
    }

    /// Returns another connection that must make way, so that strangers cannot keep the others out.
    /// There is room for as many as the backlog would take at once.
    pub(super) fn await_proof(
        &mut self,
        id: Id,
        handshake: &Handshake,
        backlog: usize,
    ) -> Option<Id> {
        let Listener { anonymous, challenged, .. } = self.table.get_mut(handshake.listener?)?;
        let is_full = challenged.len() >= backlog.max(MAX_ANONYMOUS);
        let oldest = challenged.first().copied().filter(|_| is_full);
        anonymous.remove(&id);
        challenged.insert(id);
        oldest
    }

    /// Returns whether there is room for another connection.
    pub(super) fn admit(&mut self, id: Id, handshake: &Handshake, backlog: usize) -> bool {
        let Some(listener) = handshake.listener.and_then(|it| self.table.get_mut(it)) else {
            return false;
        };
        listener.anonymous.remove(&id);
        listener.challenged.remove(&id);
        listener.greeted.insert(id);
        self.secrets.insert(handshake.secret, id);
        listener.greeted.len() <= backlog
    }

    pub(super) fn by_secret(&self, secret: u128) -> Option<Id> {
        self.secrets.get(&secret).copied()
    }

    pub(super) fn forget(&mut self, id: Id, handshake: &Handshake) {
        let Some(listener) = handshake.listener else { return };
        self.secrets.remove(&handshake.secret);
        if let Some(listener) = self.table.get_mut(listener) {
            let Listener { anonymous, challenged, greeted, proved, .. } = listener;
            for set in [anonymous, challenged, greeted, proved] {
                set.remove(&id);
            }
        }
    }
}

impl Protocol {
    /// Listens on the first of the addresses that can be bound.
    pub fn listen(
        &mut self,
        addresses: &[SocketAddr],
        key: Option<&[u8]>,
    ) -> Result<(Id, SocketAddr), Error> {
        let listener = Listener { key: key.map(SharedKey::new), ..Listener::default() };
        let id = self.listeners.table.insert(listener);
        let mut failure = Error::new(ErrorKind::Unreachable, "the name has no address");
        for &address in addresses {
            match self.routes.network.listen(address, Role::Listener.token(id)) {
                Ok(acceptor) => {
                    let address = acceptor.address();
                    self.listeners.table[id].acceptor = Some(acceptor);
                    self.stirred = true;
                    self.trace(|| Event::Listening(address));
                    return Ok((id, address));
                }
                Err(error) => failure = Error::system(ErrorKind::Io, &error),
            }
        }
        self.listeners.table.remove(id);
        Err(failure)
    }

    pub fn stop_listening(&mut self, id: Id) {
        let listener = self.listeners.table.remove(id);
        self.stirred = true;
        for peer in
            [listener.anonymous, listener.challenged, listener.greeted].into_iter().flatten()
        {
            self.reject(peer, "the listener was closed");
        }
        for request in listener.accepts {
            if self.requests.is_pending(request) {
                self.fail(request, Error::new(ErrorKind::Closed, "the listener was dropped"));
            }
        }
    }

    /// Waits for a connection, which is still to be accepted or rejected.
    pub fn next_connection(&mut self, listener: Id) -> Id {
        let id = self.start(Verb::Accept, None, Held::NOTHING, Op::Accepting(listener));
        let accepts = &mut self.listeners.table[listener].accepts;
        enqueue(accepts, id, |id| self.requests.is_pending(*id));
        self.hand_out(listener);
        id
    }

    /// Puts a proved connection in its listener's queue.
    pub(in crate::protocol) fn give_back_connection(&mut self, listener: Id, peer: Id) {
        if let Some(state) = self.listeners.table.get_mut(listener)
            && let State::Connecting(_) = self.peers[peer].state
        {
            state.greeted.insert(peer);
            state.proved.insert(peer);
            self.hand_out(listener);
        }
    }

    /// Whether a listener is keeping a connection that has no handle.
    pub(in crate::protocol) fn is_queued(&self, peer: Id, handshake: &Handshake) -> bool {
        let listener = handshake.listener.and_then(|it| self.listeners.table.get(it));
        listener.is_some_and(|listener| listener.greeted.contains(&peer))
    }

    fn hand_out(&mut self, id: Id) {
        while let listener = &mut self.listeners.table[id]
            && let Some(&peer) = listener.proved.first()
            && let Some(request) = listener.accepts.pop_front()
        {
            if self.requests.is_pending(request) {
                listener.proved.remove(&peer);
                listener.greeted.remove(&peer);
                self.finish(request);
                self.requests[request].peer = Some(peer);
                self.hold(peer);
                if !self.requests[request].observed {
                    self.release(peer);
                }
            }
        }
    }

    pub(in crate::protocol) fn resume_accepting(&mut self, id: Id) {
        if let Some(listener) = self.listeners.table.get_mut(id) {
            listener.paused = false;
            self.accept_sockets(id.index);
        }
    }

    pub(in crate::protocol) fn accept_sockets(&mut self, index: usize) {
        let Some(id) = self.listeners.table.id_at(index) else { return };
        let mut pause = Duration::ZERO;
        for _ in 0..ACCEPTS_PER_TURN {
            let Listener { acceptor: Some(acceptor), paused: false, .. } =
                &mut self.listeners.table[id]
            else {
                return;
            };
            let error = match acceptor.accept().transpose() {
                None => return,
                Some(socket) => socket.and_then(|socket| self.adopt(id, socket)).err(),
            };
            if let Some(error) = error {
                // Descriptors have run out, most likely. One accept says so, and the rest wait.
                let accepts = self.listeners.table[id].accepts.iter();
                if let Some(request) = accepts.copied().find(|id| self.requests.is_pending(*id)) {
                    self.fail(request, Error::system(ErrorKind::Io, &error));
                }
                pause = PAUSE;
                break;
            }
        }
        self.listeners.table[id].paused = true;
        self.add_timer(Timer::Listener(id), pause.max(Duration::from_nanos(1)));
    }

    fn adopt(&mut self, listener: Id, mut socket: Box<dyn Socket>) -> io::Result<()> {
        let secret = (self.random)()?;
        let id =
            self.add_peer(Handshake { secret, ..Handshake::new(Stage::Anonymous, Some(listener)) });
        let peer = &mut *self.peers[id];
        (peer.info.local, peer.info.remote) =
            (Some(socket.local_address()), Some(socket.peer_address()));
        let watched = socket.watch(Role::Socket.token(id));
        peer.socket = Some(socket);
        self.set_peer_timer(id, Some(self.limits.handshake_timeout));
        let anonymous = &mut self.listeners.table[listener].anonymous;
        anonymous.insert(id);
        // The oldest makes way, so sockets that say nothing cannot keep the others out.
        let oldest = anonymous.first().copied().filter(|_| anonymous.len() > MAX_ANONYMOUS);
        if let Some(unwanted) = if watched.is_ok() { oldest } else { Some(id) } {
            self.reject(unwanted, "the listener has no room for more connections");
        }
        watched
    }
}

const ACCEPTS_PER_TURN: usize = 64;
const MAX_ANONYMOUS: usize = 1024;
/// How long accepting rests after an error.
const PAUSE: Duration = Duration::from_millis(100);
