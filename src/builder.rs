//! A worker's settings.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};
use std::{env, fmt, io};

use ucp_fabric::Fabric;
use ucp_shm::Shm;
use ucp_tcp::Tcp;
use ucp_transport::{MAX_RAILS, Network, Obstacle, Traits, Transport};
use ucp_verbs::{Settings, Unstarted, Verbs};

use crate::engine::{Alarm, Engine, Owner};
use crate::protocol::{Limits, Protocol, Routes};
use crate::{
    Address, Context, Error, ErrorKind, LocalWorker, Mode, PassedOver, Result, TcpDriver, Worker,
};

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

    /// Whether a [`Worker`] has a progress thread, as it does by default.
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
    /// is 50 µs.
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
        let context = self.context.take().unwrap_or_default();
        context.check_process()?;
        let mut routes = self.routes(has_home)?;
        let (alarm, descriptors) = Alarm::new(&mut routes).map_err(system)?;
        let now = routes.network.now().unwrap_or_else(Instant::now);
        let protocol = Protocol::new(context.clone(), routes, self.limits, crate::random, now);
        let engine = Engine::new(protocol.map_err(system)?, alarm, self.spin);
        Ok(Owner::new(engine, descriptors, context, self.limits.linger))
    }

    fn routes(&mut self, has_home: bool) -> Result<Routes> {
        let mut transports = std::mem::take(&mut self.extra);
        let mut wanted = self.transports.take().map(|names| (names, BUILDER));
        let mut known: Vec<_> = transports.iter().map(|it| it.name()).collect();
        let built_in = self.network.is_none();
        let network = match self.network.take() {
            Some(network) => network,
            None => {
                wanted = wanted.or_else(|| listed(TRANSPORTS));
                known.extend([Shm::NAME, Fabric::NAME, Verbs::NAME]);
                Box::new(self.tcp(has_home)?)
            }
        };
        known.push(network.name());
        let (mut order, mut unused) = (known.clone(), Vec::new());
        let is_named = wanted.is_some();
        if let Some((names, origin)) = wanted {
            order = choose(&names, &known).map_err(|it| it.because(format_args!("in {origin}")))?;
            let left_out = known.into_iter().filter(|name| !order.contains(name));
            unused.extend(
                left_out.map(|name| PassedOver::new(name, format!("{origin} leaves it out"))),
            );
        }
        transports.retain(|transport| order.contains(&transport.name()));
        if built_in && order.contains(&Shm::NAME) {
            transports.push(Box::new(Shm::new().map_err(system)?));
        }
        for name in [Fabric::NAME, Verbs::NAME] {
            if !built_in || !order.contains(&name) {
                continue;
            }
            let started = match name {
                Fabric::NAME => self.fabric(is_named)?,
                _ => self.verbs(transports.iter().any(|it| it.name() == Fabric::NAME))?,
            };
            match started {
                Ok(transport) => transports.push(transport),
                Err(obstacle) if order.len() == 1 => {
                    let cause = format!("{name} is the only transport allowed, but {obstacle}");
                    return Err(Error::new(ErrorKind::Incompatible, cause));
                }
                Err(obstacle) => {
                    order.retain(|it| *it != name);
                    unused.push(PassedOver::new(name, obstacle.to_string()));
                }
            }
        }
        Ok(Routes { network, transports, order, unused, bind: self.bind_addresses()? })
    }

    fn bind_addresses(&self) -> Result<Vec<SocketAddr>> {
        // The first serves IPv4 too, and the second is for a host that has no IPv6.
        let everywhere = [(Ipv6Addr::UNSPECIFIED, 0).into(), (Ipv4Addr::UNSPECIFIED, 0).into()];
        self.bind.as_ref().map_or(Ok(everywhere.into()), Address::resolve)
    }

    /// With where they come from.
    fn device_names(&self) -> (Vec<String>, &'static str) {
        let devices = self.devices.clone().map(|names| (names, BUILDER));
        devices.or_else(|| listed(DEVICES)).unwrap_or_default()
    }

    fn fabric(&self, is_asked_for: bool) -> Result<Started> {
        // Loading libfabric takes long, and runs much code that is not ours.
        if !is_asked_for && !ucp_fabric::has_hardware() {
            let reason = "there is no adapter for EFA, Slingshot or Omni-Path";
            return Ok(Err(Obstacle::new(
                reason,
                "name it in UCP_TRANSPORTS to use another provider",
            )));
        }
        let (devices, peer_timeout) = (self.device_names().0, self.peer_timeout);
        let fabric = Fabric::new(&ucp_fabric::Settings { is_asked_for, devices, peer_timeout });
        Ok(fabric.map_err(system)?.map(|it| Box::new(it) as Box<dyn Transport>))
    }

    /// With `shares_devices`, the list of devices may have been written for libfabric alone.
    fn verbs(&self, shares_devices: bool) -> Result<Started> {
        let (devices, origin) = self.device_names();
        let settings = Settings {
            devices,
            rails: number(self.rails, "UCP_RAILS", 1..=MAX_RAILS as u8)?.unwrap_or(2),
            traffic_class: number(self.traffic_class, "UCP_TRAFFIC_CLASS", 0..=255)?.unwrap_or(0),
            service_level: number(self.service_level, "UCP_SERVICE_LEVEL", 0..=15)?.unwrap_or(0),
            peer_timeout: self.peer_timeout,
        };
        match Verbs::new(settings) {
            Ok(verbs) => Ok(Ok(Box::new(verbs))),
            Err(Unstarted::Unavailable(obstacle)) => Ok(Err(obstacle)),
            Err(Unstarted::Devices(problem)) if shares_devices => {
                Ok(Err(Obstacle::new(format!("in {origin}: {problem}"), "name one of its devices")))
            }
            Err(Unstarted::Devices(problem)) => Err(invalid(format!("in {origin}: {problem}"))),
            Err(Unstarted::System(error)) => Err(system(error)),
        }
    }

    fn tcp(&self, has_home: bool) -> Result<Tcp> {
        let from_env = || match setting(TCP_DRIVER).map(|it| it.trim().to_lowercase()).as_deref() {
            None => Ok(TcpDriver::default()),
            Some("epoll") => Ok(TcpDriver::Epoll),
            Some("io_uring") => Ok(TcpDriver::IoUring),
            Some(other) => Err(invalid(format!(
                "in {TCP_DRIVER}: {other:?} is not a driver; the valid names are epoll, io_uring"
            ))),
        };
        let driver = self.tcp_driver.map_or_else(from_env, Ok)?;
        if driver == TcpDriver::IoUring && !has_home {
            return Err(invalid("io_uring needs a progress thread or a LocalWorker".into()));
        }
        let tcp = Tcp::new(driver, self.peer_timeout);
        tcp.map_err(system).map_err(|error| match driver {
            TcpDriver::IoUring => error.because("io_uring cannot be used, so try the epoll driver"),
            _ => error,
        })
    }
}

/// A transport, or why this machine cannot use it.
type Started = Result<Box<dyn Transport>, Obstacle>;

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("transports", &self.transports)
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}

/// The known names that `names` stand for, each once.
fn choose(names: &[String], known: &[&'static str]) -> Result<Vec<&'static str>> {
    let valid = format!("the valid names are {}", known.join(", "));
    let mut order = Vec::new();
    for name in names.iter().map(|name| name.trim()).filter(|name| !name.is_empty()) {
        let found = known.iter().find(|known| known.eq_ignore_ascii_case(name));
        let found =
            found.ok_or_else(|| invalid(format!("{name:?} is not a transport; {valid}")))?;
        if !order.contains(found) {
            order.push(*found);
        }
    }
    if order.is_empty() {
        Err(invalid(format!("no transport is named; {valid}")))
    } else {
        Ok(order)
    }
}

/// A variable that is blank counts as unset.
fn setting(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().into_owned();
    (!value.trim().is_empty()).then_some(value)
}

/// A variable's comma-separated names, and its own.
fn listed(name: &'static str) -> Option<(Vec<String>, &'static str)> {
    setting(name).map(|list| (list.split(',').map(String::from).collect(), name))
}

/// What the builder was `given`, or else the variable `name`.
fn number(given: Option<u8>, name: &str, valid: RangeInclusive<u8>) -> Result<Option<u8>> {
    let origin =
        if given.is_some() { format!("the builder's value for {name}") } else { name.into() };
    let Some(text) = given.map(|it| it.to_string()).or_else(|| setting(name)) else {
        return Ok(None);
    };
    text.trim().parse().ok().filter(|it| valid.contains(it)).map(Some).ok_or_else(|| {
        let (min, max) = valid.into_inner();
        invalid(format!("in {origin}: {text:?} is not a number from {min} to {max}"))
    })
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidInput, cause)
}

fn system(error: io::Error) -> Error {
    Error::system(ErrorKind::Io, &error)
}

const STARTING: &str = "starting a worker";
const TRANSPORTS: &str = "UCP_TRANSPORTS";
const DEVICES: &str = "UCP_DEVICES";
const BUILDER: &str = "the builder";
const TCP_DRIVER: &str = "UCP_TCP_DRIVER";
