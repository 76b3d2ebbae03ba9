//! The one error type.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use crate::Envelope;

/// The result of an operation that has no buffer to give back.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What failed, with which peer, and why.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    cause: Cow<'static, str>,
    operation: Option<&'static str>,
    peer: Option<SocketAddr>,
    transport: Option<&'static str>,
    outcome: Outcome,
    system: Option<io::ErrorKind>,
}

/// The sort of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// This side aborted the request, or closed its endpoint by force.
    Aborted,
    /// A deadline passed.
    TimedOut,
    /// The peer aborted the message that this receive had matched, or cut its stream short.
    AbortedByPeer,
    /// The message is longer than the buffer. [`Outcome::Consumed`] gives its length.
    Truncated,
    /// The message is longer than a library-sized receive or a `try_` send allows, or has too long a
    /// header or too many parts.
    TooLarge,
    /// The stream ended before the buffer was full.
    UnexpectedEof,
    /// The endpoint, the listener or this direction of the stream has been closed.
    Closed,
    /// The peer died, vanished, or closed its endpoint by force.
    PeerLost,
    /// An RDMA path broke while this put was in flight on it. The endpoint goes on if it can.
    PathLost,
    /// No connection could be made.
    Unreachable,
    /// The peer's listener turned the connection down, or the peer rejected an active message.
    Rejected,
    /// The peer or the key is of another version, or no transport works for both sides.
    Incompatible,
    /// The peer sent something that the protocol does not allow.
    Protocol,
    /// The key is malformed, or names no window: it was revoked, has expired, or is not this
    /// peer's.
    InvalidKey,
    /// The request's own buffer is a range of a window that has been revoked.
    Revoked,
    /// A lease that allows writing would overlap another.
    Leased,
    /// The range does not lie within the window, or a batch's piece within its buffer.
    OutOfBounds,
    /// The window does not allow this access.
    AccessDenied,
    /// Memory, locked memory or descriptors ran out.
    OutOfResources,
    /// A setting or an argument is not valid.
    InvalidInput,
    /// The handle was inherited through `fork`.
    Forked,
    /// The operating system refused something else.
    Io,
}

/// How far a failed operation got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// It had no effect on the peer, and will have none. A receive consumed nothing.
    Withdrawn,
    /// A message may or may not arrive, whole. Any of a put's bytes may land, and an atomic may be applied.
    Unknown,
    /// This many bytes of a stream were sent, or are at the front of the buffer.
    Partial(usize),
    /// This message was consumed without being delivered.
    Consumed(Envelope),
}

impl Error {
    /// The sort of error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// How far the operation got.
    pub fn outcome(&self) -> Outcome {
        self.0.outcome
    }

    /// What was being done, such as `"tagged send"`.
    pub fn operation(&self) -> Option<&'static str> {
        self.0.operation
    }

    /// The address of the peer concerned.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.peer
    }

    /// The transport concerned.
    pub fn transport(&self) -> Option<&'static str> {
        self.0.transport
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, cause: impl Into<Cow<'static, str>>) -> Self {
        Self(Arc::new(Details {
            kind,
            cause: cause.into(),
            operation: None,
            peer: None,
            transport: None,
            outcome: Outcome::Withdrawn,
            system: None,
        }))
    }

    /// Wraps a system error, as `kind` unless it is plainly of another.
    #[cold]
    pub(crate) fn system(kind: ErrorKind, error: &io::Error) -> Self {
        use rustix::io::Errno;
        let (kind, advice) = match (Errno::from_io_error(error), error.kind()) {
            (Some(Errno::MFILE | Errno::NFILE), _) => {
                (ErrorKind::OutOfResources, "; raise the limit on open files (ulimit -n)")
            }
            (Some(Errno::NOBUFS | Errno::NOSPC), _) | (_, io::ErrorKind::OutOfMemory) => {
                (ErrorKind::OutOfResources, "")
            }
            (_, io::ErrorKind::InvalidData) => return Self::protocol(error),
            _ => (kind, ""),
        };
        Self::new(kind, format!("{error}{advice}")).edit(|it| it.system = Some(error.kind()))
    }

    #[cold]
    pub(crate) fn protocol(what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Protocol, format!("the peer broke the protocol by sending {what}"))
    }

    #[cold]
    pub(crate) fn no_thread(error: &io::Error) -> Self {
        Self::system(ErrorKind::OutOfResources, error).because("a thread could not be started")
    }

    #[cold]
    pub(crate) fn forked() -> Self {
        Self::new(ErrorKind::Forked, "this handle belongs to the parent of a forked process")
    }

    pub(crate) fn cause(&self) -> &str {
        &self.0.cause
    }

    pub(crate) fn during(self, operation: &'static str) -> Self {
        self.edit(|it| it.operation = Some(operation))
    }

    pub(crate) fn with(self, peer: Option<SocketAddr>, transport: Option<&'static str>) -> Self {
        self.edit(|it| (it.peer, it.transport) = (peer, transport))
    }

    pub(crate) fn having(self, outcome: Outcome) -> Self {
        self.edit(|it| it.outcome = outcome)
    }

    /// A peer that was never reached cannot have been lost.
    pub(crate) fn unless_lost(self, instead: ErrorKind) -> Self {
        if self.kind() == ErrorKind::PeerLost { self.edit(|it| it.kind = instead) } else { self }
    }

    /// Puts `context` before the cause.
    pub(crate) fn because(self, context: impl fmt::Display) -> Self {
        self.edit(|it| it.cause = format!("{context}: {}", it.cause).into())
    }

    fn edit(mut self, edit: impl FnOnce(&mut Details)) -> Self {
        edit(Arc::make_mut(&mut self.0));
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { cause, operation, peer, transport, .. } = &*self.0;
        match (operation, peer) {
            (None, None) => return f.write_str(cause),
            (None, Some(peer)) => write!(f, "connection with {peer}")?,
            (Some(operation), None) => f.write_str(operation)?,
            (Some(operation), Some(peer)) => write!(f, "{operation} with {peer}")?,
        }
        if let Some(transport) = transport {
            write!(f, " over {transport}")?;
        }
        write!(f, " {}: {cause}", if operation.is_some() { "failed" } else { "ended" })
    }
}

/// Reads well when `main` returns it.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} [{:?}, {:?}]", self.kind(), self.outcome())
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::Aborted => Io::ConnectionAborted,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::AbortedByPeer | ErrorKind::PeerLost | ErrorKind::PathLost => {
                Io::ConnectionReset
            }
            ErrorKind::Truncated | ErrorKind::TooLarge | ErrorKind::Protocol => Io::InvalidData,
            ErrorKind::UnexpectedEof => Io::UnexpectedEof,
            ErrorKind::Closed => Io::BrokenPipe,
            ErrorKind::Rejected => Io::ConnectionRefused,
            ErrorKind::Incompatible => Io::Unsupported,
            ErrorKind::InvalidKey | ErrorKind::Revoked => Io::NotFound,
            ErrorKind::OutOfBounds | ErrorKind::InvalidInput => Io::InvalidInput,
            ErrorKind::Leased => Io::ResourceBusy,
            ErrorKind::AccessDenied => Io::PermissionDenied,
            ErrorKind::OutOfResources => Io::OutOfMemory,
            ErrorKind::Unreachable | ErrorKind::Forked | ErrorKind::Io => {
                error.0.system.unwrap_or(Io::Other)
            }
        };
        Self::new(kind, error)
    }
}
