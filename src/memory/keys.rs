//! The table in which a context's workers look up keys.
#![allow(unsafe_code)]

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::RwLock;
use ucp_transport::{Lane, Pool, Registrations, Span, SpanMut, Ticket};

use super::region::Bounds;
use super::{Grants, Layout, Leased, Refusal, Region};
use crate::{Access, Error, ErrorKind, Key, Result, WindowRange};

/// A context's windows and leases, by the names of their keys.
#[derive(Default)]
pub(crate) struct Keys(RwLock<HashMap<u128, Entry>>);

/// What a key stands for. A reference to one exists only under the table's lock, which a revoke
/// waits for, so its bytes are valid meanwhile.
pub(crate) struct Entry(Kind);

enum Kind {
    Window(Arc<Region>),
    Lease(Arc<Leased>),
}

impl Keys {
    pub(super) fn insert(&self, region: &Arc<Region>) {
        self.0.write().insert(region.key.name, Entry(Kind::Window(region.clone())));
    }

    /// Lets no new access to a window or its leases begin. It waits for workers that are in the
    /// middle of one frame.
    pub(super) fn revoke(&self, region: &Region) {
        let mut table = self.0.write();
        for name in region.leases().iter().map(|lease| lease.key.name).chain([region.key.name]) {
            table.remove(&name);
        }
        region.mark_revoked();
    }

    pub fn lease(
        &self,
        name: u128,
        ranges: impl Iterator<Item = WindowRange>,
        access: Access,
    ) -> Result<Arc<Leased>> {
        let (lease, regions) = Leased::new(name, ranges, access)?;
        lease.cover(&regions)?;
        let mut table = self.0.write();
        if let Some(region) = regions.iter().find(|region| !table.contains_key(&region.key.name)) {
            lease.uncover(usize::MAX, |window| regions.get(window));
            let foreign = || Error::new(ErrorKind::InvalidInput, "the window is another context's");
            return Err(if region.is_revoked() { WindowRange::revoked() } else { foreign() });
        }
        regions.iter().for_each(|region| region.add_lease(&lease));
        table.insert(name, Entry(Kind::Lease(lease.clone())));
        Ok(lease)
    }

    /// As `revoke`, for one lease.
    pub fn end_lease(&self, lease: &Leased) {
        self.0.write().remove(&lease.key.name);
    }

    /// Runs `work` on what the key stands for.
    #[inline]
    pub fn find<R>(&self, name: u128, work: impl FnOnce(&Entry) -> R) -> Result<R, Refusal> {
        self.0.read().get(&name).map(work).ok_or(Refusal::Key)
    }

    /// The same, if the key allows `access` to the bytes before `end`.
    #[inline]
    pub fn open<R>(
        &self,
        name: u128,
        (access, end): (Access, usize),
        work: impl FnOnce(&Entry) -> R,
    ) -> Result<R, Refusal> {
        self.find(name, |entry| entry.key().check(access, 0, end).map(|()| work(entry)))?
    }
}

impl Entry {
    #[inline]
    pub fn key(&self) -> &Key {
        match &self.0 {
            Kind::Window(region) => &region.key,
            Kind::Lease(lease) => &lease.key,
        }
    }

    /// A lease's number of windows, and where its bytes lie in them.
    pub fn layout(&self) -> Option<(usize, &Layout)> {
        let Kind::Lease(lease) = &self.0 else { return None };
        Some((lease.windows.len(), &lease.layout))
    }

    pub fn grants(&self) -> &Arc<Grants> {
        match &self.0 {
            Kind::Window(region) => &region.grants,
            Kind::Lease(lease) => &lease.grants,
        }
    }

    /// Up to `max` bytes from `offset` on, as far as they are neighbours.
    #[inline]
    pub fn span_at(&self, offset: usize, max: usize) -> Span<'_> {
        match &self.0 {
            Kind::Window(_) => self.window(0).part(offset, max),
            Kind::Lease(lease) => (lease.layout.locate(offset, max))
                .map_or(Span::EMPTY, |it| self.window(it.window).part(it.offset, it.len)),
        }
    }

    /// The same, to write. It is empty unless the key allows that.
    #[inline]
    pub fn room_at(&self, offset: usize, max: usize) -> SpanMut<'_> {
        let span = self.span_at(offset, if self.writes() { max } else { 0 });
        // SAFETY: a window that peers can write gives out no slices, and a lease allows no more than
        // its windows.
        unsafe { SpanMut::from_raw(span.as_ptr().cast_mut(), span.len()) }
    }

    /// An endpoint's ticket for one of the windows and whether it can write, if its lane can give
    /// direct access. With rails, a lease has the ticket of a guard instead, and so has a window if
    /// they `need_guards`. `first` is called if the endpoint had none before.
    pub fn ticket(
        &self,
        (endpoint, window): (u64, usize),
        (lane, need_guards): (&mut dyn Lane, bool),
        pool: &Pool,
        first: impl FnOnce(),
    ) -> Option<(Ticket, bool)> {
        let direct = lane.traits().direct.is_some();
        let guarded =
            (need_guards || self.layout().is_some()) && self.key().access.allows(Access::Read);
        let place = (endpoint, if direct { window } else { 0 });
        let issue = || {
            let bytes = self.window(window);
            let grant = if direct {
                // SAFETY: the grant is one of the window's or of one of its leases, and a region
                // neither hands back nor frees its buffer until all those are revoked and quiet. A
                // window that peers can write gives no slices.
                unsafe { lane.expose(bytes, pool.arena_of(bytes).as_ref(), self.writes()) }
            } else {
                lane.guard()
            };
            grant.inspect(|_| first())
        };
        (direct || guarded).then(|| self.grants().ticket(place, issue))?
    }

    /// Runs `reach` on the registrations through which devices reach one of the windows, and on its
    /// bytes. A lease uses those of the memory handle, which outlive it and let no peer write.
    pub fn with_registrations<R>(
        &self,
        window: usize,
        reach: impl FnOnce(&Registrations, Span<'_>) -> R,
    ) -> Option<R> {
        let registrations = match &self.0 {
            Kind::Window(region) => &region.exposure,
            Kind::Lease(lease) if !lease.key.access.allows(Access::Read) => return None,
            // SAFETY: they are valid for as long as the bytes are.
            Kind::Lease(_) => unsafe { self.bounds(window).registrations?.as_ref() },
        };
        Some(reach(registrations, self.window(window)))
    }

    #[inline]
    fn writes(&self) -> bool {
        self.key().access.allows(Access::Write)
    }

    #[inline]
    fn window(&self, number: usize) -> Span<'_> {
        let Bounds { ptr, len, .. } = self.bounds(number);
        // SAFETY: the window has not been revoked, or this entry would have left the table with it.
        unsafe { Span::from_raw(ptr.as_ptr(), *len) }
    }

    #[inline]
    fn bounds(&self, window: usize) -> &Bounds {
        match &self.0 {
            Kind::Window(region) => &region.bounds,
            Kind::Lease(lease) => &lease.windows[window].1,
        }
    }
}
