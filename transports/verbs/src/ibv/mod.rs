//! libibverbs, opened at run time, behind types that own its objects.
#![allow(unsafe_code)]

mod completion;
mod context;
mod events;
mod memory;
mod queue_pair;
mod receive;
pub(crate) mod sys;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::OnceLock;

pub(crate) use completion::{Completion, CompletionQueue};
pub(crate) use context::{Context, Listed, list};
pub(crate) use events::{Alarms, Event};
pub(crate) use memory::{Block, Local, REGISTRATIONS, SLOT, Slots, is_fork_safe};
pub(crate) use queue_pair::{Chain, Link, QueuePair, Work};
pub(crate) use receive::ReceiveQueue;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use sys::*;
use ucp_transport::Obstacle;

macro_rules! library {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        struct Library {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Library {
            /// It is never closed: its providers stay loaded, and point into it.
            fn open() -> Result<Self, libloading::Error> {
                // SAFETY: loading libibverbs runs no code with requirements, and the layout check
                // compares these types with its header.
                unsafe {
                    let library = ManuallyDrop::new(libloading::Library::new("libibverbs.so.1")?);
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* })
                }
            }
        }
    };
}

sys::functions!(library);

/// A failure is not remembered, since it may be due to a shortage that passes.
fn library() -> Result<&'static Library, Obstacle> {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    let open = || Library::open().map(|library| LIBRARY.get_or_init(|| library));
    LIBRARY.get().map_or_else(open, Ok).map_err(|error| {
        Obstacle::new(
            format!("libibverbs cannot be loaded ({error})"),
            "install rdma-core 35 or later (Debian: libibverbs1 and ibverbs-providers)",
        )
    })
}

/// The result of a call that returns null and sets errno.
fn created<T>(pointer: *mut T, doing: &str) -> io::Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| explain(io::Error::last_os_error(), doing))
}

/// The result of a call that returns an error number, or -1 with errno.
fn check(result: c_int, doing: &str) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(explain(io::Error::last_os_error(), doing)),
        _ => Err(explain(io::Error::from_raw_os_error(result.abs()), doing)),
    }
}

#[cold]
fn explain(error: io::Error, doing: &str) -> io::Error {
    let (kind, advice) = match (Errno::from_io_error(&error), getrlimit(Resource::Memlock).current)
    {
        // With a limit of zero, the kernel says that pinning is not permitted.
        (Some(Errno::NOMEM), Some(limit)) | (Some(Errno::PERM), Some(limit @ 0)) => {
            let advice =
                format!("; the locked-memory limit is {} KiB: {RAISE_MEMLOCK}", limit >> 10);
            (io::ErrorKind::OutOfMemory, advice)
        }
        (Some(Errno::MFILE | Errno::NFILE), _) => {
            (io::ErrorKind::OutOfMemory, "; raise the limit on open files (ulimit -n)".into())
        }
        _ => (error.kind(), String::new()),
    };
    io::Error::new(kind, format!("{doing} failed: {error}{advice}"))
}

pub(crate) const MAKE_FORK_SAFE: &str = "use Linux 5.12 or later, or set RDMAV_FORK_SAFE=1";
pub(crate) const RAISE_MEMLOCK: &str =
    "raise it with ulimit -l, systemd's LimitMEMLOCK or Docker's --ulimit memlock=-1";
