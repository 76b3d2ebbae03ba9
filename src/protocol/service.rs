//! A turn: each active peer reads its frames, then sends what it can. Every share is bounded, so
//! no peer starves another, and an abort never waits for more than one.

use std::io;

use ucp_transport::{Incoming, Wake};

use super::jobs::Queue;
use super::messages::Kind;
use super::peer::{Attention, Peer, Role, State};
use super::{Id, Protocol};
use crate::{Error, ErrorKind};

/// What a frame's handler did with it.
pub(super) enum Step {
    /// It read this many bytes, or skipped the frame.
    Took(usize),
    /// It left the frame for the next turn. A receive has just ended, and its caller will probably
    /// post the next one first, which saves storing the payload and copying it again.
    Later,
}

impl Peer {
    /// Shows a short front frame to a receive, which may then end without a turn. It does not look when
    /// a turn is due.
    #[inline(always)]
    pub fn peek_early(
        &mut self,
        shortcuts: &mut usize,
        patient: bool,
    ) -> io::Result<Option<Incoming>> {
        if *shortcuts >= FRAMES_PER_TURN {
            return Ok(None);
        }
        *shortcuts += 1;
        Ok(self.front(patient)?.filter(|incoming| incoming.len <= self.out.traits.eager))
    }

    /// The front frame, unless a chore is waiting for a turn.
    #[inline(always)]
    pub fn front(&mut self, patient: bool) -> io::Result<Option<Incoming>> {
        if self.chores || !self.is_open() {
            return Ok(None);
        }
        let front = self.out.lane.front(patient)?;
        if front.is_some() {
            (self.warm, self.heard) = (true, true);
        }
        Ok(front)
    }
}

impl Protocol {
    /// Services the active peers, and returns whether anything moved.
    #[inline]
    pub fn turn(&mut self) -> bool {
        let mut busy = self.budget.has_relief();
        if busy {
            self.relieve_starved();
        }
        self.has_takers = std::mem::take(&mut self.shortcuts) > 1;
        let mut index = 0;
        while let Some(&id) = self.active.get(index) {
            let worked = self.peers.get(id).is_some() && self.service(id);
            busy |= worked;
            if self.stays_active(id, worked) {
                index += 1;
            } else {
                self.active.swap_remove(index);
            }
        }
        busy
    }

    /// Whether some peer is waiting for frames from the network, which must then be polled often.
    #[inline]
    pub fn uses_network(&self) -> bool {
        self.on_network > 0
    }

    /// Takes a driver's report.
    pub fn wake(&mut self, wake: Wake) {
        let Some((role, index)) = Role::of(wake.token) else { return };
        if let Role::Listener = role {
            return self.accept_sockets(index);
        }
        let Some(id) = self.peers.id_at(index) else { return };
        let peer = &mut self.peers[id];
        match (role, &mut peer.socket) {
            (Role::Socket, Some(socket)) => {
                socket.notify(wake.hint);
                self.check_socket(id);
            }
            _ => {
                peer.out.lane.notify(wake.hint);
                // A closing endpoint may be waiting for its lane to drain.
                peer.chores |= peer.rails.are_busy() || peer.refusal.is_some();
            }
        }
        self.attend(id);
    }

    /// Parks the lanes that have been quiet since the last tick, so that idle peers cost nothing.
    pub fn cool(&mut self) {
        // A few cost less to poll than to wake.
        if self.active.len() > ALWAYS_POLLED {
            self.park(false);
        }
    }

    /// Parks every lane, and returns whether the worker may sleep.
    pub fn park_all(&mut self) -> bool {
        self.park(true);
        !self.turn() && self.active.is_empty()
    }

    fn park(&mut self, all: bool) {
        for &id in &self.active {
            if let Some(peer) = self.peers.get_mut(id)
                && (!std::mem::take(&mut peer.warm) || all)
                && !peer.chores
            {
                peer.attention = Attention::Parking;
                peer.out.lane.park();
            }
        }
        self.routes.settle();
    }

    /// Has the next turn do the peer's chores.
    #[inline]
    pub(super) fn activate(&mut self, id: Id) {
        self.peers[id].chores = true;
        self.attend(id);
    }

    #[inline]
    fn attend(&mut self, id: Id) {
        self.stirred = true;
        let peer = &mut self.peers[id];
        match std::mem::replace(&mut peer.attention, Attention::Active) {
            Attention::Active => return,
            Attention::Parking => {}
            Attention::Idle => self.active.push(id),
        }
        peer.warm = true;
        peer.out.lane.unpark();
    }

    #[inline]
    fn stays_active(&mut self, id: Id, worked: bool) -> bool {
        let Some(peer) = self.peers.get_mut(id) else { return false };
        if worked {
            peer.warm = true;
            self.attend(id);
            return true;
        }
        let stays = peer.chores || (peer.out.traits.polled && peer.attention == Attention::Active);
        if !stays {
            peer.attention = Attention::Idle;
        }
        stays
    }

    #[inline]
    fn service(&mut self, id: Id) -> bool {
        let result = match self.peers[id].state {
            State::Open => self.exchange(id),
            State::Connecting(_) => self.shake_hands(id),
            State::Closed(_) => Ok(std::mem::take(&mut self.peers[id].chores)),
        };
        result.unwrap_or_else(|error| {
            self.lane_failed(id, error);
            true
        })
    }

    #[inline]
    fn exchange(&mut self, id: Id) -> Result<bool, Error> {
        self.peers[id].out.batching = true;
        let mut worked = self.receive(id)?;
        let peer = &mut self.peers[id];
        peer.heard |= worked;
        // A receive that has just ended is not kept waiting for one more chunk of a long transfer.
        peer.paused = self.delivered && !peer.paused && peer.jobs.is_under_way();
        if peer.chores || peer.out.blocked || peer.out.held {
            worked |= self.do_chores(id);
        }
        self.peers[id].out.batching = false;
        Ok(worked)
    }

    #[inline]
    fn receive(&mut self, id: Id) -> Result<bool, Error> {
        let (mut frames, mut bytes) = (0, 0);
        let mut incoming = Incoming::default();
        self.delivered = false;
        // A program that is busy receiving takes them from the lane for less, and would fall behind.
        let stored = self.has_takers.then(|| self.matching.count_unexpected() + STORED_FOR_TAKERS);
        while frames < FRAMES_PER_TURN && bytes < BYTES_PER_TURN {
            match self.peers[id].out.lane.peek(&mut incoming) {
                Ok(true) => frames += 1,
                Ok(false) => break,
                Err(error) => return Err(Error::system(ErrorKind::PeerLost, &error)),
            }
            match self.dispatch(id, &incoming)? {
                // Looking at the next frame may miss the cache, and its receive is not posted yet.
                Step::Took(_) if self.delivered && !self.matching.has_posted() => break,
                Step::Took(_) if stored == Some(self.matching.count_unexpected()) => break,
                Step::Took(len) => bytes += len,
                Step::Later => break,
            }
        }
        self.moved += bytes;
        Ok(frames > 0)
    }

    /// The only peer that turns are looking at, if there is just one.
    #[inline(always)]
    pub(super) fn sole_active(&self) -> Option<Id> {
        let [id] = self.active[..] else { return None };
        self.peers.get(id).map(|_| id)
    }

    /// A lane has ended while a receive was looking at it.
    #[cold]
    pub(super) fn lost_early<T>(&mut self, id: Id, error: &io::Error) -> Option<T> {
        self.lane_failed(id, Error::system(ErrorKind::PeerLost, error));
        None
    }

    /// Does a peer's chores outside a turn.
    pub(super) fn send_now(&mut self, id: Id) {
        self.peers[id].out.batching = true;
        self.do_chores(id);
        self.peers[id].out.batching = false;
        self.activate(id);
    }

    /// Sends what a new request has queued, at once if it is alone, and leaves the rest to a turn.
    pub(super) fn kick(&mut self, id: Id) {
        let peer = &self.peers[id];
        if peer.is_open() && !peer.out.blocked {
            self.transmit(id, false);
        }
        let out = &self.peers[id].out;
        if out.held || out.blocked {
            self.activate(id);
        }
    }

    /// Sends what is queued, the jobs too if this is a `turn`.
    ///
    /// Frames without a payload go first. The senders of the others take turns at being first, since
    /// any of them can keep the lane full.
    fn transmit(&mut self, id: Id, turn: bool) {
        let peer = &mut *self.peers[id];
        let first = peer.first_sender;
        let signalled = peer.out.send_control()
            && peer.credits.send(&mut peer.out)
            && peer.rails.signal(&mut peer.out)
            && peer.stream_in.acknowledge(&mut peer.out);
        if !signalled || !self.transmit_flush(id) {
            return;
        }
        for sender in (first..SENDERS).chain(0..first) {
            let before = self.peers[id].out.frames;
            match sender {
                0 => self.transmit_messages(id, Kind::Tagged),
                1 => self.transmit_messages(id, Kind::Active),
                2 => self.transmit_transfers(id),
                3 => self.transmit_stream(id),
                4 if turn => drop(self.run_jobs(id, Queue::Short)),
                5 if turn => drop(self.run_jobs(id, Queue::Long)),
                _ => {}
            }
            let peer = &mut self.peers[id];
            if peer.out.blocked {
                peer.first_sender = (sender + u8::from(peer.out.frames != before)) % SENDERS;
                return;
            }
        }
        self.transmit_flush(id);
    }

    #[inline(never)]
    fn do_chores(&mut self, id: Id) -> bool {
        let peer = &mut self.peers[id];
        let asked = std::mem::take(&mut peer.chores);
        let frames = peer.out.frames;
        // Before the lane is filled again, or a busy one would never be found empty.
        let mut worked =
            std::mem::take(&mut peer.out.blocked) && !peer.leaving.is_empty() && self.see_off(id);
        // Copies come first, so that their acknowledgements leave in this turn.
        self.fetch_hastened(id);
        worked |= if self.peers[id].rails.exist() {
            self.tend_rails(id);
            self.run_hauls(id)
        } else {
            self.run_jobs(id, Queue::Copies)
        };
        self.transmit(id, true);

        let peer = &mut self.peers[id];
        // A flush in the middle of a long send would only cut a packet short.
        let streaming = peer.chores && peer.leaving.is_empty() && peer.jobs.has(Queue::Long);
        worked |= !streaming && self.see_off(id);
        worked |= asked || self.peers[id].out.frames != frames;
        if !self.peers[id].fences.is_empty() && self.settle_fences(id) {
            self.activate(id);
        }
        self.settle_flushes(id);
        self.settle_close(id);
        worked
    }

    /// Flushes the lane, and ends the requests that were waiting for that. Returns whether any did.
    #[inline]
    fn see_off(&mut self, id: Id) -> bool {
        let peer = &mut self.peers[id];
        if !peer.out.flush() || peer.leaving.is_empty() {
            return false;
        }
        let mut leaving = std::mem::take(&mut peer.leaving);
        for request in leaving.drain(..) {
            if self.requests.is_pending(request) {
                self.finish(request);
            }
        }
        self.peers[id].leaving = leaving;
        true
    }
}

const SENDERS: u8 = 6;
const FRAMES_PER_TURN: usize = 256;
/// About a tenth of a millisecond of copying.
pub(super) const BYTES_PER_TURN: usize = 1 << 20;
const STORED_FOR_TAKERS: usize = 8;
const ALWAYS_POLLED: usize = 4;
