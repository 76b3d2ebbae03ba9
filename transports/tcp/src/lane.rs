//! A TCP socket as a lane.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use ucp_transport::{
    Epoll, Header, Incoming, Lane, Sent, Socket, Span, SpanMut, Token, Traits, is_readable,
};

use crate::inbox::Inbox;
use crate::outbox::Outbox;
use crate::{Shared, identity, ip};

pub(crate) struct TcpLane {
    socket: socket2::Socket,
    inbox: Inbox,
    outbox: Outbox,
    shared: Arc<Shared>,
    local: SocketAddr,
    peer: SocketAddr,
    token: Option<Token>,
    /// The peer's process, if it is a local one.
    process: Option<OwnedFd>,
    exited: bool,
    /// A failed write has been followed by a read of what arrived before it.
    drained: bool,
}

impl TcpLane {
    pub fn new(socket: socket2::Socket, peer: SocketAddr, shared: Arc<Shared>) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&shared.keepalive)?;
        let local = ip(&socket.local_addr()?);
        if peer.ip().is_loopback() || peer.ip() == local.ip() {
            // Nothing congests within a host, where BBR's pacing halves the bandwidth. Every user may
            // choose Reno, and if a sandbox refuses that, the default still works.
            let _ = socket.set_tcp_congestion(b"reno");
        }
        Ok(Self {
            local,
            socket,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            shared,
            peer,
            token: None,
            process: None,
            exited: false,
            drained: false,
        })
    }
}

impl Lane for TcpLane {
    fn traits(&self) -> Traits {
        TRAITS
    }

    fn watch(&mut self, token: Token) -> io::Result<()> {
        self.token = Some(token);
        self.shared.readiness.watch(self.socket.as_fd(), token, Epoll::WRITABLE)
    }

    fn notify(&mut self, hint: u8) {
        self.exited = self.process.as_ref().is_some_and(is_readable);
        if hint & Epoll::READABLE != 0 {
            self.inbox.wake(hint & Epoll::HUNG_UP != 0);
        }
        if hint & Epoll::WRITABLE != 0 {
            self.outbox.unblock();
        }
    }

    fn send(&mut self, header: &Header, payload: Span<'_>, more: bool) -> Sent {
        self.outbox.send(&self.socket, &self.shared.spares, header, &[payload], more)
    }

    fn send_list(&mut self, header: &Header, payload: &[Span<'_>], more: bool) -> Sent {
        self.outbox.send(&self.socket, &self.shared.spares, header, payload, more)
    }

    fn flush(&mut self) -> bool {
        self.outbox.flush(&self.socket, &self.shared.spares)
    }

    fn peek(&mut self, frame: &mut Incoming) -> io::Result<bool> {
        let broken = self.outbox.broken();
        if broken.is_some() && !std::mem::replace(&mut self.drained, true) {
            self.inbox.wake(true);
        }
        match (self.inbox.peek(self.socket.as_fd(), &self.shared.spares, frame), broken) {
            (Ok(true), _) => Ok(true),
            // The failed write took the socket's error, which says more than the end of input.
            (_, Some(error)) => Err(io::Error::new(error.kind(), error.to_string())),
            (Ok(false), None) if self.exited => Err(io::Error::other("the peer's process exited")),
            (other, None) => other,
        }
    }

    fn read(&mut self, into: SpanMut<'_>) -> usize {
        self.inbox.read(self.socket.as_fd(), &self.shared.spares, &mut [into])
    }

    fn read_list(&mut self, into: &mut [SpanMut<'_>]) -> usize {
        self.inbox.read(self.socket.as_fd(), &self.shared.spares, into)
    }

    fn skip(&mut self) {
        self.inbox.skip();
    }
}

impl Socket for TcpLane {
    fn local_address(&self) -> SocketAddr {
        self.local
    }

    fn peer_address(&self) -> SocketAddr {
        self.peer
    }

    fn follow(&mut self, identity: &[u8]) {
        if let (Some(process), Some(token)) = (identity::open(identity), self.token)
            && self.shared.readiness.watch(process.as_fd(), token, Epoll::READABLE).is_ok()
        {
            self.process = Some(process);
        }
    }
}

impl Drop for TcpLane {
    fn drop(&mut self) {
        self.shared.readiness.forget(self.socket.as_fd());
        if let Some(process) = &self.process {
            self.shared.readiness.forget(process.as_fd());
        }
        // Tells the peer even if a forked child or the ring still holds the socket.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

pub(crate) const TRAITS: Traits = Traits {
    eager: Traits::MAX_EAGER,
    chunk: 1 << 20,
    polled: false,
    // A closed socket answers the next byte with a reset, which discards what it had not yet sent.
    durable: false,
    direct: None,
};
