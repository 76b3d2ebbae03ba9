//! An unprivileged container, whose seccomp profile denies the calls that make things fast.

use std::net::SocketAddr;

use libc::{SYS_io_uring_setup, SYS_membarrier, SYS_pidfd_open, SYS_process_vm_readv, c_long};
use rustix::process::geteuid;
use ucp::{Builder, ErrorKind, Local, Shared, TcpDriver};

use crate::harness::case::{Build, Case, MIB, Transport};
use crate::harness::child::{self, Child};
use crate::harness::exercise::exercise;
use crate::harness::host::{accept_parent, connect_child};
use crate::harness::{Test, fails_as, mentions, pattern, skip};
use crate::seccomp;

pub fn tests() -> Vec<Test> {
    vec![
        each_worker!(everything_works_with_calls_denied)
            .each_memory()
            .only(|it| it.uses_epoll() && !it.is_verbs() && !it.is_fabric()),
        case!(asking_for_io_uring_where_it_is_denied_is_an_error).once(),
        case!(a_process_that_locks_down_after_connecting_loses_no_data).only(Transport::is_shm),
        case!(a_peer_of_another_user_falls_back_to_tcp).once(),
    ]
}

const CALLS: [c_long; 4] =
    [SYS_process_vm_readv, SYS_membarrier, SYS_pidfd_open, SYS_io_uring_setup];

/// P9.1, P3.3. Each bit of a side's profile denies one of `CALLS`.
fn everything_works_with_calls_denied<M: Build>(case: &Case) {
    // Whether this machine has seccomp at all shows here, where the test can still skip.
    seccomp::deny(&[]);
    let both = [0, 1, 2, 4, 8, 15].map(|profile| [profile; 2]);
    for profiles in both.into_iter().chain([[15, 0], [0, 15]]) {
        let [mut server, client] = profiles.map(|profile| {
            let tenant = Child::spawn(case, tenant::<M>);
            tenant.tell(profile);
            tenant
        });
        server.tell("listen");
        client.tell(server.hear::<SocketAddr>());
        client.hear::<String>();
        server.hear::<String>();
        server.kill();
        client.finish();
    }
    child::exit_unchecked();
}

fn tenant<M: Build>(case: &Case) {
    let profile: u32 = child::hear();
    if geteuid().is_root() {
        become_nobody();
    }
    let denied = CALLS.into_iter().zip(0..).filter(|(_, bit)| profile >> bit & 1 == 1);
    seccomp::deny(&denied.map(|(call, _)| call).collect::<Vec<_>>());
    let worker = case.worker::<M>();
    let endpoint = match child::hear::<String>().as_str() {
        "listen" => accept_parent(&worker),
        address => worker.connect(address).wait().unwrap(),
    };
    exercise(case, &worker, &endpoint);
    child::tell("it works");
    assert_eq!(endpoint.closed().wait().kind(), ErrorKind::PeerLost);
    child::exit_unchecked();
}

/// P3.1.
fn asking_for_io_uring_where_it_is_denied_is_an_error(_: &Case) {
    seccomp::deny(&[SYS_io_uring_setup]);
    let error = fails_as(Builder::new().tcp_driver(TcpDriver::IoUring).build(), ErrorKind::Io);
    mentions(error, &["starting a worker", "io_uring", "not permitted", "epoll"]);
    child::exit_unchecked();
}

/// P9.1, P5.1, S1. Reading the peer's ordinary memory worked at the handshake, and stops working.
fn a_process_that_locks_down_after_connecting_loses_no_data(case: &Case) {
    seccomp::deny(&[]);
    let worker = case.worker::<Local>();
    let (child, endpoint) = connect_child(case, &worker, |case| {
        let worker = case.worker::<Local>();
        let endpoint = accept_parent(&worker);
        seccomp::deny(&[SYS_process_vm_readv]);
        pattern::check(&endpoint.stream_recv_exact(vec![0; MIB]).wait().unwrap().0, 2, 0);
        pattern::check(&endpoint.tag_recv(1).wait().unwrap(), 3, 0);
        endpoint.close().wait().unwrap();
        child::exit_unchecked();
    });
    endpoint.stream_send(pattern::bytes(MIB, 2)).wait().unwrap();
    endpoint.tag_send(1, pattern::bytes(MIB, 3)).wait().unwrap();
    endpoint.closed().wait();
    child.finish();
    child::exit_unchecked();
}

/// C2.
fn a_peer_of_another_user_falls_back_to_tcp(case: &Case) {
    fn check(case: &Case, worker: &ucp::Worker, endpoint: &ucp::Endpoint) {
        assert_eq!(endpoint.transport(), Some("tcp"));
        mentions(&crate::harness::passed_over(endpoint)[0], &["shm", "another user"]);
        exercise(case, worker, endpoint);
    }
    if !geteuid().is_root() {
        skip("only root can start a process of another user");
    }
    let worker = Shared::build(Builder::new()).unwrap();
    let (child, endpoint) = connect_child(case, &worker, |case| {
        become_nobody();
        let worker = Shared::build(Builder::new()).unwrap();
        let endpoint = accept_parent(&worker);
        check(case, &worker, &endpoint);
        child::await_parent();
        child::exit_unchecked();
    });
    check(case, &worker, &endpoint);
    child.finish();
}

fn become_nobody() {
    const NOBODY: u32 = 65534;
    // SAFETY: these calls touch no memory, given an empty list of groups.
    let results = unsafe {
        [libc::setgroups(0, std::ptr::null()), libc::setgid(NOBODY), libc::setuid(NOBODY)]
    };
    assert_eq!(results, [0; 3]);
    child::die_with_parent();
    // A change of user also forbids `process_vm_readv`, which a container's processes may use.
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable).unwrap();
}
