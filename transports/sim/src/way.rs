//! One direction of a rail, as the two adapters work it. They use what the contract allows: pieces
//! move late and a part at a time, and a write is acknowledged before it lands.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Instant;
use std::{io, ptr};

use ucp_transport::{Fate, Load, Piece, Reach, Report, Span, SpanMut};

use crate::memory::Memory;
use crate::world::Chance;

/// The connection's serial, the side that posts, and the rail's number.
pub(crate) type Name = (u64, usize, usize);

#[derive(Default)]
pub(crate) struct Way {
    /// How many of the two ends exist.
    pub ends: u8,
    /// The host that posts, and the one that serves.
    pub hosts: Vec<IpAddr>,
    /// Counts the openings, of which the far end serves at most one.
    pub opening: u64,
    pub served: Option<u64>,
    pub connected: bool,
    /// It fails at its next piece of work.
    pub cut: bool,
    /// A piece found no room.
    pub wants_room: bool,
    /// The front one is worked on at its time.
    queue: VecDeque<(Instant, Work)>,
    /// Writes that have arrived and are not in memory yet.
    landing: VecDeque<(Instant, Reach, Vec<u8>)>,
    /// For the end that posts.
    pub reports: VecDeque<Report>,
}

enum Work {
    Proof,
    ReadBack,
    Piece(Flight),
}

struct Flight {
    id: usize,
    local: Local,
    remote: Reach,
    len: usize,
    done: usize,
}

enum Local {
    Staged(Vec<u8>),
    Source(usize),
    Destination(usize),
}

impl Way {
    pub fn has_room(&self) -> bool {
        self.connected && self.queue.len() < DEPTH
    }

    pub fn prove(&mut self, at: Instant) {
        self.connected = true;
        self.queue.push_back((at, Work::Proof));
    }

    pub fn read_back(&mut self, at: Instant) {
        self.queue.push_back((at, Work::ReadBack));
    }

    /// # Safety
    /// As for `Rail::post`, until the piece has been reported.
    pub unsafe fn post(&mut self, at: Instant, piece: Piece<'_>) {
        let bytes = piece.bytes.span();
        let local = match &piece.bytes {
            Load::Get(room) => Local::Destination(room.as_ptr().expose_provenance()),
            Load::Put(_) if piece.local.is_some() => {
                Local::Source(bytes.as_ptr().expose_provenance())
            }
            Load::Put(_) => Local::Staged(copy(bytes)),
        };
        let flight =
            Flight { id: piece.id, local, remote: piece.remote, len: bytes.len(), done: 0 };
        self.queue.push_back((at, Work::Piece(flight)));
    }

    /// Does the next thing that is due.
    pub fn work(&mut self, memory: &mut Memory, chance: &mut Chance, enforces: bool) {
        if !enforces {
            let pieces = self.queue.iter().take_while(|(_, work)| matches!(work, Work::Piece(_)));
            if let Some(next) = chance.random.choice(0..pieces.count()) {
                self.queue.swap(0, next);
            }
        }
        let Some((due, mut work)) = self.queue.pop_front_if(|(due, _)| *due <= chance.now) else {
            return;
        };
        if self.cut || self.served != Some(self.opening) {
            self.queue.push_front((due, work));
            return self.stop(memory, chance, Some(io::ErrorKind::TimedOut.into()));
        }
        let report = match &mut work {
            Work::Proof => Report::Proved,
            Work::ReadBack => {
                self.land(memory, None);
                Report::ReadBack
            }
            Work::Piece(flight) => {
                if !self.move_part(flight, memory, chance) && enforces {
                    self.reports.push_back(Report::Piece(flight.id, Fate::Refused));
                    return self.end(Fate::Skipped, None);
                }
                if flight.done < flight.len {
                    return self.queue.push_front((chance.within(10), work));
                }
                Report::Piece(flight.id, Fate::Done)
            }
        };
        self.reports.push_back(report);
    }

    /// Returns whether the key allowed it. A get that it does not allow reads noise.
    fn move_part(&mut self, flight: &mut Flight, memory: &mut Memory, chance: &mut Chance) -> bool {
        let (start, len) =
            (flight.done, chance.random.usize(1..=PART).min(flight.len - flight.done));
        let remote = flight.remote.after(start);
        flight.done += len;
        let bytes = match flight.local {
            Local::Destination(address) => {
                let address = ptr::with_exposed_provenance_mut(address + start);
                // SAFETY: the piece has not been reported, so its bytes are the rail's to write.
                let mut into = unsafe { SpanMut::from_raw(address, len) };
                self.land(memory, None);
                let allowed = memory.read(remote, into.reborrow());
                if !allowed {
                    into.fill(Span::new(&vec![chance.random.u8(..); len]));
                }
                return allowed;
            }
            Local::Source(address) => {
                // SAFETY: the piece has not been reported, so its bytes are valid.
                copy(unsafe { Span::from_raw(ptr::with_exposed_provenance(address + start), len) })
            }
            Local::Staged(ref bytes) => bytes[start..][..len].to_vec(),
        };
        let allowed = memory.room(remote, len).is_some();
        self.landing.extend(allowed.then(|| (chance.within(500), remote, bytes)));
        allowed
    }

    /// Puts the writes into memory that are due `by` then, or all.
    pub fn land(&mut self, memory: &mut Memory, by: Option<Instant>) {
        while let Some((_, to, bytes)) =
            self.landing.pop_front_if(|(due, ..)| by.is_none_or(|by| *due <= by))
        {
            if let Some(mut room) = memory.room(to, bytes.len()) {
                room.fill(Span::new(&bytes));
            }
        }
    }

    pub fn is_landing_in(&self, key: u64) -> bool {
        self.landing.iter().any(|(_, to, _)| to.key == key)
    }

    /// Breaks it. Some of the front piece may be on the wire, and arrive much later.
    pub fn stop(&mut self, memory: &mut Memory, chance: &mut Chance, error: Option<io::Error>) {
        if let Some((due, mut work)) = self.queue.pop_front() {
            if let Work::Piece(flight) = &mut work
                && self.served == Some(self.opening)
            {
                let arrived = self.landing.len();
                self.move_part(flight, memory, chance);
                self.landing.iter_mut().skip(arrived).for_each(|it| it.0 = chance.within(50_000));
            }
            self.queue.push_front((due, work));
        }
        self.end(Fate::Unknown, error);
    }

    /// Reports every piece, and then the end.
    pub fn end(&mut self, fate: Fate, error: Option<io::Error>) {
        for (_, work) in self.queue.drain(..) {
            if let Work::Piece(flight) = work {
                self.reports.push_back(Report::Piece(flight.id, fate));
            }
        }
        (self.connected, self.cut) = (false, false);
        self.reports.push_back(Report::Ended(error));
    }
}

fn copy(bytes: Span<'_>) -> Vec<u8> {
    let mut copy = Vec::new();
    bytes.append_to(&mut copy);
    copy
}

/// The most work that can be posted.
const DEPTH: usize = 8;
/// The most bytes that move at one time.
const PART: usize = 48 << 10;
