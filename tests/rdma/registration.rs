//! A memory handle is registered once per device, and released by its last holder.

use bytes::Bytes;
use ucp::{Access, Context, Endpoint, Shared, Worker};

use crate::harness::case::{ANY_PORT, Case, MIB};
use crate::harness::census::Census;
use crate::harness::host::Host;
use crate::harness::{Test, eventually, pattern};
use crate::lab::on_devices;
use crate::lab::pair::{self, counter};
use crate::lab::resources::Resources;

pub fn tests() -> Vec<Test> {
    on_devices([
        case!(memory_is_registered_once_however_many_use_it).each_memory(),
        case!(a_window_is_registered_once_and_released_by_its_revoke),
        case!(a_plain_vec_is_released_with_its_transfer),
        case!(large_memory_is_usable_while_it_is_being_registered),
    ])
}

/// P1.1, P1.2.
fn memory_is_registered_once_however_many_use_it(case: &Case) {
    let (host, context) = (Host::start(case, LEN), Context::new());
    let workers = [(); 2].map(|()| case.builder().context(&context).build().unwrap());
    let endpoints: Vec<_> = workers.iter().chain(&workers).map(|it| host.connect(it)).collect();
    let resources = Resources::watch();
    let mut buffer = workers[0].register(case.buffer(&workers[0], LEN)).wait().unwrap();
    assert_eq!(resources.registrations(LEN), devices(case));

    let use_parts = |endpoint: &Endpoint, part: Bytes| {
        endpoint.put(&host.key, 0, part.clone()).wait().unwrap();
        endpoint.tag_send(1, part.clone()).wait().unwrap();
        assert!(endpoint.tag_recv_into(1, vec![0; part.len()]).wait().unwrap().bytes() == part);
    };
    // Connecting has registered the library's own buffers, and these are for the first transfers.
    for endpoint in &endpoints {
        use_parts(endpoint, workers[0].alloc(PART).unwrap().into());
    }
    let made = registered(&workers[0]);
    for (endpoint, worker) in endpoints.iter().zip(workers.iter().cycle()) {
        buffer = worker.register(buffer).wait().unwrap();
        let tail = buffer.split_off(PART).unwrap();
        buffer = endpoint.get(&host.key, 0, buffer).wait().unwrap();
        buffer.join(tail).unwrap();
    }
    let bytes = Bytes::from(buffer);
    for (index, endpoint) in endpoints.iter().enumerate() {
        let zero_copy = counter(&workers[index % 2], "zero_copy_bytes");
        use_parts(endpoint, bytes.slice(index * PART..).slice(..PART));
        let uncopied = counter(&workers[index % 2], "zero_copy_bytes") - zero_copy;
        assert!(uncopied >= PART as u64);
    }
    assert_eq!(registered(&workers[0]), made);

    let last = bytes.slice(..1);
    drop((bytes, endpoints, workers, context));
    assert_eq!(resources.registrations(LEN), devices(case));
    drop(last);
    resources.assert_released();
}

/// P6.1, R3.
fn a_window_is_registered_once_and_released_by_its_revoke(case: &Case) {
    let [near, far] = pair::connect(case);
    let resources = Resources::watch();
    let listener = far.worker.listen(ANY_PORT).unwrap();
    let connect = near.worker.connect(listener.local_addr());
    let (_accepted, second) = (listener.accept().wait().unwrap(), connect.wait().unwrap());
    let window = far.worker.expose(case.filled(&far.worker, LEN, 1), Access::Read).unwrap();
    for endpoint in [&near.endpoint, &second, &near.endpoint] {
        pattern::check(&endpoint.get(&window.key(), 0, vec![0; PART]).wait().unwrap(), 1, 0);
    }
    assert_eq!(resources.registrations(LEN).len(), second.rails().len());
    let _buffer = window.revoke().wait().unwrap();
    assert_eq!(resources.registrations(LEN), [""; 0]);
}

/// P1.1.
fn a_plain_vec_is_released_with_its_transfer(case: &Case) {
    let [near, far] = pair::connect(case);
    let resources = Resources::watch();
    let made = registered(&near.worker);
    let send = near.endpoint.tag_send(1, pattern::bytes(LEN, 2));
    let received = far.endpoint.tag_recv_into(1, vec![0; LEN]).wait().unwrap();
    let _source = send.wait().unwrap();
    pattern::check(received.bytes(), 2, 0);
    assert!(registered(&near.worker) > made);
    assert!(counter(&far.worker, "zero_copy_bytes") >= LEN as u64);
    eventually("both are released", || resources.registrations(LEN).is_empty().then_some(()));
}

/// P1.2, P4.2.
fn large_memory_is_usable_while_it_is_being_registered(case: &Case) {
    const LARGE: usize = 16 * MIB;
    let host = Host::start(case, MIB);
    let before = Census::take();
    let worker = case.worker::<Shared>();
    let endpoint = host.connect(&worker);
    let resources = Resources::watch();
    let get = || {
        let part = worker.alloc(LARGE).unwrap().split_to(MIB).unwrap();
        endpoint.get(&host.key, 0, part)
    };
    let part = get().wait().unwrap();
    pattern::check(&part, Host::SEED, 0);
    let part = worker.register(part).wait().unwrap();
    assert_eq!(resources.registrations(LARGE), devices(case));
    // These lose their last holders before their registrations have been made.
    drop((get(), worker.register(worker.alloc(LARGE).unwrap())));
    drop((part, endpoint, worker));
    resources.assert_released();
    before.assert_restored();
}

fn devices(case: &Case) -> Vec<String> {
    let mut devices = case.side.devices();
    devices.sort();
    devices
}

/// How many registrations this process has ever made.
fn registered(worker: &Worker) -> u64 {
    counter(worker, "registrations")
}

/// Longer than any block that the library registers for itself.
const LEN: usize = 2 * MIB;
/// Too short to be registered for one transfer alone.
const PART: usize = 128 << 10;
