//! A reliable datagram endpoint, with its completion queue and its address vector.

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use rustix::event::epoll;
use slab::Slab;
use ucp_transport::{Reach, Span};

use super::info::MAX_NAME;
use super::objects::Objects;
use super::sys::*;
use super::{Domain, Info, Local, explain};

/// Each operation carries a `T`, which comes back with its completion.
pub(crate) struct Endpoint<T> {
    /// Taken only when it is closed.
    objects: Option<Arc<Objects>>,
    /// Copies of the objects' pointers.
    pub(super) raw: *mut fid_ep,
    queue: *mut fid_cq,
    contexts: NonNull<[fi_context2]>,
    pub(super) domain: Arc<Domain>,
    /// The queue's descriptor, while this epoll instance is watching it.
    watched: Option<(c_int, Arc<OwnedFd>)>,
    /// By the numbers of their contexts.
    flying: Slab<T>,
    batch: [fi_cq_msg_entry; BATCH],
    /// The part of the batch that has not been taken.
    unread: std::ops::Range<usize>,
    has_error: bool,
}

// SAFETY: the pointers are to its objects, which any thread may use, or are only compared.
unsafe impl<T: Send> Send for Endpoint<T> {}

/// A peer's place in the address vector.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Address(u64);

#[derive(Clone, Copy)]
pub(crate) enum Work {
    Receive,
    /// It completes when its buffer is free.
    Send(Address),
    /// It completes when it no longer depends on this endpoint.
    Transmit(Address),
    Read(Address, Reach),
}

/// Why an operation was not started.
pub(crate) enum Refusal {
    /// It may be after some progress.
    Again,
    Failed(io::Error),
}

pub(crate) enum Completion<T> {
    /// With the length that was received.
    Done(T, usize),
    /// A provider need not say which operation has failed.
    Failed(Option<T>, io::Error),
}

/// What a worker may do until the endpoint has news.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rest {
    Sleep,
    /// Nothing will wake it.
    Nap,
    None,
}

impl<T> Endpoint<T> {
    /// Opens one for up to `depth` operations, and has `epoll` watch it if that can be done.
    pub fn open(domain: &Arc<Domain>, depth: usize, epoll: &Arc<OwnedFd>) -> io::Result<Self> {
        let (objects, mut descriptor) = (Objects::open(domain, depth)?, -1);
        // SAFETY: the queue is open, and keeps its descriptor so. That is an integer.
        let is_watched = unsafe {
            objects.queue.control(FI_GETWAIT, (&raw mut descriptor).cast()) == 0
                && descriptor >= 0
                && { epoll::add(epoll, BorrowedFd::borrow_raw(descriptor), NO_DATA, ONCE).is_ok() }
        };
        Ok(Self {
            raw: objects.endpoint.raw,
            queue: objects.queue.raw,
            contexts: objects.contexts,
            objects: Some(objects),
            domain: domain.clone(),
            watched: is_watched.then(|| (descriptor, epoll.clone())),
            flying: Slab::new(),
            batch: [fi_cq_msg_entry::default(); BATCH],
            unread: 0..0,
            has_error: false,
        })
    }

    fn objects(&self) -> &Arc<Objects> {
        self.objects.as_ref().expect("it is open")
    }

    pub fn info(&self) -> &Info {
        &self.domain.info
    }

    /// By which peers reach it.
    pub fn name(&self) -> &[u8] {
        &self.objects().name
    }

    /// Whether EFA's device does the reads itself, as its first generation cannot.
    pub fn efa_reads_with_device(&self) -> bool {
        const EMULATED_READ: c_int = FI_OPT_EFA_RNR_RETRY + 1;
        let (mut emulated, mut len) = ([1_u8; 8], 1);
        // SAFETY: the endpoint is open, and the option is a boolean.
        let result = unsafe {
            let (get, value) = ((*(*self.raw).ops).getopt, emulated.as_mut_ptr().cast());
            get(self.raw.cast(), FI_OPT_ENDPOINT, EMULATED_READ, value, &mut len)
        };
        result == 0 && emulated[0] == 0
    }

    pub fn insert(&mut self, name: &[u8]) -> io::Result<Address> {
        if !self.domain.info.is_like(name, &self.objects().name) {
            return Err(ucp_transport::malformed("a fabric address of the wrong kind"));
        }
        let (mut padded, mut address) = ([0_u64; MAX_NAME / 8 + 1].map(u64::to_ne_bytes), 0);
        padded.as_flattened_mut()[..name.len()].copy_from_slice(name);
        let (vector, aligned) = (self.objects().addresses.raw, padded.map(u64::from_ne_bytes));
        // SAFETY: the vector is open, and the name is no shorter than the provider takes it to be.
        let insert = || unsafe {
            ((*(*vector).ops).insert)(
                vector,
                aligned.as_ptr().cast(),
                1,
                &mut address,
                0,
                null_mut(),
            )
        };
        let inserted = self.objects().meet(name, insert)?;
        match inserted {
            1 if address != FI_ADDR_UNSPEC => Ok(Address(address)),
            ..=-1 => Err(explain(inserted, "adding the peer's address")),
            _ => Err(io::Error::other("the provider has refused the peer's address")),
        }
    }

    /// # Safety
    /// The address must be this endpoint's, with no operation in flight, and is not used again.
    pub unsafe fn remove(&mut self, Address(mut address): Address) {
        let vector = self.objects().addresses.raw;
        // SAFETY: as promised. If it fails, the address only keeps its place.
        unsafe { ((*(*vector).ops).remove)(vector, &mut address, 1, 0) };
    }

    /// The operations that have not completed.
    #[inline]
    pub fn flying(&self) -> usize {
        self.flying.len()
    }

    /// Sends bytes that the provider copies at once. There is no completion.
    ///
    /// # Safety
    /// The address must be this endpoint's.
    #[inline]
    pub unsafe fn inject(&mut self, bytes: Span<'_>, to: Address) -> Result<(), Refusal> {
        assert!(bytes.len() <= self.domain.info.inject_size);
        let raw = self.raw;
        // SAFETY: the endpoint is open, and the bytes are not used after the call.
        started(unsafe { ((*(*raw).msg).inject)(raw, bytes.as_ptr().cast(), bytes.len(), to.0) })
    }

    /// # Safety
    /// The address must be this endpoint's. The bytes and their registration must stay valid, and
    /// free of references, until the completion or until the endpoint has been closed.
    #[inline]
    pub unsafe fn post(&mut self, work: Work, local: Local, then: T) -> Result<(), (Refusal, T)> {
        let number = self.flying.vacant_key();
        if number >= self.contexts.len() {
            return Err((Refusal::Again, then));
        }
        let context = self.contexts.cast::<fi_context2>().as_ptr().wrapping_add(number).cast();
        let (raw, Local { start, len, mut descriptor }) = (self.raw, local);
        let bytes = iovec { iov_base: start, iov_len: len };
        let desc = &raw mut descriptor;
        let message = |addr| fi_msg { msg_iov: &bytes, desc, iov_count: 1, addr, context, data: 0 };
        // SAFETY: the endpoint is open, no other operation has this context, and the caller keeps the
        // bytes. Without FI_ASYNC_IOV, the message is not used after the call.
        let result = unsafe {
            let send =
                |to, level| ((*(*raw).msg).sendmsg)(raw, &message(to), FI_COMPLETION | level);
            match work {
                Work::Receive => {
                    ((*(*raw).msg).recv)(raw, start, len, *desc, FI_ADDR_UNSPEC, context)
                }
                Work::Send(Address(to)) => send(to, FI_INJECT_COMPLETE),
                Work::Transmit(Address(to)) => send(to, FI_TRANSMIT_COMPLETE),
                Work::Read(Address(from), Reach { key, address }) => {
                    ((*(*raw).rma).read)(raw, start, len, *desc, from, address, key, context)
                }
            }
        };
        match started(result) {
            Ok(()) => Ok(_ = self.flying.insert(then)),
            Err(refusal) => Err((refusal, then)),
        }
    }

    /// Has the provider make progress, and returns whether there is something to [take](Self::take).
    ///
    /// # Errors
    /// The queue has failed.
    #[inline]
    pub fn poll(&mut self) -> io::Result<bool> {
        if self.unread.is_empty() && !self.has_error {
            let (queue, batch) = (self.queue, self.batch.as_mut_ptr().cast());
            // SAFETY: the queue is open, and the batch has room for that many of its entries.
            match unsafe { ((*(*queue).ops).read)(queue, batch, BATCH) } as c_int {
                count @ 0.. => self.unread = 0..count as usize,
                code if code == -FI_EAGAIN || code == -FI_EINTR => {}
                code if code == -FI_EAVAIL => self.has_error = true,
                code => return Err(explain(code, "reading completions")),
            }
        }
        Ok(!self.unread.is_empty() || self.has_error)
    }

    #[inline]
    pub fn take(&mut self) -> Option<Completion<T>> {
        while let Some(index) = self.unread.next() {
            let fi_cq_msg_entry { op_context, len, .. } = self.batch[index];
            if let Some(then) = self.retire(op_context) {
                return Some(Completion::Done(then, len));
            }
        }
        std::mem::take(&mut self.has_error).then(|| self.take_error())?
    }

    #[cold]
    fn take_error(&mut self) -> Option<Completion<T>> {
        let (queue, mut entry) = (self.queue, fi_cq_err_entry::default());
        // SAFETY: the queue is open, and the entry has room for that of any version so far.
        let count = unsafe { ((*(*queue).ops).readerr)(queue, &mut entry, 0) };
        let error = || explain(entry.err, "a fabric operation");
        (count > 0).then(|| Completion::Failed(self.retire(entry.op_context), error()))
    }

    /// Providers also report operations of their own, with any context.
    #[inline]
    fn retire(&mut self, context: *mut c_void) -> Option<T> {
        let offset = context.addr().wrapping_sub(self.contexts.addr().get());
        self.flying.try_remove(offset / size_of::<fi_context2>())
    }

    /// Prepares for a sleep on the epoll instance.
    pub fn arm(&mut self) -> Rest {
        if !self.unread.is_empty() || self.has_error {
            return Rest::None;
        }
        let (fabric, mut queue) = (self.domain.fabric.raw, self.queue.cast());
        let Some((descriptor, epoll)) = &self.watched else { return Rest::Nap };
        // SAFETY: the fabric and the queue are open, and the queue keeps its descriptor so.
        unsafe {
            let watch = || epoll::modify(epoll, BorrowedFd::borrow_raw(*descriptor), NO_DATA, ONCE);
            match ((*(*fabric).ops).trywait)(fabric, &mut queue, 1) {
                0 if watch().is_ok() => Rest::Sleep,
                code if code == -FI_EAGAIN => Rest::None,
                _ => Rest::Nap,
            }
        }
    }

    /// Returns the operations that had not completed, unless the provider may still be at them.
    pub fn close(mut self) -> Option<Vec<T>> {
        self.stop().then(|| self.flying.drain().collect())
    }

    /// Takes its descriptor out of the epoll instance.
    pub fn stop_waking(&mut self) {
        if let Some((descriptor, epoll)) = self.watched.take()
            && self.domain.domain.process.is_current()
        {
            // SAFETY: the queue is still open. The only failure is that it was not being watched.
            _ = epoll::delete(epoll.as_fd(), unsafe { BorrowedFd::borrow_raw(descriptor) });
        }
    }

    fn stop(&mut self) -> bool {
        self.stop_waking();
        self.objects.take().is_none_or(Objects::close)
    }
}

impl<T> Drop for Endpoint<T> {
    fn drop(&mut self) {
        self.stop();
    }
}

#[inline]
fn started(result: isize) -> Result<(), Refusal> {
    match result as c_int {
        0 => Ok(()),
        code if code == -FI_EAGAIN => Err(Refusal::Again),
        code => Err(Refusal::Failed(explain(code, "posting to the fabric"))),
    }
}

/// By its level, since a provider may leave some of what has arrived for later. And only once for each
/// sleep: a message would otherwise wake every epoll instance on the way up, which takes a microsecond.
const ONCE: epoll::EventFlags = epoll::EventFlags::IN.union(epoll::EventFlags::ONESHOT);
const NO_DATA: epoll::EventData = epoll::EventData::new_u64(0);
const BATCH: usize = 16;
