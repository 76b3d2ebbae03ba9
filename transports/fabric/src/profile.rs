//! What the transport must know of a provider, and libfabric does not say.

use crate::ofi::Info;

#[derive(Clone, Copy)]
pub(crate) struct Profile {
    /// The longest message, which both ends must agree on.
    pub slot: usize,
    /// The longest that completes without the peer's progress. Short frames go in no longer one.
    pub short: usize,
    /// The longest payload of a frame.
    pub chunk: usize,
    pub reads: Option<Reads>,
    /// Whether a send that has been posted needs no more progress.
    pub is_offloaded: bool,
}

/// When a device does the RMA reads.
///
/// A provider that does them itself goes on after the memory has been deregistered and freed, for as
/// long as the reader is slow. With those, and with any that is not known, all bytes go in messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reads {
    Always,
    /// If the device says that it can, and the peer is on another host.
    Efa,
}

impl Profile {
    pub fn of(info: &Info) -> Self {
        const KIB: usize = 1 << 10;
        let (short, long, reads) = match &*info.provider {
            "cxi" | "verbs;ofi_rxm" => (16 * KIB, 0, Some(Reads::Always)),
            "efa" => (32 * KIB, 0, Some(Reads::Efa)),
            // The completion of a longer message would wait behind those to any other peer.
            "shm" => (4 * KIB, 0, None),
            // A longer one costs a round trip, which only a much longer one makes up for.
            "tcp" | "tcp;ofi_rxm" | "net" | "net;ofi_rxm" => (16 * KIB, 512 * KIB, None),
            _ => (16 * KIB, 0, None),
        };
        let short = short.min(info.max_message);
        // A long frame is one message, with room for its header and the trailer.
        let (slot, chunk) = match long + 4 * KIB {
            slot if long > 0 && slot <= info.max_message => (slot, long),
            _ => (short, 64 * KIB),
        };
        // Reads have an endpoint of their own, for which bound memory would need registering again.
        let can_read = info.reads && !(info.registers_locally() && info.binds_registrations());
        let can_read = can_read && !info.may_cache();
        let is_offloaded = reads == Some(Reads::Always);
        Self { slot, short, chunk, reads: reads.filter(|_| can_read), is_offloaded }
    }

    /// The bytes that a peer may send before this end has read any. Half of it holds a frame, with
    /// all that has been read and not acknowledged.
    #[inline]
    pub fn window(&self) -> usize {
        (4 * self.chunk).max(1 << 20)
    }
}

/// Whether a provider drives a network that verbs does not.
pub(crate) fn is_hardware(provider: &str) -> bool {
    ["efa", "cxi", "opx", "psm2"].contains(&provider)
}

/// The longest payload of a short frame. Above it, a read and its validation beat two copies.
pub(crate) const EAGER: usize = 32 << 10;
/// With shorter messages, a frame would take too many of a window's segments.
pub(crate) const LEAST_SLOT: usize = 1 << 10;
