//! The verbs transport of ucp-rs, for InfiniBand and RoCE. It opens libibverbs at run time.
//!
//! A lane is one reliably connected queue pair, which carries only frames and so survives whatever
//! happens to a transfer. Each of its rails has a queue pair per direction for RDMA reads and
//! writes, which is made when it is first needed and replaced when it breaks.
#![deny(unsafe_code)]

mod address;
mod channel;
mod guards;
mod handshake;
mod hub;
mod ibv;
mod initiator;
mod inlet;
mod lane;
mod rail;
mod send_queue;
mod station;
mod survey;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use ucp_transport::{
    Counter, Device, Driver, Epoll, MAX_RAILS, Obstacle, Opening, Transport, Turn, Wake,
};

use crate::hub::Hub;
use crate::survey::{Choice, Port};
pub use crate::survey::{DeviceReport, Limits, PortReport, Survey, survey};

/// One worker's verbs transport.
pub struct Verbs {
    epoll: Arc<Epoll>,
    hub: Arc<Mutex<Hub>>,
    choices: Vec<Choice>,
    settings: Settings,
}

/// How a worker uses its devices. `ucp::Builder` says what each setting means.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Devices or ports, as `mlx5_0` or `mlx5_0:1`. With none, all are used.
    pub devices: Vec<String>,
    /// At least one, and at most [`MAX_RAILS`].
    pub rails: u8,
    /// For the global route header; on RoCE v2, the IP packet's DSCP and ECN bits.
    pub traffic_class: u8,
    /// At most 15.
    pub service_level: u8,
    /// The longest that a path may be silent.
    pub peer_timeout: Duration,
}

/// Why the transport has not started.
#[derive(Debug)]
pub enum Unstarted {
    /// This machine cannot use it.
    Unavailable(Obstacle),
    /// The list of devices is wrong.
    Devices(String),
    /// The system refused something.
    System(io::Error),
}

impl Verbs {
    /// The transport's name.
    pub const NAME: &str = "verbs";

    /// Starts the transport. No device is opened until a lane needs one.
    pub fn new(mut settings: Settings) -> Result<Self, Unstarted> {
        settings.rails = settings.rails.clamp(1, MAX_RAILS as u8);
        let choices = survey::choose(&settings.devices)?;
        let epoll = Arc::new(Epoll::new().map_err(Unstarted::System)?);
        Ok(Self { hub: Arc::new(Mutex::new(Hub::new(epoll.clone()))), epoll, choices, settings })
    }

    /// The hub, unless no lane exists.
    #[inline]
    fn busy_hub(&self) -> Option<parking_lot::MutexGuard<'_, Hub>> {
        (Arc::strong_count(&self.hub) > 1).then(|| self.hub.lock())
    }

    fn ports(&mut self) -> io::Result<Vec<Port>> {
        ucp_transport::check_descriptors::<4>().and_then(|()| survey::ports(&mut self.choices))
    }
}

impl Driver for Verbs {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn poll(&mut self, turn: Turn, wakes: &mut Vec<Wake>) {
        if let Some(mut hub) = self.busy_hub() {
            hub.poll(turn.thorough, wakes);
        }
    }

    fn arm(&mut self) -> bool {
        self.busy_hub().is_none_or(|mut hub| hub.arm())
    }

    fn counters(&self) -> Vec<Counter> {
        let registrations = ("registrations", ibv::REGISTRATIONS.load(Relaxed));
        let counts = self.hub.lock().counts().into_iter().chain([registrations]);
        counts.map(|(name, value)| Counter { transport: Self::NAME, name, value }).collect()
    }
}

impl Transport for Verbs {
    fn offer(&mut self) -> io::Result<(Box<dyn Opening>, Vec<u8>)> {
        Ok(handshake::offer(self.ports()?, &self.hub, &self.settings))
    }

    fn answer(&mut self, offer: &[u8], attempt: usize) -> io::Result<(Box<dyn Opening>, Vec<u8>)> {
        handshake::answer(offer, attempt, &self.ports()?, &self.hub, &self.settings)
    }

    fn attempts(&self) -> usize {
        3
    }

    fn devices(&mut self) -> io::Result<Vec<Arc<dyn Device>>> {
        ucp_transport::check_descriptors::<4>()?;
        // With no port up, no endpoint will use verbs.
        let mut ports = survey::ports(&mut self.choices).unwrap_or_default();
        ports.dedup_by(|a, b| Arc::ptr_eq(&a.context, &b.context));
        Ok(ports.into_iter().map(|port| port.context as Arc<dyn Device>).collect())
    }
}
