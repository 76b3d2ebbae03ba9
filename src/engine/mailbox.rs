//! How other threads reach a worker without its lock, which a `LocalWorker` does not have.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

use crate::protocol::{Id, Protocol};
use crate::{Address, Error, Result};

/// Who sleeps on a worker. Each has a bell and a descriptor of its own, so that none can silence what
/// was rung for another.
#[derive(Clone, Copy)]
pub(super) enum Sleeper {
    /// The progress thread, or a thread that is blocked in the library.
    Library,
    /// The caller of `arm`.
    Owner,
    /// Those who arm completion queues. They share a bell, as any one of them can do the work for all.
    Queues,
}

impl Sleeper {
    pub const ALL: [Self; 3] = [Self::Library, Self::Owner, Self::Queues];
}

pub struct Mailbox {
    bells: [OwnedFd; 3],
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
        let bell = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self { bells: [bell()?, bell()?, bell()?], mail: Mutex::default() })
    }

    pub(crate) fn post_revoke(&self) {
        self.post(|mail| mail.revoked = true);
    }

    /// Looks up a connecting endpoint's addresses on a thread of their own, since that blocks.
    pub(crate) fn resolve(self: &Arc<Self>, peer: Id, address: Address) -> Result<()> {
        let mailbox = Arc::downgrade(self);
        let resolve = move || {
            let addresses = address.resolve();
            if let Some(mailbox) = Weak::upgrade(&mailbox) {
                mailbox.post(|mail| mail.resolved.push((peer, addresses)));
            }
        };
        let spawned = std::thread::Builder::new().name("ucp-resolve".into()).spawn(resolve);
        spawned.map(drop).map_err(|error| Error::no_thread(&error))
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

    /// Makes the sleeper's descriptor readable.
    pub(super) fn ring(&self, sleeper: Sleeper) {
        // It fails only when the counter is full, and so readable already.
        let _ = rustix::io::write(self.bell(sleeper), &1u64.to_ne_bytes());
    }

    pub(super) fn silence(&self, sleeper: Sleeper) {
        // It fails only when the bell has not rung.
        let _ = rustix::io::read(self.bell(sleeper), &mut [0; 8]);
    }

    pub(super) fn bell(&self, sleeper: Sleeper) -> BorrowedFd<'_> {
        self.bells[sleeper as usize].as_fd()
    }

    fn post(&self, write: impl FnOnce(&mut Mail)) {
        write(&mut self.mail.lock());
        Sleeper::ALL.into_iter().for_each(|sleeper| self.ring(sleeper));
    }
}
