//! Events for `tracing`. A subscriber is user code, so each is emitted after the worker's lock has
//! been released.

use std::net::SocketAddr;

use tracing::level_filters::LevelFilter;
use tracing::{debug, field, warn};

use super::{Deferred, Info, Protocol};
use crate::{Error, ErrorKind};

pub(crate) enum Event {
    Listening(SocketAddr),
    Opened(Info),
    /// No warning, since any stranger can cause it.
    Unopened(Error),
    Ended(Error),
    Failed(Error),
    RailBroke {
        peer: Option<SocketAddr>,
        rail: String,
        cause: std::io::Error,
    },
    LeaseExpired {
        len: usize,
    },
}

impl Event {
    pub fn emit(self) {
        match self {
            Self::Listening(address) => debug!(target: TARGET, %address, "listening"),
            Self::Opened(Info { remote, transport, rails, passed_over, .. }) => {
                let peer = remote.map(field::display);
                debug!(target: TARGET, peer, transport, ?rails, ?passed_over, "endpoint opened");
            }
            Self::Unopened(reason) => debug!(target: TARGET, %reason, "handshake ended"),
            Self::Ended(reason)
                if matches!(reason.kind(), ErrorKind::Closed | ErrorKind::Aborted) =>
            {
                debug!(target: TARGET, %reason, "endpoint closed");
            }
            Self::Ended(reason) => warn!(target: TARGET, %reason, "endpoint failed"),
            Self::Failed(error) => debug!(target: TARGET, %error, "request failed"),
            Self::RailBroke { peer, rail, cause } => {
                warn!(target: TARGET, peer = peer.map(field::display), rail, %cause, "rail broke");
            }
            Self::LeaseExpired { len } => debug!(target: TARGET, len, "lease expired"),
        }
    }
}

impl Protocol {
    pub(super) fn trace(&mut self, event: impl FnOnce() -> Event) {
        if LevelFilter::current() >= LevelFilter::WARN {
            self.deferred.push(Deferred::Trace(Box::new(event())));
        }
    }
}

const TARGET: &str = "ucp";
