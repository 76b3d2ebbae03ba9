//! The TCP transport of ucp-rs, on which every endpoint starts.
//!
//! One state machine moves the bytes, with non-blocking `sendmsg` and `recvmsg`, so the kernel
//! never holds a caller's buffer and an abort is immediate. epoll or io_uring says when.

mod identity;
mod inbox;
mod interfaces;
mod lane;
mod outbox;
mod readiness;
mod spares;
mod sys;
mod uring;

use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use socket2::{Domain, TcpKeepalive, Type};
use ucp_transport::{Acceptor, Driver, Epoll, Network, Socket, Token, Turn, Wake};

use crate::lane::TcpLane;
use crate::readiness::Readiness;
use crate::spares::Spares;

/// How a worker learns that a socket is ready.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TcpDriver {
    /// epoll, which every container allows and which has the lower latency.
    #[default]
    Epoll,
    /// io_uring, with which a poll that finds nothing makes no system call.
    IoUring,
}

/// Its name in `UCP_TCP_DRIVER`.
impl fmt::Display for TcpDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Epoll { "epoll" } else { "io_uring" })
    }
}

/// One worker's TCP transport.
pub struct Tcp {
    shared: Arc<Shared>,
    identity: Vec<u8>,
}

/// What the transport's sockets have in common.
struct Shared {
    readiness: Readiness,
    spares: Spares,
    keepalive: TcpKeepalive,
}

impl Tcp {
    /// The transport's name.
    pub const NAME: &str = "tcp";

    /// Starts the transport. A host that is silent for about `peer_timeout` counts as gone.
    pub fn new(driver: TcpDriver, peer_timeout: Duration) -> io::Result<Self> {
        // Half the time passes before the first probe. The kernel counts whole seconds, in 15 bits.
        let seconds = peer_timeout.as_secs().clamp(2, i16::MAX as u64);
        let probes = (seconds / 2).min(5);
        let interval = seconds / 2 / probes;
        let keepalive = TcpKeepalive::new()
            .with_time(Duration::from_secs(seconds - interval * probes))
            .with_interval(Duration::from_secs(interval))
            .with_retries(probes as u32);
        let readiness = Readiness::new(driver)?;
        let shared = Arc::new(Shared { readiness, spares: Spares::default(), keepalive });
        Ok(Self { shared, identity: identity::own() })
    }
}

impl Driver for Tcp {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.shared.readiness.as_fd())
    }

    fn poll(&mut self, turn: Turn, wakes: &mut Vec<Wake>) {
        self.shared.readiness.poll(turn.home, wakes);
    }

    fn arm(&mut self) -> bool {
        self.shared.readiness.arm()
    }
}

impl Network for Tcp {
    fn listen(&mut self, address: SocketAddr, token: Token) -> io::Result<Box<dyn Acceptor>> {
        let socket = open(address)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            // So that `[::]` means every interface, whatever the system's default is.
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        let address = ip(&socket.local_addr()?);
        self.shared.readiness.listeners().watch(socket.as_fd(), token, Epoll::READABLE)?;
        Ok(Box::new(Listener { socket, address, shared: self.shared.clone() }))
    }

    fn dial(&mut self, address: SocketAddr) -> io::Result<Box<dyn Socket>> {
        let socket = open(address)?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(Box::new(TcpLane::new(socket, address, self.shared.clone())?)),
        }
    }

    fn ways_to(&self, acceptor: SocketAddr) -> io::Result<Vec<SocketAddr>> {
        interfaces::leading_to(acceptor)
    }

    fn identity(&self) -> &[u8] {
        &self.identity
    }
}

struct Listener {
    socket: socket2::Socket,
    address: SocketAddr,
    shared: Arc<Shared>,
}

impl Acceptor for Listener {
    fn address(&self) -> SocketAddr {
        self.address
    }

    fn accept(&mut self) -> io::Result<Option<Box<dyn Socket>>> {
        let mut retries = 0..MAX_RETRIES;
        loop {
            match self.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                Ok((socket, peer)) => {
                    let lane = TcpLane::new(socket, ip(&peer), self.shared.clone())?;
                    return Ok(Some(Box::new(lane)));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) if is_the_connections(&error) && retries.next().is_some() => {}
                Err(error) => return Err(error),
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shared.readiness.listeners().forget(self.socket.as_fd());
        // Frees the port even if a forked child still holds the socket.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

/// Linux reports the failure of one connection as that of `accept`.
fn is_the_connections(error: &io::Error) -> bool {
    use libc::{
        ECONNABORTED, EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH, ENONET, ENOPROTOOPT,
        EOPNOTSUPP, EPROTO,
    };
    matches!(
        error.raw_os_error(),
        Some(
            ECONNABORTED
                | EHOSTDOWN
                | EHOSTUNREACH
                | ENETDOWN
                | ENETUNREACH
                | ENONET
                | ENOPROTOOPT
                | EOPNOTSUPP
                | EPROTO
        )
    )
}

/// More than a backlog holds, so only a filter that denies the call gets here.
const MAX_RETRIES: u32 = 1 << 16;

fn open(address: SocketAddr) -> io::Result<socket2::Socket> {
    socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

/// An IPv4 connection to an IPv6 socket has the same addresses at both ends.
fn ip(address: &socket2::SockAddr) -> SocketAddr {
    let mut address = address.as_socket().expect("a TCP socket has an IP address");
    address.set_ip(address.ip().to_canonical());
    address
}
