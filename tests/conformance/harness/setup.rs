//! The set-ups, and running a test on one.
//!
//! A new transport needs a variant of [`Fabric`], and its lines in [`conformance!`].

use std::io::Write;
use std::panic::{Location, resume_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, io, thread};

use ucp::{Builder, GenericWorker, Mode, TcpDriver};
use ucp_sim::Wiring;

use super::Lab;

/// Makes a module of tests, one per set-up, from each function. One that is left out is dead code,
/// which the compiler reports.
macro_rules! conformance {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            conformance! { @setups $test:
                sim_threadless = Sim, build, false;
                sim_local = Sim, build_local, false;
                sim_direct = SimDirect, build_local, false;
                sim_rails = SimRails, build_local, false;
                shm_thread = Shm, build, true;
                shm_threadless = Shm, build, false;
                shm_local = Shm, build_local, false;
                epoll_thread = Epoll, build, true;
                epoll_threadless = Epoll, build, false;
                epoll_local = Epoll, build_local, false;
                uring_thread = IoUring, build, true;
                uring_local = IoUring, build_local, false;
                #[ignore = "needs RDMA, as tools/test-rdma provides"]
                verbs_thread = Striped, build, true;
                #[ignore = "needs RDMA, as tools/test-rdma provides"]
                verbs_local = Verbs, build_local, false;
                #[ignore = "needs libfabric, as tools/test-fabric provides"]
                fabric_thread = Libfabric, build, true;
                #[ignore = "needs libfabric, as tools/test-fabric provides"]
                fabric_local = Libfabric, build_local, false;
            }
        }
    )*};
    (@setups $test:ident: $($(#[$skip:meta])? $name:ident = $fabric:ident, $build:ident, $thread:literal;)*) => {$(
        #[test]
        $(#[$skip])?
        fn $name() {
            use $crate::harness::setup::{Fabric, Setup};
            Setup { fabric: Fabric::$fabric, build: ucp::Builder::$build, thread: $thread }
                .run(super::$test);
        }
    )*};
}

/// What carries the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    Sim,
    SimDirect,
    /// Two of them.
    SimRails,
    Shm,
    Epoll,
    IoUring,
    /// One rail.
    Verbs,
    /// Verbs with a rail on each pair of devices.
    Striped,
    /// The provider that `FI_PROVIDER` names.
    Libfabric,
}

impl Fabric {
    /// What [`ucp::Endpoint::transport`] says.
    pub fn transport(self) -> &'static str {
        match self {
            Self::Sim | Self::SimDirect | Self::SimRails => "sim",
            Self::Shm => "shm",
            Self::Epoll | Self::IoUring => "tcp",
            Self::Verbs | Self::Striped => "verbs",
            Self::Libfabric => "fabric",
        }
    }

    /// How it is simulated, if it is.
    pub fn wiring(self) -> Option<Wiring> {
        match self {
            Self::Sim => Some(Wiring::Frames),
            Self::SimDirect => Some(Wiring::Direct),
            Self::SimRails => Some(Wiring::Rails { count: 2, enforces: true }),
            _ => None,
        }
    }

    /// Whether a worker copies from and to its peer's memory.
    pub fn is_direct(self) -> bool {
        matches!(self, Self::Shm | Self::SimDirect)
    }

    /// Whether a device moves the bytes, which is usually an emulated one.
    pub fn is_rdma(self) -> bool {
        matches!(self, Self::Verbs | Self::Striped | Self::SimRails) || self.has_provider("verbs")
    }

    /// Whether a peer's library memory can be reached while that peer does not move.
    pub fn is_one_sided(self) -> bool {
        self.is_direct() || matches!(self, Self::Verbs | Self::Striped | Self::SimRails)
    }

    fn has_provider(self, name: &str) -> bool {
        self == Self::Libfabric
            && env::var("FI_PROVIDER").expect("tools/test-fabric names one").starts_with(name)
    }

    /// Sets all that the environment otherwise would. With RDMA, a test's `first` worker is at one
    /// end of the links and the others at the other, since one device would hide late writes.
    pub(super) fn builder(self, first: bool) -> Builder {
        let driver = if self == Self::IoUring { TcpDriver::IoUring } else { TcpDriver::Epoll };
        let builder = Builder::new().transports([self.transport()]).tcp_driver(driver);
        if !self.is_rdma() || self.wiring().is_some() {
            return builder;
        }
        let pairs = env::var("RDMA_PAIRS").expect("tools/soft-roce names the devices");
        let ends = pairs.split(',').filter_map(|pair| pair.split(':').nth(usize::from(!first)));
        builder.devices(ends).rails(if self == Self::Striped { 4 } else { 1 })
    }

    /// The nearest that a [`ucp::Worker`] can use with no thread.
    pub(super) fn threadless(self) -> Self {
        if self == Self::IoUring { Self::Epoll } else { self }
    }

    /// Why this machine cannot run it.
    fn obstacle(self) -> Option<ucp::Error> {
        (self == Self::IoUring).then(|| self.builder(true).build_local().err())?
    }

    fn seeds(self) -> std::ops::Range<u64> {
        let chosen = env::var("CONFORMANCE_SEEDS").ok().map(|it| it.parse().expect("a count"));
        0..chosen.filter(|_| self.wiring().is_some()).unwrap_or(if self == Self::Sim {
            3
        } else {
            1
        })
    }
}

pub struct Setup<M: Mode> {
    pub fabric: Fabric,
    pub build: fn(Builder) -> ucp::Result<GenericWorker<M>>,
    pub thread: bool,
}

/// Where a test last began to wait.
pub(super) type Whereabouts = Arc<Mutex<&'static Location<'static>>>;

impl<M: Mode> Setup<M> {
    /// Runs `test` on a thread of its own, so that this one can fail it if it blocks for ever.
    pub fn run(self, test: fn(&Lab<M>)) {
        let name = thread::current().name().unwrap_or("test").to_owned();
        if let Some(obstacle) = self.fabric.obstacle() {
            assert!(env::var_os("CI").is_none(), "CI must run every set-up: {obstacle}");
            // Unlike `eprintln!`, this is not captured.
            _ = writeln!(io::stderr(), "skipped {name}: {obstacle}");
            return;
        }
        for seed in self.fabric.seeds() {
            let whereabouts = Arc::new(Mutex::new(Location::caller()));
            let (setup, shared) = (Self { ..self }, whereabouts.clone());
            let (alive, watchdog) = mpsc::channel::<()>();
            let body =
                thread::Builder::new().name(format!("{name}, seed {seed}")).spawn(move || {
                    let _alive = alive;
                    test(&Lab::new(setup, seed, shared));
                });
            if watchdog.recv_timeout(TIME_LIMIT) == Err(RecvTimeoutError::Timeout) {
                panic!("seed {seed} hangs; its last wait was at {}", whereabouts.lock().unwrap());
            }
            body.unwrap().join().unwrap_or_else(|panic| resume_unwind(panic));
        }
    }
}

const TIME_LIMIT: Duration = Duration::from_secs(180);
