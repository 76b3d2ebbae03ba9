//! Registered memory. No peer is ever given the right to write.

use std::ffi::c_void;
use std::io;
use std::ptr::{self, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock};
use slab::Slab;
use ucp_transport::staging::{self, Slot};
use ucp_transport::{
    Area, Device, Keys, Mapping, Process, Reach, Registration, Rights, Span, SpanMut,
};

use super::sys::*;
use super::{Domain, Endpoint, Owned, check, explain};

/// A domain's registrations. Buffers outlive workers, so it can close them all at once.
#[derive(Clone)]
pub(crate) struct Registry(Arc<Shared>);

struct Shared {
    /// None once it has been closed. Registering holds the lock for reading.
    owner: RwLock<Option<Owner>>,
    regions: Mutex<Slab<Owned<fid_mr>>>,
    pins: bool,
    made: AtomicU64,
    process: Process,
}

struct Owner {
    domain: Arc<Domain>,
    /// The endpoint to which regions are bound, if the provider asks for that.
    endpoint: Option<usize>,
}

struct Region {
    registry: Registry,
    /// None once it has been released.
    number: Option<usize>,
    keys: Keys,
}

impl Registry {
    /// # Safety
    /// If the provider binds registrations, this must be closed before `endpoint` is.
    pub unsafe fn new<T>(endpoint: &Endpoint<T>) -> Self {
        let domain = endpoint.domain.clone();
        let (info, address) = (&domain.info, endpoint.raw.expose_provenance());
        let pins = info.pins();
        let endpoint = info.binds_registrations().then_some(address);
        Self(Arc::new(Shared {
            owner: RwLock::new(Some(Owner { domain, endpoint })),
            regions: Mutex::default(),
            pins,
            made: AtomicU64::new(0),
            process: Process::current(),
        }))
    }

    /// How often memory other than blocks has been registered.
    pub fn made(&self) -> u64 {
        self.0.made.load(Relaxed)
    }

    /// Ends every registration, and allows no new one.
    pub fn close(&self) {
        if self.0.process.is_current() {
            let owner = self.0.owner.write().take();
            self.0.regions.lock().clear();
            drop(owner);
        }
    }

    fn add(&self, area: Area) -> io::Result<Region> {
        let owner = self.0.owner.read();
        let Some(Owner { domain, endpoint }) = &*owner else {
            return Err(io::Error::other("the worker has gone"));
        };
        let access = (FI_SEND | (u64::from(area.rights.local_write) * (FI_RECV | FI_READ)))
            | (u64::from(area.rights.remote_read) * FI_REMOTE_READ);
        let doing = format!("registering {} bytes with {}", area.len, domain.info.device);
        let region = loop {
            // Short of its top bit, so that it is never the value that stands for no key.
            let bits = (8 * domain.info.key_size.clamp(1, 8) - 1) as u32;
            let key = getrandom::u64().map_err(io::Error::other)? >> (64 - bits);
            let start = ptr::with_exposed_provenance(area.address);
            // SAFETY: registering changes no byte, and `close` ends the region before the domain.
            let opened = unsafe {
                let (register, fid) = ((*(*domain.domain.raw).mr).reg, domain.domain.fid());
                Owned::open(|it| register(fid, start, area.len, access, 0, key, 0, it, null_mut()))
            };
            // Only a key that is taken is worth another try, and only while most are not.
            let crowded = self.0.regions.lock().len() as u64 >> (bits - 1) > 0;
            match opened {
                Err(code) if code == -FI_ENOKEY && !domain.info.has(FI_MR_PROV_KEY) && !crowded => {
                }
                opened => break opened.map_err(|code| explain(code, &doing))?,
            }
        };
        // SAFETY: the region is open, and so is the endpoint while the registry is.
        let fid_mr { mem_desc, key, .. } = unsafe {
            if let Some(endpoint) = *endpoint {
                check(region.bind(ptr::with_exposed_provenance_mut(endpoint), 0), &doing)?;
                check(region.control(FI_ENABLE, null_mut()), &doing)?;
            }
            region.raw.read()
        };
        let address = area.address as u64;
        let keys = Keys {
            local: Reach { key: mem_desc.expose_provenance() as u64, address },
            remote: Reach { key, address: address * u64::from(domain.info.has(FI_MR_VIRT_ADDR)) },
        };
        let number = Some(self.0.regions.lock().insert(region));
        Ok(Region { registry: self.clone(), number, keys })
    }
}

// SAFETY: no registration lets a peer write. Memory is offered for reading only where a device does
// that, which cannot fault this process, and a guard says whether it was in time.
unsafe impl Device for Registry {
    unsafe fn register(&self, area: Area) -> io::Result<Box<dyn Registration>> {
        let pins = self.0.owner.read().as_ref().is_some_and(|it| it.domain.info.pins());
        let refusal = if !area.rights.remote_read && !area.rights.local_write {
            "puts go in messages"
        } else if pins && area.inherited && !keeps_pinned_pages() {
            "on this kernel a fork would part the device from memory that is not the library's"
        } else {
            self.0.made.fetch_add(1, Relaxed);
            return Ok(Box::new(self.add(area)?));
        };
        Err(io::Error::other(refusal))
    }
}

/// Whether a fork leaves pinned pages with the parent, as it does from Linux 5.12 on.
fn keeps_pinned_pages() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).ge([5, 12])
}

impl Registration for Region {
    fn keys(&self) -> Keys {
        self.keys
    }

    fn release(&mut self) -> bool {
        let Shared { regions, process, .. } = &*self.registry.0;
        self.number.take_if(|number| {
            !process.is_current() || {
                let mut regions = regions.lock();
                let closed =
                    regions.get_mut(*number).is_none_or(|it| it.close() || it.raw.is_null());
                closed.then(|| regions.try_remove(*number)).is_some()
            }
        });
        self.number.is_none()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.release();
    }
}

/// Zeroed memory of the transport's own, which is only ever reached through spans.
pub(crate) struct Block {
    /// Before the mapping, so that it is dropped first.
    region: Option<Region>,
    mapping: Mapping,
}

pub(crate) type Slots = staging::Slots<Block>;

impl Block {
    /// One that peers can read, and how they do.
    pub fn readable(registry: &Registry, len: usize) -> io::Result<(Self, Reach)> {
        let rights = Rights { remote_read: true, ..Rights::default() };
        let block = Self::new(registry, len, Some(rights))?;
        let reach = block.region.as_ref().map(|region| region.keys.remote);
        Ok((block, reach.unwrap_or_default()))
    }

    /// How this process reaches its first byte, if it is registered.
    #[inline]
    pub fn reach(&self) -> Option<Reach> {
        self.region.as_ref().map(|region| region.keys.local)
    }

    fn new(registry: &Registry, len: usize, rights: Option<Rights>) -> io::Result<Self> {
        let (mapping, _) = Mapping::create("ucp-fabric", len)?;
        let address = mapping.as_ptr().expose_provenance();
        let area = rights.map(|rights| Area { address, len, rights, inherited: false });
        Ok(Self { region: area.map(|area| registry.add(area)).transpose()?, mapping })
    }
}

impl staging::Block for Block {
    type Device = Registry;

    fn for_slots(registry: &Registry, len: usize) -> io::Result<Self> {
        let rights = Rights { local_write: true, ..Rights::default() };
        Self::new(registry, len, registry.0.pins.then_some(rights))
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

/// The local side of an operation.
#[derive(Clone, Copy)]
pub(crate) struct Local {
    pub(super) start: *mut c_void,
    pub(super) len: usize,
    pub(super) descriptor: *mut c_void,
}

impl Local {
    /// `reach` is the bytes' own, if they are registered.
    #[inline]
    pub fn new(bytes: Span<'_>, reach: Option<Reach>) -> Self {
        let descriptor = ptr::with_exposed_provenance_mut(reach.map_or(0, |it| it.key as usize));
        Self { start: bytes.as_ptr().cast_mut().cast(), len: bytes.len(), descriptor }
    }

    pub fn without_descriptor(self) -> Self {
        Self { descriptor: null_mut(), ..self }
    }

    /// The first bytes of a slot.
    #[inline]
    pub fn in_slot(slots: &Slots, slot: &Slot, len: usize) -> Self {
        Self::new(slots.span(slot).part(0, len), slots.locate(slot).0.reach())
    }
}
