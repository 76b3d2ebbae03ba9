//! Running out of descriptors.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucp::{Access, Error, ErrorKind, Key, Shared};

use crate::harness::case::{ANY_PORT, Build, Case, MIB, Transport};
use crate::harness::census::{Census, assert_rests};
use crate::harness::child::{self, Child};
use crate::harness::exercise::exercise;
use crate::harness::host::{Host, accept_parent, connect_child, ping};
use crate::harness::{Test, mentions, pattern};

pub fn tests() -> Vec<Test> {
    vec![
        each_worker!(starting_listening_and_allocating_fail_cleanly),
        each_worker!(connecting_fails_cleanly_at_each_step),
        each_worker!(accepting_fails_and_then_resumes),
        each_worker!(a_client_learns_that_the_listening_side_ran_out).only(Transport::is_shm),
        each_worker!(a_peers_arena_that_cannot_be_received_costs_no_data).only(Transport::is_shm),
        each_worker!(a_library_sized_receive_with_no_arena_loses_no_message),
    ]
}

/// P3.1, P4.2.
fn starting_listening_and_allocating_fail_cleanly<M: Build>(case: &Case) {
    let before = Census::take();
    let worker = starve("starting a worker", || M::build(case.builder()));
    drop(starve("listen", || worker.listen(ANY_PORT)));
    drop(starve("allocation", || worker.alloc(MIB)));
    drop(worker);
    before.assert_restored();
}

/// P3.1, P4.2.
fn connecting_fails_cleanly_at_each_step<M: Build>(case: &Case) {
    let host = Host::start(case, 0);
    let before = Census::take();
    let worker = case.worker::<M>();
    ping(&starve("connect", || worker.connect(host.address).wait()));
    drop(worker);
    before.assert_restored();
}

/// P8.4, P9.2.
fn accepting_fails_and_then_resumes<M: Build>(case: &Case) {
    let worker = case.worker::<M>();
    let listener = worker.listen(ANY_PORT).unwrap();
    let client = Child::spawn(case, |case| {
        let worker = case.worker::<Shared>();
        exercise(case, &worker, &worker.connect(child::hear::<SocketAddr>()).wait().unwrap());
    });
    let (hoard, accept) = (hoard_all_but(0), listener.accept());
    client.tell(listener.local_addr());
    assert_out_of_descriptors(&accept.wait().unwrap_err(), "accept");
    // It tries again now and then.
    assert_rests(16, |interval| drop(worker.tag_recv(1).timeout(interval).wait()));
    drop(hoard);
    let endpoint = loop {
        if let Ok(endpoint) = listener.accept().wait() {
            break endpoint;
        }
    };
    exercise(case, &worker, &endpoint);
    endpoint.closed().wait();
    client.finish();
}

/// C2, P8.4.
fn a_client_learns_that_the_listening_side_ran_out<M: Build>(case: &Case) {
    let worker = case.worker::<Shared>();
    let works_with = |spare: usize| {
        let server = Child::spawn(case, |case| {
            let worker = case.worker::<M>();
            let listener = worker.listen(ANY_PORT).unwrap();
            let _hoard = hoard_all_but(child::hear());
            child::tell(listener.local_addr());
            let mut endpoints = Vec::new();
            loop {
                endpoints.extend(listener.accept().wait());
            }
        });
        server.tell(spare);
        let connected = worker.connect(server.hear::<SocketAddr>()).wait();
        connected.map(drop).inspect_err(|error| mentions(error, &["open files"])).is_ok()
    };
    assert!(matches!((1..20).find(|spare| works_with(*spare)), Some(2..)));
}

/// P5.1, S1, R1. Everything goes in frames instead.
fn a_peers_arena_that_cannot_be_received_costs_no_data<M: Build>(case: &Case) {
    let worker = case.worker::<M>();
    let (child, endpoint) = connect_child(case, &worker, |case| {
        let worker = case.worker::<Shared>();
        let endpoint = accept_parent(&worker);
        child::await_parent();
        let window = worker.expose(case.filled(&worker, MIB, 2), Access::ReadWrite).unwrap();
        endpoint.tag_send(1, window.key().to_bytes()).wait().unwrap();
        endpoint.tag_send(1, case.filled(&worker, MIB, 3)).wait().unwrap();
        endpoint.stream_send(case.filled(&worker, MIB, 4)).detach();
        child::await_parent();
        pattern::check(&window.revoke().wait().unwrap(), 3, 0);
    });
    let hoard = hoard_all_but(0);
    child.tell("go on");
    let key = Key::from_bytes(&endpoint.tag_recv(1).wait().unwrap()).unwrap();
    pattern::check(&endpoint.get(&key, 0, vec![0; MIB]).wait().unwrap(), 2, 0);
    endpoint.put(&key, 0, pattern::bytes(MIB, 3)).wait().unwrap();
    endpoint.flush().wait().unwrap();
    pattern::check(endpoint.tag_recv_into(1, vec![0; MIB]).wait().unwrap().bytes(), 3, 0);
    pattern::check(&endpoint.stream_recv_exact(vec![0; MIB]).wait().unwrap().0, 4, 0);
    endpoint.force_close();
    drop(hoard);
    child.finish();
}

/// P3.1, P2.4. Either the message is received, or both the receive and the send fail.
fn a_library_sized_receive_with_no_arena_loses_no_message<M: Build>(case: &Case) {
    let worker = case.worker::<M>();
    let (child, endpoint) = connect_child(case, &worker, |case| {
        let endpoint = accept_parent(&case.worker::<Shared>());
        let send = endpoint.tag_send(1, pattern::bytes(MIB, 2)).wait();
        endpoint.tag_send(2, vec![u8::from(send.is_ok())]).wait().unwrap();
    });
    let hoard = hoard_all_but(0);
    let received = endpoint.tag_recv(1).wait();
    drop(hoard);
    let sent = endpoint.tag_recv(2).wait().unwrap()[..] == [1];
    match received {
        Ok(message) => assert!(sent && message[..] == pattern::bytes(MIB, 2)),
        Err(error) => {
            assert_out_of_descriptors(&error, "tagged receive");
            assert!(!sent);
        }
    }
    endpoint.closed().wait();
    child.finish();
}

/// Tries with no descriptor to spare, then one, and so on, and returns the first success.
fn starve<T>(operation: &str, mut attempt: impl FnMut() -> ucp::Result<T>) -> T {
    for spare in 0..40 {
        let _hoard = hoard_all_but(spare);
        match attempt() {
            Ok(value) if spare > 0 => return value,
            Ok(_) => panic!("{operation} needed no descriptor"),
            Err(error) => assert_out_of_descriptors(&error, operation),
        }
    }
    panic!("{operation} never had enough descriptors");
}

#[track_caller]
fn assert_out_of_descriptors(error: &Error, operation: &str) {
    assert_eq!(error.kind(), ErrorKind::OutOfResources, "{error}");
    mentions(error, &[operation, "ulimit -n"]);
}

fn hoard_all_but(spare: usize) -> Vec<OwnedFd> {
    let limit = Rlimit { current: Some(128), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
    let mut hoard: Vec<_> = std::iter::from_fn(|| rustix::io::dup(std::io::stdin()).ok()).collect();
    hoard.truncate(hoard.len() - spare);
    hoard
}
