//! Posting a haul's pieces, each on the rail that has least in flight.

use std::ops::Range;
use std::task::Poll;

use ucp_transport::{Load, Piece, Reach, Registrar, Registrations, Span};

use super::haul::{Flight, Haul, Target};
use super::path::{Path, State};
use super::{Cargo, Rails, Reaches, Trouble, is_worth_registering};
use crate::memory::{self, Held, Lodging, Payload};
use crate::protocol::jobs::{PIECE_COST, Progress, Queue};
use crate::protocol::peer::Peer;
use crate::protocol::request::Op;
use crate::protocol::rma::Run;
use crate::protocol::slots::Slots;
use crate::protocol::{Direction, Id, Protocol};

enum Choice {
    Rail(usize, Reach),
    /// A rail will have room, or is being opened.
    Wait,
    NoRail,
}

impl Rails {
    /// Whether a put of this length would be copied and posted now, and so needs no request.
    #[inline]
    pub fn posts_at_once(&self, len: usize) -> bool {
        self.paths.first().is_some_and(|path| path.state == State::Open)
            && len <= COPY_LIMIT
            && self.flights.len() < FEW
    }

    /// A short haul takes the first rail that works, and does not wait for long ones to make room.
    fn choose(&mut self, id: Id, now: std::time::Instant) -> Choice {
        let (haul, mut choice, mut least) = (&self.hauls[id], Choice::NoRail, usize::MAX);
        for (index, path) in self.paths.iter_mut().enumerate() {
            let short = haul.len <= path.traits.staged;
            let is_first = matches!(choice, Choice::NoRail);
            let Some(reach) = haul.remote.0[index] else { continue };
            let usable = (is_first || !short) && path.want(now);
            if usable && is_first {
                choice = Choice::Wait;
            }
            if path.state == State::Open && short {
                return Choice::Rail(index, reach);
            }
            if path.state == State::Open && path.load < least.min(path.traits.window) {
                (choice, least) = (Choice::Rail(index, reach), path.load);
            }
        }
        choice
    }
}

impl Haul {
    /// The first run of its bytes at these positions.
    fn run(&self, positions: Range<usize>, requests: &Slots) -> Run {
        let (local, remote) = match self.cargo {
            Cargo::Transfer(request) => return requests[request].run(positions),
            Cargo::Message(_, start) => (start, 0),
            _ => (0, self.target.map_or(0, |(_, offset)| offset)),
        };
        Run {
            local: local + positions.start,
            remote: remote + positions.start,
            len: positions.len(),
        }
    }

    /// How the device of `path` reaches the first byte of `buffer`. Until it does, that is staged.
    fn local(&mut self, path: &Path, buffer: &Held, registrar: &Registrar) -> Option<Reach> {
        let (bytes, device) = (buffer.whole()?, path.rail.device());
        let (address, used) = (bytes.as_ptr().addr(), self.len.min(bytes.len()));
        let mut reach = |handle: Option<&Registrations>| {
            // A registration for one transfer must not cost more than that transfer.
            let worth_it = || {
                self.len > path.traits.staged
                    && is_worth_registering(handle, used)
                    && (handle.is_some() || bytes.len() / 4 <= used)
            };
            self.registers.take_if(|(last, _)| *last != address);
            let registers = self.registers.get_or_insert_with(|| (address, worth_it())).1;
            let new = || {
                Box::new(Registrations::new(bytes, self.direction == Direction::Get, false, true))
            };
            let registrations = match handle {
                None if registers => self.one_offs.entry(address).or_insert_with(new),
                handle => handle?,
            };
            match registers.then(|| registrations.keys(device, bytes, registrar)) {
                Some(Poll::Ready(keys)) => keys.ok(),
                Some(Poll::Pending) => None,
                None => registrations.existing(device, bytes),
            }
        };
        let keys = buffer.with_registrations(|handle| reach(Some(handle)));
        keys.unwrap_or_else(|| reach(None)).map(|keys| keys.local)
    }
}

impl Protocol {
    /// Posts a haul's next piece.
    pub(in crate::protocol) fn post_piece(&mut self, peer: Id, id: Id) -> Progress {
        let rails = &mut self.peers[peer].rails;
        let Some(haul) = rails.hauls.get_mut(id) else { return Progress::Done(0) };
        let mut moved = 0;
        if haul.unposted().is_some() {
            let posted = match (!haul.by_frames).then(|| rails.choose(id, self.now)) {
                None => self.put_in_frame(peer, id),
                Some(Choice::Rail(rail, reach)) => self.post_on(peer, id, rail, reach),
                Some(Choice::Wait) => None,
                Some(Choice::NoRail) => return self.give_up(peer, id),
            };
            let Some(len) = posted else { return Progress::Blocked };
            moved = len;
        }
        let haul = &mut self.peers[peer].rails.hauls[id];
        if haul.unposted().is_some() {
            return Progress::More(moved + PIECE_COST);
        }
        haul.has_job = false;
        self.settle_haul(peer, id);
        Progress::Done(moved)
    }

    /// Returns the length of the piece, if there was room for one.
    fn post_on(&mut self, peer: Id, id: Id, rail: usize, remote: Reach) -> Option<usize> {
        let Rails { paths, hauls, flights, .. } = &mut self.peers[peer].rails;
        let (path, haul) = (&mut paths[rail], &mut hauls[id]);
        let (range, direction, len) = (haul.unposted()?, haul.direction, haul.len);
        let lodger = haul.lodger.map(|lodger| &self.requests[lodger]);
        let run = haul.run(range.clone(), &self.requests);
        let (remote, run) = match lodger.and_then(|slot| slot.through_lease(run)) {
            Some((gate, run)) => (gate.reaches.0[rail].expect("the lease has this rail"), run),
            None => (remote, run),
        };
        let is_plain = lodger.is_none_or(|slot| !slot.is_scattered() && !slot.data.is_list());
        let copies = direction == Direction::Put && len <= COPY_LIMIT && is_plain;
        let data = match (lodger, &haul.cargo) {
            (Some(slot), _) => Some(Lodging::from(&slot.data)),
            (None, &Cargo::Message(message, _)) => Some(self.matching.storage(message)?),
            (None, _) => None,
        };
        let local = data.as_ref().filter(|_| !copies).and_then(|data| {
            let (start, buffer) = data.part_at(run.local);
            Some(haul.local(path, buffer, self.context.registrar())?.after(run.local - start))
        });
        let max = run.len.min(if local.is_some() { path.traits.chunk } else { path.traits.staged });
        let bytes = match (&data, &haul.cargo, direction) {
            (Some(data), _, Direction::Get) => Load::Get(data.room_at(run.local, max)),
            (Some(data), _, Direction::Put) => Load::Put(data.span_at(run.local, max)),
            (None, Cargo::Copy(bytes), _) => {
                Load::Put(Span::new(bytes.bytes()).part(run.local, max))
            }
            (None, ..) => unreachable!("a haul that has bytes to post has a buffer"),
        };
        let range = range.start..range.start + bytes.span().len();
        let piece =
            Piece { id: flights.vacant_key(), bytes, local, remote: remote.after(run.remote) };
        if !memory::post(&mut *path.rail, piece) {
            return None;
        }
        haul.advance(range.end);
        if let Some(epoch) = haul.epoch {
            path.read_backs.note_write(epoch);
        }
        haul.flying += 1;
        (path.load, path.posted) = (path.load + range.len(), true);
        flights.insert(Flight { haul: id, rail, range: range.clone() });
        if let (&Cargo::Transfer(request), true) = (&haul.cargo, copies && range.len() == len) {
            self.outlive(peer, id, request);
        }
        Some(range.len())
    }

    /// Ends the request of a short put that has been posted, whose bytes the rail has copied.
    fn outlive(&mut self, peer: Id, id: Id, request: Id) {
        let bytes = Payload::copy_of(
            self.requests[request].data.span_at(0, usize::MAX),
            &mut self.recycler,
        );
        self.peers[peer].rails.hauls[id].cargo = Cargo::Copy(bytes);
        self.evict_lodger(peer, id);
        self.finish(request);
    }

    /// Leaves a haul to frames. A get starts again there, and a put sends only what it has not.
    fn give_up(&mut self, peer: Id, id: Id) -> Progress {
        let haul = &mut self.peers[peer].rails.hauls[id];
        match haul.direction {
            Direction::Put => haul.by_frames = true,
            Direction::Get => haul.trouble = Some(Trouble::NoRail),
        }
        haul.has_job = false;
        self.settle_haul(peer, id);
        Progress::Done(0)
    }

    /// Returns the length of the piece, if the lane took one.
    fn put_in_frame(&mut self, peer: Id, id: Id) -> Option<usize> {
        let Peer { rails, out, .. } = &mut *self.peers[peer];
        let haul = &mut rails.hauls[id];
        let (range, (name, start), epoch) = (haul.unposted()?, haul.target?, haul.epoch?);
        let (data, put) = match &haul.cargo {
            Cargo::Copy(bytes) => (Lodging::from(bytes.bytes()), (name, start + haul.len, epoch)),
            _ => {
                let slot = &self.requests[haul.lodger?];
                let Op::Transfer(transfer) = &slot.op else { unreachable!("it is a put") };
                (Lodging::from(&slot.data), transfer.label(epoch))
            }
        };
        let len = out.send_put(put, &data, haul.run(range.clone(), &self.requests))?;
        haul.advance(range.start + len);
        Some(len)
    }

    /// Puts a copy of bytes that are not none, unless a haul of their kind is waiting for the rails.
    pub(in crate::protocol) fn try_haul(
        &mut self,
        peer: Id,
        target: Target,
        remote: Reaches,
        from: Span<'_>,
    ) -> bool {
        let Peer { rails, jobs, out, .. } = &*self.peers[peer];
        let queue = if rails.is_short(from.len()) { Queue::ShortCopies } else { Queue::Copies };
        if jobs.has(queue) || jobs.has(Queue::Short) || out.blocked {
            return false;
        }
        let bytes = Payload::copy_of(from, &mut self.recycler);
        let (cargo, put) = ((Cargo::Copy(bytes), None), (Direction::Put, Some(target)));
        self.start_haul(peer, cargo, put, remote, from.len());
        self.run_hauls(peer);
        if self.peers[peer].jobs.has(queue) {
            self.kick(peer);
        }
        true
    }

    /// Posts a new haul now if little is in flight. Otherwise a turn is about to come, which posts
    /// it together with those that follow.
    pub(in crate::protocol) fn hurry_hauls(&mut self, peer: Id) {
        if self.peers[peer].rails.flights.len() < FEW {
            self.run_hauls(peer);
        }
    }

    /// Returns whether anything moved.
    pub(in crate::protocol) fn run_hauls(&mut self, peer: Id) -> bool {
        let worked = self.run_jobs(peer, Queue::ShortCopies) | self.run_jobs(peer, Queue::Copies);
        self.flush_rails(peer);
        worked
    }
}

/// A put of up to this length is copied, so that its request need not wait for the peer's device.
const COPY_LIMIT: usize = 256;
const FEW: usize = 4;
