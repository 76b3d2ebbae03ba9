//! The worker's own port: a listener whose key is the secret in the worker's address, and which
//! accepts by itself.

use std::collections::BTreeSet;

use crate::protocol::{Id, Protocol};
use crate::{Error, ErrorKind, WorkerAddress, WorkerId};

pub(super) struct Port {
    listener: Id,
    address: WorkerAddress,
    /// The endpoints that it has accepted, which stay open with no handle.
    kept: BTreeSet<Id>,
}

impl Protocol {
    /// Opens the port, unless it is open.
    pub fn open_port(&mut self) -> Result<WorkerAddress, Error> {
        if let Some(port) = &self.listeners.port {
            return Ok(port.address.clone());
        }
        let secret = self.unguessable()?.to_le_bytes();
        let candidates = self.routes.bind.clone();
        let (listener, bound) = self.listen(&candidates, Some(&secret)).map_err(|error| {
            candidates.last().into_iter().fold(error, |error, last| error.because(last))
        })?;
        let sockets = match self.routes.network.ways_to(bound) {
            Ok(sockets) if sockets.is_empty() => Err(Error::new(ErrorKind::Io, "none is up")),
            listed => listed.map_err(|error| Error::system(ErrorKind::Io, &error)),
        };
        let sockets = sockets.map_err(|error| {
            self.stop_listening(listener);
            error.because("no interface could be listed, so bind the worker to one")
        })?;
        let address = WorkerAddress::new(WorkerId(self.id), secret, &sockets);
        self.listeners.port =
            Some(Port { listener, address: address.clone(), kept: BTreeSet::new() });
        Ok(address)
    }

    /// Closes the port, and lets its endpoints close as any do that have no handle.
    pub fn close_port(&mut self) {
        if let Some(port) = self.listeners.port.take() {
            self.stop_listening(port.listener);
            self.released.extend(port.kept);
        }
    }

    /// Takes a connection that has finished its handshake. Only the port accepts it at once.
    pub(super) fn arrive(&mut self, listener: Id, peer: Id) {
        match &mut self.listeners.port {
            Some(port) if port.listener == listener => {
                port.kept.insert(peer);
                self.accept(peer);
            }
            _ => self.give_back_connection(listener, peer),
        }
    }

    /// Whether the port keeps an endpoint open.
    pub(in crate::protocol) fn is_kept(&self, peer: Id) -> bool {
        self.listeners.port.as_ref().is_some_and(|port| port.kept.contains(&peer))
    }

    pub(in crate::protocol) fn stop_keeping(&mut self, peer: Id) {
        if let Some(port) = &mut self.listeners.port {
            port.kept.remove(&peer);
        }
    }
}
