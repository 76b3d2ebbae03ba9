//! Orders "store mine, then load yours" between two processes, at almost no cost to the busy one.
//!
//! One locked instruction per message caps a ring at about 42 million messages a second. So the
//! side that sends or writes uses only a compiler barrier, and the side that is about to sleep or
//! revoke has the kernel fence every running thread (about 4 µs). Where `membarrier` is denied to
//! either process, both use full fences.

use std::sync::atomic::Ordering::SeqCst;

use rustix::thread::MembarrierCommand;
use ucp_transport::sync::{compiler_fence, fence, membarrier};

/// Asks to receive heavy barriers, and returns whether this process can also issue them.
pub(crate) fn register() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok() && heavy()
}

/// The frequent side's barrier.
#[inline]
pub(crate) fn light(asymmetric: bool) {
    if asymmetric { compiler_fence(SeqCst) } else { fence(SeqCst) }
}

/// The rare side's barrier, which returns whether it was made.
pub(crate) fn heavy() -> bool {
    membarrier(MembarrierCommand::GlobalExpedited).is_ok()
}
