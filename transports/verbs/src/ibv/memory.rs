//! Registered memory.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ucp_transport::staging::{self, Block as _, Slot};
use ucp_transport::{Area, Device, Keys, Mapping, Reach, Registration, Rights, Span, SpanMut};

use super::sys::*;
use super::{Context, MAKE_FORK_SAFE, created, library};

/// How often this process has registered memory other than blocks.
pub(crate) static REGISTRATIONS: AtomicU64 = AtomicU64::new(0);

/// A memory region.
struct Region {
    context: Arc<Context>,
    /// None once it has been deregistered.
    raw: Option<NonNull<ibv_mr>>,
    keys: Keys,
}

// SAFETY: libibverbs may be called from any thread, and only `&mut self` uses the pointer.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// The device will know the first byte as `alias`.
    ///
    /// # Safety
    /// As for [`Device::register`].
    unsafe fn new(context: &Arc<Context>, area: Area, alias: u64) -> io::Result<Self> {
        let Rights { local_write, remote_read, remote_write } = area.rights;
        let access = (u32::from(local_write || remote_write) * IBV_ACCESS_LOCAL_WRITE)
            | (u32::from(remote_read) * IBV_ACCESS_REMOTE_READ)
            | (u32::from(remote_write) * IBV_ACCESS_REMOTE_WRITE);
        let start = ptr::with_exposed_provenance_mut(area.address);
        let doing = format!("registering {} bytes with {}", area.len, context.name);
        // SAFETY: the kernel checks the range, and registering changes none of its bytes.
        let (raw, local, remote) = unsafe {
            let register = context.library.ibv_reg_mr_iova;
            let raw =
                created(register(context.domain, start, area.len, alias, access as _), &doing)?;
            (raw, raw.as_ref().lkey, raw.as_ref().rkey)
        };
        let reach = |key: u32| Reach { key: key.into(), address: alias };
        let keys = Keys { local: reach(local), remote: reach(remote) };
        Ok(Self { context: context.clone(), raw: Some(raw), keys })
    }
}

impl Registration for Region {
    fn keys(&self) -> Keys {
        self.keys
    }

    fn release(&mut self) -> bool {
        let released = |raw: &mut NonNull<ibv_mr>| {
            // A forked child would deregister its parent's memory.
            !self.context.process.is_current() || {
                // SAFETY: the region is registered, and the pointer is not used after a success.
                let result = unsafe { (self.context.library.ibv_dereg_mr)(raw.as_ptr()) };
                result == 0 || result == super::queue_pair::UNPLUGGED
            }
        };
        self.raw.take_if(released);
        self.raw.is_none()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.release();
    }
}

// SAFETY: the device enforces a region's access flags, and deregistering waits for its accesses.
unsafe impl Device for Context {
    unsafe fn register(&self, area: Area) -> io::Result<Box<dyn Registration>> {
        if area.inherited && !is_fork_safe() {
            return Err(io::Error::other(format!(
                "on this kernel a fork would part the device from memory that is not the \
                 library's; {MAKE_FORK_SAFE}"
            )));
        }
        let context = self.counted.upgrade().ok_or(io::ErrorKind::NotFound)?;
        REGISTRATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise is the same.
        Ok(Box::new(unsafe { Region::new(&context, area, alias(area)) }?))
    }
}

/// Whether memory that a child inherits stays registered for its parent.
pub(crate) fn is_fork_safe() -> bool {
    // SAFETY: the call has no requirements.
    library().is_ok_and(|it| unsafe { (it.ibv_is_fork_initialized)() } != IBV_FORK_DISABLED)
}

/// An address for the device to know a range by, which none of this process's last billion had.
///
/// Devices reuse keys, and allocators addresses. With an alias of its own, a new region still
/// refuses a peer that holds the key of an old one.
fn alias(area: Area) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    const FIRST: u64 = 1 << 60;
    // The low bits stay: mlx4 takes its page size, of up to 2 GiB, from the real address, and the
    // offset in the page from the alias.
    const STEP: u64 = 1 << 32;
    let offset = area.address as u64 % STEP;
    let start = NEXT.fetch_add((offset + area.len as u64).next_multiple_of(STEP), Relaxed);
    FIRST + start % (4 * FIRST) + offset
}

/// Zeroed memory of the transport's own, which is only ever reached through spans and atomics.
pub(crate) struct Block {
    /// Before the mapping, so that it is dropped first.
    region: Region,
    mapping: Mapping,
}

pub(crate) type Slots = staging::Slots<Block>;

/// The bytes in a slot: two packets of the largest size.
pub(crate) const SLOT: usize = 8 << 10;

/// The local side of a work request.
#[derive(Clone, Copy, Default)]
pub(crate) struct Local {
    pub(super) entry: ibv_sge,
    /// The address is this process's too, so the bytes can be sent inline.
    pub(super) is_mapped: bool,
}

impl Block {
    pub fn new(context: &Arc<Context>, len: usize, rights: Rights) -> io::Result<Self> {
        let (mapping, _) = Mapping::create("ucp-verbs", len)?;
        let address = mapping.as_ptr().expose_provenance();
        let area = Area { address, len, rights, inherited: false };
        // SAFETY: no reference to plain bytes is ever made. Even if deregistering failed, the device
        // would keep the pages, and not whatever is mapped at their address next.
        Ok(Self { region: unsafe { Region::new(context, area, address as u64) }?, mapping })
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is valid and aligned to a page, and `span_mut` excludes this borrow.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().cast(), self.mapping.size() / 8) }
    }

    #[inline]
    pub fn local(&self, offset: usize, len: usize) -> Local {
        let bytes = self.span().part(offset, len);
        let reach = Reach { address: bytes.as_ptr().addr() as u64, ..self.region.keys.local };
        Local { is_mapped: true, ..Local::registered(reach, bytes.len()) }
    }

    pub fn remote(&self) -> Reach {
        self.region.keys.remote
    }
}

impl staging::Block for Block {
    type Device = Arc<Context>;

    fn for_slots(context: &Arc<Context>, len: usize) -> io::Result<Self> {
        Self::new(context, len, Rights { local_write: true, ..Rights::default() })
    }

    #[inline]
    fn span(&self) -> Span<'_> {
        // SAFETY: the mapping is valid while `self` is.
        unsafe { Span::from_raw(self.mapping.as_ptr(), self.mapping.size()) }
    }

    #[inline]
    fn span_mut(&mut self) -> SpanMut<'_> {
        // SAFETY: as in `span`.
        unsafe { SpanMut::from_raw(self.mapping.as_ptr(), self.mapping.size()) }
    }
}

impl Local {
    /// A range of a slot.
    #[inline]
    pub fn in_slot(slots: &Slots, slot: &Slot, offset: usize, len: usize) -> Self {
        debug_assert!(offset + len <= SLOT);
        let (block, start) = slots.locate(slot);
        block.local(start + offset, len)
    }

    /// Whether it is empty, or lies in a block.
    #[inline]
    pub fn is_own(&self) -> bool {
        self.is_mapped || self.entry.length == 0
    }

    #[inline]
    pub fn registered(Reach { key, address }: Reach, len: usize) -> Self {
        Self {
            entry: ibv_sge { addr: address, length: len as u32, lkey: key as u32 },
            is_mapped: false,
        }
    }
}
