//! A seeded network with virtual time, for testing programs that use ucp-rs without any I/O.
//!
//! Give each worker a [`Host`] of one [`Sim`], and drive all of them from one thread. The seed
//! decides every delay and where payloads are split, so a run replays exactly.
#![forbid(unsafe_code)]

mod host;
mod lane;
mod world;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub use crate::host::Host;
pub use crate::lane::TRAITS;
use crate::world::World;

/// A simulated network. Its clock moves a little whenever a worker looks at it.
#[derive(Clone)]
pub struct Sim(Arc<Mutex<World>>);

impl Sim {
    /// Creates a network with no hosts.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(World::new(seed))))
    }

    /// Adds a host for one worker. The hosts' addresses are 192.0.2.1, 192.0.2.2 and so on.
    pub fn host(&self) -> Host {
        let ip = self.0.lock().add_host();
        Host::new(self.clone(), ip)
    }

    /// The virtual time.
    pub fn now(&self) -> Instant {
        self.0.lock().now
    }

    /// Moves the virtual time on.
    pub fn advance(&self, by: Duration) {
        self.0.lock().now += by;
    }

    /// Holds back all that is on its way to or from a host, or lets it through again.
    pub fn stall(&self, host: IpAddr, stalled: bool) {
        self.0.lock().stall(host, stalled);
    }

    /// Breaks a host's connections, as the death of its process would.
    pub fn kill(&self, host: IpAddr) {
        self.0.lock().kill(host);
    }
}

const FIRST_HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
