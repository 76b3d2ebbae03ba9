//! The facts, in the shape that `--json` prints them.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{env, thread};

use serde::Serialize;
use ucp::verbs::{DeviceReport, PortReport};
use ucp::{Builder, Endpoint, Local, LocalWorker, Obstacle, TcpDriver, fabric, verbs};

use super::host;

#[derive(Serialize)]
pub struct Report {
    pub version: &'static str,
    pub settings: Vec<Setting>,
    /// Those that start with `UCP_` and set nothing.
    pub unknown_variables: Vec<String>,
    pub libfabric_variables: BTreeMap<String, String>,
    /// Best first.
    pub transports: Vec<Transport>,
    pub tcp_drivers: Vec<Driver>,
    pub rdma: Either<Rdma>,
    pub libfabric: Either<Libfabric>,
    pub problems: Vec<Problem>,
    pub server: Option<Server>,
    pub error: Option<String>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Either<T> {
    Usable(T),
    Unusable { problem: Problem },
}

#[derive(Serialize)]
pub struct Problem {
    pub reason: String,
    pub remedy: &'static str,
}

#[derive(Serialize)]
pub struct Setting {
    pub name: &'static str,
    pub variable: Option<&'static str>,
    pub value: String,
    pub origin: String,
}

#[derive(Serialize)]
pub struct Transport {
    pub name: &'static str,
    #[serde(flatten)]
    pub state: State,
}

#[derive(Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum State {
    Usable {
        max_eager: Option<usize>,
        rails: Vec<String>,
    },
    /// The worker has it, and could not reach itself over it.
    Failed {
        reason: String,
    },
    Unused {
        reason: String,
    },
}

#[derive(Serialize)]
pub struct Driver {
    pub name: String,
    pub chosen: bool,
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct Rdma {
    pub devices: Vec<Named<Device>>,
    pub locked_memory_limit: Option<u64>,
    pub hindrances: Vec<Problem>,
}

#[derive(Serialize)]
pub struct Named<T> {
    pub name: String,
    #[serde(flatten)]
    pub details: Either<T>,
}

#[derive(Serialize)]
pub struct Device {
    pub queue_pairs: u64,
    pub reads: u64,
    pub registrations: u64,
    pub registration_size: u64,
    pub ports: Vec<Named<Port>>,
}

#[derive(Serialize)]
pub struct Port {
    pub link_layer: String,
    pub gigabits_per_second: f64,
    pub mtu: u64,
    pub addresses: Vec<String>,
    /// Whether `UCP_DEVICES` covers it.
    pub allowed: bool,
}

#[derive(Serialize)]
pub struct Libfabric {
    pub version: String,
    pub providers: Vec<Named<Provider>>,
}

#[derive(Serialize)]
pub struct Provider {
    pub devices: Vec<String>,
    pub reads: bool,
}

#[derive(Serialize)]
pub struct Server {
    pub address: Option<String>,
    pub transport: Option<&'static str>,
    pub rails: Vec<String>,
    pub passed_over: BTreeMap<&'static str, String>,
}

impl Report {
    pub fn gather(worker: Option<&LocalWorker>) -> Self {
        let settings = Builder::new().settings();
        let value = |name| settings.iter().find(|it| it.name == name).map_or("", |it| &it.value);
        let variables = env::vars_os().map(|(name, value)| {
            (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned())
        });
        Self {
            version: env!("CARGO_PKG_VERSION"),
            unknown_variables: ucp::unknown_variables(),
            libfabric_variables: variables.filter(|(name, _)| name.starts_with("FI_")).collect(),
            transports: worker.map(transports).unwrap_or_default(),
            tcp_drivers: drivers(value("tcp_driver")),
            rdma: Either::of(verbs::survey(), |survey| Rdma {
                devices: survey
                    .devices
                    .into_iter()
                    .map(|it| device(it, value("devices")))
                    .collect(),
                locked_memory_limit: survey.locked_memory,
                hindrances: survey.hindrances.into_iter().map(Problem::from).collect(),
            }),
            libfabric: Either::of(fabric::survey(), |survey| Libfabric {
                version: survey.version,
                providers: survey.providers.into_iter().map(provider).collect(),
            }),
            problems: host::problems().into_iter().map(Problem::from).collect(),
            settings: settings.iter().cloned().map(Setting::from).collect(),
            server: None,
            error: None,
        }
    }
}

impl<T> Either<T> {
    fn of<S>(found: Result<S, Obstacle>, describe: impl FnOnce(S) -> T) -> Self {
        found.map_or_else(
            |it| Self::Unusable { problem: it.into() },
            |it| Self::Usable(describe(it)),
        )
    }
}

impl From<Obstacle> for Problem {
    fn from(Obstacle { reason, remedy, .. }: Obstacle) -> Self {
        Self { reason, remedy }
    }
}

impl From<ucp::Setting> for Setting {
    fn from(ucp::Setting { name, variable, value, origin, .. }: ucp::Setting) -> Self {
        Self { name, variable, value, origin: origin.to_string() }
    }
}

impl Server {
    pub fn of(endpoint: &Endpoint<Local>) -> Self {
        Self {
            address: endpoint.peer_addr().map(|address| address.to_string()),
            transport: endpoint.transport(),
            rails: endpoint.rails(),
            passed_over: endpoint
                .passed_over()
                .into_iter()
                .map(|it| (it.transport, it.reason))
                .collect(),
        }
    }
}

fn transports(worker: &LocalWorker) -> Vec<Transport> {
    let tried = worker.transports().into_iter().map(|name| Transport {
        name,
        state: try_out(name).unwrap_or_else(|error| State::Failed { reason: error.to_string() }),
    });
    let unused = worker.unused_transports().into_iter();
    tried
        .chain(
            unused.map(|it| Transport {
                name: it.transport,
                state: State::Unused { reason: it.reason },
            }),
        )
        .collect()
}

/// Connects a worker to itself, since only an endpoint shows that a transport works, and its limits.
fn try_out(transport: &str) -> ucp::Result<State> {
    let worker = Builder::new().transports([transport]).connect_timeout(PATIENCE).build_local()?;
    let listener = worker.listen("127.0.0.1:0")?;
    let (mut accepting, mut connecting) =
        (listener.accept(), worker.connect(listener.local_addr()));
    let mut accepted = None;
    // A connect that fails does not end the accept, so neither can be waited for alone.
    let endpoint = loop {
        if accepted.is_none() {
            accepted = accepting.test().transpose()?;
        }
        match connecting.test() {
            Some(result) => break result?,
            None => thread::yield_now(),
        }
    };
    Ok(State::Usable { max_eager: endpoint.max_eager(), rails: endpoint.rails() })
}

fn drivers(chosen: &str) -> Vec<Driver> {
    let describe = |driver: TcpDriver| {
        let built = Builder::new().transports(["tcp"]).tcp_driver(driver).build_local();
        let (name, error) = (driver.to_string(), built.err().map(|error| error.to_string()));
        Driver { chosen: chosen.eq_ignore_ascii_case(&name), name, error }
    };
    [TcpDriver::Epoll, TcpDriver::IoUring].map(describe).into()
}

fn device(DeviceReport { name, details, .. }: DeviceReport, wanted: &str) -> Named<Device> {
    let details = Either::of(details, |(limits, ports)| Device {
        queue_pairs: limits.queue_pairs.into(),
        reads: limits.reads.into(),
        registrations: limits.registrations.into(),
        registration_size: limits.registration_size,
        ports: ports.into_iter().map(|it| port(it, wanted)).collect(),
    });
    Named { name, details }
}

fn port(report: PortReport, wanted: &str) -> Named<Port> {
    let PortReport { name, link_layer, mtu, speed, addresses, .. } = report;
    let details = Either::of(addresses, |addresses| Port {
        link_layer: link_layer.into(),
        gigabits_per_second: speed,
        mtu: mtu as u64,
        addresses,
        allowed: includes(wanted, &name),
    });
    Named { name, details }
}

fn provider(
    fabric::ProviderReport { name, devices, reads, .. }: fabric::ProviderReport,
) -> Named<Provider> {
    Named { name, details: Either::of(devices, |devices| Provider { devices, reads }) }
}

/// Whether `wanted`, a value of UCP_DEVICES, covers a port such as `mlx5_0:1`.
fn includes(wanted: &str, port: &str) -> bool {
    fn parts(name: &str) -> (&str, Option<u8>) {
        let (device, number) = name.split_once(':').unwrap_or((name, ""));
        (device.trim(), number.trim().parse().ok())
    }
    let (device, number) = parts(port);
    let mut names = wanted.split(',').map(parts).filter(|(name, _)| !name.is_empty()).peekable();
    names.peek().is_none()
        || names.any(|it| it.0.eq_ignore_ascii_case(device) && (it.1.is_none() || it.1 == number))
}

const PATIENCE: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_devices_covers_their_ports_and_an_empty_one_covers_all() {
        for wanted in ["", " , ", "mlx5_1", "a, MLX5_1 ", "mlx5_1:1,mlx5_1 : 2"] {
            assert!(includes(wanted, "mlx5_1:2"), "{wanted}");
        }
        for wanted in ["mlx5_10", "mlx5_1:1", "mlx5_0:2"] {
            assert!(!includes(wanted, "mlx5_1:2"), "{wanted}");
        }
    }
}
