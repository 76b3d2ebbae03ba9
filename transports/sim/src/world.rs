//! The state of the whole network.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use slab::Slab;
use ucp_transport::{Header, Ticket, Token};

use crate::memory::Memory;
use crate::way::{Name, Way};
use crate::{FIRST_HOST, Frame, TRAITS, Wiring};

pub(crate) struct World {
    pub chance: Chance,
    pub wiring: Wiring,
    pub memory: Memory,
    pub ways: BTreeMap<Name, Way>,
    pub wires: Slab<Wire>,
    pub ports: BTreeMap<SocketAddr, Port>,
    stalled: BTreeSet<IpAddr>,
    hosts: u32,
    last_port: u16,
    last_serial: u64,
}

/// The clock, and what the seed decides.
pub(crate) struct Chance {
    pub now: Instant,
    pub random: fastrand::Rng,
}

impl Chance {
    /// A random time, at most `micros` microseconds from now.
    pub fn within(&mut self, micros: u64) -> Instant {
        self.now + Duration::from_nanos(self.random.u64(1..=micros * 1000))
    }
}

/// A listening address.
pub(crate) struct Port {
    pub token: Token,
    /// The wires that have not been accepted.
    pub backlog: VecDeque<usize>,
}

/// A connection. The side that dialled is the first.
pub(crate) struct Wire {
    pub sides: [Side; 2],
    pub killed: bool,
    /// No other has had it.
    pub serial: u64,
}

impl Wire {
    pub fn is_whole(&self) -> bool {
        !self.killed && self.sides.iter().all(|side| !side.dropped)
    }
}

/// One end of a connection, with what is on its way there.
pub(crate) struct Side {
    pub address: SocketAddr,
    pub token: Option<Token>,
    pub frames: VecDeque<Transit>,
    /// The size of `frames`, which is bounded.
    pub load: usize,
    /// A send from here was refused, and is waiting for room.
    pub refused: bool,
    pub dropped: bool,
    /// It does not learn of a break before this.
    pub notices: Instant,
    /// This end's checks of guards, each with its time and whether it marks the guard.
    pub checks: VecDeque<(Instant, Ticket, bool)>,
}

impl Side {
    pub fn push(&mut self, frame: Transit) {
        self.load += frame.size();
        self.frames.push_back(frame);
    }

    pub fn pop(&mut self) {
        self.load -= self.frames.pop_front().map_or(0, |frame| frame.size());
    }

    /// Takes out the frames from `start` on.
    fn split_off(&mut self, start: usize) -> VecDeque<Transit> {
        let rest = self.frames.split_off(start);
        self.load -= rest.iter().map(Transit::size).sum::<usize>();
        rest
    }

    pub fn tamper(&mut self, edit: impl FnOnce(&mut Vec<Frame>)) {
        let begun = self.frames.front().is_some_and(|front| front.done > 0);
        let unread = self.split_off(begun.into());
        let Some(arrives) = unread.front().map(|front| front.arrives) else { return };
        let mut frames = unread.into_iter().map(|it| (it.header, it.payload)).collect();
        edit(&mut frames);
        for (header, mut payload) in frames {
            payload.truncate(TRAITS.chunk);
            self.push(Transit { arrives, header, payload, done: 0 });
        }
    }
}

/// A frame on its way.
pub(crate) struct Transit {
    pub arrives: Instant,
    pub header: Header,
    pub payload: Vec<u8>,
    pub done: usize,
}

impl Transit {
    fn size(&self) -> usize {
        size_of::<Header>() + self.payload.len()
    }
}

impl World {
    pub fn new(seed: u64, wiring: Wiring, memory: Memory) -> Self {
        Self {
            chance: Chance { now: Instant::now(), random: fastrand::Rng::with_seed(seed) },
            wiring,
            memory,
            ways: BTreeMap::new(),
            wires: Slab::new(),
            ports: BTreeMap::new(),
            stalled: BTreeSet::new(),
            hosts: 0,
            last_port: 0,
            last_serial: 0,
        }
    }

    pub fn add_host(&mut self) -> IpAddr {
        self.hosts += 1;
        Ipv4Addr::from_bits(FIRST_HOST.to_bits() + self.hosts - 1).into()
    }

    pub fn free_port(&mut self, host: IpAddr) -> SocketAddr {
        self.last_port = self.last_port.wrapping_add(1) | 0x8000;
        SocketAddr::new(host, self.last_port)
    }

    /// Lets a moment pass, in which the adapters work.
    pub fn tick(&mut self) {
        self.chance.now = self.chance.within(10);
        let enforces = matches!(self.wiring, Wiring::Rails { enforces: true, .. });
        for way in self.ways.values_mut() {
            way.land(&mut self.memory, Some(self.chance.now));
            if !way.hosts.iter().any(|host| self.stalled.contains(host)) {
                way.work(&mut self.memory, &mut self.chance, enforces);
            }
        }
    }

    /// An adapter finishes the writes that it has acknowledged before it lets go of a range.
    pub fn land_writes_to(&mut self, key: u64) {
        for way in self.ways.values_mut().filter(|way| way.is_landing_in(key)) {
            way.land(&mut self.memory, None);
        }
    }

    pub fn connect(&mut self, from: SocketAddr, to: SocketAddr) -> usize {
        let sides = [from, to].map(|address| Side {
            address,
            token: None,
            frames: VecDeque::new(),
            load: 0,
            refused: false,
            dropped: false,
            notices: self.chance.now,
            checks: VecDeque::new(),
        });
        self.last_serial += 1;
        self.wires.insert(Wire { sides, killed: false, serial: self.last_serial })
    }

    pub fn hang_up(&mut self, wire: usize, side: usize) {
        self.wires[wire].sides[side].dropped = true;
        if self.wires[wire].sides.iter().all(|side| side.dropped) {
            self.wires.remove(wire);
        }
    }

    /// Whether a side has a frame to read, or has reached the end.
    pub fn is_readable(&self, wire: &Wire, side: usize) -> bool {
        let now = self.chance.now;
        let ended = !wire.is_whole() && wire.sides[side].notices <= now;
        let arrived = wire.sides[side].frames.front().map_or(ended, |f| f.arrives <= now);
        arrived && !self.is_stalled(wire)
    }

    /// Whether a side's oldest check of a guard has its answer.
    pub fn has_verdict(&self, wire: &Wire, side: usize) -> bool {
        let due = wire.sides[side].checks.front().is_some_and(|it| it.0 <= self.chance.now);
        due && wire.is_whole() && !self.is_stalled(wire)
    }

    /// Whether one of a side's rails has something to say.
    pub fn has_reports(&self, wire: &Wire, side: usize) -> bool {
        let mut ways = self.ways.range((wire.serial, side, 0)..(wire.serial, side + 1, 0));
        ways.any(|(_, way)| !way.reports.is_empty() || (way.wants_room && way.has_room()))
    }

    fn is_stalled(&self, wire: &Wire) -> bool {
        wire.sides.iter().any(|side| self.stalled.contains(&side.address.ip()))
    }

    pub fn stall(&mut self, host: IpAddr, stalled: bool) {
        if stalled {
            self.stalled.insert(host);
        } else {
            self.stalled.remove(&host);
        }
    }

    pub fn partition(&mut self, mut parted: [IpAddr; 2]) {
        parted.sort();
        let is_cut = |[one, other]: [IpAddr; 2]| [one.min(other), one.max(other)] == parted;
        for (_, wire) in &mut self.wires {
            if wire.is_whole() && is_cut(wire.sides.each_ref().map(|side| side.address.ip())) {
                wire.killed = true;
                for side in &mut wire.sides {
                    let arrived = side.frames.iter().take_while(|it| it.arrives <= self.chance.now);
                    side.split_off(arrived.count());
                    side.notices = self.chance.within(5000);
                }
            }
        }
        for way in self.ways.values_mut() {
            way.cut |= is_cut([way.hosts[0], way.hosts[1]]);
        }
    }

    pub fn kill(&mut self, host: IpAddr) {
        self.stalled.remove(&host);
        for (_, wire) in &mut self.wires {
            wire.killed |= wire.sides.iter().any(|side| side.address.ip() == host);
        }
        for way in self.ways.values_mut() {
            way.cut |= way.hosts.contains(&host);
        }
    }
}
