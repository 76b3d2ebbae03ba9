//! What on this host would slow a worker down, or stop it under load.

use std::{fs, thread};

use rustix::process::{Resource, geteuid, getrlimit};
use rustix::thread::{MembarrierCommand, membarrier};
use ucp::Obstacle;

pub fn problems() -> Vec<Obstacle> {
    [descriptors(), file_size(), backlog(), ptrace(), barrier(), processors()]
        .into_iter()
        .flatten()
        .collect()
}

fn descriptors() -> Option<Obstacle> {
    let limit = getrlimit(Resource::Nofile).current.filter(|limit| *limit < 4096)?;
    let reason = format!("a process may open {limit} descriptors, and an endpoint takes 2 to 4");
    Some(Obstacle::new(
        reason,
        "for hundreds of peers, raise `ulimit -n`, or LimitNOFILE under systemd",
    ))
}

fn file_size() -> Option<Obstacle> {
    let limit = getrlimit(Resource::Fsize).current?;
    let reason = format!("files are limited to {limit} bytes, and shared memory counts as one");
    Some(Obstacle::new(reason, "set `ulimit -f unlimited`"))
}

fn backlog() -> Option<Obstacle> {
    let limit = sysctl("net/core/somaxconn").filter(|limit| *limit < 1024)?;
    let reason =
        format!("the kernel queues {limit} connections, so a crowd of peers connects slowly");
    Some(Obstacle::new(reason, "set the sysctl net.core.somaxconn to 4096"))
}

fn ptrace() -> Option<Obstacle> {
    let most = if geteuid().is_root() { 2 } else { 0 };
    sysctl("kernel/yama/ptrace_scope").filter(|scope| *scope > most)?;
    let reason =
        "local peers may not read each other's own memory, so a Vec always takes two copies";
    Some(Obstacle::new(
        reason,
        "send from `worker.alloc`, or set the sysctl kernel.yama.ptrace_scope to 0",
    ))
}

fn barrier() -> Option<Obstacle> {
    let error = membarrier(MembarrierCommand::RegisterGlobalExpedited).err()?;
    let reason =
        format!("membarrier is denied ({error}), so each local message takes a full fence");
    Some(Obstacle::new(reason, "allow that system call in the container's seccomp profile"))
}

fn processors() -> Option<Obstacle> {
    thread::available_parallelism().ok().filter(|count| count.get() == 1)?;
    let reason =
        "this process has one CPU, and a local peer on the same one cannot answer while it spins";
    Some(Obstacle::new(reason, "give each process a CPU of its own"))
}

fn sysctl(name: &str) -> Option<u64> {
    fs::read_to_string(format!("/proc/sys/{name}")).ok()?.trim().parse().ok()
}
