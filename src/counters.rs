//! What workers and endpoints count.

use crate::protocol::Protocol;
use crate::{Counter, Endpoint, GenericWorker, Mode};

/// What an endpoint, or all of a worker's, has done so far.
///
/// An operation counts when it succeeds, and a batch as one. What is received counts when it has
/// arrived, whether or not a receive has taken it. Messages are both tagged and active ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub struct Counters {
    pub messages_sent: u64,
    pub message_bytes_sent: u64,
    pub messages_received: u64,
    pub message_bytes_received: u64,
    pub stream_bytes_sent: u64,
    pub stream_bytes_received: u64,
    pub puts: u64,
    pub put_bytes: u64,
    pub gets: u64,
    pub get_bytes: u64,
    pub atomics: u64,
    /// Requests that failed, those that were aborted or dropped among them.
    pub failures: u64,
}

/// What a worker is holding just now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Endpoints that have been accepted and have not ended.
    pub open_endpoints: usize,
    /// Requests that have not ended, or whose results have not been taken.
    pub requests: usize,
    /// Messages that no receive or claim has matched.
    pub unexpected_messages: usize,
    /// The bytes of the [budget](crate::Builder::memory_budget) that are in use or promised to peers.
    pub budget_used: usize,
}

impl<M: Mode> Endpoint<M> {
    /// What has been done on this endpoint.
    pub fn counters(&self) -> Counters {
        self.with_protocol(|protocol, peer| protocol.peer_counters(peer)).unwrap_or_default()
    }
}

impl<M: Mode> GenericWorker<M> {
    /// What has been done on all the endpoints that the worker has ever had.
    pub fn counters(&self) -> Counters {
        self.read(|protocol| protocol.counters())
    }

    /// What the worker is holding.
    pub fn usage(&self) -> Usage {
        self.read(|protocol| protocol.usage())
    }

    /// What the transports have counted for this worker. Only verbs counts anything.
    pub fn transport_counters(&self) -> Vec<Counter> {
        self.read(|protocol| protocol.routes.drivers().flat_map(|it| it.counters()).collect())
    }

    fn read<T: Default>(&self, read: impl FnOnce(&mut Protocol) -> T) -> T {
        self.handle.enter(|engine| read(&mut engine.protocol)).unwrap_or_default()
    }
}
