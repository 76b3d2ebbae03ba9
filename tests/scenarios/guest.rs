//! Leaving the rest of the process alone: no CPU when idle, no handlers, no files, no ports.

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};
use std::{fs, thread};

use ucp::{ErrorKind, GenericWorker, Shared};

use crate::harness::case::{ANY_PORT, Build, Case, MIB, Transport};
use crate::harness::census::{assert_rests, signal_actions};
use crate::harness::exercise::exercise;
use crate::harness::host::{Host, accept_parent, connect_child};
use crate::harness::{Test, child, eventually, fails_as};

pub fn tests() -> Vec<Test> {
    vec![
        // That provider has no descriptor to sleep on.
        each_worker!(an_idle_worker_never_wakes).only(|it| !it.has_provider("shm")),
        each_worker!(a_waiter_sleeps_while_a_stopped_peer_holds_up_its_sends)
            .only(|it| !it.has_provider("shm")),
        // Providers have files and ports of their own.
        each_worker!(no_handler_file_or_port_is_left_in_the_process).only(|it| !it.is_fabric()),
        case!(sockets_within_a_host_are_not_paced).only(Transport::is_tcp),
        each_worker!(writing_to_a_dead_peer_raises_no_sigpipe),
    ]
}

/// P9.2.
fn an_idle_worker_never_wakes<M: Build>(case: &Case) {
    let (worker, mut host) = (case.worker::<M>(), Host::start(case, MIB));
    let _listener = worker.listen(ANY_PORT).unwrap();
    let endpoint = host.connect(&worker);
    endpoint.get(&host.key, 0, vec![0; MIB]).wait().unwrap();
    let _pending = (worker.tag_recv(1), endpoint.stream_recv(vec![0; 1]));
    // The one sleep is this thread's own.
    assert_rests(1, |interval| idle(&worker, interval));

    let (child, closed) = connect_child(case, &worker, |case| {
        accept_parent(&case.worker::<Shared>()).close().wait().unwrap();
    });
    assert_eq!(closed.closed().wait().kind(), ErrorKind::Closed);
    child.finish();
    host.kill();
    assert_eq!(endpoint.closed().wait().kind(), ErrorKind::PeerLost);
    assert_rests(1, |interval| idle(&worker, interval));
}

/// What the owner of a worker does when it has nothing to do.
fn idle<M: Build>(worker: &GenericWorker<M>, interval: Duration) {
    if M::HAS_THREAD {
        return thread::sleep(interval);
    }
    let start = Instant::now();
    while let Some(left) = interval.checked_sub(start.elapsed()) {
        while worker.progress() {}
        if worker.arm() {
            child::is_readable(worker, left);
        }
    }
}

/// P9.2.
fn a_waiter_sleeps_while_a_stopped_peer_holds_up_its_sends<M: Build>(case: &Case) {
    let (worker, host) = (case.worker::<M>(), Host::start(case, 16 * MIB));
    let endpoint = host.connect(&worker);
    host.stop();
    let put = endpoint.put(&host.key, 0, vec![0; 16 * MIB]);
    let sends: Vec<_> = (0..1000).map(|_| endpoint.tag_send(1, vec![0; 4096])).collect();
    // The wait's start and end cost each thread a few sleeps.
    assert_rests(12, |interval| {
        fails_as(worker.tag_recv(2).timeout(interval).wait(), ErrorKind::TimedOut);
    });
    host.resume();
    sends.into_iter().chain([put]).for_each(|send| drop(send.wait().unwrap()));
}

/// P9.1.
fn no_handler_file_or_port_is_left_in_the_process<M: Build>(case: &Case) {
    let before = (signal_actions(), descriptors());
    let worker = case.worker::<M>();
    let (child, endpoint) = connect_child(case, &worker, |case| {
        let worker = case.worker::<Shared>();
        let endpoint = accept_parent(&worker);
        exercise(case, &worker, &endpoint);
        child::await_parent();
    });
    exercise(case, &worker, &endpoint);
    assert_eq!(signal_actions(), before.0);
    for (fd, target) in descriptors().difference(&before.1) {
        let is_file = target.starts_with('/') && !target.starts_with("/memfd:");
        let is_device = case.transport().is_verbs() && target.starts_with("/dev/infiniband/");
        assert!(!is_file || is_device || target.starts_with("/proc/"), "{target} is open");
        // SAFETY: the number is only asked about, which is harmless if it has been closed since.
        let fd = unsafe { BorrowedFd::borrow_raw(*fd) };
        assert_ne!(rustix::net::sockopt::socket_acceptconn(fd), Ok(true), "{target} is listening");
        let inherited = rustix::io::fcntl_getfd(fd).is_ok_and(|flags| flags.is_empty());
        assert!(!inherited, "{target} would be inherited by another program");
    }
    endpoint.close().wait().unwrap();
    child.finish();
}

fn sockets_within_a_host_are_not_paced(case: &Case) {
    let (before, host) = (descriptors(), Host::start(case, 0));
    let _endpoint = host.connect(&case.worker::<Shared>());
    let algorithm = |(fd, _): &(i32, String)| {
        // SAFETY: the number is only asked about, which is harmless if it has been closed since.
        rustix::net::sockopt::tcp_congestion(unsafe { BorrowedFd::borrow_raw(*fd) }).ok()
    };
    let algorithms: Vec<_> = descriptors().difference(&before).filter_map(algorithm).collect();
    assert_eq!(algorithms, ["reno", "reno"]);
}

/// P9.1. Rust programs ignore the signal, and others die of it.
fn writing_to_a_dead_peer_raises_no_sigpipe<M: Build>(case: &Case) {
    // SAFETY: the default action runs no code.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let (worker, mut host) = (case.worker::<M>(), Host::start(case, 0));
    let endpoint = host.connect(&worker);
    host.kill();
    let error = eventually("a send fails", || endpoint.tag_send(1, &[0; 1000]).wait().err());
    assert_eq!(error.kind(), ErrorKind::PeerLost);
}

fn descriptors() -> BTreeSet<(i32, String)> {
    let describe = |entry: fs::DirEntry| {
        let target = fs::read_link(entry.path()).ok()?.display().to_string();
        Some((entry.file_name().to_str()?.parse().ok()?, target))
    };
    fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(describe).collect()
}
