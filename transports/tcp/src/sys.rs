//! The two system calls that take spans, which safe wrappers cannot: those need slices.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};

use ucp_transport::{Span, SpanMut};

/// Writes from `staged`, and then from `payload` in order. With `more`, the kernel keeps back a last
/// partial segment.
pub(crate) fn send(
    fd: BorrowedFd<'_>,
    staged: &[u8],
    payload: &[Span<'_>],
    more: bool,
) -> io::Result<usize> {
    let flags = libc::MSG_NOSIGNAL | if more { libc::MSG_MORE } else { 0 };
    let spans = [Span::new(staged)].into_iter().chain(payload.iter().copied());
    let parts = spans.map(|span| iovec(span.as_ptr().cast_mut(), span.len()));
    // SAFETY: the spans are readable for their lengths, and the kernel copies them before it
    // returns, since zero-copy is not asked for.
    result(unsafe {
        if payload.is_empty() {
            libc::send(fd.as_raw_fd(), staged.as_ptr().cast(), staged.len(), flags)
        } else {
            with_message(parts, |message| libc::sendmsg(fd.as_raw_fd(), message, flags))
        }
    })
}

/// Fills up to [`MAX_SPANS`] of `direct`, then appends up to `max` bytes to `staged` within its
/// capacity. Returns how many bytes came in all.
pub(crate) fn receive(
    fd: BorrowedFd<'_>,
    direct: &[SpanMut<'_>],
    staged: &mut Vec<u8>,
    max: usize,
) -> io::Result<usize> {
    assert!(direct.len() <= MAX_SPANS);
    let spare = &mut staged.spare_capacity_mut()[..max];
    let spare = iovec(spare.as_mut_ptr().cast(), spare.len());
    let parts = direct.iter().map(|room| iovec(room.as_ptr(), room.len())).chain([spare]);
    // SAFETY: all the ranges are writable for their lengths, and only during this call.
    let len = result(unsafe {
        if direct.is_empty() {
            libc::recv(fd.as_raw_fd(), spare.iov_base, spare.iov_len, 0)
        } else {
            with_message(parts, |message| libc::recvmsg(fd.as_raw_fd(), message, 0))
        }
    })?;
    let beyond = len.saturating_sub(direct.iter().map(SpanMut::len).sum());
    // SAFETY: the kernel initialised this much of the spare capacity.
    unsafe { staged.set_len(staged.len() + beyond) };
    Ok(len)
}

fn iovec(ptr: *mut u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: ptr.cast(), iov_len: len }
}

/// Runs `call` on a message of as many of `parts` as one system call is given.
fn with_message<R>(
    parts: impl Iterator<Item = libc::iovec>,
    call: impl FnOnce(&mut libc::msghdr) -> R,
) -> R {
    let mut list = [const { MaybeUninit::uninit() }; MAX_SPANS + 1];
    let count = list.iter_mut().zip(parts).map(|(place, part)| place.write(part)).count();
    // SAFETY: `msghdr` is plain data, for which zero means "none" in every field.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (list.as_mut_ptr().cast(), count as _);
    call(&mut message)
}

fn result(returned: isize) -> io::Result<usize> {
    usize::try_from(returned).map_err(|_| io::Error::last_os_error())
}

/// The most spans in one system call, besides the staging buffer.
pub(crate) const MAX_SPANS: usize = 255;
