//! A seeded network with virtual time, for testing programs that use ucp-rs without any I/O.
//!
//! Give each worker a [`Host`] of one [`Sim`], and drive all of them from one thread. The seed
//! decides every delay and where payloads are split, so a run replays exactly.
//!
//! ```
//! use std::time::Duration;
//!
//! let sim = ucp_sim::Sim::new(7);
//! let [client, server] = [(); 2].map(|()| ucp::Builder::new().network(sim.host()).build_local());
//! let (client, server) = (client?, server?);
//! let connect = client.connect(server.address()?);
//! while !connect.is_finished() {
//!     client.progress();
//!     server.progress();
//! }
//! let endpoint = connect.wait()?;
//!
//! sim.stall(endpoint.peer_addr().unwrap().ip(), true);
//! let reply = endpoint.tag_recv(1).timeout(Duration::from_secs(60)); // It takes no real minute.
//! assert_eq!(reply.wait().unwrap_err().kind(), ucp::ErrorKind::TimedOut);
//! # Ok::<(), ucp::Error>(())
//! ```

mod host;
mod lane;
mod memory;
mod rail;
mod way;
mod world;

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ucp_transport::Header;

pub use crate::host::Host;
pub use crate::lane::TRAITS;
use crate::memory::Memory;
use crate::world::World;

/// How hosts reach each other's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wiring {
    /// Only by frames, as on TCP.
    Frames,
    /// By copying it themselves, as on shared memory.
    Direct,
    /// Through adapters that work late and by themselves, as on RDMA.
    Rails {
        /// How many each connection has.
        count: usize,
        /// Whether they refuse a stale key, as with verbs. If not, they read noise, and work
        /// in any order, as with libfabric.
        enforces: bool,
    },
}

/// A header and its payload.
pub type Frame = (Header, Vec<u8>);

/// A simulated network. Its clock moves a little whenever a worker looks at it.
#[derive(Clone)]
pub struct Sim(Arc<Mutex<World>>);

impl Sim {
    /// Creates a network with no hosts, which carries only frames.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(World::new(seed, Wiring::Frames, Memory::default()))))
    }

    /// The same, with any wiring. It fails if the process cannot read `/proc/self/mem`.
    pub fn with_wiring(seed: u64, wiring: Wiring) -> io::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(World::new(seed, wiring, Memory::readable()?)))))
    }

    /// Adds a host for one worker. The hosts' addresses are 192.0.2.1, 192.0.2.2 and so on.
    pub fn host(&self) -> Host {
        let ip = self.0.lock().add_host();
        Host::new(self.clone(), ip)
    }

    /// The virtual time.
    pub fn now(&self) -> Instant {
        self.0.lock().chance.now
    }

    /// Moves the virtual time on.
    pub fn advance(&self, by: Duration) {
        self.0.lock().chance.now += by;
    }

    /// Holds back all that is on its way to or from a host, or lets it through again.
    pub fn stall(&self, host: IpAddr, stalled: bool) {
        self.0.lock().stall(host, stalled);
    }

    /// Breaks a host's connections, as the death of its process would.
    pub fn kill(&self, host: IpAddr) {
        self.0.lock().kill(host);
    }

    /// Breaks the connections between two hosts. What is on its way is lost, and each end notices by
    /// itself, up to 5 ms later. New connections work.
    pub fn partition(&self, one: IpAddr, other: IpAddr) {
        self.0.lock().partition([one, other]);
    }

    /// Lets `edit` change the frames that are on their way to a host, for each connection that has
    /// some. It must not use the simulator, and payloads are cut to [`TRAITS`].
    pub fn tamper(&self, to: IpAddr, mut edit: impl FnMut(&mut Vec<Frame>)) {
        for (_, wire) in &mut self.0.lock().wires {
            let sides = wire.sides.iter_mut().filter(|side| side.address.ip() == to);
            sides.for_each(|side| side.tamper(&mut edit));
        }
    }

    /// Makes the open rails of this number fail, on which a host posts.
    pub fn cut_rail(&self, host: IpAddr, rail: usize) {
        for ((_, _, number), way) in &mut self.0.lock().ways {
            way.cut |= way.connected && way.hosts[0] == host && *number == rail;
        }
    }

    /// How many connections, rails, registrations and grants exist. None does once all is dropped.
    pub fn resources(&self) -> usize {
        let world = self.0.lock();
        world.wires.len() + world.ways.len() + world.memory.count()
    }
}

const FIRST_HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
