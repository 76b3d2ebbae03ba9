//! What varies between the runs of one test.

use std::net::SocketAddr;

use ucp::{Buffer, Builder, GenericWorker, Local, Mode, Shared, TcpDriver};

use super::devices::Side;
use super::pattern;

pub struct Transport {
    /// In the names of tests.
    pub label: &'static str,
    /// As the library knows it.
    pub name: &'static str,
    pub driver: TcpDriver,
    /// Whether peers write library memory themselves.
    pub direct: bool,
}

/// Every test runs on each of these.
pub const TRANSPORTS: &[Transport] = &[
    Transport { label: "shm", name: "shm", driver: TcpDriver::Epoll, direct: true },
    Transport { label: "epoll", name: "tcp", driver: TcpDriver::Epoll, direct: false },
    Transport { label: "io_uring", name: "tcp", driver: TcpDriver::IoUring, direct: false },
    Transport { label: "verbs", name: "verbs", driver: TcpDriver::Epoll, direct: false },
    Transport { label: "fabric", name: "fabric", driver: TcpDriver::Epoll, direct: false },
];

impl Transport {
    pub fn is_shm(&self) -> bool {
        self.name == "shm"
    }

    pub fn is_tcp(&self) -> bool {
        self.name == "tcp"
    }

    pub fn is_verbs(&self) -> bool {
        self.name == "verbs"
    }

    pub fn is_fabric(&self) -> bool {
        self.name == "fabric"
    }

    /// Whether it is libfabric, and `FI_PROVIDER` starts with this name.
    pub fn has_provider(&self, name: &str) -> bool {
        self.is_fabric() && std::env::var("FI_PROVIDER").is_ok_and(|it| it.starts_with(name))
    }

    /// Whether it needs the devices of `tools/soft-roce`.
    pub fn is_rdma(&self) -> bool {
        self.is_verbs() || self.has_provider("verbs")
    }

    /// Whether a peer's library memory can be reached while that peer is stopped.
    pub fn is_one_sided(&self) -> bool {
        self.direct || self.is_verbs()
    }

    /// Whether it works with no progress thread, and where io_uring is denied.
    pub fn uses_epoll(&self) -> bool {
        self.driver == TcpDriver::Epoll
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Library,
    Vec,
}

#[derive(Clone, Copy)]
pub struct Case {
    /// An index into [`TRANSPORTS`].
    pub(super) transport: usize,
    pub memory: Memory,
    pub side: Side,
}

impl Case {
    pub fn transport(&self) -> &'static Transport {
        &TRANSPORTS[self.transport]
    }

    pub fn builder(&self) -> Builder {
        let transport = self.transport();
        let builder = Builder::new().transports([transport.name]).tcp_driver(transport.driver);
        if transport.is_rdma() { builder.devices(self.side.devices()) } else { builder }
    }

    /// The case of the other end, whose devices are different ones.
    pub fn peer(&self) -> Self {
        Self { side: self.side.other(), ..*self }
    }

    /// A size or a count, which is less on RDMA because that usually runs in an emulator.
    pub fn scaled<T>(&self, usual: T, on_rdma: T) -> T {
        if self.transport().is_rdma() { on_rdma } else { usual }
    }

    /// A count that depends on how long a worker takes to open its device, or libfabric its pools.
    pub fn churn<T>(&self, usual: T, if_slow: T) -> T {
        if self.transport().is_verbs() || self.transport().is_fabric() { if_slow } else { usual }
    }

    pub fn worker<M: Build>(&self) -> GenericWorker<M> {
        M::build(self.builder()).unwrap()
    }

    /// Zero bytes, in this case's kind of memory.
    pub fn buffer<M: Mode>(&self, worker: &GenericWorker<M>, len: usize) -> Buffer {
        match self.memory {
            Memory::Library => worker.alloc(len).unwrap(),
            Memory::Vec => vec![0; len].into(),
        }
    }

    pub fn filled<M: Mode>(&self, worker: &GenericWorker<M>, len: usize, seed: u64) -> Buffer {
        pattern::fill(self.buffer(worker, len), seed)
    }

    /// Only io_uring may be missing. Any other failure to start is the tests' business.
    pub(super) fn probe(&self) -> ucp::Result<()> {
        if self.transport().uses_epoll() { Ok(()) } else { self.builder().build_local().map(drop) }
    }
}

/// Lets one test serve for both workers.
pub trait Build: Mode {
    const HAS_THREAD: bool;

    fn build(builder: Builder) -> ucp::Result<GenericWorker<Self>>;
}

impl Build for Shared {
    const HAS_THREAD: bool = true;

    fn build(builder: Builder) -> ucp::Result<GenericWorker<Self>> {
        builder.build()
    }
}

impl Build for Local {
    const HAS_THREAD: bool = false;

    fn build(builder: Builder) -> ucp::Result<GenericWorker<Self>> {
        builder.build_local()
    }
}

/// Port 0 on a loopback address of this process's own, where no other test takes a port that it frees.
pub fn private_loopback() -> SocketAddr {
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    ([127, high + 1, middle, low], 0).into()
}

/// Port 0 on loopback.
pub const ANY_PORT: &str = "127.0.0.1:0";
pub const MIB: usize = 1 << 20;
