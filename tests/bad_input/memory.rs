//! Running out of memory.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucp::{ErrorKind, Shared};

use crate::harness::case::{Build, Case, MIB, Transport};
use crate::harness::host::{Host, accept_parent, connect_child, ping};
use crate::harness::{Test, census, fails_as, mentions, pattern, skip};

pub fn tests() -> Vec<Test> {
    vec![
        case!(an_absurd_allocation_is_an_error).once(),
        case!(a_progress_thread_that_cannot_start_is_an_error)
            .only(|it| !it.is_verbs() && !it.is_fabric()),
        each_worker!(what_needs_no_new_mapping_goes_on_when_none_can_be_made),
        // Emulated, a few looks at libfabric take more than the 1% of a core that counts as rest.
        each_worker!(a_flush_waits_for_a_receiver_that_has_no_memory)
            .only(|it| !it.has_provider("verbs") && !it.has_provider("shm")),
        each_worker!(a_connect_with_no_room_for_a_lane_is_an_error).only(Transport::is_shm),
    ]
}

/// Section 6.
fn an_absurd_allocation_is_an_error(case: &Case) {
    let worker = case.worker::<Shared>();
    for len in [1 << 50, isize::MAX as usize, usize::MAX - 63, usize::MAX] {
        let error = fails_as(worker.alloc(len), ErrorKind::OutOfResources);
        mentions(error, &["allocation", &len.to_string()]);
    }
    assert_eq!(worker.alloc(8).unwrap()[..], [0; 8]);
}

/// P3.1, P4.2.
fn a_progress_thread_that_cannot_start_is_an_error(case: &Case) {
    let before = census::Census::take();
    let result = with_room(MIB, || case.builder().build());
    mentions(fails_as(result, ErrorKind::OutOfResources), &["starting a worker", "thread"]);
    before.assert_restored();
}

/// P3.1, P2.4. Neither an arena of its own nor the peer's can be mapped.
fn what_needs_no_new_mapping_goes_on_when_none_can_be_made<M: Build>(case: &Case) {
    let (worker, host) = (case.worker::<M>(), Host::start(case, MIB));
    let (endpoint, mut buffer) = (host.connect(&worker), vec![0; MIB]);
    with_room(16 * MIB, || {
        mentions(fails_as(worker.alloc(MIB), ErrorKind::OutOfResources), &["allocation"]);
        buffer = endpoint.get(&host.key, 0, std::mem::take(&mut buffer)).wait().unwrap();
        pattern::check(&buffer, Host::SEED, 0);
        for tag in [1, 2] {
            endpoint.tag_send(tag, pattern::bytes(MIB, tag)).wait().unwrap();
        }
        let error = fails_as(endpoint.tag_recv(1).wait(), ErrorKind::OutOfResources);
        mentions(error, &["tagged receive", &host.address.to_string(), "memory"]);
        pattern::check(endpoint.tag_recv_into(2, vec![0; MIB]).wait().unwrap().bytes(), 2, 0);
    });
    worker.alloc(MIB).unwrap();
    ping(&endpoint);
}

/// T5, P9.2.
fn a_flush_waits_for_a_receiver_that_has_no_memory<M: Build>(case: &Case) {
    let worker = case.worker::<M>();
    let (child, endpoint) = connect_child(case, &worker, |case| {
        let endpoint = accept_parent(&case.worker::<Shared>());
        endpoint.tag_recv(0).wait().unwrap();
        endpoint.tag_send(1, pattern::bytes(MIB, 2)).detach();
        let flush = endpoint.flush();
        endpoint.tag_send(0, "flushing").wait().unwrap();
        flush.wait().unwrap();
    });
    with_room(16 * MIB, || {
        endpoint.tag_send(0, "").wait().unwrap();
        endpoint.tag_recv(0).wait().unwrap();
        census::assert_rests(12, |interval| drop(worker.tag_recv(9).timeout(interval).wait()));
        pattern::check(endpoint.tag_recv_into(1, vec![0; MIB]).wait().unwrap().bytes(), 2, 0);
    });
    endpoint.closed().wait();
    child.finish();
}

/// P3.1.
fn a_connect_with_no_room_for_a_lane_is_an_error<M: Build>(case: &Case) {
    let (worker, host) = (case.worker::<M>(), Host::start(case, 0));
    // The allocator keeps what this frees, so that only new mappings fail.
    let _first = host.connect(&worker);
    let result = with_room(256 << 10, || worker.connect(host.address).wait());
    mentions(fails_as(result, ErrorKind::OutOfResources), &["connect", "memory"]);
    host.connect(&worker);
}

/// Runs `work` while the address space can grow by only `room` bytes.
fn with_room<T>(room: usize, work: impl FnOnce() -> T) -> T {
    let (size, limit) = (census::memory("VmSize"), getrlimit(Resource::As));
    if size > 1 << 40 {
        skip("a sanitizer needs unlimited address space");
    }
    setrlimit(Resource::As, Rlimit { current: Some((size + room) as u64), ..limit }).unwrap();
    let result = work();
    setrlimit(Resource::As, limit).unwrap();
    result
}
