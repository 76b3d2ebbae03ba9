//! A worker's settings.

mod routes;
mod settings;

use std::time::{Duration, Instant};
use std::{fmt, io};

use ucp_transport::{Network, Traits, Transport};

pub use self::settings::{Origin, Setting, unknown_variables};
use crate::engine::{Alarm, Engine, Owner};
use crate::protocol::{Limits, Protocol};
use crate::{Address, Context, Error, ErrorKind, LocalWorker, Mode, Result, TcpDriver, Worker};

/// Builds a worker. What is set here takes precedence over the environment.
///
/// ```
/// let worker = ucp::Builder::new().transports(["tcp"]).memory_budget(64 << 20).build()?;
/// # Ok::<(), ucp::Error>(())
/// ```
#[must_use]
pub struct Builder {
    context: Option<Context>,
    bind: Option<Address>,
    transports: Option<Vec<String>>,
    tcp_driver: Option<TcpDriver>,
    devices: Option<Vec<String>>,
    rails: Option<u8>,
    traffic_class: Option<u8>,
    service_level: Option<u8>,
    network: Option<Box<dyn Network>>,
    extra: Vec<Box<dyn Transport>>,
    limits: Limits,
    peer_timeout: Duration,
    spin: Duration,
    thread: bool,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            context: None,
            bind: None,
            transports: None,
            tcp_driver: None,
            devices: None,
            rails: None,
            traffic_class: None,
            service_level: None,
            network: None,
            extra: Vec::new(),
            limits: Limits {
                memory_budget: 256 << 20,
                max_announced: 1_000_000,
                max_message: 4 << 30,
                backlog: 4096,
                connect_timeout: Duration::from_secs(30),
                handshake_timeout: Duration::from_secs(10),
                linger: Duration::from_secs(5),
            },
            peer_timeout: Duration::from_secs(20),
            spin: Duration::from_micros(50),
            thread: true,
        }
    }
}

impl Builder {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// Shares memory and windows with the other workers of `context`.
    pub fn context(mut self, context: &Context) -> Self {
        self.context = Some(context.clone());
        self
    }

    /// Where the worker opens a port once it is asked for [its address](crate::GenericWorker::address):
    /// `"192.0.2.7:0"` for one interface, `"[::]:7000"` or `"0.0.0.0:7000"` for one port, or
    /// `"127.0.0.1:0"` for this host alone. The default is a free port on every interface. A name
    /// is looked up when the worker is built.
    pub fn bind(mut self, address: impl Into<Address>) -> Self {
        self.bind = Some(address.into());
        self
    }

    /// Limits the transports, and orders them for the endpoints that this worker connects. The
    /// default is `UCP_TRANSPORTS`, or else `shm,fabric,verbs,tcp`. Unless it is named, `fabric` is
    /// used only on a machine that has an adapter for EFA, Slingshot or Omni-Path.
    pub fn transports(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.transports = Some(names.into_iter().map(|name| name.as_ref().to_owned()).collect());
        self
    }

    /// The default is `UCP_TCP_DRIVER` (`epoll` or `io_uring`), or else epoll. io_uring needs a
    /// [`LocalWorker`] or a progress thread.
    pub fn tcp_driver(mut self, driver: TcpDriver) -> Self {
        self.tcp_driver = Some(driver);
        self
    }

    /// Limits verbs and libfabric to these devices or ports, such as `mlx5_0`, `mlx5_0:1` or `cxi0`.
    /// The default is `UCP_DEVICES`, or else all.
    pub fn devices(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.devices = Some(names.into_iter().map(|name| name.as_ref().to_owned()).collect());
        self
    }

    /// The most ports over which an endpoint stripes its transfers, from 1 to 4. The lower of the two
    /// sides' counts. The default is `UCP_RAILS`, or else 2.
    pub fn rails(mut self, rails: u8) -> Self {
        self.rails = Some(rails);
        self
    }

    /// The traffic class of the RDMA packets that this worker sends. On RoCE v2 it is four times the
    /// DSCP. The default is `UCP_TRAFFIC_CLASS`, or else 0.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.traffic_class = Some(class);
        self
    }

    /// The service level of the RDMA packets that this worker sends, up to 15. The default is
    /// `UCP_SERVICE_LEVEL`, or else 0.
    pub fn service_level(mut self, level: u8) -> Self {
        self.service_level = Some(level);
        self
    }

    /// Whether a [`Worker`] has a progress thread, as it does by default. Without one, waiting drives only
    /// the request's own worker, so a thread that has two such workers must drive both.
    pub fn thread(mut self, thread: bool) -> Self {
        self.thread = thread;
        self
    }

    /// The bytes that the worker may keep for messages and stream data that have not been received.
    /// The default is 256 MiB. Each open endpoint adds 384 KiB.
    pub fn memory_budget(mut self, bytes: usize) -> Self {
        self.limits.memory_budget = bytes;
        self
    }

    /// How many messages may wait here by their header alone, before later sends wait at their
    /// sender. The default is a million. Each open endpoint adds 64.
    pub fn max_announced(mut self, messages: usize) -> Self {
        self.limits.max_announced = messages;
        self
    }

    /// The longest message for which a library-sized receive allocates. The default is 4 GiB, and
    /// the least 64 KiB.
    pub fn max_message(mut self, bytes: usize) -> Self {
        self.limits.max_message = bytes;
        self
    }

    /// How many connections may wait on each listener before more are rejected. The default is 4096.
    pub fn backlog(mut self, connections: usize) -> Self {
        self.limits.backlog = connections;
        self
    }

    /// The timeout of a connect that is given none. The default is 30 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.limits.connect_timeout = timeout;
        self
    }

    /// How long an incoming connection may take over its handshake. The default is 10 s.
    pub fn handshake_timeout(mut self, timeout: Duration) -> Self {
        self.limits.handshake_timeout = timeout;
        self
    }

    /// How long a peer's host may leave keepalive probes unanswered before the peer counts as lost.
    /// The default is 20 s, and the least 2 s. A process that is only slow or stopped is never lost.
    /// An RDMA path that is in use gets at most as long, and at most 7.5 s.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.peer_timeout = timeout;
        self
    }

    /// How long dropping the worker waits for what was sent to be confirmed, and how long a close
    /// that has been confirmed waits for the peer's own. The default is 5 s.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.limits.linger = linger;
        self
    }

    /// How long a waiter keeps looking, after the last sign of life, before it sleeps. The default
    /// is 50 µs. While that keeps running out, most waits take a sixteenth of it.
    pub fn spin(mut self, spin: Duration) -> Self {
        self.spin = spin;
        self
    }

    /// Replaces the built-in transports with another network, such as a simulated one. The
    /// environment is then ignored, and a network with a virtual clock gets no progress thread.
    pub fn network(mut self, network: impl Network + 'static) -> Self {
        self.network = Some(Box::new(network));
        self
    }

    /// Adds a transport of one's own, which by default is tried before the built-in ones.
    pub fn add_transport(mut self, transport: impl Transport + 'static) -> Self {
        self.extra.push(Box::new(transport));
        self
    }

    /// Builds a worker that can be shared between threads.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a bad setting, [`Incompatible`](ErrorKind::Incompatible)
    /// if the only transport that is allowed cannot be used, and
    /// [`OutOfResources`](ErrorKind::OutOfResources) if descriptors or threads have run out.
    pub fn build(self) -> Result<Worker> {
        let thread = self.thread && self.network.as_ref().is_none_or(|it| it.now().is_none());
        let started = self.start(thread).and_then(|mut owner| {
            if thread {
                owner.spawn_thread().map_err(|error| Error::no_thread(&error))?;
            }
            Ok(owner)
        });
        started.map(Worker::from_owner).map_err(|error| error.during(STARTING))
    }

    /// Builds a worker for this thread alone.
    pub fn build_local(self) -> Result<LocalWorker> {
        self.start(true).map(LocalWorker::from_owner).map_err(|error| error.during(STARTING))
    }

    /// `has_home` says that some thread lives as long as the worker.
    fn start<M: Mode>(mut self, has_home: bool) -> Result<Owner<M>> {
        if self.limits.max_message < Traits::MAX_EAGER {
            return Err(invalid(format!("max_message must be at least {}", Traits::MAX_EAGER)));
        }
        for variable in unknown_variables() {
            tracing::warn!(target: "ucp", ?variable, "no setting has this name, so it is ignored");
        }
        let context = self.context.take().unwrap_or_default();
        context.check_process()?;
        let mut routes = self.routes(has_home)?;
        let (alarm, descriptors) = Alarm::new(&mut routes).map_err(system)?;
        let now = routes.network.now().unwrap_or_else(Instant::now);
        let protocol = Protocol::new(context.clone(), routes, self.limits, crate::random, now);
        let engine = Engine::new(protocol.map_err(system)?, alarm, self.spin);
        Ok(Owner::new(engine, descriptors, context, self.limits.linger))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("transports", &self.transports)
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidInput, cause)
}

fn system(error: io::Error) -> Error {
    Error::system(ErrorKind::Io, &error)
}

const STARTING: &str = "starting a worker";
