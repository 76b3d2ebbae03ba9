//! One worker's view of the network.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucp_transport::{Acceptor, Driver, Network, Socket, Token, Turn, Wake};

use crate::Sim;
use crate::lane::{Adapters, CAPACITY, SimLane};
use crate::memory::Adapter;
use crate::world::Port;

/// A [`Network`] with one address, for one worker.
pub struct Host {
    sim: Sim,
    ip: IpAddr,
    adapters: Adapters,
}

impl Host {
    pub(crate) fn new(sim: Sim, ip: IpAddr) -> Self {
        let adapters = std::array::from_fn(|_| Arc::new(Adapter(sim.clone())) as _);
        Self { sim, ip, adapters }
    }

    /// The host's address. Listening on a loopback or unspecified address means this one.
    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    fn own(&self, address: SocketAddr) -> SocketAddr {
        let local = address.ip().is_loopback() || address.ip().is_unspecified();
        if local { SocketAddr::new(self.ip, address.port()) } else { address }
    }
}

impl Driver for Host {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn poll(&mut self, _turn: Turn, wakes: &mut Vec<Wake>) {
        let world = &mut *self.sim.0.lock();
        world.tick();
        for (address, port) in &world.ports {
            if address.ip() == self.ip && !port.backlog.is_empty() {
                wakes.push(Wake { token: port.token, hint: 0 });
            }
        }
        for (_, wire) in &world.wires {
            for (index, side) in wire.sides.iter().enumerate() {
                let writable = side.refused && wire.sides[1 - index].load < CAPACITY;
                if let Some(token) = side.token
                    && side.address.ip() == self.ip
                    && !side.dropped
                    && (writable
                        || world.is_readable(wire, index)
                        || world.has_verdict(wire, index)
                        || world.has_reports(wire, index))
                {
                    wakes.push(Wake { token, hint: 0 });
                }
            }
        }
    }

    /// Nothing could wake a sleeper, so time passes instead.
    fn arm(&mut self) -> bool {
        self.sim.advance(Duration::from_millis(1));
        false
    }
}

impl Network for Host {
    fn listen(&mut self, address: SocketAddr, token: Token) -> io::Result<Box<dyn Acceptor>> {
        let mut world = self.sim.0.lock();
        let address = match self.own(address) {
            address if address.ip() != self.ip => Err(io::ErrorKind::AddrNotAvailable)?,
            address if address.port() == 0 => world.free_port(self.ip),
            address => address,
        };
        if world.ports.contains_key(&address) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        world.ports.insert(address, Port { token, backlog: VecDeque::new() });
        Ok(Box::new(Listener { sim: self.sim.clone(), adapters: self.adapters.clone(), address }))
    }

    fn dial(&mut self, address: SocketAddr) -> io::Result<Box<dyn Socket>> {
        let to = self.own(address);
        let mut world = self.sim.0.lock();
        if !world.ports.contains_key(&to) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let from = world.free_port(self.ip);
        let wire = world.connect(from, to);
        world.ports.entry(to).and_modify(|port| port.backlog.push_back(wire));
        Ok(Box::new(SimLane::new(self.sim.clone(), self.adapters.clone(), wire, 0)))
    }

    fn now(&self) -> Option<Instant> {
        Some(self.sim.now())
    }
}

struct Listener {
    sim: Sim,
    adapters: Adapters,
    address: SocketAddr,
}

impl Acceptor for Listener {
    fn address(&self) -> SocketAddr {
        self.address
    }

    fn accept(&mut self) -> io::Result<Option<Box<dyn Socket>>> {
        let mut world = self.sim.0.lock();
        let wire = world.ports.get_mut(&self.address).and_then(|port| port.backlog.pop_front());
        Ok(wire.map(|wire| {
            Box::new(SimLane::new(self.sim.clone(), self.adapters.clone(), wire, 1)) as _
        }))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut world = self.sim.0.lock();
        for wire in world.ports.remove(&self.address).into_iter().flat_map(|port| port.backlog) {
            world.hang_up(wire, 1);
        }
    }
}
