//! The libfabric transport of ucp-rs, for EFA, Slingshot, Omni-Path and any other provider that has
//! reliable datagram endpoints. It opens libfabric at run time.
//!
//! libfabric cannot cancel an operation, nor say when a peer has finished with memory. So messages
//! only ever use the transport's own buffers, and no peer may write. Reads go without a copy where a
//! device does them, from an endpoint that can be closed without losing a message.
#![deny(unsafe_code)]

mod address_book;
mod channel;
mod guards;
mod handshake;
mod lane;
mod ofi;
mod pacer;
mod post;
mod profile;
mod rail;
mod reader;
mod station;
mod survey;
mod ways;
mod window;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ucp_transport::{
    Counter, Device, Driver, Obstacle, Opening, Transport, Turn, Wake, check_descriptors,
};

use crate::ofi::Rest;
use crate::pacer::Pacer;
use crate::station::Station;
pub use crate::survey::{ProviderReport, Survey, has_hardware, survey};
use crate::ways::Ways;

/// One worker's libfabric transport.
pub struct Fabric {
    /// A handshake opens them as it needs them.
    ways: Arc<Ways>,
    /// A copy of their stations, which a turn reads without their lock.
    stations: Vec<Arc<Mutex<Station>>>,
    pacer: Pacer,
}

/// How a worker uses libfabric. `ucp::Builder` says what each setting means.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Whether a setting names the transport. If not, it uses only hardware that verbs cannot.
    pub is_asked_for: bool,
    /// libfabric's domains, such as `cxi0`. With none, all are used.
    pub devices: Vec<String>,
    /// The longest that a message may be missing.
    pub peer_timeout: Duration,
}

impl Fabric {
    /// The transport's name.
    pub const NAME: &str = "fabric";

    /// Loads libfabric and starts the transport, or says why this machine cannot use it. No device is
    /// opened until a lane needs one.
    pub fn new(settings: &Settings) -> io::Result<Result<Self, Obstacle>> {
        let pacer = Pacer::new()?;
        // Providers open each device once, when they are first listed.
        check_descriptors::<24>()?;
        Ok(survey::choose(settings).map(|infos| {
            let ways = Arc::new(Ways::new(infos, pacer.epoll().clone(), settings.peer_timeout));
            Self { ways, stations: Vec::new(), pacer }
        }))
    }

    #[inline]
    fn stations(&mut self) -> &[Arc<Mutex<Station>>] {
        if let Some(stations) = self.ways.changed_stations() {
            self.stations = stations;
        }
        &self.stations
    }
}

impl Driver for Fabric {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.pacer.epoll().as_fd())
    }

    fn poll(&mut self, turn: Turn, wakes: &mut Vec<Wake>) {
        let step = turn.thorough.then(|| self.pacer.step());
        if turn.thorough {
            self.ways.prune();
        }
        for station in self.stations() {
            station.lock().turn(step, wakes);
        }
    }

    fn arm(&mut self) -> bool {
        let (mut rest, mut activity) = (Rest::Sleep, 0);
        self.ways.prune();
        for station in self.stations() {
            let mut station = station.lock();
            (rest, activity) = (rest.max(station.arm()), activity + station.activity());
        }
        self.pacer.rest(rest, activity)
    }

    fn counters(&self) -> Vec<Counter> {
        let counts = self.ways.counts().into_iter();
        counts.map(|(name, value)| Counter { transport: Self::NAME, name, value }).collect()
    }
}

impl Transport for Fabric {
    fn offer(&mut self) -> io::Result<(Box<dyn Opening>, Vec<u8>)> {
        check_descriptors::<4>().map(|()| handshake::offer(&self.ways))
    }

    fn answer(&mut self, offer: &[u8], attempt: usize) -> io::Result<(Box<dyn Opening>, Vec<u8>)> {
        check_descriptors::<4>()?;
        handshake::answer(&self.ways, offer, attempt)
    }

    fn attempts(&self) -> usize {
        3
    }

    fn devices(&mut self) -> io::Result<Vec<Arc<dyn Device>>> {
        self.ways.devices()
    }
}
