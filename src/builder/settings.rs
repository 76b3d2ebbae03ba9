//! What each setting is, and where that comes from.

use std::ops::RangeInclusive;
use std::{env, fmt};

use super::{Builder, invalid};
use crate::{Result, TcpDriver};

/// One setting of a [`Builder`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// The builder's method that sets it.
    pub name: &'static str,
    /// The environment variable that sets it otherwise, if there is one.
    pub variable: Option<&'static str>,
    /// Its value, as it was given. It is checked only when a worker is built.
    pub value: String,
    /// Where the value comes from.
    pub origin: Origin,
}

/// Where the value of a [`Setting`] comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Origin {
    /// Nothing has changed it.
    Default,
    /// Its variable.
    Environment,
    /// A call on the builder.
    Builder,
}

/// The names of the environment's variables that start with `UCP_` and set nothing, such as misspelt ones.
pub fn unknown_variables() -> Vec<String> {
    let names = env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let is_known = |name: &str| Variable::ALL.iter().any(|it| it.describe().1 == name);
    names.filter(|name| name.starts_with("UCP_") && !is_known(name)).collect()
}

#[derive(Clone, Copy)]
pub(super) enum Variable {
    Transports,
    TcpDriver,
    Devices,
    Rails,
    TrafficClass,
    ServiceLevel,
}

impl Variable {
    const ALL: [Self; 6] = [
        Self::Transports,
        Self::TcpDriver,
        Self::Devices,
        Self::Rails,
        Self::TrafficClass,
        Self::ServiceLevel,
    ];

    /// The setting's name, its variable and its default.
    fn describe(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Transports => ("transports", "UCP_TRANSPORTS", "shm,fabric,verbs,tcp"),
            Self::TcpDriver => ("tcp_driver", "UCP_TCP_DRIVER", "epoll"),
            Self::Devices => ("devices", "UCP_DEVICES", ""),
            Self::Rails => ("rails", "UCP_RAILS", "2"),
            Self::TrafficClass => ("traffic_class", "UCP_TRAFFIC_CLASS", "0"),
            Self::ServiceLevel => ("service_level", "UCP_SERVICE_LEVEL", "0"),
        }
    }
}

impl Builder {
    /// Every setting that a worker would be built with.
    ///
    /// ```
    /// let settings = ucp::Builder::new().rails(4).settings();
    /// let rails = settings.iter().find(|setting| setting.name == "rails").expect("it is one");
    /// assert_eq!((rails.value.as_str(), rails.origin), ("4", ucp::Origin::Builder));
    /// ```
    pub fn settings(&self) -> Vec<Setting> {
        let plain = self.plain_settings().into_iter().zip(Self::new().plain_settings());
        let plain = plain.map(|((name, value), (_, default))| {
            let origin = if value == default { Origin::Default } else { Origin::Builder };
            Setting { name, variable: None, value, origin }
        });
        Variable::ALL.into_iter().map(|variable| self.look_up(variable)).chain(plain).collect()
    }

    /// A variable that is blank counts as unset.
    pub(super) fn look_up(&self, variable: Variable) -> Setting {
        let given = match variable {
            Variable::Transports => self.transports.as_ref().map(|names| names.join(",")),
            Variable::TcpDriver => self.tcp_driver.map(|driver| driver.to_string()),
            Variable::Devices => self.devices.as_ref().map(|names| names.join(",")),
            Variable::Rails => self.rails.map(|it| it.to_string()),
            Variable::TrafficClass => self.traffic_class.map(|it| it.to_string()),
            Variable::ServiceLevel => self.service_level.map(|it| it.to_string()),
        };
        let (name, variable, default) = variable.describe();
        let set = env::var_os(variable).map(|value| value.to_string_lossy().trim().to_owned());
        let (value, origin) = match (given, set) {
            (Some(value), _) => (value, Origin::Builder),
            (_, Some(value)) if !value.is_empty() && self.network.is_none() => {
                (value, Origin::Environment)
            }
            _ => (default.to_owned(), Origin::Default),
        };
        Setting { name, variable: Some(variable), value, origin }
    }

    fn plain_settings(&self) -> [(&'static str, String); 11] {
        let limits = &self.limits;
        [
            ("bind", self.bind.as_ref().map_or("[::]:0".into(), ToString::to_string)),
            ("thread", self.thread.to_string()),
            ("memory_budget", limits.memory_budget.to_string()),
            ("max_announced", limits.max_announced.to_string()),
            ("max_message", limits.max_message.to_string()),
            ("backlog", limits.backlog.to_string()),
            ("connect_timeout", format!("{:?}", limits.connect_timeout)),
            ("handshake_timeout", format!("{:?}", limits.handshake_timeout)),
            ("peer_timeout", format!("{:?}", self.peer_timeout)),
            ("linger", format!("{:?}", limits.linger)),
            ("spin", format!("{:?}", self.spin)),
        ]
    }
}

impl Setting {
    /// What set it, for a message.
    pub(super) fn source(&self) -> &'static str {
        self.variable.filter(|_| self.origin == Origin::Environment).unwrap_or("the builder")
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').map(str::trim).filter(|name| !name.is_empty())
    }

    pub(super) fn number(&self, valid: RangeInclusive<u8>) -> Result<u8> {
        self.value.parse().ok().filter(|it| valid.contains(it)).ok_or_else(|| {
            let (Self { name, value, .. }, (min, max)) = (self, valid.into_inner());
            let whose =
                if self.origin == Origin::Builder { format!("'s {name}") } else { String::new() };
            invalid(format!(
                "in {}{whose}: {value:?} is not a number from {min} to {max}",
                self.source()
            ))
        })
    }

    pub(super) fn driver(&self) -> Result<TcpDriver> {
        let is_named = |driver: &TcpDriver| driver.to_string().eq_ignore_ascii_case(&self.value);
        [TcpDriver::Epoll, TcpDriver::IoUring].into_iter().find(is_named).ok_or_else(|| {
            let (source, value) = (self.source(), &self.value);
            invalid(format!(
                "in {source}: {value:?} is not a driver; the valid names are epoll, io_uring"
            ))
        })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Default => "default",
            Self::Environment => "environment",
            Self::Builder => "builder",
        })
    }
}
