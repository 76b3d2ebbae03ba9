//! Where to listen or connect.

mod worker;

use std::net::{IpAddr, SocketAddr, SocketAddrV4, SocketAddrV6, ToSocketAddrs};
use std::{fmt, io};

pub use self::worker::WorkerAddress;
use crate::{Error, ErrorKind};

/// A socket address, a `host:port` that is looked up when it is used, or a [`WorkerAddress`]. Each
/// can be given as text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(Form);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Form {
    Literal(SocketAddr),
    Name(String),
    Worker(WorkerAddress),
    /// Why a worker address's text could not be read. It must not go to a name server.
    Damaged(ErrorKind, String),
}

impl Address {
    pub(crate) fn literal(&self) -> Option<SocketAddr> {
        match self.0 {
            Form::Literal(address) => Some(address),
            _ => None,
        }
    }

    pub(crate) fn worker(&self) -> Result<Option<&WorkerAddress>, Error> {
        match &self.0 {
            Form::Worker(address) => Ok(Some(address)),
            Form::Damaged(kind, cause) => Err(Error::new(*kind, cause.clone())),
            _ => Ok(None),
        }
    }

    /// Looks the name up, which may block.
    pub(crate) fn resolve(&self) -> Result<Vec<SocketAddr>, Error> {
        let name = match &self.0 {
            Form::Literal(address) => return Ok(vec![*address]),
            Form::Name(name) => name,
            Form::Worker(_) | Form::Damaged(..) => {
                let cause = "a worker address can only be connected to";
                return Err(Error::new(ErrorKind::InvalidInput, cause));
            }
        };
        name.to_socket_addrs().map(Vec::from_iter).map_err(|error| {
            let kind = match error.kind() {
                io::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
                _ => ErrorKind::Unreachable,
            };
            Error::system(kind, &error).because(format_args!("{name:?} is not a usable host:port"))
        })
    }
}

/// Leaves out a worker address's secret, so that form cannot be parsed again.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Literal(address) => address.fmt(f),
            Form::Name(name) => name.fmt(f),
            Form::Worker(address) => write!(f, "worker {}", address.worker_id()),
            Form::Damaged(..) => f.write_str("an unreadable worker address"),
        }
    }
}

impl From<&str> for Address {
    fn from(text: &str) -> Self {
        let text = text.trim();
        if text.starts_with(WorkerAddress::SCHEME) {
            let damaged = |error: Error| Form::Damaged(error.kind(), error.cause().to_owned());
            return Self(text.parse().map_or_else(damaged, Form::Worker));
        }
        Self(text.parse().map_or_else(|_| Form::Name(text.to_owned()), Form::Literal))
    }
}

impl From<String> for Address {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<&String> for Address {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<(&str, u16)> for Address {
    fn from((host, port): (&str, u16)) -> Self {
        match host.trim().parse::<IpAddr>() {
            Ok(ip) => (ip, port).into(),
            Err(_) => format!("{}:{port}", host.trim()).into(),
        }
    }
}

impl From<WorkerAddress> for Address {
    fn from(address: WorkerAddress) -> Self {
        Self(Form::Worker(address))
    }
}

impl From<&WorkerAddress> for Address {
    fn from(address: &WorkerAddress) -> Self {
        address.clone().into()
    }
}

impl From<&Address> for Address {
    fn from(address: &Address) -> Self {
        address.clone()
    }
}

macro_rules! literals {
    ($($form:ty),*) => {$(
        impl From<$form> for Address {
            fn from(address: $form) -> Self {
                Self(Form::Literal(address.into()))
            }
        }
    )*};
}

literals!(SocketAddr, SocketAddrV4, SocketAddrV6, (IpAddr, u16));
