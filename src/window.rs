//! Memory that peers can reach.

use std::fmt;
use std::sync::atomic::AtomicU64;

use crate::engine::Handle;
use crate::memory::View;
use crate::{
    Access, Atomic, Buffer, Error, Failure, Key, Mode, Request, Result, Shared, WindowRange, Word,
    op,
};

/// A [`Buffer`] that is exposed to peers. Since they may change it at any time, it is reached by
/// copies, atomics and ranges rather than by slices.
///
/// Dropping it starts a [revoke](Self::revoke), and frees the buffer once that is over.
#[must_use = "dropping a window revokes it"]
pub struct Window<M: Mode = Shared> {
    /// None only while the window is being consumed.
    view: Option<View>,
    worker: Handle<M>,
}

impl<M: Mode> Window<M> {
    /// What a peer needs in order to get or put.
    pub fn key(&self) -> Key {
        self.view().key()
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.key().len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.key().is_empty()
    }

    /// Copies bytes out. A put that lands meanwhile may show in part.
    ///
    /// # Errors
    /// This and the other accesses fail as [`OutOfBounds`](crate::ErrorKind::OutOfBounds) past the end.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.access("reading a window", |view| view.read(offset, into))
    }

    /// Copies bytes in. A get that is under way may see them in part.
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.access("writing a window", |view| view.write(offset, from))
    }

    /// Applies `atomic` to the word at `offset`, and returns what the word was.
    pub fn atomic<T: Word>(&self, offset: usize, atomic: Atomic<T>) -> Result<T> {
        self.access("atomic", |view| view.update(offset, &atomic.update())).map(T::from_low_bits)
    }

    /// The word at `offset`, whose address must be a multiple of 8.
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64> {
        self.access("using a window's word", |view| view.atomic(offset))
    }

    /// A range to send from or receive into, while the window stays exposed.
    pub fn range(&self, offset: usize, len: usize) -> Result<WindowRange> {
        self.access("taking a window's range", |view| view.range(offset, len))
    }

    /// The bytes, if nothing can write them: the access is [`Access::Read`], and no
    /// [range](Self::range) exists.
    pub fn as_slice(&mut self) -> Option<&[u8]> {
        self.view.as_mut().filter(|_| !self.worker.is_inherited())?.as_slice()
    }

    /// The first byte's address, valid until the window is revoked or dropped.
    pub fn as_ptr(&self) -> *mut u8 {
        self.view().as_ptr()
    }

    /// Takes remote access back, that of leases too, ends the requests that use the window's ranges, and yields the
    /// buffer. From then on no remote byte lands, no get that succeeds holds a byte written later,
    /// and the key gives an error.
    ///
    /// It waits only for a local peer that is in the middle of writing a piece, and for other
    /// workers to let go of its ranges. If peers have used RDMA on the window, this call itself
    /// deregisters it.
    ///
    /// # Cancel safety
    /// The window stays revoked. After an abort or a timeout the failure holds a
    /// [`Reclaim`](crate::Reclaim) in place of the buffer. After a drop the buffer is freed once
    /// it is quiet.
    pub fn revoke(mut self) -> Request<op::Revoke, M> {
        self.start_revoke()
    }

    pub(crate) fn expose(
        worker: &Handle<M>,
        buffer: Buffer,
        access: Access,
    ) -> Result<Self, Failure<Buffer>> {
        match worker.context.new_name() {
            Ok(name) => {
                let view = View::expose(worker.context.keys(), name, buffer, access);
                Ok(Self { view: Some(view), worker: worker.clone() })
            }
            Err(error) => Err(Failure::new(error.during("expose"), Ok(buffer))),
        }
    }

    pub(crate) fn worker(&self) -> &Handle<M> {
        &self.worker
    }

    fn start_revoke(&mut self) -> Request<op::Revoke, M> {
        // A forked child leaves the view alone: its grants are the parent's.
        let view = std::mem::ManuallyDrop::new(self.view.take());
        if let (Some(view), false) = (&*view, self.worker.is_inherited()) {
            view.deregister();
        }
        Request::start(&self.worker, |engine| {
            let view = std::mem::ManuallyDrop::into_inner(view).expect("a window is revoked once");
            engine.now();
            let id = engine.protocol.revoke(view.revoke(self.worker.context.keys()));
            engine.watch_deadlines();
            id
        })
    }

    #[inline]
    fn access<'a, R>(
        &'a self,
        what: &'static str,
        access: impl FnOnce(&'a View) -> Result<R>,
    ) -> Result<R> {
        let result =
            if self.worker.is_inherited() { Err(Error::forked()) } else { access(self.view()) };
        result.map_err(|error| error.during(what))
    }

    #[inline]
    fn view(&self) -> &View {
        self.view.as_ref().expect("a window has its view until it is consumed")
    }
}

impl<M: Mode> Drop for Window<M> {
    fn drop(&mut self) {
        if self.view.is_some() {
            self.start_revoke().detach();
        }
    }
}

impl<M: Mode> fmt::Debug for Window<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Window").field(&self.key()).finish()
    }
}
