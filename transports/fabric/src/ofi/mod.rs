//! libfabric, opened at run time, behind types that own its objects.
#![allow(unsafe_code)]

mod domain;
mod endpoint;
mod guest;
mod info;
mod memory;
mod objects;
mod sys;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

pub(crate) use domain::Domain;
pub(crate) use endpoint::{Address, Completion, Endpoint, Refusal, Rest, Work};
pub(crate) use info::{Info, Scope, installed, list};
use libloading::os::unix::Library as Object;
pub(crate) use memory::{Block, Local, Registry, Slots};
use parking_lot::Mutex;
use sys::*;
use ucp_transport::{Obstacle, Process};

macro_rules! library {
    ($($version:literal $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        struct Library {
            process: Process,
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Library {
            /// It is never closed: its providers stay loaded, and point into it.
            fn open() -> Result<Self, String> {
                // SAFETY: loading libfabric runs no code with requirements.
                let object = unsafe { Object::new("libfabric.so.1") };
                let object = object.map_err(|error| error.to_string())?.into_raw();
                // SAFETY: the layout check compares these types with the headers of these versions.
                unsafe {
                    Ok(Self { process: Process::current(), $($name: std::mem::transmute::<
                        NonNull<c_void>,
                        unsafe extern "C" fn($($argument),*) -> $result,
                    >(symbol(object, stringify!($name), $version)?),)* })
                }
            }
        }
    };
}

sys::functions!(library);

/// A name's plain version changes with the library's release, and its structs with it.
///
/// # Safety
/// `object` must be an open library.
unsafe fn symbol(
    object: *mut c_void,
    name: &str,
    version: &str,
) -> Result<NonNull<c_void>, String> {
    let [c_name, c_version] = [name, version].map(|it| CString::new(it).unwrap_or_default());
    // SAFETY: the strings end in zero.
    let found = unsafe { libc::dlvsym(object, c_name.as_ptr(), c_version.as_ptr()) };
    NonNull::new(found).ok_or_else(|| format!("it has no {name} of version {version}"))
}

/// A failure is not remembered, since it may be due to a shortage that passes.
fn library() -> Result<&'static Library, Obstacle> {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    static LOADING: Mutex<()> = Mutex::new(());
    if let Some(library) = LIBRARY.get() {
        return Ok(library);
    }
    let _alone = LOADING.lock();
    let load = || {
        let library = Library::open()?;
        // SAFETY: the call has no requirements.
        match unsafe { (library.fi_version)() } {
            OLDEST.. => guest::decline_cache(&library),
            _ => return Err("it is too old".to_owned()),
        }
        Ok(LIBRARY.get_or_init(|| library))
    };
    LIBRARY.get().map_or_else(|| guest::keeping_signals(load), Ok).map_err(|error| {
        let remedy = "install libfabric 1.17 or later (Debian: libfabric1)";
        Obstacle::new(format!("libfabric cannot be loaded ({error})"), remedy)
    })
}

/// The library's release, as its major and minor numbers.
pub(crate) fn version() -> Result<(u32, u32), Obstacle> {
    // SAFETY: the call has no requirements.
    library().map(|it| unsafe { (it.fi_version)() }).map(|it| (it >> 16, it & 0xffff))
}

/// Owns an object whose struct starts with a `fid`.
struct Owned<T> {
    /// Null once it has been closed.
    raw: *mut T,
    /// Closing it failed, perhaps after it had been freed.
    is_lost: bool,
    process: Process,
}

// SAFETY: every domain is opened as FI_THREAD_SAFE.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// If `open` returns zero, it must have stored such an object, whose parents outlive the result.
    unsafe fn open(open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self, c_int> {
        let mut raw = ptr::null_mut();
        match open(&mut raw) {
            0 => Ok(Self { raw, is_lost: false, process: Process::current() }),
            code => Err(code),
        }
    }

    #[inline]
    fn fid(&self) -> *mut fid {
        self.raw.cast()
    }

    /// # Safety
    /// It must be open, and `other` must stay so for as long as it is.
    unsafe fn bind(&self, other: *mut fid, flags: u64) -> c_int {
        // SAFETY: as promised.
        unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other, flags) }
    }

    /// # Safety
    /// It must be open, and `argument` must be what `command` takes.
    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> c_int {
        // SAFETY: as promised.
        unsafe { ((*(*self.fid()).ops).control)(self.fid(), command, argument) }
    }

    /// Returns whether it is closed. A forked child would close its parent's, and so forgets it.
    fn close(&mut self) -> bool {
        // SAFETY: it is open, and the pointer is used again only if it was too busy to close.
        let close = || unsafe { ((*(*self.fid()).ops).close)(self.fid()) };
        let result = if self.raw.is_null() || !self.process.is_current() { 0 } else { close() };
        if result != -libc::EBUSY {
            (self.raw, self.is_lost) = (ptr::null_mut(), self.is_lost || result != 0);
        }
        self.raw.is_null() && !self.is_lost
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        self.close();
    }
}

/// The result of a call that returns zero, or an error's negated number.
fn check(result: c_int, doing: &str) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(explain(result, doing)) }
}

#[cold]
fn explain(code: c_int, doing: &str) -> io::Error {
    let code = code.saturating_abs();
    // SAFETY: the call returns a static string for any number.
    let text = library().map(|it| unsafe { text((it.fi_strerror)(code)) }).unwrap_or_default();
    let (kind, advice) = match code {
        FI_ENOMEM => (io::ErrorKind::OutOfMemory, "; check the locked-memory limit (ulimit -l)"),
        libc::EMFILE | libc::ENFILE => {
            (io::ErrorKind::OutOfMemory, "; raise the limit on open files (ulimit -n)")
        }
        FI_ERRNO_OFFSET.. => (io::ErrorKind::Other, ""),
        _ => (io::Error::from_raw_os_error(code).kind(), ""),
    };
    io::Error::new(kind, format!("{doing} failed: {text}{advice}"))
}

/// # Safety
/// `string` must be null, or end in zero.
unsafe fn text(string: *const c_char) -> String {
    // SAFETY: as promised.
    let string = (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) });
    string.unwrap_or_default().to_string_lossy().into_owned()
}

const OLDEST: u32 = 1 << 16 | 17;
/// The last version of the interface whose structs are those of `sys`. From it on, EFA reads with
/// its device unless it is told not to.
const NEWEST: u32 = 1 << 16 | 18;
