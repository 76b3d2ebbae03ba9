//! The state of the whole network.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use slab::Slab;
use ucp_transport::{Header, Token};

use crate::FIRST_HOST;

pub(crate) struct World {
    pub now: Instant,
    pub random: fastrand::Rng,
    pub wires: Slab<Wire>,
    pub ports: BTreeMap<SocketAddr, Port>,
    stalled: BTreeSet<IpAddr>,
    hosts: u32,
    last_port: u16,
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
}

/// One end of a connection, with what is on its way there.
pub(crate) struct Side {
    pub address: SocketAddr,
    pub token: Option<Token>,
    pub frames: VecDeque<Frame>,
    /// The size of `frames`, which is bounded.
    pub load: usize,
    /// A send from here was refused, and is waiting for room.
    pub refused: bool,
    pub dropped: bool,
}

pub(crate) struct Frame {
    pub arrives: Instant,
    pub header: Header,
    pub payload: Vec<u8>,
    pub done: usize,
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self {
            now: Instant::now(),
            random: fastrand::Rng::with_seed(seed),
            wires: Slab::new(),
            ports: BTreeMap::new(),
            stalled: BTreeSet::new(),
            hosts: 0,
            last_port: 0,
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

    /// A random time of up to `micros` microseconds.
    pub fn delay(&mut self, micros: u64) -> Duration {
        Duration::from_nanos(self.random.u64(1..=micros * 1000))
    }

    pub fn connect(&mut self, from: SocketAddr, to: SocketAddr) -> usize {
        let sides = [from, to].map(|address| Side {
            address,
            token: None,
            frames: VecDeque::new(),
            load: 0,
            refused: false,
            dropped: false,
        });
        self.wires.insert(Wire { sides, killed: false })
    }

    pub fn hang_up(&mut self, wire: usize, side: usize) {
        self.wires[wire].sides[side].dropped = true;
        if self.wires[wire].sides.iter().all(|side| side.dropped) {
            self.wires.remove(wire);
        }
    }

    /// Whether a side has a frame to read, or has reached the end.
    pub fn is_readable(&self, wire: &Wire, side: usize) -> bool {
        let ended = wire.killed || wire.sides[1 - side].dropped;
        let arrived = wire.sides[side].frames.front().map_or(ended, |f| f.arrives <= self.now);
        arrived && !wire.sides.iter().any(|side| self.stalled.contains(&side.address.ip()))
    }

    pub fn stall(&mut self, host: IpAddr, stalled: bool) {
        if stalled {
            self.stalled.insert(host);
        } else {
            self.stalled.remove(&host);
        }
    }

    pub fn kill(&mut self, host: IpAddr) {
        self.stalled.remove(&host);
        for (_, wire) in &mut self.wires {
            wire.killed |= wire.sides.iter().any(|side| side.address.ip() == host);
        }
    }
}
