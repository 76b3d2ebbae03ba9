//! Starts the transports that the settings allow, and notes why the others are not used.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use ucp_shm::Shm;
use ucp_tcp::Tcp;
use ucp_transport::{MAX_RAILS, Network, Obstacle, Transport};

use super::settings::Variable;
use super::{Builder, Origin, Setting, invalid, system};
use crate::protocol::Routes;
use crate::{Address, Error, ErrorKind, PassedOver, Result, TcpDriver};

/// A transport, or why this machine or this build cannot use it.
type Started = Result<Box<dyn Transport>, Obstacle>;

impl Builder {
    /// `has_home` says that some thread lives as long as the worker.
    pub(super) fn routes(&mut self, has_home: bool) -> Result<Routes> {
        let wanted = self.look_up(Variable::Transports);
        let is_named = wanted.origin != Origin::Default;
        let mut transports = std::mem::take(&mut self.extra);
        let mut known: Vec<_> = transports.iter().map(|it| it.name()).collect();
        let built_in = self.network.is_none();
        let network: Box<dyn Network> = match self.network.take() {
            Some(network) => network,
            None => {
                known.extend([Shm::NAME, FABRIC, VERBS]);
                Box::new(self.tcp(has_home)?)
            }
        };
        known.push(network.name());
        let mut order = if is_named { choose(&wanted, &known)? } else { known.clone() };
        let left_out = |name| PassedOver::new(name, format!("{} leaves it out", wanted.source()));
        let mut unused: Vec<_> =
            known.into_iter().filter(|name| !order.contains(name)).map(left_out).collect();
        transports.retain(|transport| order.contains(&transport.name()));
        for name in [Shm::NAME, FABRIC, VERBS] {
            if !built_in || !order.contains(&name) {
                continue;
            }
            let started = match name {
                Shm::NAME => Ok(Box::new(Shm::new().map_err(system)?) as _),
                FABRIC => self.fabric(is_named)?,
                _ => self.verbs(transports.iter().any(|it| it.name() == FABRIC))?,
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

    fn tcp(&self, has_home: bool) -> Result<Tcp> {
        let driver = self.look_up(Variable::TcpDriver).driver()?;
        if driver == TcpDriver::IoUring && !has_home {
            return Err(invalid("io_uring needs a progress thread or a LocalWorker".into()));
        }
        let tcp = Tcp::new(driver, self.peer_timeout);
        tcp.map_err(system).map_err(|error| match driver {
            TcpDriver::IoUring => error.because("io_uring cannot be used, so try the epoll driver"),
            _ => error,
        })
    }

    #[cfg(feature = "fabric")]
    fn fabric(&self, is_asked_for: bool) -> Result<Started> {
        use ucp_fabric::{Fabric, Settings};
        // Loading libfabric takes long, and runs much code that is not ours.
        if !is_asked_for && !ucp_fabric::has_hardware() {
            let reason = "there is no adapter for EFA, Slingshot or Omni-Path";
            return Ok(Err(Obstacle::new(
                reason,
                "name it in UCP_TRANSPORTS to use another provider",
            )));
        }
        let devices = self.look_up(Variable::Devices).names().map(String::from).collect();
        let fabric =
            Fabric::new(&Settings { is_asked_for, devices, peer_timeout: self.peer_timeout });
        Ok(fabric.map_err(system)?.map(|it| Box::new(it) as _))
    }

    #[cfg(not(feature = "fabric"))]
    fn fabric(&self, _: bool) -> Result<Started> {
        Ok(Err(Obstacle::new(LEFT_OUT, "build ucp-rs with the feature `fabric`")))
    }

    /// With `shares_devices`, the list of devices may have been written for libfabric alone.
    #[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
    fn verbs(&self, shares_devices: bool) -> Result<Started> {
        let devices = self.look_up(Variable::Devices);
        let rails = self.look_up(Variable::Rails).number(1..=MAX_RAILS as u8)?;
        let traffic_class = self.look_up(Variable::TrafficClass).number(0..=255)?;
        let service_level = self.look_up(Variable::ServiceLevel).number(0..=15)?;
        #[cfg(not(feature = "verbs"))]
        return Ok(Err(Obstacle::new(LEFT_OUT, "build ucp-rs with the feature `verbs`")));
        #[cfg(feature = "verbs")]
        {
            use ucp_verbs::{Settings, Unstarted, Verbs};
            let (source, peer_timeout) = (devices.source(), self.peer_timeout);
            let devices = devices.names().map(String::from).collect();
            match Verbs::new(Settings {
                devices,
                rails,
                traffic_class,
                service_level,
                peer_timeout,
            }) {
                Ok(verbs) => Ok(Ok(Box::new(verbs))),
                Err(Unstarted::Unavailable(obstacle)) => Ok(Err(obstacle)),
                Err(Unstarted::Devices(problem)) if shares_devices => Ok(Err(Obstacle::new(
                    format!("in {source}: {problem}"),
                    "name one of its devices",
                ))),
                Err(Unstarted::Devices(problem)) => Err(invalid(format!("in {source}: {problem}"))),
                Err(Unstarted::System(error)) => Err(system(error)),
            }
        }
    }
}

/// The known names that the setting stands for, each once.
fn choose(wanted: &Setting, known: &[&'static str]) -> Result<Vec<&'static str>> {
    let refuse = |problem: &str| {
        invalid(format!(
            "in {}: {problem}; the valid names are {}",
            wanted.source(),
            known.join(", ")
        ))
    };
    let mut order = Vec::new();
    for name in wanted.names() {
        let found = known.iter().find(|known| known.eq_ignore_ascii_case(name));
        let found = found.ok_or_else(|| refuse(&format!("{name:?} is not a transport")))?;
        if !order.contains(found) {
            order.push(*found);
        }
    }
    if order.is_empty() { Err(refuse("no transport is named")) } else { Ok(order) }
}

const FABRIC: &str = "fabric";
const VERBS: &str = "verbs";
#[cfg(not(all(feature = "fabric", feature = "verbs")))]
const LEFT_OUT: &str = "this program was built without it";
