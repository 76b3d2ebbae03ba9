//! An endpoint's objects, and when they may be closed.

use std::collections::BTreeMap;
use std::io;
use std::mem::ManuallyDrop;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, ReentrantMutex};

use super::info::MAX_NAME;
use super::sys::*;
use super::{Domain, Owned, check, explain, guest};

pub(super) struct Objects {
    /// Each before what it is bound to, so that it is closed first.
    pub endpoint: Owned<fid_ep>,
    pub queue: ManuallyDrop<Owned<fid_cq>>,
    pub addresses: ManuallyDrop<Owned<fid_av>>,
    pub domain: Arc<Domain>,
    pub name: Vec<u8>,
    /// The provider's scratch space for each operation.
    pub contexts: NonNull<[fi_context2]>,
    /// The endpoints that must stay open while this one is in use, and then None.
    kin: Mutex<Option<Vec<Arc<Objects>>>>,
}

// SAFETY: the contexts are its own, and only their addresses are used.
unsafe impl Send for Objects {}
// SAFETY: as above.
unsafe impl Sync for Objects {}

/// The shm provider's endpoints in this process, by name. It lets them use each other's memory
/// without mapping it, and unmaps that when its own endpoint closes.
static FAMILY: Mutex<BTreeMap<Vec<u8>, Weak<Objects>>> = Mutex::new(BTreeMap::new());
/// Held while one of those is closed or added to a vector.
static MEETING: ReentrantMutex<()> = ReentrantMutex::new(());

impl Objects {
    /// For up to `depth` operations.
    pub fn open(domain: &Arc<Domain>, depth: usize) -> io::Result<Arc<Self>> {
        let objects = Arc::new(guest::keeping_signals(|| Self::enable(domain, depth))?);
        if objects.has_family() {
            FAMILY.lock().insert(objects.name.clone(), Arc::downgrade(&objects));
        }
        Ok(objects)
    }

    fn enable(domain: &Arc<Domain>, depth: usize) -> io::Result<Self> {
        let (raw, none) = (domain.domain.raw, null_mut());
        let (mut name, mut len) = (vec![0_u8; MAX_NAME], MAX_NAME);
        let failed = |code| explain(code, "opening an endpoint");
        // SAFETY: the domain is open, and the result keeps it so. The attributes are only read, and no
        // more of the name is written than it has room for.
        let (addresses, queue, endpoint) = unsafe {
            let operations = &*(*raw).ops;
            let r#type = (*(*domain.info.raw).domain_attr).av_type;
            let mut attributes = fi_av_attr { r#type, ..Default::default() };
            let addresses = Owned::open(|it| (operations.av_open)(raw, &mut attributes, it, none));
            let addresses = addresses.map_err(failed)?;
            let queue = |wait_obj| {
                let (size, format) = (depth, FI_CQ_FORMAT_MSG);
                let mut attributes = fi_cq_attr { size, format, wait_obj, ..Default::default() };
                Owned::open(|it| (operations.cq_open)(raw, &mut attributes, it, none))
            };
            let queue = match queue(FI_WAIT_FD) {
                Err(code) if [libc::EMFILE, libc::ENFILE, FI_ENOMEM].contains(&-code) => Err(code),
                queue_with_descriptor => queue_with_descriptor.or_else(|_| queue(FI_WAIT_NONE)),
            };
            let queue = queue.map_err(failed)?;
            let endpoint = Owned::open(|it| (operations.endpoint)(raw, domain.info.raw, it, none));
            let endpoint = endpoint.map_err(failed)?;
            check(endpoint.bind(addresses.fid(), 0), "binding an address vector")?;
            check(endpoint.bind(queue.fid(), FI_SEND | FI_RECV), "binding a completion queue")?;
            check(endpoint.control(FI_ENABLE, none), "enabling an endpoint")?;
            let get_name = (*(*endpoint.raw).cm).getname;
            check(
                get_name(endpoint.fid(), name.as_mut_ptr().cast(), &mut len),
                "naming an endpoint",
            )?;
            (addresses, queue, endpoint)
        };
        name.truncate(len);
        Ok(Self {
            endpoint,
            queue: ManuallyDrop::new(queue),
            addresses: ManuallyDrop::new(addresses),
            domain: domain.clone(),
            name,
            contexts: NonNull::from(vec![fi_context2::default(); depth].leak()),
            kin: Mutex::new(Some(Vec::new())),
        })
    }

    /// Runs `insert`, which adds the endpoint called `name` to the address vector.
    pub fn meet<R>(self: &Arc<Self>, name: &[u8], insert: impl FnOnce() -> R) -> io::Result<R> {
        if !self.has_family() {
            return Ok(insert());
        }
        let _alone = MEETING.lock();
        let known = FAMILY.lock().get(name).map(Weak::upgrade);
        match known {
            Some(Some(other)) if !Arc::ptr_eq(self, &other) => {
                other.kin.lock().iter_mut().for_each(|kin| kin.push(self.clone()));
                self.kin.lock().iter_mut().for_each(|kin| kin.push(other.clone()));
            }
            Some(None) => return Err(io::Error::other("the peer's endpoint has been closed")),
            _ => {}
        }
        Ok(insert())
    }

    /// Closes them, or leaves that to their kin. Returns whether the provider has finished with the
    /// memory of their operations, as the shm provider has once it is not polled.
    pub fn close(self: Arc<Self>) -> bool {
        if self.has_family() && self.endpoint.process.is_current() {
            let kin = self.kin.lock().take();
            drop(kin);
            return true;
        }
        Arc::into_inner(self).is_some_and(|mut objects| objects.endpoint.close())
    }

    fn has_family(&self) -> bool {
        self.domain.info.provider == "shm"
    }
}

impl Drop for Objects {
    fn drop(&mut self) {
        let is_shared = self.has_family() && self.endpoint.process.is_current();
        let _alone = is_shared.then(|| MEETING.lock());
        if self.endpoint.close() {
            // SAFETY: none is used again. The contexts came from a box, and the provider has finished
            // with them.
            unsafe {
                ManuallyDrop::drop(&mut self.queue);
                ManuallyDrop::drop(&mut self.addresses);
                drop(Box::from_raw(self.contexts.as_ptr()));
            }
        }
        if is_shared {
            FAMILY.lock().remove(&self.name);
        }
    }
}
