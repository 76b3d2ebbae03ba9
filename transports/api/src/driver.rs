//! What opens lanes, and says which of them need attention.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use crate::{Device, Lane};

/// One worker's instance of a transport.
pub trait Driver: Send {
    /// The lower-case name by which settings and peers know the transport.
    fn name(&self) -> &'static str;

    /// A descriptor that is readable while a thorough [`poll`](Self::poll) has something to report.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Appends what needs attention to `wakes`, without blocking.
    fn poll(&mut self, turn: Turn, wakes: &mut Vec<Wake>);

    /// Makes sure that each peer either sees that its lane is [parked](Lane::park), or has made
    /// its last frame visible.
    fn settle(&mut self) {}

    /// Prepares for the worker to sleep on the descriptor, and returns whether it may. It is also
    /// called after each turn that another thread makes during that sleep.
    fn arm(&mut self) -> bool {
        true
    }

    /// What the transport has done for this worker.
    fn counters(&self) -> Vec<Counter> {
        Vec::new()
    }
}

/// A count that a transport keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counter {
    /// The transport's name.
    pub transport: &'static str,
    /// What is counted, in lower case with underscores.
    pub name: &'static str,
    /// The count since the worker started.
    pub value: u64,
}

/// The circumstances of a [`Driver::poll`].
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    /// Whether to make system calls even when nothing suggests that there is news.
    pub thorough: bool,
    /// Whether this thread is the worker's own, which lives as long as the worker does.
    pub home: bool,
}

/// The worker's name for a lane or an acceptor. It fits in 56 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub u64);

/// A report that a lane or an acceptor needs attention. A needless one does no harm.
#[derive(Clone, Copy, Debug)]
pub struct Wake {
    /// Whom it is for.
    pub token: Token,
    /// Passed to [`Lane::notify`].
    pub hint: u8,
}

/// The transport that reaches peers by socket address. Every endpoint starts on it.
pub trait Network: Driver {
    /// Listens on `address`, and reports `token` when connections arrive.
    fn listen(&mut self, address: SocketAddr, token: Token) -> io::Result<Box<dyn Acceptor>>;

    /// Starts to connect. The socket takes a first small frame at once.
    fn dial(&mut self, address: SocketAddr) -> io::Result<Box<dyn Socket>>;

    /// The addresses at which peers may find an [acceptor](Acceptor::address), best first. If it
    /// listens on every interface, they are the interfaces'. Some may lead elsewhere, or nowhere.
    fn ways_to(&self, acceptor: SocketAddr) -> io::Result<Vec<SocketAddr>> {
        Ok(vec![acceptor])
    }

    /// Describes this process, for a peer's [`Socket::follow`].
    fn identity(&self) -> &[u8] {
        &[]
    }

    /// The time, if the network has a virtual clock that the worker must use.
    fn now(&self) -> Option<Instant> {
        None
    }
}

/// A listening address.
pub trait Acceptor: Send {
    /// The address, with the port filled in.
    fn address(&self) -> SocketAddr;

    /// The next connection, if one is waiting.
    fn accept(&mut self) -> io::Result<Option<Box<dyn Socket>>>;
}

/// A lane of a [`Network`]. It ends when the peer's process or host does.
pub trait Socket: Lane {
    /// This end's address.
    fn local_address(&self) -> SocketAddr;

    /// The other end's address.
    fn peer_address(&self) -> SocketAddr;

    /// Also ends the socket when the process with this [identity](Network::identity) exits, if it
    /// is a local one. A forked child can keep a dead process's sockets open.
    fn follow(&mut self, _identity: &[u8]) {}
}

/// A transport to which an endpoint can upgrade.
///
/// The listening side makes an offer, the connecting side answers it, and then each finishes, in
/// that order. An error at any step passes the transport over, with the error as the reason. Each
/// step's bytes must stay under 1 KiB. The library then sends a secret over the lane, which proves
/// that it leads to the same peer.
pub trait Transport: Driver {
    /// Starts a lane, and returns the bytes for the peer's `answer`.
    fn offer(&mut self) -> io::Result<(Box<dyn Opening>, Vec<u8>)>;

    /// Starts the other end of a lane, and returns the bytes for the peer's `finish`. `attempt`
    /// counts the answers that this endpoint has given before.
    fn answer(&mut self, offer: &[u8], attempt: usize) -> io::Result<(Box<dyn Opening>, Vec<u8>)>;

    /// How often an endpoint may try, since a lane that fails after the answer may work by another
    /// path. It must be the same on both sides.
    fn attempts(&self) -> usize {
        1
    }

    /// The devices with which this transport may want memory registered.
    fn devices(&mut self) -> io::Result<Vec<Arc<dyn Device>>> {
        Ok(Vec::new())
    }
}

/// A lane that is half open.
pub trait Opening: Send {
    /// Opens the lane. The side that offered is given the answer, and returns the bytes that the
    /// other is given.
    fn finish(self: Box<Self>, from_peer: &[u8]) -> io::Result<(Box<dyn Lane>, Vec<u8>)>;
}
