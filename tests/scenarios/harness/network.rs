//! Network namespaces, which stand for hosts.

use std::process::Command;

use super::child::Child;
use super::skip;

/// Gives this process a network of its own, with only loopback up.
pub fn leave_the_host() {
    // SAFETY: it touches no memory.
    let is_apart = unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0;
    if !is_apart || !try_ip("link add dead type veth peer name end") {
        skip("it needs a network namespace, veth and the ip command");
    }
    ip("link set lo up");
}

/// Lays a link named `wire` to a child that has left the host and said so, and tells it.
pub fn join(child: &Child) {
    assert_eq!(child.hear::<String>(), "apart");
    ip(&format!("link add wire type veth peer name wire netns {}", child.pid().as_raw_nonzero()));
    child.tell("wired");
}

#[track_caller]
pub fn ip(arguments: &str) {
    assert!(try_ip(arguments), "ip {arguments}");
}

fn try_ip(arguments: &str) -> bool {
    Command::new("ip").args(arguments.split(' ')).status().is_ok_and(|status| status.success())
}
