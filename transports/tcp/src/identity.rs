//! Finds a peer's process, when it runs under this kernel and in this PID namespace.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};

/// This process's id, followed by where that id has its meaning. Empty without `/proc`.
pub(crate) fn own() -> Vec<u8> {
    let pid = getpid().as_raw_nonzero().get().to_le_bytes();
    scope().map_or_else(Vec::new, |scope| [&pid[..], &scope].concat())
}

/// A descriptor that becomes readable when that process exits.
pub(crate) fn open(identity: &[u8]) -> Option<OwnedFd> {
    let (pid, theirs) = identity.split_first_chunk()?;
    let pid = Pid::from_raw(i32::from_le_bytes(*pid).max(0))?;
    if pid == getpid() || theirs != scope()? {
        return None;
    }
    pidfd_open(pid, PidfdFlags::empty()).ok()
}

fn scope() -> Option<Vec<u8>> {
    let mut scope = fs::read("/proc/sys/kernel/random/boot_id").ok()?;
    scope.extend(fs::read_link("/proc/self/ns/pid").ok()?.as_os_str().as_bytes());
    Some(scope)
}
