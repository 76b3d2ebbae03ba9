//! Keeps libfabric from changing the process: its signal handlers, and its allocator.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::{env, ptr};

use parking_lot::ReentrantMutex;

use super::sys::*;
use super::{Library, OLDEST, Owned, text};

/// Runs `work`, and puts back the signal handlers that libfabric's code has replaced meanwhile. PSM
/// does that when it is loaded, and the shm provider with its first endpoint.
pub(super) fn keeping_signals<R>(work: impl FnOnce() -> R) -> R {
    // Otherwise one thread could take the handlers that another is about to remove for the user's.
    static ALONE: ReentrantMutex<()> = ReentrantMutex::new(());
    let _alone = ALONE.lock();
    let before: Vec<_> = (1..32).filter_map(|signal| Some((signal, action(signal)?))).collect();
    let result = work();
    for (signal, old) in before {
        let new = action(signal).map_or(old.sa_sigaction, |new| new.sa_sigaction);
        if new != old.sa_sigaction && is_the_librarys(new) {
            // SAFETY: that action was in force a moment ago.
            unsafe { libc::sigaction(signal, &old, ptr::null_mut()) };
        }
    }
    result
}

fn action(signal: c_int) -> Option<libc::sigaction> {
    let mut action = MaybeUninit::zeroed();
    // SAFETY: the call only writes the struct, for which all zeros is a value.
    unsafe {
        (libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) == 0)
            .then(|| action.assume_init())
    }
}

/// Another thread may have set a handler of its own in that time.
fn is_the_librarys(handler: usize) -> bool {
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: the call takes any address, and leaves the name null or gives a string.
    let path = unsafe {
        libc::dladdr(ptr::without_provenance(handler), found.as_mut_ptr());
        text(found.assume_init().dli_fname)
    };
    let file = path.rsplit('/').next().unwrap_or_default();
    ["libfabric.", "libpsm", "libinfinipath"].iter().any(|name| file.starts_with(name))
        || file.contains("-fi.so")
}

/// Gives libfabric a memory monitor that refuses to watch anything, so that it caches no
/// registration. Its own monitors patch the allocator or start a thread, and miss the pages that the
/// pool gives back by punching holes. This has no effect if another user of libfabric came first.
pub(super) fn decline_cache(library: &Library) {
    type Monitor = *mut fid_mem_monitor;
    extern "C" fn start(_: Monitor) -> c_int {
        0
    }
    extern "C" fn stop(_: Monitor) {}
    extern "C" fn subscribe(_: Monitor, _: *const c_void, _: usize) -> c_int {
        -FI_ENOSYS
    }
    extern "C" fn unsubscribe(_: Monitor, _: *const c_void, _: usize) {}
    extern "C" fn valid(_: Monitor, _: *const c_void, _: usize) -> bool {
        false
    }

    static OPERATIONS: fi_ops_mem_monitor = fi_ops_mem_monitor {
        size: size_of::<fi_ops_mem_monitor>(),
        start,
        stop,
        subscribe,
        unsubscribe,
        valid,
    };
    let monitor = Box::into_raw(Box::new(fid_mem_monitor {
        fid: fid { fclass: FI_CLASS_MEM_MONITOR, ..fid::default() },
        export_ops: (&raw const OPERATIONS).cast_mut(),
        import_ops: ptr::null_mut(),
    }));
    let null = ptr::null_mut();
    // SAFETY: the cache has no parent. The monitor is never freed, and its operations only read.
    let declined = unsafe {
        Owned::open(|cache| {
            (library.fi_open)(OLDEST, c"mr_cache".as_ptr(), null, 0, 0, cache, null)
        })
        .is_ok_and(|cache| cache.bind(monitor.cast(), 0) == 0)
    };
    // The first variable overrides the monitor, and the second leaves it nothing to do.
    let monitor = env::var("FI_MR_CACHE_MONITOR").map_or(declined, |it| it == "disabled");
    UNCACHED.get_or_init(|| monitor || env::var("FI_MR_CACHE_MAX_COUNT").is_ok_and(|it| it == "0"));
}

/// Whether registrations are made afresh each time.
pub(super) fn is_uncached() -> bool {
    UNCACHED.get() == Some(&true)
}

static UNCACHED: OnceLock<bool> = OnceLock::new();
