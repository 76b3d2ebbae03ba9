//! The limit on locked memory.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use ucp::{ErrorKind, Shared};

use crate::harness::case::{ANY_PORT, Case, MIB};
use crate::harness::exercise::exercise;
use crate::harness::host::{Host, accept_parent, connect_child};
use crate::harness::{Test, census, child, fails_as, mentions};
use crate::lab::on_devices;
use crate::lab::resources::Resources;

pub fn tests() -> Vec<Test> {
    on_devices([
        case!(registering_past_the_limit_names_it_and_works_once_it_is_raised),
        case!(a_connect_past_the_limit_names_it),
        case!(either_side_falls_back_to_tcp_past_the_limit),
        case!(transfers_are_right_when_nothing_more_can_be_registered).each_memory(),
    ])
}

const ADVICE: [&str; 2] = ["locked-memory limit", "ulimit -l"];

/// P1.1, P3.1.
fn registering_past_the_limit_names_it_and_works_once_it_is_raised(case: &Case) {
    let usual = limit(64 << 10);
    assert_eq!(ucp::verbs::survey().unwrap().locked_memory, Some(64 << 10));
    let worker = case.worker::<Shared>();
    // The longer one is registered on another thread.
    let buffers = [MIB, 5 * MIB].map(|len| {
        let failure = worker.register(case.buffer(&worker, len)).wait().unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::OutOfResources, "{failure}");
        mentions(&failure, &[ADVICE[0], ADVICE[1], "64 KiB"]);
        failure.into_buffer().unwrap()
    });
    setrlimit(Resource::Memlock, usual).unwrap();
    let _registered = buffers.map(|buffer| worker.register(buffer).wait().unwrap());
    assert_eq!(Resources::watch().registrations(MIB).len(), 2 * case.side.devices().len());
}

/// P3.1, P4.2, C3.
fn a_connect_past_the_limit_names_it(case: &Case) {
    let host = Host::start(case, 0);
    let usual = limit(0);
    let worker = case.worker::<Shared>();
    for bytes in [0, 64 << 10] {
        limit(bytes);
        mentions(fails_as(worker.connect(host.address).wait(), ErrorKind::OutOfResources), &ADVICE);
    }
    setrlimit(Resource::Memlock, usual).unwrap();
    let (endpoint, resources) = (host.connect(&worker), Resources::watch());
    drop((endpoint, worker));
    resources.assert_released();
}

/// C2.
fn either_side_falls_back_to_tcp_past_the_limit(case: &Case) {
    fn check(case: &Case, worker: &ucp::Worker, endpoint: &ucp::Endpoint) {
        assert_eq!(endpoint.transport(), Some("tcp"));
        mentions(format!("{:?}", endpoint.passed_over()), &ADVICE);
        exercise(case, worker, endpoint);
    }
    fn build(case: &Case) -> ucp::Worker {
        case.builder().transports(["verbs", "tcp"]).build().unwrap()
    }
    let unlimited = child::Child::spawn(case, |case| {
        let worker = build(case);
        check(case, &worker, &accept_parent(&worker));
        let address: String = child::hear();
        check(case, &worker, &worker.connect(address).wait().unwrap());
    });
    limit(64 << 10);
    let worker = build(case);
    check(case, &worker, &worker.connect(unlimited.hear::<String>()).wait().unwrap());
    let listener = worker.listen(ANY_PORT).unwrap();
    unlimited.tell(listener.local_addr());
    check(case, &worker, &listener.accept().wait().unwrap());
    unlimited.finish();
}

/// P5.1, S1, R1. First one side has reached its limit, and then both have.
fn transfers_are_right_when_nothing_more_can_be_registered(case: &Case) {
    fn exhaust(worker: &ucp::Worker) {
        limit(census::memory("VmPin"));
        fails_as(worker.register(worker.alloc(4096).unwrap()).wait(), ErrorKind::OutOfResources);
    }
    // A thread keeps the capabilities with which it started.
    drop_privilege();
    let worker = case.worker::<Shared>();
    let (child, endpoint) = connect_child(case, &worker, |case| {
        drop_privilege();
        let worker = case.worker::<Shared>();
        let endpoint = accept_parent(&worker);
        exercise(case, &worker, &endpoint);
        exhaust(&worker);
        exercise(case, &worker, &endpoint);
        endpoint.closed().wait();
    });
    exhaust(&worker);
    exercise(case, &worker, &endpoint);
    exercise(case, &worker, &endpoint);
    assert_eq!(Resources::watch().registrations(MIB), [""; 0]);
    endpoint.close().wait().unwrap();
    child.finish();
}

/// Returns the limit that there was.
fn limit(bytes: usize) -> Rlimit {
    drop_privilege();
    let usual = getrlimit(Resource::Memlock);
    setrlimit(Resource::Memlock, Rlimit { current: Some(bytes as u64), ..usual }).unwrap();
    usual
}

/// Root is exempt from the limit.
fn drop_privilege() {
    let mut sets = capabilities(None).unwrap();
    // Setting them again would make new credentials, which an open device refuses.
    if sets.effective.contains(CapabilitySet::IPC_LOCK) {
        sets.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, sets).unwrap();
    }
}
