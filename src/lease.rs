//! Lending some ranges of windows that stay exposed.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::engine::Handle;
use crate::memory::Leased;
use crate::protocol::{Id, Protocol};
use crate::{
    Access, Error, GenericWorker, Key, Mode, Request, Result, Shared, Window, WindowRange, op,
};

/// A key of its own for some ranges of windows, which can be taken back by itself.
///
/// To a peer the ranges are one run of bytes, in the order in which they were given. The windows stay
/// exposed and registered, and if their own keys are never shared, leases are the only way to them.
/// Leases that only allow reading may overlap; one that allows writing overlaps no other.
///
/// ```
/// # use ucp::{Access, ErrorKind, Worker};
/// # let worker = Worker::new()?;
/// # let listener = worker.listen("127.0.0.1:0")?;
/// # let connecting = worker.connect(listener.local_addr());
/// # let (_accepted, peer) = (listener.accept().wait()?, connecting.wait()?);
/// let pool = worker.expose(b"aaaabbbbcccc".to_vec(), Access::Read)?;
/// let lease = pool.lease([8..12, 0..4], Access::Read)?;
/// assert_eq!(peer.get(&lease.key(), 0, vec![0; 8]).wait()?, b"ccccaaaa");
///
/// lease.revoke().wait()?;
/// let stale = peer.get(&lease.key(), 0, vec![0; 8]).wait().unwrap_err();
/// assert_eq!(stale.kind(), ErrorKind::InvalidKey);
/// # Ok::<(), ucp::Error>(())
/// ```
///
/// Dropping it starts a [revoke](Self::revoke), and so does revoking one of its windows.
#[must_use = "dropping a lease revokes it"]
pub struct Lease<M: Mode = Shared> {
    leased: Arc<Leased>,
    worker: Handle<M>,
}

impl<M: Mode> Lease<M> {
    /// What a peer needs in order to get or put.
    pub fn key(&self) -> Key {
        self.leased.key
    }

    /// Has the worker start a revoke `after` this long, in place of any earlier expiry.
    /// [`ended`](Self::ended) tells when that is over.
    pub fn expire_after(&self, after: Duration) {
        self.set_expiry(|now| now.checked_add(after));
    }

    /// The same, at a given time.
    pub fn expire_at(&self, at: Instant) {
        self.set_expiry(|_| Some(at));
    }

    /// Whether the key still works. The bytes are safe to reuse only once a [revoke](Self::revoke)
    /// or a [wait for the end](Self::ended) has succeeded.
    pub fn is_live(&self) -> bool {
        !self.worker.is_inherited()
            && self.worker.context.keys().find(self.key().name, |_| ()).is_ok()
    }

    /// Takes the lease back. Once this has succeeded no byte lands through it, no get through it that
    /// succeeds holds a byte written later, and its ranges can be leased again. No other transfer is
    /// disturbed.
    ///
    /// It waits only for a local peer that is in the middle of writing a piece. It can be called again,
    /// and on a lease that has expired.
    ///
    /// # Cancel safety
    /// The lease stays revoked, but a piece may still land until a later call has succeeded.
    pub fn revoke(&self) -> Request<op::Done, M> {
        self.start(Protocol::end_lease)
    }

    /// Ends once the lease has expired, been revoked or been dropped, and then promises what a
    /// [revoke](Self::revoke) does. It does not itself end the lease.
    ///
    /// It also ends with the revoke of one of the lease's windows, unless that was exposed by another
    /// worker and is revoked after this call.
    ///
    /// # Cancel safety
    /// It has no effect.
    pub fn ended(&self) -> Request<op::Done, M> {
        self.start(Protocol::await_lease_end)
    }

    fn start(&self, start: fn(&mut Protocol, &Arc<Leased>) -> Id) -> Request<op::Done, M> {
        Request::start(&self.worker, |engine| {
            engine.now();
            let id = start(&mut engine.protocol, &self.leased);
            engine.watch_deadlines();
            id
        })
    }

    fn new(
        worker: &Handle<M>,
        ranges: impl Iterator<Item = WindowRange>,
        access: Access,
    ) -> Result<Self> {
        let leased = worker
            .context
            .new_name()
            .and_then(|name| worker.context.keys().lease(name, ranges, access));
        Ok(Self { leased: leased.map_err(during)?, worker: worker.clone() })
    }

    fn set_expiry(&self, at: impl FnOnce(Instant) -> Option<Instant>) {
        self.worker.enter(|engine| {
            let at = at(engine.now());
            engine.protocol.set_expiry(&self.leased, at);
            engine.watch_deadlines();
        });
    }
}

impl<M: Mode> GenericWorker<M> {
    /// Leases ranges of any of the context's windows, each of which must allow `access`. It fails as
    /// [`Leased`](crate::ErrorKind::Leased) if they overlap where they may not.
    pub fn lease(
        &self,
        ranges: impl IntoIterator<Item = WindowRange>,
        access: Access,
    ) -> Result<Lease<M>> {
        Lease::new(&self.handle, ranges.into_iter(), access)
    }
}

impl<M: Mode> Window<M> {
    /// As [`Worker::lease`](GenericWorker::lease), for ranges of this window.
    pub fn lease(
        &self,
        ranges: impl IntoIterator<Item = Range<usize>>,
        access: Access,
    ) -> Result<Lease<M>> {
        // A range that runs backwards is too long for any window.
        let range = |it: Range<usize>| self.range(it.start, it.end.wrapping_sub(it.start));
        let ranges = ranges.into_iter().map(range).collect::<Result<Vec<_>>>();
        Lease::new(self.worker(), ranges.map_err(during)?.into_iter(), access)
    }
}

impl<M: Mode> Drop for Lease<M> {
    fn drop(&mut self) {
        if self.worker.is_inherited() {
            // Its grants are the parent's.
            return std::mem::forget(self.leased.clone());
        }
        self.revoke().detach();
    }
}

impl<M: Mode> fmt::Debug for Lease<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(&self.key()).finish()
    }
}

fn during(error: Error) -> Error {
    error.during("lease")
}
