//! The two system calls that take spans, which safe wrappers cannot: those need slices.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use ucp_transport::{Span, SpanMut};

/// Writes from `parts` in order. With `more`, the kernel keeps back a last partial segment.
pub(crate) fn send(fd: BorrowedFd<'_>, parts: [Span<'_>; 2], more: bool) -> io::Result<usize> {
    let flags = libc::MSG_NOSIGNAL | if more { libc::MSG_MORE } else { 0 };
    let [first, second] = parts;
    // SAFETY: the spans are readable for their lengths, and the kernel copies them before it
    // returns, since zero-copy is not asked for.
    result(unsafe {
        if second.is_empty() {
            libc::send(fd.as_raw_fd(), first.as_ptr().cast(), first.len(), flags)
        } else {
            let mut parts = parts.map(|part| iovec(part.as_ptr().cast_mut(), part.len()));
            libc::sendmsg(fd.as_raw_fd(), &message(&mut parts), flags)
        }
    })
}

/// Fills `direct`, then appends up to `max` bytes to `staged` within its capacity. Returns how
/// many bytes came in all.
pub(crate) fn receive(
    fd: BorrowedFd<'_>,
    direct: &SpanMut<'_>,
    staged: &mut Vec<u8>,
    max: usize,
) -> io::Result<usize> {
    let spare = &mut staged.spare_capacity_mut()[..max];
    let spare = iovec(spare.as_mut_ptr().cast(), spare.len());
    // SAFETY: both ranges are writable for their lengths, and only during this call.
    let len = result(unsafe {
        if direct.is_empty() {
            libc::recv(fd.as_raw_fd(), spare.iov_base, spare.iov_len, 0)
        } else {
            let mut parts = [iovec(direct.as_ptr(), direct.len()), spare];
            libc::recvmsg(fd.as_raw_fd(), &mut message(&mut parts), 0)
        }
    })?;
    // SAFETY: the kernel initialised this much of the spare capacity.
    unsafe { staged.set_len(staged.len() + len.saturating_sub(direct.len())) };
    Ok(len)
}

fn iovec(ptr: *mut u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: ptr.cast(), iov_len: len }
}

fn message(parts: &mut [libc::iovec; 2]) -> libc::msghdr {
    // SAFETY: `msghdr` is plain data, for which zero means "none" in every field.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = parts.as_mut_ptr();
    message.msg_iovlen = 2;
    message
}

fn result(returned: isize) -> io::Result<usize> {
    usize::try_from(returned).map_err(|_| io::Error::last_os_error())
}
