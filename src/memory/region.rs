//! The shared state of a window.
//!
//! The bytes can be reached in five ways, and a revoke closes each before it hands them back: by
//! the window's own view, which the revoke consumes; by a pinned range; by a worker that serves a
//! frame, under the key table's lock; by a peer with a grant, the window's or a lease's; and through
//! a device.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use ucp_transport::{Registrations, Rights, Span};

use super::coverage::Coverage;
use super::{Grants, Leased};
use crate::engine::Mailbox;
use crate::{Access, Buffer, Key};

pub(crate) struct Region {
    pub key: Key,
    pub(super) bounds: Bounds,
    /// The window's own registrations, with its rights, so that devices enforce those and the revoke.
    pub(super) exposure: Registrations,
    pub(super) grants: Arc<Grants>,
    /// How many requests are using a range, plus [`REVOKED`].
    pins: AtomicUsize,
    /// The workers that have had such requests, and the address of the one that was added last.
    users: Mutex<Vec<Weak<Mailbox>>>,
    last_user: AtomicUsize,
    holdings: Mutex<Holdings>,
}

/// A window's bytes, which are valid for as long as one of the five ways to them is open.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub ptr: NonNull<u8>,
    pub len: usize,
    /// Those of the buffer's memory handle, which are valid for as long.
    pub registrations: Option<NonNull<Registrations>>,
}

// SAFETY: `ptr` is the address of a `Buffer`, which is `Send`. Threads share its bytes only through
// spans and atomics, for which a race is not undefined.
unsafe impl Send for Bounds {}
// SAFETY: as above.
unsafe impl Sync for Bounds {}

#[derive(Default)]
struct Holdings {
    /// None once it has been handed back.
    buffer: Option<Buffer>,
    /// By name, until they are quiet.
    leases: HashMap<u128, Arc<Leased>>,
    coverage: Coverage,
}

impl Region {
    pub(super) fn new(name: u128, buffer: Buffer, access: Access) -> Arc<Self> {
        let (ptr, len) = buffer.raw_parts();
        let registrations = buffer.memory().map(|memory| memory.registrations());
        let inherited = registrations.is_none_or(|it| it.area().inherited);
        let (remote_read, remote_write) =
            (access.allows(Access::Read), access.allows(Access::Write));
        let rights = Rights { local_write: false, remote_read, remote_write };
        // SAFETY: the region neither hands back nor frees the buffer until they have been closed. A
        // window that peers can write gives no slices.
        let exposure = unsafe {
            Registrations::with_rights(Span::from_raw(ptr.as_ptr(), len), rights, inherited)
        };
        Arc::new(Self {
            key: Key { name, len, access },
            bounds: Bounds { ptr, len, registrations: registrations.map(NonNull::from) },
            exposure,
            grants: Arc::default(),
            pins: AtomicUsize::new(0),
            users: Mutex::default(),
            last_user: AtomicUsize::new(0),
            holdings: Mutex::new(Holdings { buffer: Some(buffer), ..Holdings::default() }),
        })
    }

    /// Counts a user of the bytes, unless the window has been revoked.
    pub(super) fn pin(&self, worker: &Arc<Mailbox>) -> bool {
        let address = Arc::as_ptr(worker).addr();
        if self.last_user.load(Acquire) != address {
            let mut users = self.users.lock();
            users.retain(|user| user.strong_count() > 0 && user.as_ptr().addr() != address);
            users.push(Arc::downgrade(worker));
            self.last_user.store(address, Release);
        }
        let add = |pins| (pins & REVOKED == 0).then_some(pins + 1);
        self.pins.try_update(AcqRel, Relaxed, add).is_ok()
    }

    pub(super) fn unpin(&self) {
        self.pins.fetch_sub(1, Release);
    }

    pub(super) fn mark_revoked(&self) {
        self.pins.fetch_or(REVOKED, AcqRel);
    }

    pub fn is_revoked(&self) -> bool {
        self.pins.load(Relaxed) & REVOKED != 0
    }

    /// Whether a request is using a range.
    pub fn is_pinned(&self) -> bool {
        self.pins.load(Relaxed) & !REVOKED != 0
    }

    /// Has the workers end their requests on the ranges of this window, which has been revoked.
    pub fn tell_users(&self) {
        for worker in self.users.lock().iter().filter_map(Weak::upgrade) {
            worker.post_revoke();
        }
    }

    /// The buffer of a revoked window, once nothing can touch it.
    pub fn take_if_quiet(&self) -> Option<Buffer> {
        let mut holdings = self.holdings.lock();
        // Pairs with `unpin`.
        let quiet = self.end_access(&holdings) && self.pins.load(Acquire) == REVOKED;
        holdings.buffer.take_if(|_| quiet)
    }

    /// Ends every grant and registration, and returns whether no peer is still writing.
    fn end_access(&self, holdings: &Holdings) -> bool {
        let grants = holdings.leases.values().map(|lease| &lease.grants).chain([&self.grants]);
        let writing = grants.filter(|grants| !grants.end_all()).count();
        self.exposure.close() && writing == 0
    }
}

/// Leases.
impl Region {
    pub(super) fn cover(&self, range: Range<usize>, exclusive: bool) -> bool {
        self.holdings.lock().coverage.add(range, exclusive)
    }

    pub(super) fn uncover(&self, range: Range<usize>, exclusive: bool) {
        self.holdings.lock().coverage.remove(range, exclusive);
    }

    pub(super) fn add_lease(&self, lease: &Arc<Leased>) {
        self.holdings.lock().leases.insert(lease.key.name, lease.clone());
    }

    pub(super) fn remove_lease(&self, name: u128) {
        self.holdings.lock().leases.remove(&name);
    }

    pub fn leases(&self) -> Vec<Arc<Leased>> {
        self.holdings.lock().leases.values().cloned().collect()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let mut holdings = self.holdings.lock();
        // With no worker left to wait for a frozen writer, the bytes can never be reused.
        if !self.end_access(&holdings) {
            std::mem::forget(holdings.buffer.take());
        }
    }
}

const REVOKED: usize = 1 << (usize::BITS - 1);
