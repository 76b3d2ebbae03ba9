//! Keeps a task whose calls never have to wait from having its executor's thread for ever.

use std::task::{Context, Poll};

/// How much of its time slice a half has used, in bytes.
#[derive(Default)]
pub(super) struct TimeSlice(usize);

impl TimeSlice {
    /// Yields once if it is used up.
    #[inline]
    pub fn poll_left(&mut self, cx: &Context<'_>) -> Poll<()> {
        if self.0 < BYTES {
            return Poll::Ready(());
        }
        self.0 = 0;
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// A call that moves nothing is free, since callers of `poll_fill_buf` expect it to stay ready.
    #[inline]
    pub fn spend(&mut self, len: usize) {
        if len > 0 {
            self.0 += len.max(BYTES / CALLS);
        }
    }
}

const BYTES: usize = 4 << 20;
const CALLS: usize = 128;
