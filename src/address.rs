//! Where to listen or connect.

use std::net::{IpAddr, SocketAddr, SocketAddrV4, SocketAddrV6, ToSocketAddrs};
use std::{fmt, io};

use crate::{Error, ErrorKind};

/// A socket address, or a `host:port` that is looked up when it is used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(Form);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Form {
    Literal(SocketAddr),
    Name(String),
}

impl Address {
    pub(crate) fn literal(&self) -> Option<SocketAddr> {
        match self.0 {
            Form::Literal(address) => Some(address),
            Form::Name(_) => None,
        }
    }

    /// Looks the name up, which may block.
    pub(crate) fn resolve(&self) -> Result<Vec<SocketAddr>, Error> {
        let name = match &self.0 {
            Form::Literal(address) => return Ok(vec![*address]),
            Form::Name(name) => name,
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

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Literal(address) => address.fmt(f),
            Form::Name(name) => name.fmt(f),
        }
    }
}

impl From<&str> for Address {
    fn from(text: &str) -> Self {
        let text = text.trim();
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
