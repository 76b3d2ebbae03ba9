//! Finds a peer's process, when it runs under this kernel and in this PID namespace.

use std::fmt::Display;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};

/// This process's id, followed by where that id has its meaning. Empty without `/proc`.
pub(crate) fn own() -> Vec<u8> {
    let pid = getpid().as_raw_nonzero().get().to_le_bytes();
    scope("self").map_or_else(Vec::new, |scope| [&pid[..], &scope].concat())
}

/// A descriptor that becomes readable when that process exits.
pub(crate) fn open(identity: &[u8]) -> Option<OwnedFd> {
    let (pid, theirs) = identity.split_first_chunk()?;
    let pid = Pid::from_raw(i32::from_le_bytes(*pid).max(0))?;
    if pid == getpid() || theirs != scope(pid)? {
        return None;
    }
    pidfd_open(pid, PidfdFlags::empty()).ok()
}

/// Machines that were restored from one snapshot share the first two parts, so it ends with the time at
/// which the process started.
fn scope(pid: impl Display) -> Option<Vec<u8>> {
    let mut scope = fs::read("/proc/sys/kernel/random/boot_id").ok()?;
    scope.extend(fs::read_link("/proc/self/ns/pid").ok()?.as_os_str().as_bytes());
    let status = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = status.rsplit(|byte| *byte == b')').next()?;
    scope.extend(after_name.split(|byte| *byte == b' ').nth(20)?);
    Some(scope)
}
