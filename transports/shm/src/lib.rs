//! The shared-memory transport of ucp-rs, for processes of one user on one host.
//!
//! Frames cross a ring in a memfd. Large payloads are read straight from the sender's memory: from
//! a mapped arena, or with `process_vm_readv`. A Unix socket passes descriptors and wakes sleepers.

mod barrier;
mod channel;
mod grant;
mod handshake;
mod lane;
mod pace;
mod remote;
mod ring;
mod segment;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ucp_transport::{Driver, Epoll, Opening, Transport, Turn, Wake};

pub use crate::lane::ShmLane;
use crate::segment::Doorbell;

/// One worker's shared-memory transport.
pub struct Shm {
    epoll: Arc<Epoll>,
    /// Made for the first lane, so that a worker with no local peer does not pay for it.
    home: Option<Arc<Home>>,
}

/// What a worker's lanes have in common.
struct Home {
    epoll: Arc<Epoll>,
    doorbell: Doorbell,
    doorbell_fd: OwnedFd,
    /// Whether this process can both issue and receive heavy barriers.
    asymmetric: bool,
    /// A lane that relies on heavy barriers was parked since the last one.
    unsettled: AtomicBool,
}

impl Shm {
    /// The transport's name.
    pub const NAME: &str = "shm";

    /// Starts the transport.
    pub fn new() -> io::Result<Self> {
        Ok(Self { epoll: Arc::new(Epoll::new()?), home: None })
    }

    fn home(&mut self) -> io::Result<Arc<Home>> {
        if let Some(home) = &self.home {
            return Ok(home.clone());
        }
        let (doorbell, doorbell_fd) = Doorbell::create()?;
        let home = Home {
            epoll: self.epoll.clone(),
            doorbell,
            doorbell_fd,
            asymmetric: barrier::register(),
            unsettled: AtomicBool::new(false),
        };
        Ok(self.home.insert(Arc::new(home)).clone())
    }
}

impl Driver for Shm {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn poll(&mut self, turn: Turn, wakes: &mut Vec<Wake>) {
        if let Some(home) = &self.home
            && (home.doorbell.answer() || turn.thorough)
        {
            self.epoll.poll(wakes);
        }
    }

    fn settle(&mut self) {
        if self.home.as_ref().is_some_and(|home| home.unsettled.swap(false, Relaxed)) {
            barrier::heavy();
        }
    }
}

impl Transport for Shm {
    fn offer(&mut self) -> io::Result<(Box<dyn Opening>, Vec<u8>)> {
        handshake::offer(self.home()?)
    }

    fn answer(&mut self, offer: &[u8], _: usize) -> io::Result<(Box<dyn Opening>, Vec<u8>)> {
        handshake::answer(offer, || self.home())
    }
}
