//! What the transport must know of a provider, and libfabric does not say.

use crate::ofi::Info;

#[derive(Clone, Copy)]
pub(crate) struct Profile {
    /// The longest message, which both ends must agree on.
    pub slot: usize,
    /// The longest payload of a frame.
    pub chunk: usize,
    pub reads: Option<Reads>,
    /// Whether a send that has been posted needs no more progress.
    pub is_offloaded: bool,
}

/// Who copies the bytes of an RMA read.
///
/// A provider that does so itself goes on after the memory has been deregistered and freed, for as
/// long as the reader is slow. With those, and with any that is not known, all bytes go in messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reads {
    Device,
    /// The device if it is able, for peers on other hosts.
    Efa,
    /// The kernel, within the reader's call, if that is allowed and the read is long.
    Kernel,
}

impl Profile {
    pub fn of(info: &Info) -> Self {
        let (slot, reads, is_offloaded) = match &*info.provider {
            "cxi" | "verbs;ofi_rxm" => (16 << 10, Some(Reads::Device), true),
            "efa" => (32 << 10, Some(Reads::Efa), false),
            // The completion of a longer message waits behind those to any other peer.
            "shm" => (KERNEL_ABOVE, Some(Reads::Kernel), false),
            "tcp" | "tcp;ofi_rxm" | "net" | "net;ofi_rxm" => (tune("SLOT", 128 << 10), None, false),
            _ => (16 << 10, None, false),
        };
        let slot = slot.min(info.max_message);
        // Reads have an endpoint of their own, for which bound memory would need registering again.
        let can_read = info.reads && !(info.registers_locally() && info.binds_registrations());
        let reads = reads.filter(|_| can_read && info.max_message >= BEACON);
        Self { slot, chunk: tune("CHUNK", (2 * slot).max(64 << 10)), reads, is_offloaded }
    }

    /// The bytes that a peer may send before this end has read any. Half of it holds a frame, with
    /// all that has been read and not acknowledged.
    #[inline]
    pub fn window(&self) -> usize {
        8 * self.chunk
    }
}
pub fn tune(n: &str, d: usize) -> usize {
    std::env::var(format!("FI_X_{n}")).map_or(d, |it| it.parse().unwrap())
}

/// Whether a provider drives a network that verbs does not.
pub(crate) fn is_hardware(provider: &str) -> bool {
    ["efa", "cxi", "opx", "psm2"].contains(&provider)
}

/// The shm provider serves a read of up to this length in the peer's process.
pub(crate) const KERNEL_ABOVE: usize = 4 << 10;
/// The length of the read that tests a rail.
pub(crate) const BEACON: usize = 2 * KERNEL_ABOVE;
/// With shorter messages, a frame would take too many of a window's segments.
pub(crate) const LEAST_SLOT: usize = 1 << 10;
