//! The owner's ways to a window's bytes.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ucp_transport::{Span, SpanMut, Update};

use super::{Held, Keys, Refusal, Region};
use crate::engine::Mailbox;
use crate::{Access, Buffer, Error, ErrorKind, Key, Result};

/// A window's own access to its bytes. While it exists, the window has not been revoked.
///
/// The outer `Arc` is shared with ranges alone, so it tells whether any exists.
pub(crate) struct View(Arc<Share>);

struct Share(Arc<Region>);

impl View {
    pub fn expose(keys: &Keys, name: u128, buffer: Buffer, access: Access) -> Self {
        let region = Region::new(name, buffer, access);
        keys.insert(&region);
        Self(Arc::new(Share(region)))
    }

    /// `keys` must be the table in which the window was exposed.
    pub fn revoke(self, keys: &Keys) -> Arc<Region> {
        keys.revoke(&self.0.0);
        self.0.0.clone()
    }

    /// The first step of a revoke. It can take long, so it is done before the worker is locked.
    pub fn deregister(&self) {
        self.0.0.exposure.close();
    }

    pub fn key(&self) -> Key {
        self.0.0.key
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.0.0.bounds.ptr.as_ptr()
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let from = self.locate(offset, into.len())?;
        // SAFETY: the range lies in the window, and no `&mut` to a window's bytes ever exists.
        let from = unsafe { Span::from_raw(from, into.len()) };
        SpanMut::new(into).fill(from);
        Ok(())
    }

    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let to = self.locate(offset, from.len())?;
        // SAFETY: the range lies in the window, and a slice of it would borrow `self` exclusively.
        unsafe { SpanMut::from_raw(to, from.len()) }.fill(Span::new(from));
        Ok(())
    }

    pub fn atomic(&self, offset: usize) -> Result<&AtomicU64> {
        let ptr = self.locate(offset, size_of::<u64>())?.cast::<u64>();
        if !ptr.cast::<AtomicU64>().is_aligned() {
            return Err(Refusal::Alignment.into());
        }
        // SAFETY: the word is aligned and lies in the window. Others reach it only through spans.
        Ok(unsafe { AtomicU64::from_ptr(ptr) })
    }

    pub fn update(&self, offset: usize, update: &Update) -> Result<u64> {
        let word = self.locate(offset, update.size())?;
        // SAFETY: as in `write`.
        let old = unsafe { SpanMut::from_raw(word, update.size()) }.update(update);
        Ok(old.ok_or(Refusal::Alignment)?)
    }

    pub fn as_slice(&mut self) -> Option<&[u8]> {
        let region = &Arc::get_mut(&mut self.0)?.0;
        // SAFETY: nothing can write the bytes: peers have no right to, no range exists, and the
        // slice borrows the one view exclusively.
        let slice =
            || unsafe { std::slice::from_raw_parts(region.bounds.ptr.as_ptr(), region.key.len) };
        (region.key.access == Access::Read).then(slice)
    }

    pub fn range(&self, offset: usize, len: usize) -> Result<WindowRange> {
        self.locate(offset, len)?;
        Ok(WindowRange { share: self.0.clone(), offset, len, pinned: false })
    }

    #[inline]
    fn locate(&self, offset: usize, len: usize) -> Result<*mut u8, Refusal> {
        let key = &self.0.0.key;
        key.check(key.access, offset, len).map(|()| self.as_ptr().wrapping_add(offset))
    }
}

/// A range of a [`Window`](crate::Window), as the local side of a transfer.
///
/// Ranges may overlap, and work on any worker. Revoking the window ends the requests that use them with
/// [`ErrorKind::Revoked`]. Dropping such a request does not make the range quiet: only its end does.
pub struct WindowRange {
    share: Arc<Share>,
    offset: usize,
    len: usize,
    /// Counted by the region, which therefore keeps its bytes.
    pinned: bool,
}

impl WindowRange {
    /// Where the range starts in its window.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A copy that keeps a revoke from ending until it is unpinned or dropped.
    pub(super) fn pinned(&self, worker: &Arc<Mailbox>) -> Result<Self> {
        let pinned = self.share.0.pin(worker);
        pinned
            .then(|| Self { share: self.share.clone(), pinned, ..*self })
            .ok_or_else(Self::revoked)
    }

    pub(super) fn unpin(&mut self) {
        if std::mem::take(&mut self.pinned) {
            self.share.0.unpin();
        }
    }

    /// Whether a revoke is waiting for this range.
    pub(crate) fn delays_revoke(&self) -> bool {
        self.pinned && self.share.0.is_revoked()
    }

    pub(crate) fn revoked() -> Error {
        Error::new(ErrorKind::Revoked, "the range is of a window that has been revoked")
    }

    pub(super) fn region(&self) -> &Arc<Region> {
        &self.share.0
    }

    pub(super) fn shares_window(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.share, &other.share)
    }

    /// Valid only while some range of the window is pinned.
    pub(super) fn bytes(&self) -> Held {
        let bounds = &self.share.0.bounds;
        Held::exclusive((bounds.ptr.as_ptr().wrapping_add(self.offset), self.len))
            .registered(bounds.registrations)
    }
}

impl Clone for WindowRange {
    fn clone(&self) -> Self {
        Self { share: self.share.clone(), pinned: false, ..*self }
    }
}

impl Drop for WindowRange {
    fn drop(&mut self) {
        self.unpin();
    }
}

impl fmt::Debug for WindowRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WindowRange").field("offset", &self.offset).field("len", &self.len).finish()
    }
}
