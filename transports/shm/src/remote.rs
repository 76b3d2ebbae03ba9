//! The user's side of direct access: the peer's memory, as far as this process can reach it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use ucp_transport::sync::{AtomicU64, fence};
use ucp_transport::{Denied, Mapping, Span, SpanMut, Ticket, malformed};

use crate::barrier;
use crate::channel::Descriptors;
use crate::grant::Place;
use crate::lane::Link;
use crate::segment::Segment;

pub(crate) struct Remote {
    pid: libc::pid_t,
    cookie: u64,
    cookie_address: u64,
    /// The peer's arenas by number, or why each could not be mapped.
    arenas: Vec<(u32, io::Result<Mapping>)>,
}

impl Remote {
    /// Also tells the peer whether its ordinary memory can be read from here.
    pub fn new(pid: libc::pid_t, cookie_address: u64, segment: &Segment) -> Self {
        let cookie = segment.peer().cookie.load(Relaxed);
        let remote = Self { pid, cookie, cookie_address, arenas: Vec::new() };
        let readable = remote.read_process(0, &SpanMut::new(&mut [])).is_ok();
        segment.peer().readable.store(readable.into(), Relaxed);
        remote
    }

    pub fn add_arena(&mut self, id: u32, fds: Descriptors) -> io::Result<()> {
        if self.arenas.len() == MAX_ARENAS {
            return Err(malformed("more arenas than a pool can have"));
        }
        let open = |fds: Vec<OwnedFd>| match &fds[..] {
            [fd] => Mapping::open(fd),
            _ => Err(malformed("an arena without its descriptor")),
        };
        self.arenas.push((id, fds.and_then(open)));
        Ok(())
    }

    pub fn retire_arena(&mut self, id: u32) {
        self.arenas.retain(|(known, _)| *known != id);
    }

    /// Whether the arena that `ticket` names has been received, if it names one.
    #[inline]
    pub fn knows(&self, ticket: &Ticket) -> bool {
        let id = Place::of(ticket).arena;
        id == 0 || self.arenas.iter().any(|(known, _)| *known == id)
    }

    #[inline(always)]
    pub fn get(
        &self,
        link: &Link,
        ticket: &Ticket,
        offset: u64,
        mut into: SpanMut<'_>,
        whole: usize,
    ) -> Result<(), Denied> {
        check(link, ticket)?;
        let address = ticket.address.wrapping_add(offset);
        let copied = match Place::of(ticket).arena {
            0 => self.read_process(address, &into).inspect_err(|error| {
                if matches!(error, Denied::Unavailable(_)) && check(link, ticket).is_ok() {
                    link.segment.peer().readable.store(0, Relaxed);
                }
            }),
            arena => self.locate(arena, address, into.len()).map(|from| {
                // SAFETY: `locate` found the range inside a mapping, which `self` keeps.
                into.fill_piece(unsafe { Span::from_raw(from, into.len()) }, whole);
            }),
        };
        // If the copy saw a byte that was written after the revoke, the check sees the revoke.
        fence(Acquire);
        check(link, ticket).and(copied)
    }

    /// Runs `write` on `len` of the peer's bytes, while a revoke would wait for it.
    #[inline(always)]
    pub fn write<R>(
        &self,
        link: &Link,
        ticket: &Ticket,
        (offset, len): (u64, usize),
        write: impl FnOnce(SpanMut<'_>) -> R,
    ) -> Result<R, Denied> {
        let writing = &link.segment.peer().writing;
        writing.store(ticket.stamp, Relaxed);
        barrier::light(link.asymmetric);
        let (arena, address) = (Place::of(ticket).arena, ticket.address.wrapping_add(offset));
        let result = match check(link, ticket).and(self.locate(arena, address, len)) {
            // SAFETY: `locate` found the range inside a mapping, which `self` keeps, and to which
            // this process forms no reference.
            Ok(to) => Ok(write(unsafe { SpanMut::from_raw(to, len) })),
            Err(denied) => Err(denied),
        };
        writing.store(0, Release);
        result
    }

    #[inline]
    pub fn prefetch(&self, ticket: &Ticket, offset: u64) {
        let arena = Place::of(ticket).arena;
        if let Some(Ok(at)) =
            (arena != 0).then(|| self.locate(arena, ticket.address.wrapping_add(offset), 0))
        {
            // SAFETY: there are no bytes.
            unsafe { Span::from_raw(at, 0) }.prefetch();
        }
    }

    #[inline]
    fn locate(&self, arena: u32, address: u64, len: usize) -> Result<*mut u8, Denied> {
        let inside = |size| address.checked_add(len as u64).is_some_and(|end| end <= size as u64);
        match self.arenas.iter().find(|(known, _)| *known == arena) {
            Some((_, Ok(mapping))) if inside(mapping.size()) => {
                Ok(mapping.as_ptr().wrapping_add(address as usize))
            }
            Some((_, Err(error))) => Err(Denied::Unavailable(copy_of(error))),
            _ => Err(Denied::Unavailable(malformed("a ticket for memory that was not shared"))),
        }
    }

    /// Reads the cookie in the same call, which proves that the pid is still the peer's.
    fn read_process(&self, address: u64, into: &SpanMut<'_>) -> Result<(), Denied> {
        let mut cookie = !self.cookie;
        let iovec = |base: *mut u8, len| libc::iovec { iov_base: base.cast(), iov_len: len };
        let far =
            |address: u64, len| iovec(std::ptr::without_provenance_mut(address as usize), len);
        let local = [iovec((&raw mut cookie).cast(), 8), iovec(into.as_ptr(), into.len())];
        let remote = [far(self.cookie_address, 8), far(address, into.len())];
        // SAFETY: both local ranges are writable, and the kernel checks the remote ones.
        let read =
            unsafe { libc::process_vm_readv(self.pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        match usize::try_from(read) {
            Ok(_) if cookie != self.cookie => Err(Denied::Gone),
            Ok(read) if read == 8 + into.len() => Ok(()),
            Ok(_) => Err(Denied::Unavailable(io::Error::from_raw_os_error(libc::EFAULT))),
            Err(_) => Err(match io::Error::last_os_error() {
                error if error.raw_os_error() == Some(libc::ESRCH) => Denied::Gone,
                error => Denied::Unavailable(error),
            }),
        }
    }
}

pub(crate) fn claim(link: &Link, ticket: &Ticket, len: u64) -> bool {
    let claimed = ticket.after(len).stamp;
    guard(link, ticket).compare_exchange(ticket.stamp, claimed, AcqRel, Relaxed).is_ok()
}

#[inline]
fn guard<'a>(link: &'a Link, ticket: &Ticket) -> &'a AtomicU64 {
    &link.segment.peer().guards[Place::of(ticket).guard]
}

#[inline]
fn check(link: &Link, ticket: &Ticket) -> Result<(), Denied> {
    // Pairs with the store in `Grants::issue` and the swap in `revoke`.
    if guard(link, ticket).load(Acquire) == ticket.stamp {
        Ok(())
    } else if link.segment.peer().closed.load(Relaxed) != 0 {
        Err(Denied::Gone)
    } else {
        Err(Denied::Revoked)
    }
}

#[cold]
fn copy_of(error: &io::Error) -> io::Error {
    let text = || io::Error::new(error.kind(), error.to_string());
    error.raw_os_error().map_or_else(text, io::Error::from_raw_os_error)
}

/// A pool's arenas grow geometrically, so no machine needs this many.
const MAX_ARENAS: usize = 1024;
