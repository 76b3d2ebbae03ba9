//! How other threads reach a worker without its lock, which a `LocalWorker` does not have.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use crate::protocol::{Id, Protocol};
use crate::{Address, Error, ErrorKind, Result};

pub(crate) struct Mailbox {
    bell: OwnedFd,
    mail: Mutex<Mail>,
}

#[derive(Default)]
struct Mail {
    /// A window was revoked whose ranges some worker is using.
    revoked: bool,
    resolved: Vec<(Id, Result<Vec<SocketAddr>>)>,
}

impl Mailbox {
    pub(super) fn new() -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { bell, mail: Mutex::default() })
    }

    pub fn post_revoke(&self) {
        self.mail.lock().revoked = true;
        self.ring();
    }

    /// Looks up a connecting endpoint's addresses on a thread of their own, since that blocks.
    pub fn resolve(self: &Arc<Self>, peer: Id, address: Address) -> Result<()> {
        let mailbox = Arc::downgrade(self);
        let resolve = move || {
            let addresses = address.resolve();
            if let Some(mailbox) = Weak::upgrade(&mailbox) {
                mailbox.mail.lock().resolved.push((peer, addresses));
                mailbox.ring();
            }
        };
        let spawned = std::thread::Builder::new().name("ucp-resolve".into()).spawn(resolve);
        spawned.map(drop).map_err(|error| Error::system(ErrorKind::OutOfResources, &error))
    }

    pub(super) fn has_mail(&self) -> bool {
        let mail = self.mail.lock();
        mail.revoked || !mail.resolved.is_empty()
    }

    /// Returns whether there was any mail.
    pub(super) fn deliver(&self, protocol: &mut Protocol) -> bool {
        let Mail { revoked, resolved } = std::mem::take(&mut *self.mail.lock());
        let any = revoked || !resolved.is_empty();
        if revoked {
            protocol.end_revoked_requests();
        }
        for (peer, addresses) in resolved {
            protocol.resolved(peer, addresses);
        }
        any
    }

    /// Makes the worker's descriptor readable.
    pub(super) fn ring(&self) {
        // It fails only when the counter is full, and so readable already.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    pub(super) fn silence(&self) {
        // It fails only when the bell has not rung.
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
