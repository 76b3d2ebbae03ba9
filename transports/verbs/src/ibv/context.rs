//! Devices, and what can be asked of them.

use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ucp_transport::{Obstacle, Process};

use super::queue_pair::{Raw, UNPLUGGED};
use super::sys::*;
use super::{Alarms, Library, check, created, library};

/// A device that libibverbs has a provider for.
pub(crate) struct Listed {
    pub name: String,
    /// iWARP and EFA devices, among others, have no InfiniBand transport.
    pub is_infiniband: bool,
}

/// An open device with its protection domain. A process has one per device, so that memory is
/// registered once whichever workers use it.
pub(crate) struct Context {
    pub name: String,
    pub limits: ibv_device_attr,
    pub(super) library: &'static Library,
    pub(super) raw: NonNull<ibv_context>,
    pub(super) domain: *mut ibv_pd,
    /// The queue pairs that only the threads which are connecting them still have.
    pub(super) strays: Mutex<Vec<Weak<Raw>>>,
    pub(super) failed: AtomicBool,
    pub(super) counted: Weak<Self>,
    pub(super) process: Process,
    pub(super) listeners: Mutex<Vec<Weak<Alarms>>>,
}

// SAFETY: libibverbs may be called from any threads at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

pub(crate) fn list() -> Result<Vec<Listed>, Obstacle> {
    let library = library()?;
    let mut found = Vec::new();
    let listed = each_device(library, |_, device| found.push(device));
    listed.map(|()| found).map_err(|error| {
        Obstacle::new(error.to_string(), "load the kernel module ib_uverbs, and mount /sys")
    })
}

/// The pointer is valid during the call.
fn each_device(
    library: &Library,
    mut visit: impl FnMut(*mut ibv_device, Listed),
) -> io::Result<()> {
    let mut count = 0;
    // SAFETY: the list has `count` valid devices until it is freed, and names end with a zero.
    unsafe {
        let list = created((library.ibv_get_device_list)(&mut count), "listing the RDMA devices")?;
        for &device in std::slice::from_raw_parts(list.as_ptr(), count as usize) {
            let name = CStr::from_ptr((&raw const (*device).name).cast()).to_string_lossy().into();
            let is_infiniband = (*device).transport_type == IBV_TRANSPORT_IB;
            visit(device, Listed { name, is_infiniband });
        }
        (library.ibv_free_device_list)(list.as_ptr());
    }
    Ok(())
}

impl Context {
    pub fn open(name: &str) -> io::Result<Arc<Self>> {
        static OPEN: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock();
        let is_it = |it: &Arc<Self>| it.name == name && it.process.is_current() && it.is_alive();
        if let Some(context) = open.iter().filter_map(Weak::upgrade).find(is_it) {
            return Ok(context);
        }
        let mut context = Self::open_anew(name)?;
        let context = Arc::new_cyclic(|counted| {
            context.counted = counted.clone();
            context
        });
        open.retain(|context| context.strong_count() > 0);
        open.push(Arc::downgrade(&context));
        Ok(context)
    }

    fn open_anew(name: &str) -> io::Result<Self> {
        let library = library().map_err(io::Error::other)?;
        let mut raw = Err(io::Error::other("the device has gone"));
        each_device(library, |device, listed| {
            if listed.name == name {
                // SAFETY: the device is valid during this call, and stays so once it is open.
                raw = created(unsafe { (library.ibv_open_device)(device) }, "opening the device");
            }
        })?;
        let mut context = Self {
            name: name.to_owned(),
            limits: ibv_device_attr::default(),
            library,
            raw: raw?,
            domain: std::ptr::null_mut(),
            strays: Mutex::default(),
            failed: AtomicBool::new(false),
            counted: Weak::new(),
            process: Process::current(),
            listeners: Mutex::default(),
        };
        let raw = context.raw.as_ptr();
        // SAFETY: the context is open.
        unsafe {
            check((library.ibv_query_device)(raw, &mut context.limits), "querying the device")?;
            let domain = created((library.ibv_alloc_pd)(raw), "allocating a protection domain")?;
            context.domain = domain.as_ptr();
        }
        rustix::io::ioctl_fionbio(context.event_descriptor(), true)?;
        Ok(context)
    }

    /// False once the device has failed or been unplugged. If it comes back, it must be opened anew.
    pub fn is_alive(&self) -> bool {
        // SAFETY: the context is open.
        let result =
            unsafe { (self.library.ibv_query_device)(self.raw.as_ptr(), &mut <_>::default()) };
        !self.failed.load(Relaxed) && result != UNPLUGGED
    }

    pub fn port(&self, port: u8) -> io::Result<ibv_port_attr> {
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the context is open.
        let result =
            unsafe { (self.library.ibv_query_port)(self.raw.as_ptr(), port, &mut attributes) };
        check(result, "querying the port").map(|()| attributes)
    }

    pub fn partition_key(&self, port: u8, index: u16) -> io::Result<u16> {
        let mut key = 0;
        // SAFETY: the context is open.
        let result = unsafe {
            (self.library.ibv_query_pkey)(self.raw.as_ptr(), port, index.into(), &mut key)
        };
        check(result, "querying a partition key").map(|()| u16::from_be(key))
    }

    /// The GIDs of all ports, whose tables have `room` entries in all.
    pub fn gids(&self, room: usize) -> io::Result<Vec<ibv_gid_entry>> {
        let mut entries = vec![ibv_gid_entry::default(); room];
        let (query, size) = (self.library._ibv_query_gid_table, size_of::<ibv_gid_entry>());
        // SAFETY: the context is open, and there is room for that many entries of that size.
        let count = unsafe { query(self.raw.as_ptr(), entries.as_mut_ptr(), room, 0, size) };
        check(-count.min(0) as i32, "querying the GIDs")?;
        entries.truncate(count as usize);
        Ok(entries)
    }

    /// Readable while there are asynchronous events.
    pub(super) fn event_descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).async_fd) }
    }

    #[inline]
    pub(super) fn operations(&self) -> &ibv_context_ops {
        // SAFETY: the table lives as long as the context, and does not change once that is open.
        unsafe { &(*self.raw.as_ptr()).ops }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // A forked child shares the descriptor, and would free its parent's objects.
        if self.process.is_current() {
            // SAFETY: every object of the context held a count on it, and is gone.
            unsafe {
                if !self.domain.is_null() {
                    (self.library.ibv_dealloc_pd)(self.domain);
                }
                (self.library.ibv_close_device)(self.raw.as_ptr());
            }
        }
    }
}
